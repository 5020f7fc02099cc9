"""A package on a board that has only the driver's libraries and NumPy, and what it says when something is wrong."""

import json
import os
import re
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tvm_vx
from scripts.common import c_projects
from scripts.common.onnx_graphs import Net
from tests.support import ROOT, mixed_net, saved
from tvm_vx.export import light_runtime
from tvm_vx.runtime.driver import openvx, sdk, toolchain

ARM = "imx8mp, llvm -mtriple=aarch64-linux-gnu"
GRAPH = "precompiled/vx_region_0.nb"


@pytest.fixture(scope="module")
def layer():
    net = Net()
    return saved(net, net.Relu(net.MatMul(net.input(1, 16), net.weights(16, 12)))), net.samples(4)


@pytest.fixture(scope="module")
def for_a_board(layer):
    return tvm_vx.compile(layer[0], ARM, calibration=layer[1])


@pytest.fixture
def board(tmp_path, monkeypatch):
    """The simulator's libraries with no TIM-VX and no headers, no compiler, and an empty cache."""
    simulator, lib = sdk.require(), tmp_path / "board" / "lib"
    lib.mkdir(parents=True)
    for library in simulator.lib.glob("*.so*"):
        if not re.match("libtim|libovxlib|libCLC", library.name):
            (lib / library.name).symlink_to(library)
    variables = simulator.environment("VIP8000NANOSI_PLUS_PID0X9F") | {"LD_LIBRARY_PATH": "", "VIVANTE_SDK_DIR": ""}
    variables |= {"TVM_VX_BOARD_SDK": str(lib.parent), "CXX": "false", "TVM_VX_CACHE": str(tmp_path / "cache")}
    for name, value in (variables | {"TVM_VX_SDK": str(simulator.root)}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.sim
def test_the_light_runtime_runs_a_package_with_numpy_alone(layer, for_a_board, vxc, request, tmp_path):
    expected = tvm_vx.run(for_a_board, layer[1], device="sim", driver_log="log")
    request.getfixturevalue("board")
    for_a_board.save("model.tar")
    np.savez("in.npz", **layer[1])
    assert vxc("runtime")[0] == 0
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert sum(each.file_size for each in zipfile.ZipFile(wheel).infolist()) < 1_000_000
    (site := tmp_path / "site").mkdir()
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (site / folder.name).symlink_to(folder)

    def light(*arguments):
        command = [sys.executable, "-S", "-m", "tvm_vx", *arguments]
        result = subprocess.run(command, env=os.environ | {"PYTHONPATH": f"{wheel}:{site}"}, capture_output=True)
        return result.returncode, (result.stdout + result.stderr).decode()

    assert light("run", "model.tar", "--device", "npu", "-i", "in.npz", "-o", "out.npz", "--print-time")[0] == 0
    np.testing.assert_array_equal(*np.load("out.npz").values(), *expected.values())
    code, report = light("selftest", "model.tar")
    lines = (
        r"OpenVX \d+\.\d+.*\nchip id: +0x9F\nresult: +PASS: identical.*\nmeasured: +[\d.]+ ms.*\nestimate: +[\d.]+ ms"
    )
    assert (code, bool(re.search(lines, report))) == (0, True), report
    assert not (tmp_path / "cache").exists()
    for command, sentence in ((["run", "model.tar"], "Use --device npu"), (["inspect", "model.tar"], "light runtime")):
        code, said = light(*command)
        assert (code, sentence in said) == (2, True), said


def test_the_light_runtime_has_no_union_that_python_3_9_would_evaluate(tmp_path):
    """Ruff checks its syntax and annotations, and not these."""
    with zipfile.ZipFile(light_runtime.write_wheel(tmp_path)) as wheel:
        sources = {name: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".py")}
    late = r"isinstance\([^()]*\|[^()]*\)|^[A-Z]\w+ = .* \| |zip\(.*strict=|pairwise"
    # A table needs rich, so no board prints one.
    assert {name for name, text in sources.items() if re.search(late, text, re.M)} <= {"tvm_vx/terminal.py"}


def _relabelled(package):
    graph = package.files[GRAPH]
    return replace(package, files={**package.files, GRAPH: graph[:4] + (0x10030).to_bytes(4, "little") + graph[8:]})


@pytest.mark.sim
@pytest.mark.parametrize(
    ("change", "chip", "sentence"),
    [
        (replace, "VIPNANOQI_PID0X88", "wrong chip: its id is 0x88"),
        (replace, None, "device node /dev/galcore is missing"),
        (_relabelled, "VIP8000NANOSI_PLUS_PID0X9F", "its version, 0x10030"),
        (
            lambda package: replace(package, files={k: v for k, v in package.files.items() if k != GRAPH}),
            "VIP8000NANOSI_PLUS_PID0X9F",
            "compiled with --precompile",
        ),
    ],
)
def test_each_problem_has_its_own_sentence(for_a_board, board, vxc, monkeypatch, change, chip, sentence):
    monkeypatch.setenv("VSIMULATOR_CONFIG", chip) if chip else monkeypatch.delenv("VSIMULATOR_CONFIG")
    change(for_a_board).save("model.tar")
    for command in (["selftest", "model.tar"], ["run", "model.tar", "--device", "npu"]):
        code, *said = vxc(*command)
        assert (code, sentence in "".join(said)) == (3, True), said


