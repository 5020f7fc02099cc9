"""What calibration does to a graph so that 8 bits hold more: balancing, groups, and learned rounding."""

import numpy as np
import pytest

import tvm_vx
from scripts.common.trial import Trial, worst_db
from tests.support import calibrated, calls, check_simulated, saved
from tvm_vx.formats import sqnr_db
from tvm_vx.quantization.plan import LayerPlan, Plan, TensorPlan, names
from tvm_vx.quantization.stored.reading import parse_plan
from tvm_vx.quantization.stored.writing import plan_text

LOUDNESS = np.float32([30, 1, 0.1, 1, 0.1, 30, 0.1, 1])[:, None, None, None]


def residual_net(net):
    """The loudness of a channel is undone by the layers that read it, and passes through a sum."""
    x = net.input(1, 4, 12, 12)
    first = net.Relu(net.Conv(x, net.weights(8, 4, 3, 3) * LOUDNESS, pads=[1] * 4))
    second = net.Conv(x, net.weights(8, 4, 1, 1) * LOUDNESS)
    return net.Conv(net.Relu(net.Add(first, second)), net.weights(6, 8, 1, 1) / LOUDNESS.reshape(1, 8, 1, 1))


def swish_net(net):
    def swish(x):
        return net.Mul(x, net.Sigmoid(x))

    wide = swish(net.Conv(net.input(1, 3, 48, 48), net.weights(8, 3, 3, 3) * LOUDNESS, pads=[1] * 4))
    deep = swish(net.Conv(wide, net.weights(8, 1, 3, 3) / LOUDNESS, pads=[1] * 4, group=8))
    return net.Conv(net.Mul(deep, net.weights(1, 8, 1, 1) + np.float32(2)), net.weights(6, 8, 1, 1))


def decibels(trial):
    return worst_db(trial.expected(), trial.twin())


@pytest.mark.parametrize(("make", "step"), [(residual_net, "Balance"), (swish_net, "GroupChannels")])
def test_unlike_channels_get_their_bits(net, make, step):
    outputs, samples = make(net), net.samples(8)
    without = calibrated(net, outputs, samples, disabled_pass=["Equalize", "Balance", "GroupChannels"])
    trial = calibrated(net, outputs, samples, disabled_pass=["Equalize", *{"Balance", "GroupChannels"} - {step}])
    assert decibels(trial) >= max(decibels(without) + 6, 25)


@pytest.mark.parametrize("make", [residual_net, swish_net])
def test_a_saved_plan_gives_the_same_package(net, make, tmp_path):
    path, plan = saved(net, make(net)), tmp_path / "plan.toml"
    first = tvm_vx.compile(path, "imx8mp", calibration=net.samples(8), precision="uint8", save_quantization=plan)
    assert "[channel_" in plan.read_text()
    assert plan_text(parse_plan(plan.read_text()).plan) == plan.read_text()
    assert tvm_vx.compile(path, "imx8mp", quantization=plan).folder("regions") == first.folder("regions")


@pytest.mark.sim
@pytest.mark.parametrize("target", ["imx8mp", "a733"])
def test_groups_on_the_simulator(net, target):
    trial = calibrated(net, swish_net(net), net.samples(8), target)
    assert trial.planned.plan.arrangement.groups
    check_simulated(trial)


def test_learned_rounding_cancels_on_correlated_inputs_that_it_has_not_seen(net):
    weights, mixing = net.weights(16, 64), net.weights(4, 64)
    inputs = (net.random.normal(0, 1, (64, 1, 4)) @ mixing).astype(np.float32)
    trial = calibrated(net, net.MatMul(net.input(1, 64), weights.T), {"x": inputs[:32]})
    (learned,) = (node.args[1] for node in trial.quantized.graph.nodes if node.op == "dense")
    exact, nearest = inputs[32:] @ weights.T, inputs[32:] @ learned.format.round(weights).T
    assert sqnr_db(exact, inputs[32:] @ learned.value.T) >= sqnr_db(exact, nearest) + 6


def test_a_plan_cannot_round_a_divisor_to_zero(net):
    def in_int16(graph):
        return Plan({name: TensorPlan("int16", -3e6, 3e6) for name in names(graph).values()})

    path, values = saved(net, net.Softsign(net.input(1, 4))), np.float32([[[0, 2e6, -1e6, 5]]])
    trial = Trial(path, {"x": values}, "imx8mp", planned_by=in_int16)
    assert np.isfinite(trial.twin()).all()
    assert "round the divisor" in trial.planned.notes[0]


@pytest.mark.sim
def test_a_clamp_inside_its_format_is_folded_into_the_layer(net):
    def wide(graph):
        tensor, named = TensorPlan("uint8", -20, 20), names(graph)
        layers = {name: LayerPlan(tensor) for node, name in named.items() if node.op == "conv2d"}
        return Plan(dict.fromkeys(named.values(), tensor), layers)

    clamped = net.Clip(net.Conv(net.input(1, 4, 8, 8), net.weights(8, 4, 1, 1) * 2), 0.0, 6.0)
    path = saved(net, net.Conv(clamped, net.weights(4, 8, 1, 1)))
    trial = Trial(path, {"x": net.samples(2)["x"] * 3}, "imx8mp", planned_by=wide)
    assert calls(check_simulated(trial)) == {"Conv2d": 2, "Relu": 1}
    assert {block.engine for block in trial.blocks} == {"NN"}


@pytest.mark.sim
@pytest.mark.parametrize(("width", "stride", "taps"), [(1, 1, 1), (2, 2, 2)])
def test_taps_that_meet_only_padding_are_dropped(net, width, stride, taps):
    y = net.Conv(net.input(1, 16, width), net.weights(8, 16, 3), pads=[1, 1], strides=[stride])
    trial = check_simulated(calibrated(net, y))
    (graph,) = trial.lowered.npu_graphs.values()
    assert [call.inputs[1].size for call in graph.operations if call.call == "Conv2d"] == [8 * 16 * taps]
