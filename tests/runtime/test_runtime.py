import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

import tvm_vx
from tests.support import DIGITS_MODEL, DIGITS_TEST, mixed_net, saved, stateful_net
from tvm_vx import files
from tvm_vx.codegen.npu.graph import NpuGraph, Operation, Tensor
from tvm_vx.codegen.npu.worker import open_graph
from tvm_vx.formats import Format
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.process import Driver
from tvm_vx.target import chips, find_chip

DEVICES = ["cpu", pytest.param("sim", marks=pytest.mark.sim)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_runner_keeps_resets_and_accepts_state(net, device):
    outputs, state = stateful_net(net)
    frames = net.samples(12)["x"]
    package = tvm_vx.compile(path := saved(net, outputs), "imx8mp", calibration={"x": frames}, state=state)
    assert tvm_vx.verify(path, package, {"x": frames}, device=device, min_sqnr=25).passed
    with tvm_vx.Runner(package, device) as runner:
        first, second = (runner.run({"x": frames[0]}) for _ in range(2))
        assert np.abs(first[outputs[0]] - second[outputs[0]]).max() > 0.01
        runner.reset()
        np.testing.assert_array_equal(runner.run({"x": frames[0]})[outputs[0]], first[outputs[0]])
        runner.reset()
        given = runner.run({"x": frames[0], **{name: first[output] for output, name in state.items()}})
        np.testing.assert_array_equal(given[outputs[0]], second[outputs[0]])


@pytest.mark.parametrize(("device", "frames"), [("cpu", 10_000), pytest.param("sim", 1_000, marks=pytest.mark.sim)])
@pytest.mark.long
def test_streaming_runs_in_flat_memory(net, device, frames):
    outputs, state = stateful_net(net)
    samples, marks = net.samples(8), []
    others = set(psutil.Process().children())
    with tvm_vx.Runner(
        tvm_vx.compile(saved(net, outputs), "imx8mp", calibration=samples, state=state), device
    ) as runner:
        processes = [psutil.Process(), *(set(psutil.Process().children()) - others)]
        for _ in range(10):
            runner.run({"x": np.resize(samples["x"], (frames // 10, 1, 1, 6))})
            marks.append(sum(process.memory_info().rss for process in processes))
    assert marks[-1] - marks[0] < 4 << 20


@pytest.mark.sim
@pytest.mark.parametrize("chip", chips())
@pytest.mark.long
def test_every_chip_runs_the_example(chip):
    samples = {"image": np.load(DIGITS_TEST)["image"][:8]}
    package = tvm_vx.compile(DIGITS_MODEL, chip, calibration=DIGITS_MODEL.with_name("calibration.npz"))
    assert tvm_vx.verify(DIGITS_MODEL, package, samples, device="sim").passed


@pytest.mark.sim
@pytest.mark.long
def test_compiled_graphs_are_cached_by_chip_and_content(net, monkeypatch, tmp_path):
    exports, export = [], Driver.export
    monkeypatch.setattr(Driver, "export", lambda *arguments: exports.append(1) or export(*arguments))
    monkeypatch.setattr("tvm_vx.runtime.driver.regions.cache_root", lambda: tmp_path)
    x, samples = net.input(1, 4), net.samples(2)
    first, second = (saved(net, net.MatMul(x, net.weights(4, 3))) for _ in range(2))

    def compiles(path, chip="imx8mp", **options):
        package = tvm_vx.compile(path, chip, calibration=samples)
        before = len(exports)
        assert tvm_vx.verify(path, package, samples, device="sim", **options).passed
        return len(exports) - before

    assert [compiles(first), compiles(first), compiles(first, "a733"), compiles(second)] == [1, 0, 1, 1]
    for entry in (tmp_path / "graphs").iterdir():
        entry.write_bytes(entry.read_bytes()[:200])
    assert compiles(first) == 1
    monkeypatch.setattr(sdk.Sdk, "version", "another driver")
    assert compiles(first) == 1
    compiles(first, driver_log=tmp_path / "driver.log")
    assert "CycleCount" in (tmp_path / "driver.log").read_text()


@pytest.mark.sim
def test_a_driver_that_cannot_precompile_still_runs(net, monkeypatch, tmp_path, caplog):
    path, samples = saved(net, net.MatMul(net.input(1, 4), net.weights(4, 3))), net.samples(2)
    package, export = tvm_vx.compile(path, "imx8mp", calibration=samples), Driver.export
    monkeypatch.setattr(
        Driver, "export", lambda driver, graph: (os.kill(driver.pid, signal.SIGABRT), export(driver, graph))
    )
    monkeypatch.setattr("tvm_vx.runtime.driver.regions.cache_root", lambda: tmp_path)
    assert tvm_vx.verify(path, package, samples, device="sim").passed
    assert "not cached" in caplog.text


def _chain(*steps):
    """A graph from uint8 [2, 8] through each call, given with its result's type and shape and its parameters."""
    graph = NpuGraph([Tensor((2, 8), "uint8", Format.of("uint8", 0.25))])
    graph.outputs = graph.inputs
    for call, dtype, shape, parameters in steps:
        result = Tensor(shape, dtype, None if "float" in dtype else Format.of(dtype, 0.25))
        graph.operations.append(Operation(call, graph.outputs, [result], parameters))
        graph.outputs = [result]
    return graph


FAULTY = {
    "refusal": [("Clip", "int16", (2, 8), {"low": 0, "high": 1})],
    "logged": [
        ("DataConvert", "float32", (2, 8), {}),
        ("ReduceSum", "float32", (2, 1), {"axes": [1], "keep_dims": True}),
        ("DataConvert", "uint8", (2, 1), {}),
    ],
}


@pytest.mark.sim
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("abort", r"crashed \(SIGABRT\)"),
        ("hang", "gave no answer"),
        ("refusal", "could not"),
        ("logged", "logged a failure"),
    ],
)
def test_a_driver_fault_is_an_error_that_names_the_region(fault, complaint, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TVM_VX_DRIVER_TIMEOUT", "1" if fault == "hang" else "100")
    # This chip's driver logs that it cannot build a reduction, and then reports success.
    chip = find_chip("a733" if fault == "logged" else "imx8mp").simulator_id
    graph = _chain(*FAULTY.get(fault, [("Relu", "uint8", (2, 8), {})]))
    driver = Driver(sdk.require(), chip)
    if fault in ("abort", "hang"):
        os.kill(driver.pid, signal.SIGABRT if fault == "abort" else signal.SIGSTOP)
    with pytest.raises(tvm_vx.SdkError, match=f"NPU region tiny: the driver {complaint}") as error:
        driver.compile(open_graph(driver, graph, "tiny"))
    _, *logs = str(error.value).split("kept in ")
    assert [os.path.getsize(log) > 0 for log in logs] == [True] * (fault not in ("abort", "hang"))
    assert (psutil.pid_exists(driver.pid), list(tmp_path.iterdir())) == (False, [])


@pytest.mark.sim
def test_a_chip_that_the_driver_lacks_is_an_error():
    with Driver(sdk.require(), "VIP_NONE_PID0X1234") as driver, pytest.raises(tvm_vx.SdkError, match="does not know"):
        driver.compile(open_graph(driver, _chain(("Relu", "uint8", (2, 8), {})), "tiny"))


@pytest.mark.sim
def test_a_driver_crash_under_the_virtual_machine_is_still_an_sdk_error(net):
    y, others = mixed_net(net), set(psutil.Process().children())
    samples = net.samples(2)
    with tvm_vx.Runner(tvm_vx.compile(saved(net, y), "imx8mp", calibration=samples), "sim") as runner:
        runner.run(samples)
        (driver,) = set(psutil.Process().children()) - others
        driver.send_signal(signal.SIGABRT)
        with pytest.raises(tvm_vx.SdkError, match="vx_region_0: the driver crashed"):
            runner.run(samples)


@pytest.mark.parametrize(("gain", "cause"), [(255, "saturates the range"), (np.nan, "holds NaN")])
def test_input_far_outside_the_calibrated_range_is_an_error(digits_package, gain, cause):
    images = np.load(DIGITS_TEST)["image"]
    tvm_vx.run(digits_package, images)
    with pytest.raises(tvm_vx.AccuracyError, match=f"Sample 0: .*{cause}.*200 of the 200"):
        tvm_vx.run(digits_package, images * np.float32(gain))


def test_a_package_refuses_a_cpu_that_lacks_its_features(monkeypatch):
    package = tvm_vx.compile(DIGITS_MODEL, "llvm")
    builds = [replace(build, features=("avx512fp16",)) for build in package.manifest.builds]
    monkeypatch.setattr("tvm_vx.runtime.cpu_code.present_features", frozenset)
    with pytest.raises(tvm_vx.InputError, match="this machine lacks avx512fp16"):
        tvm_vx.run(replace(package, manifest=replace(package.manifest, builds=builds)))


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    (path := tmp_path / "out.tar").write_bytes(b"old")
    script = "import resource, signal, sys; from tvm_vx import files; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); "
    script += "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); files.write_bytes(sys.argv[1], bytes(1000))"
    assert (
        "Cannot write"
        in subprocess.run([sys.executable, "-B", "-c", script, path], capture_output=True, text=True).stderr
    )
    with pytest.raises(tvm_vx.InputError, match="Cannot write"):
        files.write_together({path: b"new", path / "inside": b"new"})
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("out.tar", b"old")]


def test_concurrent_users_fill_a_cache_entry_once(monkeypatch, tmp_path):
    monkeypatch.setenv("TVM_VX_CACHE", str(tmp_path))

    def fill(folder):
        fills.append(subprocess.run(["sh", "-c", "sleep 0.2; echo whole > file"], cwd=folder))

    fills = []
    with ThreadPoolExecutor(4) as pool:
        contents = set(pool.map(lambda _: (files.cached_folder("kind", "key", fill) / "file").read_text(), range(4)))
    assert (len(fills), contents) == (1, {"whole\n"})


@pytest.mark.parametrize("device", DEVICES)
def test_running_needs_none_of_the_compiler(digits_package, device):
    tvm_vx.run(digits_package)  # The twin is compiled once.
    script = "import sys; from tvm_vx.cli import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "run", digits_package, "--device", device]
    loaded = subprocess.run(
        command, env=os.environ | {"TVM_USE_RUNTIME_LIB": "1"}, capture_output=True, text=True, check=True
    ).stdout.split()
    assert {"onnx", "tvm.relax", "tvm_vx.codegen", "tvm_vx.ir", "tvm_vx.relay_passes"}.isdisjoint(loaded)


def test_the_twin_is_compiled_at_its_first_run_and_only_then(net, tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_VX_CACHE", str(tmp_path))
    weights, x = net.weights(5, 3), net.weights(1, 5)
    package = tvm_vx.compile(saved(net, net.MatMul(net.input(1, 5), weights)), "imx8mp")
    assert not [name for name in package.files if name.endswith((".so", ".o"))]
    for _ in range(2):
        np.testing.assert_allclose(*tvm_vx.run(package, x).values(), x @ weights, atol=1e-5)
        monkeypatch.setattr("tvm_vx.codegen.host.twin.build_twin", None)
