"""What keeps a calibrated package small."""

import numpy as np
import pytest

import tvm_vx
from tests.support import saved
from tvm_vx.package import archive as packages
from tvm_vx.quantization.plan import WIDE_LEVELS
from tvm_vx.quantization.search import noises
from tvm_vx.quantization.stored.reading import parse_plan


@pytest.mark.parametrize("target", ["imx8mp", "imx8mp, llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a55"])
def test_a_calibrated_package_holds_each_weight_once(net, target):
    y = net.Relu(net.Conv(net.input(1, 96, 4, 4), net.weights(256, 96, 3, 3)))
    path = saved(net, net.MatMul(net.Flatten(y), net.weights(1024, 600, scale=0.03)))
    samples = net.samples(8)
    package = tvm_vx.compile(path, target, calibration=samples, precision="uint8", precompile=False)
    assert len(package.to_bytes()) < 0.4 * path.stat().st_size
    assert "cpu/codes.weights" not in package.files
    assert tvm_vx.verify(path, tvm_vx.Package.from_bytes(package.to_bytes()), samples).passed


@pytest.mark.parametrize("target", ["imx8mp", "llvm"])
def test_an_embedding_table_stays_in_8_bits(net, target):
    codes, picks = net.random.integers(0, 256, (9000, 64)).astype(np.uint8), net.input(1, 5, dtype="int32")
    path = saved(net, net.Gather(net.DequantizeLinear(codes, np.float32(0.5), np.uint8(9)), picks))
    package, rows = tvm_vx.compile(path, target), np.int32([[0, 8999, 17, 17, 4000]])
    assert len(package.to_bytes()) < 1.3 * codes.size
    with tvm_vx.Runner(package) as runner:
        (result,) = runner.run({picks: rows}).values()
    np.testing.assert_array_equal(result, (codes[rows] - 9.0) / 2)


def test_int16_weights_on_fewer_steps_are_compressed_and_keep_the_target(net, tmp_path, monkeypatch):
    monkeypatch.setattr(packages, "_LARGEST_PLAIN_BYTES", 1 << 16)
    monkeypatch.setattr(noises, "_WEIGHTS_OF_A_LARGE_MODEL", 0)
    path, samples = saved(net, net.MatMul(net.input(1, 600), net.weights(600, 500))), net.samples(32)
    options = {"calibration": samples, "min_sqnr": 45, "calibration_method": "minmax"}
    package = tvm_vx.compile(path, "imx8mp", tmp_path / "m.tar", save_quantization=tmp_path / "plan.toml", **options)
    (layer,) = parse_plan((tmp_path / "plan.toml").read_text()).plan.layers.values()
    assert (layer.input.precision, layer.levels in WIDE_LEVELS) == ("int16", True)
    assert (tmp_path / "m.tar").stat().st_size < 0.48 * path.stat().st_size
    assert tvm_vx.verify(path, tmp_path / "m.tar", samples, min_sqnr=45).passed
    again = tvm_vx.compile(path, "imx8mp", quantization=tmp_path / "plan.toml")
    assert all(again.files[name] == content for name, content in package.files.items() if name.endswith(".weights"))
    content = (tmp_path / "m.tar").read_bytes()
    for damaged in (content[: len(content) // 2], content[:200] + bytes(50) + content[250:]):
        (tmp_path / "m.tar").write_bytes(damaged)
        with pytest.raises(tvm_vx.InputError, match="damaged"):
            tvm_vx.Package.open(tmp_path / "m.tar")


def test_fewer_steps_are_not_taken_where_they_cost_more_than_the_formula_says(net, monkeypatch):
    monkeypatch.setattr(noises, "_WEIGHTS_OF_A_LARGE_MODEL", 0)
    monkeypatch.setattr(noises, "NOISE_LEFT", 1e4)
    path, samples = saved(net, net.MatMul(net.input(1, 400), net.weights(400, 300))), net.samples(32)
    package = tvm_vx.compile(path, "imx8mp", calibration=samples, min_sqnr=55, calibration_method="minmax")
    assert tvm_vx.verify(path, package, samples, min_sqnr=55).passed