@pytest.mark.sim
def test_a_rejected_graph_is_built_from_source_where_that_is_possible(for_a_board, caplog):
    assert tvm_vx.selftest(_relabelled(for_a_board), device="sim").passed
    assert "built from its source" in caplog.text


@pytest.mark.parametrize("target", ["llvm", pytest.param("imx8mp", marks=pytest.mark.sim)])
def test_every_package_has_a_self_test_that_another_model_fails(net, target):
    y = mixed_net(net)
    samples, device = net.samples(4), "cpu" if target == "llvm" else "sim"
    package = tvm_vx.compile(saved(net, y), target, calibration=samples)
    assert not any(name.endswith(".nb") for name in package.files)
    assert tvm_vx.selftest(package, device=device).passed
    record = json.loads(package.files["self_test.json"])
    record["checks"][0]["values"].reverse()
    wrong = replace(package, files={**package.files, "self_test.json": json.dumps(record).encode()})
    assert tvm_vx.selftest(wrong, device=device).lines["result"].startswith("FAIL")


def test_a_package_from_before_self_tests_says_so():
    with pytest.raises(tvm_vx.InputError, match="has no self-test"):
        tvm_vx.selftest(ROOT / "tests" / "fixtures" / "digits-v1.tar.gz")


@pytest.mark.parametrize(
    ("machine", "suits"), [("armv7l", True), ("armv8l", True), ("aarch64", False), ("arm64", False)]
)
def test_code_for_32_bit_arm_is_used_under_each_of_its_names(machine, suits, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert toolchain.runs_here("arm-linux-gnueabihf") == suits


@pytest.mark.sim
def test_prelinked_regions_need_no_compiler_also_on_armv7l(layer, monkeypatch, tmp_path):
    simulator = sdk.require()
    package = tvm_vx.compile(
        layer[0], "imx8mp", calibration=layer[1], cross_compiler="c++", sysroot=simulator.root, precompile=False
    )
    package.manifest.builds[0] = replace(package.manifest.builds[0], triple="arm-linux-gnueabihf")
    monkeypatch.setattr("platform.machine", lambda: "armv7l")
    variables = {"TVM_VX_BOARD_SDK": str(simulator.root), "CXX": "false", "TVM_VX_CACHE": str(tmp_path)}
    for name, value in (simulator.environment(package.manifest.simulator_id) | variables).items():
        monkeypatch.setenv(name, value)
    assert tvm_vx.selftest(package).passed


OPENS_A_CONTEXT_FIRST = """
void* vxCreateContext(void);
__attribute__((constructor)) static void open_another(void) { if (getenv("ANOTHER_CONTEXT")) vxCreateContext(); }
"""


@pytest.mark.sim
def test_generated_cpp_fails_if_the_driver_was_started_without_its_flags(layer, needs, tmp_path):
    needs("cmake")
    package = tvm_vx.compile(layer[0], "imx8mp", tmp_path, output_format="cpp", calibration=layer[1])
    with (tmp_path / "main.c").open("a") as demo:
        demo.write(OPENS_A_CONTEXT_FIRST)
    main = c_projects.build(tmp_path, f"-DTIM_VX_ROOT={sdk.require().root}", optimized=False)
    # With no flag at all it fails too, after the driver has spent many seconds on a shader.
    for another, flags, is_lost in (
        ("", (), False),
        ("1", openvx.DRIVER_FLAGS, False),
        ("1", openvx.DRIVER_FLAGS[:2], True),
    ):
        variables = {"ANOTHER_CONTEXT": another, "VIV_VX_ENABLE_GRAPH_TRANSFORM": " ".join(flags)}
        result = c_projects.simulated(main, package, "--self-test", **variables)
        assert (result.returncode, "started without the flags" in result.stdout) == (3 * is_lost, is_lost), result


def test_python_and_cpp_set_the_same_driver_flags():
    header = (ROOT / "codegen" / "templates" / "region" / "vx_region.h").read_text()
    assert tuple(f"{flag}0" for flag in re.findall(r'"(-\w+:)"', header)) == openvx.DRIVER_FLAGS


def test_a_failed_download_of_the_sdk_names_the_other_way(vxc, monkeypatch, tmp_path):
    for name, value in {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path, "TVM_VX_CACHE": tmp_path / "cache"}.items():
        monkeypatch.setenv(name, str(value))
    code, _, said = vxc("sdk", "install")
    assert (code, "vxc sdk install --from WHEEL" in said) == (3, True)
