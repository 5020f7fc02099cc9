"""The NBGs that boards get: compiled for the real chip, and read by old loaders as they are meant."""

import json
import struct
import subprocess
from collections import Counter

import numpy as np
import pytest

import tvm_vx
from scripts.common import c_projects
from scripts.common.onnx_graphs import Net
from tests.support import ROOT, old_loaders, saved
from tvm_vx.export import nbg_versions, self_tests
from tvm_vx.runtime.driver import board, sdk
from tvm_vx.runtime.driver.process import Driver
from tvm_vx.runtime.driver.regions import Regions

pytestmark = pytest.mark.sim
BOARDS, SIMULATORS = "precompiled/vx_region_0.nb", "precompiled/vx_region_0.simulator.nb"


@pytest.fixture(scope="module")
def model():
    """Several commands for each engine, tensors in on-chip memory, and a constant that the TP engine copies."""
    net = Net()
    first = net.Relu(net.Conv(net.input(1, 3, 20, 20), net.weights(8, 3, 3, 3), pads=[1] * 4))
    second = net.Conv(net.Sigmoid(net.Conv(first, net.weights(8, 8, 1, 1))), net.weights(12, 8, 1, 1))
    joined = net.Mul(net.Pad(first, [0, 0, 0, 0, 0, 4, 0, 0]), net.Tanh(second))
    return saved(net, net.Softmax(net.Mul(joined, second), axis=1)), net.samples(2)


def compiled(model, chip, *output, **options):
    return tvm_vx.compile(model[0], chip, *output, calibration=model[1], precision="uint8", **options)


@pytest.fixture(scope="module")
def latest(model):
    return {chip: compiled(model, chip, nbg_version="0x10020") for chip in ("imx8mp", "a311d")}


@pytest.mark.parametrize("chip", ["imx8mp", "a311d"])
@pytest.mark.parametrize(
    ("version", "loader"), [*((0x1000F, name) for name in old_loaders.LOADERS), (0x10014, "6.4.11.2")]
)
def test_an_old_loader_hands_the_chip_the_work_that_was_meant(latest, chip, version, loader):
    made = latest[chip].files[BOARDS]
    meant = old_loaders.meant(made)
    assert min(Counter(kind for kind, *_ in meant)[kind] for kind in (1, 2, 3)) > 1
    assert old_loaders.READ_BLOCK in {source for *_, addresses in meant for _, source, _, _ in addresses}
    assert old_loaders.loaded(nbg_versions.in_version(made, version), old_loaders.LOADERS[loader]) == meant


def test_the_loaders_rules_notice_long_tp_commands(latest, monkeypatch):
    monkeypatch.setattr(nbg_versions, "_shorten_tp_commands", lambda _: None)
    made = latest["imx8mp"].files[BOARDS]
    loaded = old_loaders.loaded(nbg_versions.in_version(made, 0x1000F), old_loaders.LOADERS["6.4.8.7"])
    assert loaded != old_loaders.meant(made)


def test_the_header_has_only_what_khadas_own_file_has(latest):
    header = nbg_versions.in_version(latest["a311d"].files[BOARDS], 0x1000F)
    assert struct.unpack_from("<III", header, 92) == (0x3, 1, 1)
    assert not any(header[104:348])


@pytest.mark.parametrize("chip", ["a311d", "s905d3", "stm32mp25"])
def test_tensors_stay_in_sram_and_the_simulator_runs_a_stand_in(model, chip, tmp_path):
    package = compiled(model, chip, file := tmp_path / "model.nb", output_format="nbg")
    patches = old_loaders.records(old_loaders.sections(file.read_bytes(), 10)[9], 40 if chip == "stm32mp25" else 28)
    sources = Counter(patch[2] for patch in patches)
    assert sources[old_loaders.AXI_SRAM] + sources[old_loaders.VIP_SRAM] > 2 * sources[old_loaders.POOL]
    assert package.files[BOARDS] == file.read_bytes() != package.files[SIMULATORS]
    test = tvm_vx.selftest(file, device="sim")
    assert (test.passed, "stand-in" in test.lines["graph"]) == (True, True)
    (tmp_path / "model.nb.simulator").write_bytes(b"VPMN")
    with pytest.raises(tvm_vx.InputError, match="belongs to another export"):
        tvm_vx.selftest(file, device="sim")


def test_an_export_runs_the_simulator_once(model, monkeypatch, tmp_path):
    runs, run = [], Driver.run_in_slots
    monkeypatch.setattr(Driver, "run_in_slots", lambda *arguments: runs.append(1) or run(*arguments))
    monkeypatch.setattr("tvm_vx.export.self_tests.digest", lambda *_: str(np.random.default_rng().integers(2**62)))
    compiled(model, "s905d3", tmp_path, output_format="c")
    assert len(runs) == 1


