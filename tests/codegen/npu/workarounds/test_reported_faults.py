"""The rules for faults that others saw on silicon: each avoids the reported calls, and is right on the simulator."""

import numpy as np
import pytest

import tvm_vx
from scripts.common.trial import Trial, worst_db
from tvm_vx.export import outputs

pytestmark = pytest.mark.sim


def calls_of(net, output, chip, tmp_path, scale=1, precision="int16", floor=45):
    samples = {name: scale * each for name, each in net.samples(1).items()}
    trial = Trial(
        net.save(output, tmp_path / "m.onnx"), samples, chip, {"precision": precision, "calibration": samples}
    )
    assert worst_db(trial.expected(), trial.simulated()) > floor
    (graph,) = trial.lowered.npu_graphs.values()
    return [each for each in graph.operations if each.call != "Reshape"]


@pytest.mark.parametrize(("length", "between"), [(8000, []), (8200, ["Maximum"])])
def test_a_long_convolution_is_kept_apart_from_its_sum(net, tmp_path, length, between):
    x, other = (net.input(1, 2, 1, length) for _ in range(2))
    calls = calls_of(net, net.Add(net.Conv(x, net.weights(2, 2, 1, 3), pads=[0, 1, 0, 1]), other), "a733", tmp_path)
    assert [each.call for each in calls] == ["Conv2d", *between, "Add"]


def test_a_long_sine_activation_has_four_axes_and_its_sum_no_reduction(net, tmp_path):
    x, gains = net.input(1, 2, 8209), np.float32([[0.5], [1.5]])
    wave = net.Sin(net.Mul(x, gains))
    calls = calls_of(net, net.ReduceSum(net.Add(x, net.Mul(wave, wave)), [2]), "a733", tmp_path, floor=40)
    assert {len(each.outputs[0].shape) for each in calls if each.call in ("Sin", "Multiply")} == {4}
    assert "ReduceSum" not in [each.call for each in calls]


@pytest.mark.parametrize("op", ["Sin", "Cos"])
@pytest.mark.parametrize(("chip", "unwinds"), [("a733", True), ("imx8mp", False)])
def test_a_large_angle_loses_its_whole_turns(net, tmp_path, op, chip, unwinds):
    calls = calls_of(net, net.node(op, net.input(4, 64)), chip, tmp_path, scale=30, precision="fp32", floor=55)
    assert ("Round" in [each.call for each in calls]) == unwinds


@pytest.mark.parametrize("op", ["Erf", "Gelu", "Softmax"])
def test_the_t527_takes_these_in_floating_point(net, tmp_path, op):
    calls = calls_of(net, net.node(op, net.input(4, 64)), "t527", tmp_path)
    assert {each.inputs[0].dtype for each in calls if each.call in ("Erf", "Gelu", "Softmax")} in (
        {"float16"},
        {"float32"},
    )


def test_int8_outputs_leave_the_a311d_as_uint8(net, tmp_path):
    x, grid = net.input(4, 16), (np.float32(0.05), np.int8(3))
    calls = calls_of(
        net, [net.QuantizeLinear(y, *grid) for y in (net.Tanh(x), net.Neg(x))], "a311d", tmp_path, floor=25
    )
    assert "int8" not in {tensor.dtype for each in calls for tensor in each.outputs}


def test_a_large_nbg_for_the_t527_gets_a_warning(net, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(outputs, "_LARGEST_SAFE_NBG_MB", 0)
    path = net.save(net.Neg(net.input(4, 16)), tmp_path / "m.onnx")
    for chip in ("imx8mp", "t527"):
        tvm_vx.compile(path, chip, precompile=True)
        assert ("reported to fail" in caplog.text) == (chip == "t527")
