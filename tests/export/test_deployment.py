import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tvm_vx
from scripts.common.onnx_graphs import Net
from tests.support import DIGITS_MODEL, ROOT, load_nbg, mixed_net, saved, stateful_net
from tvm_vx.formats import Format, sqnr_db
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.process import Driver

ARM = "imx8mp, llvm -mtriple=aarch64-linux-gnu"


def shell(command, folder):
    """With the environment that `vxc sdk env` sets."""
    full = f'eval "$("{sys.executable}" -m tvm_vx sdk env)" && {command}'
    result = subprocess.run(["bash", "-c", full], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


OF_THE_CORPUS = [pytest.param(name, marks=pytest.mark.long) for name in ("mnist_cnn", "dtln1", "kws_dscnn_int8")]


@pytest.fixture(params=["stateful", "mixed", *OF_THE_CORPUS])
def job(request, entry):
    """A model's path, its options, and samples that leave any state out."""
    if request.param not in ("stateful", "mixed"):
        found = entry(request.param)
        samples = found.samples(2, "stream.npz" if found.facts.get("state") else "inputs.npz")
        return found.path, {"calibration": found.calibration, **found.load_options}, samples
    net = Net()
    outputs, state = stateful_net(net) if request.param == "stateful" else (mixed_net(net), {})
    return saved(net, outputs), {"calibration": (samples := {"x": net.samples(5)["x"]}), "state": state}, samples


@pytest.mark.sim
def test_the_cpp_project_and_the_nbg_give_the_package_outputs(job, needs, tmp_path):
    needs("cmake")
    path, options, samples = job
    package = tvm_vx.compile(path, "imx8mp", folder := tmp_path / "the project", output_format="cpp", **options)
    expected = tvm_vx.run(package, samples, device="sim", driver_log=tmp_path / "log")
    files = ["-" if port.name not in samples else f"in{at}" for at, port in enumerate(package.inputs)]
    for name, port in zip(files, package.inputs):
        if name != "-":
            samples[port.name].tofile(folder / name)
    outputs = [f"out{at}" for at in range(len(expected))]
    shell(f"cmake -S . -B build && cmake --build build && build/main {' '.join(files + outputs)}", folder)
    for name, wanted in zip(outputs, expected.values()):
        np.testing.assert_array_equal(np.fromfile(folder / name, wanted.dtype).reshape(wanted.shape), wanted)
    assert "tvm" not in shell("readelf -d build/main | grep NEEDED", folder)

    if package.manifest.fallbacks:
        with pytest.raises(tvm_vx.InputError, match=r"'odd' \(Atan\): the NPU has no operator"):
            tvm_vx.compile(path, "imx8mp", tmp_path / "model.nb", output_format="nbg", **options)
        return
    tvm_vx.compile(path, "imx8mp", tmp_path / "model.nb", output_format="nbg", **options)
    described, ports = (
        json.loads((tmp_path / "model.json").read_text()),
        {port.name: port for port in (*package.inputs, *package.outputs)},
    )

    def stored(tensor):
        return Format.from_json(tensor["npu_format"] or tensor)

    first = {name: port.start() for name, port in ports.items()} | {name: each[0] for name, each in samples.items()}
    with Driver(sdk.require(), described["simulator_id"]) as driver:
        graph = load_nbg(driver, (tmp_path / "model.nb").read_bytes(), described["inputs"], described["outputs"])
        inputs = [stored(each).encode(ports[each["name"]].real(first[each["name"]])) for each in described["inputs"]]
        results = driver.run(graph, inputs, [(each["shape"], each["dtype"]) for each in described["outputs"]])
    for each, codes in zip(described["outputs"], results):
        np.testing.assert_array_equal(stored(each).decode(codes), ports[each["name"]].real(expected[each["name"]][0]))


def test_an_export_does_not_overwrite_another_project(tmp_path):
    (tmp_path / "main.c").write_text("mine")
    with pytest.raises(tvm_vx.InputError, match="not an exported project"):
        tvm_vx.compile(DIGITS_MODEL, "imx8mp", tmp_path, output_format="cpp")


# Calls one kernel through TVM's C calling convention, since the wheels hold no runtime for the emulator to load.
KERNEL_CALLER = r"""
#include <dlfcn.h>
#include <tvm/ffi/c_api.h>
#include <cstdio>
#include <cstdlib>
extern "C" void TVMFFIErrorSetRaisedFromCStr(const char*, const char* text) { std::puts(text); }
extern "C" void TVMFFIErrorSetRaisedFromCStrParts(const char*, const char** parts, int32_t) { std::puts(parts[0]); }
int main(int, char** argv) {
  auto kernel = reinterpret_cast<TVMFFISafeCallType>(dlsym(dlopen(argv[1], RTLD_LAZY), argv[2]));
  alignas(64) static float data[2][64];
  int64_t shape[] = {2, 19}, strides[] = {19, 1};
  DLTensor tensors[2];
  TVMFFIAny args[2] = {}, result = {};
  for (int i = 0; i < 2; ++i) {
    tensors[i] = {data[i], {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, 0};
    args[i].type_index = kTVMFFIDLTensorPtr;
    args[i].v_ptr = &tensors[i];
  }
  if (!kernel || std::fread(data[0], 4, 38, stdin) != 38 || kernel(nullptr, args, 2, &result)) return 1;
  std::fwrite(data[1], 4, 38, stdout);
}
"""


def test_the_cpu_part_of_an_aarch64_build_runs_under_qemu(net, needs, tmp_path):
    import tvm_ffi

    needs("aarch64-linux-gnu-g++", "qemu-aarch64")
    path, x = saved(net, net.Tanh(net.Softmax(net.input(2, 19)))), net.weights(2, 19, scale=2)
    package = tvm_vx.compile(
        path, "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53", cross_compiler="aarch64-linux-gnu-g++"
    )
    (tmp_path / "twin.so").write_bytes(package.files["cpu/aarch64/twin/library.so"])
    (tmp_path / "caller.cc").write_text(KERNEL_CALLER)
    subprocess.run(
        ["aarch64-linux-gnu-g++", "-rdynamic", f"-I{tvm_ffi.__path__[0]}/include", "caller.cc", "-ldl"],
        cwd=tmp_path,
        check=True,
    )
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "a.out", "./twin.so", "__tvm_ffi_softmax_0"]
    printed = subprocess.run(command, cwd=tmp_path, input=x.tobytes(), capture_output=True, check=True).stdout
    assert (
        sqnr_db(
            np.tanh(np.exp(x) / np.exp(x).sum(1, keepdims=True)), np.frombuffer(printed, np.float32).reshape(x.shape)
        )
        > 100
    )


