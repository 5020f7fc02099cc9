"""The driver merges axes, and some of its kernels go wrong where a merged one passes 65,535."""

import numpy as np
import pytest

import tvm_vx
from scripts.common.trial import Trial, worst_db
from tests.support import calibrated, on_npu, saved

WIDE_PLANES, MANY_ROWS = (1, 3, 256, 260), (1, 96, 26, 28)
CASES = {
    "gather of columns": (MANY_ROWS, lambda net, x: net.Gather(x, [27, 0, 5], axis=3)),
    "gather of planes": (WIDE_PLANES, lambda net, x: net.Gather(x, [2, 0], axis=1)),
    "pad of one column": (MANY_ROWS, lambda net, x: net.Pad(x, [1, 0], 0.5, [3])),
    "channels to the end": (WIDE_PLANES, lambda net, x: net.Transpose(x, perm=[0, 2, 3, 1])),
    "softmax over channels": (WIDE_PLANES, lambda net, x: net.Softmax(x, axis=1)),
    "mean over channels": ((1, 4, 180, 180), lambda net, x: net.ReduceMean(x, [1])),
    "maximum of planes": (WIDE_PLANES, lambda net, x: net.GlobalMaxPool(x)),
    "one long axis": ((2, 70_000), lambda net, x: net.Mul(x, net.input(2, 1))),
}


@pytest.mark.sim
@pytest.mark.parametrize(
    ("target", "precision"), [("imx8mp", "uint8"), pytest.param("a733", "fp32", marks=pytest.mark.long)]
)
@pytest.mark.parametrize("name", CASES)
def test_it_stays_on_the_npu_and_is_right(net, name, target, precision):
    shape, make = CASES[name]
    on_npu(net, make(net, net.input(*shape)), floor=22, samples=net.samples(10), target=target, precision=precision)


@pytest.mark.sim
def test_a_long_sum_keeps_the_accuracy_of_fp16(net):
    on_npu(net, net.ReduceSum(net.input(1, 300, 8), [1]), floor=60, precision="fp16")


@pytest.mark.sim
@pytest.mark.parametrize("name", ["mean over channels", "one long axis"])
def test_rows_are_counted_in_bytes(net, name):
    y = CASES[name][1](net, net.input(2, 2, 40_000))
    on_npu(net, y, floor=60, samples=net.samples(10), precision="int16")


def test_a_window_on_rows_of_too_many_bytes_falls_back(net):
    y = net.Conv(net.input(1, 1, 40_000), net.weights(2, 1, 3))
    assert calibrated(net, y).fallbacks == []
    assert "65,535 bytes" in calibrated(net, y, precision="int16").fallbacks[0].reason


@pytest.mark.sim
def test_a_long_softmax_keeps_its_tiny_values(net):
    on_npu(net, net.Softmax(net.input(1, 15_000)), floor=50, precision="int16")


def test_a_softmax_that_a_stream_processor_gets_wrong_falls_back(net):
    (fallback,) = calibrated(net, net.Softmax(net.input(1, 8192)), target="a733").fallbacks
    assert "more than 8,191" in fallback.reason


def test_a_product_that_the_shader_gets_wrong_falls_back(net):
    y = net.MatMul(net.input(1, 70_000), np.full((70_000, 2), 0.01, np.float32))
    assert "65,535 products" in calibrated(net, y, precision="fp16").fallbacks[0].reason


@pytest.mark.sim
def test_a_long_sum_with_a_real_result_keeps_its_digits(net, tmp_path):
    path = saved(net, net.MatMul(net.input(2, 20_000), net.weights(20_000, 2), name="long"))
    samples, plan = net.samples(2), tmp_path / "plan.toml"
    tvm_vx.compile(path, "a311d", calibration=samples, precision="int16", save_quantization=plan)
    plan.write_text(plan.read_text().replace('dense" = {precision = "int16"', 'dense" = {precision = "fp32"', 1))
    trial = Trial(path, samples, "a311d", {"quantization": plan})
    assert worst_db(trial.expected(), trial.simulated()) > 55