def test_the_vendor_tools_variables_do_not_stop_the_simulator_from_computing(latest, model, monkeypatch):
    monkeypatch.setenv("VIV_VX_ENABLE_SAVE_NETWORK_BINARY", "1")
    monkeypatch.setenv("VIV_VX_COLLECT_PERF_TYPE", "1")
    assert tvm_vx.verify(model[0], latest["imx8mp"], model[1], device="sim", min_sqnr=12).passed


def test_a_board_is_not_given_an_nbg_that_a_release_compiled_for_the_simulator(monkeypatch):
    released = tvm_vx.Package.open(ROOT / "tests/fixtures/strided-precompiled-v1.tar.gz")
    assert tvm_vx.selftest(released, device="sim").passed
    # The simulator stands in for a board that has OpenVX and no headers.
    simulator = sdk.require()
    for name, value in simulator.environment(released.manifest.simulator_id).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(board, "is_simulated", lambda: False)
    regions = Regions(released, sdk.Sdk.without_headers(simulator.root), simulated=False)
    with pytest.raises(tvm_vx.SdkError, match=r"for the simulator and not for the chip\. Compile the model again"):
        regions.open_all()
    regions.close()


def test_a_released_nbg_and_its_description_still_test_themselves():
    file = ROOT / "tests/fixtures/strided-released.nb"
    assert json.loads(file.with_suffix(".json").read_text())["target"] == "v853"
    assert tvm_vx.selftest(file, device="sim").passed


# The real driver behind the two calls that differ where it was built for 40-bit addresses.
WIDE_SIZES = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>
typedef struct { uint32_t rank; void* sizes; char rest[40]; } parameters;
void* vxCreateTensor2(void* context, const parameters* wide, size_t size) {
  uint32_t sizes[6];
  parameters narrow = *wide;
  for (uint32_t i = 0; i < wide->rank; ++i) sizes[i] = ((uint64_t*)wide->sizes)[i];
  narrow.sizes = sizes;
  return ((void* (*)(void*, void*, size_t))dlsym(RTLD_NEXT, "vxCreateTensor2"))(context, &narrow, size);
}
int vxQueryTensor(void* tensor, int attribute, void* answer, size_t size) {
  int (*query)(void*, int, void*, size_t) = dlsym(RTLD_NEXT, "vxQueryTensor");
  if (attribute != 0x81501) return query(tensor, attribute, answer, size);
  return size < 8 ? -10 : query(tensor, attribute, memset(answer, 0, 8), 4);
}
"""


def test_a_driver_with_64_bit_tensor_sizes_gives_the_same_result(latest, model, monkeypatch, tmp_path):
    expected = tvm_vx.run(latest["imx8mp"], model[1], device="sim")
    (tmp_path / "wide.c").write_text(WIDE_SIZES)
    linking = [f"-L{sdk.require().lib}", "-Wl,--no-as-needed", "-lOpenVX"]
    subprocess.run(["cc", "-shared", "-fPIC", "wide.c", "-o", "wide.so", *linking], cwd=tmp_path, check=True)
    monkeypatch.setattr(sdk.Sdk, "openvx", tmp_path / "wide.so")
    np.testing.assert_equal(tvm_vx.run(latest["imx8mp"], model[1], device="sim"), expected)


def test_booleans_cross_the_ports_of_a_version_that_lacks_them(net, needs, tmp_path):
    needs("cmake")
    x, mask = net.input(1, 4, name="x"), net.input(1, 4, name="mask", dtype="bool")
    chosen = net.Where(mask, net.MatMul(x, 2 * np.eye(4, dtype="float32")), np.float32([-3] * 4))
    path = saved(net, net.Greater(chosen, np.float32([0])))
    samples = {"x": np.float32([[[1, -1, 1, -1]], [[-1, 1, 1, 1]]]), "mask": np.bool_([[[1, 1, 0, 0]], [[1, 1, 1, 0]]])}
    package = tvm_vx.compile(path, "imx8mp", tmp_path / "c", output_format="c", calibration=samples)
    assert not package.manifest.fallbacks
    ports = old_loaders.sections(package.files[BOARDS], 2)
    assert max(port[7] for side in ports for port in old_loaders.records(side, 116)) <= 12
    main = c_projects.build(tmp_path / "c", optimized=False)
    for outputs in (c_projects.outputs_of(main, package, samples), tvm_vx.run(package, samples, device="sim")):
        np.testing.assert_array_equal(*outputs.values(), samples["mask"] & (samples["x"] > 0))


def test_an_export_fails_if_the_simulator_is_far_from_the_twin(model, monkeypatch):
    compiled(model, "imx8mp", precompile=True)
    simulated = self_tests._simulated
    monkeypatch.setattr(self_tests, "_simulated", lambda *given: [each[::-1] for each in simulated(*given)])
    with pytest.raises(tvm_vx.SdkError, match="far from the twin's"):
        compiled(model, "imx8mp", precompile=True)
