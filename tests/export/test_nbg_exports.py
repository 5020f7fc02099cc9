"""The NBG's versions."""

import json
import struct
import zlib

import numpy as np
import pytest

import tvm_vx
from scripts.common.onnx_graphs import Net
from tests.support import saved
from tvm_vx.export import nbg_versions
from tvm_vx.target import chips

pytestmark = pytest.mark.sim
# From board makers' public files: the sections, and the bytes of an operation and of a patch.
PUBLIC_LAYOUTS = {0x1000F: (17, 24, 28), 0x10014: (18, 28, 40), 0x1001E: (27, 32, 40), 0x10020: (34, 32, 40)}


@pytest.fixture(scope="module")
def layers():
    """Work for all three engines, with buffers in on-chip memory."""
    net = Net()
    first = net.Relu(net.Conv(net.input(1, 3, 20, 20), net.weights(8, 3, 3, 3)))
    second = net.Conv(net.Sigmoid(net.Conv(first, net.weights(8, 8, 3, 3))), net.weights(4, 8, 1, 1))
    return saved(net, net.Mul(second, net.Sigmoid(second))), net.samples(2)


def graph_of(package):
    return package.files["precompiled/vx_region_0.nb"]


@pytest.mark.parametrize("chip", ["imx8mp", "v853"])
def test_each_version_has_the_public_layout_and_the_same_results(layers, chip):
    path, samples = layers
    plain = tvm_vx.compile(path, chip, calibration=samples, precision="uint8")
    expected = tvm_vx.run(plain, samples, device="sim")
    latest = tvm_vx.compile(path, chip, calibration=samples, precision="uint8", nbg_version="0x10020")
    for version, (count, operation_bytes, patch_bytes) in PUBLIC_LAYOUTS.items():
        binary = nbg_versions.in_version(graph_of(latest), version)
        table = np.frombuffer(binary, "<u4", 2 * count, 376).reshape(-1, 2)
        operations = np.frombuffer(binary, "<u4", table[3, 1] // 4, table[3, 0]).reshape(-1, operation_bytes // 4)
        assert struct.unpack_from("<I", binary, 4) == (version,)
        assert (table[0, 0], len(operations)) == (376 + 8 * count, *struct.unpack_from("<I", binary, 80))
        assert (operations[:, 4] + operations[:, 5]).max() * patch_bytes == table[9, 1]
        checksum = zlib.crc32(binary[:108] + bytes(4) + binary[112:]) if version >= 0x1001E else 0
        assert struct.unpack_from("<I", binary, 108) == (checksum,)
        # With no sources in it, the package can only run by its NBG.
        got = tvm_vx.run(tvm_vx.Package(latest.manifest, {"precompiled/vx_region_0.nb": binary}), samples, device="sim")
        np.testing.assert_array_equal(*got.values(), *expected.values())


def test_an_nbg_for_viplite_keeps_offsets_in_bytes_as_public_files_do(layers, tmp_path):
    path, samples = layers
    options = {"calibration": samples, "precision": "uint8", "output_format": "nbg"}
    found = {}
    for version in (None, 0x10020):
        tvm_vx.compile(path, "v853", output := tmp_path / f"{version}.nb", nbg_version=version, **options)
        sections = nbg_versions.sections_of(output.read_bytes())
        patches = np.frombuffer(sections["patches"], "<u4").reshape(-1, 10)
        operations = np.frombuffer(sections["operations"], "<u4").reshape(-1, 8 if version else 7)
        commands = np.frombuffer(sections["nn"], "<u4").reshape(-1, 48)
        found[version] = [
            (commands[index, patch[1] // 4] & (1 << 26) - 1, patch[4])
            for _, index, _, _, first, count in operations[operations[:, 0] == 2, :6]
            for patch in patches[first : first + count]
            if patch[2] == 8 and patch[5]
        ]
    assert any(offset for _, offset in found[0x10020])
    assert found[None] == [(offset, 0) for _, offset in found[0x10020]]
    assert json.loads((tmp_path / "None.json").read_text())["nbg_version"] == "0x10014"
    assert tvm_vx.selftest(tmp_path / "None.nb", device="sim").passed


def test_every_chip_has_a_version_that_can_be_written():
    assert {chip.nbg_version for chip in chips().values()} <= set(PUBLIC_LAYOUTS)


def test_a_graph_that_a_version_cannot_hold_is_refused_at_compile_time(layers, tmp_path):
    path, options = layers[0], {"calibration": layers[1], "precision": "uint8"}
    with pytest.raises(tvm_vx.UnsupportedError, match=r"(?s)The layer '\w+'.*0x10014 cannot hold work for the.*--nbg"):
        tvm_vx.compile(path, "a733", tmp_path / "x.nb", output_format="nbg", nbg_version="10014", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "sentence"),
    [
        (["--nbg-version", "0x10015"], "The choices are: 0x1000F"),
        (["--nbg-version", "new"], "'new' cannot be written"),
        (["--board-api", "viplite"], "goes with --output-format c"),
        (["-f", "cpp", "--precompile"], "holds no NBG"),
        (["-f", "c", "--no-precompile"], "leaves the NBG out"),
        (["-f", "tflite", "--target", "llvm"], "is for an NPU"),
        (["--delegate", "vx"], "goes with --output-format tflite"),
        (["-f", "tflite", "--delegate", "teflon", "--precompile"], "loads no NBG"),
        (["-f", "tflite", "--delegate", "teflon", "--target", "a733"], "and not a733"),
        (["-f", "tflite", "--dump-code", "cpp"], "holds no cpp code"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(vxc, layers, flags, sentence):
    code, _, said = vxc("compile", layers[0], "--target", "imx8mp", *flags)
    assert (code, sentence in said) == (2, True), said