def test_without_a_cross_compiler_the_board_links(net):
    path, samples = saved(net, mixed_net(net)), net.samples(3)
    package = tvm_vx.compile(path, ARM, calibration=samples)
    objects = package.folder("cpu/aarch64/host")
    assert {(name[-2:], content[18]) for name, content in objects.items()} == {(".o", 183)}  # ELF's number for AArch64.
    assert tvm_vx.verify(path, package, samples).passed


@pytest.mark.sim
def test_the_generated_cpp_compiles_for_aarch64(digits_package, needs, tmp_path):
    needs("aarch64-linux-gnu-g++")
    for name, content in tvm_vx.Package.open(digits_package).folder("regions").items():
        (tmp_path / name).write_bytes(content)
    subprocess.run(
        ["aarch64-linux-gnu-g++", "-std=c++17", "-c", *sdk.require().compile_flags, "vx_region_0.cc"],
        cwd=tmp_path,
        check=True,
    )
    assert (tmp_path / "vx_region_0.o").read_bytes()[18] == 183


@pytest.mark.sim
@pytest.mark.long
def test_a_built_wheel_works_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [
            "cp",
            "-a",
            *(
                ROOT / name
                for name in ["LICENSE", "README.md", "pyproject.toml", "src", "codegen", "relay_passes", "target"]
            ),
            tmp_path,
        ],
        check=True,
    )
    subprocess.run([*pip, "install", "--no-deps", "--target", site := tmp_path / "site", tmp_path], check=True)
    assert {path.relative_to(site) for path in site.glob("tvm_vx/**/*.*") if "__pycache__" not in path.parts} == {
        path.relative_to(ROOT / "src")
        for folder in ("", "codegen", "relay_passes", "target")
        for path in (ROOT / "src/tvm_vx" / folder).rglob("*.*")
        if "__pycache__" not in path.parts
    }
    example = str(ROOT / "examples" / "compile_model.py")
    script = f"import runpy, tvm_vx; assert '/site/' in tvm_vx.__file__; runpy.run_path({example!r})"
    subprocess.run([sys.executable, "-c", script], cwd=site, env=os.environ | {"PYTHONPATH": str(site)}, check=True)


@pytest.mark.sim
@pytest.mark.parametrize("name", ["tune_model", "plugin", "streaming"])
@pytest.mark.long
def test_the_examples_run(name, tmp_path):
    result = subprocess.run(
        [sys.executable, ROOT / "examples" / f"{name}.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
