"""The forms that make quantized image models fast, each against onnxruntime on the simulator."""

import os

import numpy as np
import pytest

from scripts.common.trial import Trial
from tests.support import calls, saved
from tvm_vx.target.cost import rules

# Set CHIPS to try others.
CHIPS = os.environ.get("CHIPS", "imx8mp a733").split()
INPUT, RESULT = (np.float32(0.04), np.int8(-11)), (np.float32(0.05), np.int8(20))


@pytest.fixture
def small_is_large(monkeypatch):
    """The simulator would take seconds on tensors as large as those that the rules are for."""
    monkeypatch.setattr(rules, "_OUTPUTS_RESCALED_ON_THE_CHIP", 0)
    monkeypatch.setattr(rules, "_OUTPUTS_WORTH_A_RUN", 1)
    monkeypatch.setattr(rules, "_OUTPUTS_WORTH_WIDE_WEIGHTS", 1)


def image(net, *shape):
    return net.DequantizeLinear(net.input(1, *shape, dtype="int8"), *INPUT)


def convolved(net, x, scales, kernel, **attributes):
    scales = np.float32(scales)
    codes = net.random.integers(-127, 128, (len(scales), *kernel)).astype(np.int8)
    weights = net.DequantizeLinear(codes, scales, np.zeros(len(scales), np.int8), axis=0)
    bias = np.rint(net.weights(len(scales)) / (scales * INPUT[0])).astype(np.int32)
    return net.Conv(x, weights, net.DequantizeLinear(bias, scales * INPUT[0], axis=0), **attributes)


def within_a_step(net, y, target):
    trial = Trial(saved(net, net.QuantizeLinear(y, *RESULT)), net.samples(2), target)
    expected = trial.expected()
    for got in (trial.twin(), trial.simulated()):
        np.testing.assert_allclose(got, expected, atol=1.01 * RESULT[0], rtol=0)
    assert (trial.fallbacks, trial.products_on_shader, trial.uses_software) == ([], 0, False)
    return calls(trial)


ALIKE = [0.002, 0.0003, 0.004, 0.001, 0.0007, 0.003]
ONE_HUGE = [0.002, 0.0003, 0.9, 0.001, 0.0007, 0.003]
DEPTHWISE = {"kernel": (1, 3, 3), "group": 6, "pads": [1, 0, 1, 2]}
RESCALED = {
    "plain": (ALIKE, {"kernel": (6, 1, 1)}, 2),
    "strided": (ALIKE, {"kernel": (6, 3, 3), "strides": [2, 2]}, 2),
    "depthwise": (ALIKE, DEPTHWISE, 2),
    "plain with one huge scale": (ONE_HUGE, {"kernel": (6, 1, 1)}, 5),
    "depthwise with one huge scale": (ONE_HUGE, DEPTHWISE, 5),
    "strided depthwise with one huge scale": (ONE_HUGE, {**DEPTHWISE, "strides": [2, 2]}, 5),
}


@pytest.mark.sim
@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", RESCALED)
def test_a_large_layer_is_rescaled_by_a_convolution(net, small_is_large, name, target):
    scales, attributes, convolutions = RESCALED[name]
    made = within_a_step(net, convolved(net, image(net, 6, 10, 12), scales, **attributes), target)
    if target == "imx8mp":
        assert (made["Conv2d"], made["Multiply"]) == (convolutions, 0)


@pytest.mark.sim
@pytest.mark.parametrize("target", CHIPS)
def test_runs_of_channels_pass_from_layer_to_layer(net, small_is_large, target):
    """The first layer copies its channels, so that none of its roundings can differ."""
    copies = net.DequantizeLinear(np.eye(6, dtype=np.int8)[::-1, :, None, None], np.float32([1, 1, 2, 2, 1, 1]), axis=0)
    x = net.DequantizeLinear(net.QuantizeLinear(net.Conv(image(net, 6, 10, 12), copies), *INPUT), *INPUT)
    within_a_step(net, convolved(net, x, ONE_HUGE, **DEPTHWISE), target)


@pytest.mark.sim
@pytest.mark.parametrize("target", CHIPS)
def test_a_large_depthwise_layer_is_one_layer_for_each_channel(net, target):
    y = convolved(net, image(net, 9, 128, 128), ALIKE + ALIKE[:3], (1, 2, 1), group=9, pads=[1, 0, 0, 0])
    made = within_a_step(net, y, target)
    assert target != "imx8mp" or (made["Conv2d"], made["Multiply"]) == (9, 0)


@pytest.mark.sim
@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize(("scales", "is_wide"), [(ALIKE, True), ([*ALIKE[:5], 30.0], False)])
def test_a_widening_layer_takes_its_scales_into_int16_weights(net, small_is_large, scales, is_wide, target):
    y = convolved(net, image(net, 2, 10, 12), scales, (2, 3, 3), pads=[1] * 4)
    made = within_a_step(net, y, target)
    assert target != "imx8mp" or (made["Conv2d"] == 2) == is_wide


def test_the_direct_mapping_keeps_the_shader(net, small_is_large):
    y = net.QuantizeLinear(convolved(net, image(net, 6, 10, 12), ALIKE, (6, 1, 1)), *RESULT)
    made = calls(Trial(saved(net, y), {}, "imx8mp", {"opt_level": 0}))
    assert (made["Conv2d"], made["Multiply"]) == (1, 1)


@pytest.mark.sim
@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("shape", [(5, 7, 9), (5, 5, 5), (5, 1, 1), (3, 1, 20)])
def test_prelu_is_one_call(net, shape, target):
    slopes = np.int8([-90, 127, 0, 3, 40])[: shape[0], None, None]
    y = net.PRelu(image(net, *shape), net.DequantizeLinear(slopes, np.float32(0.011)))
    assert within_a_step(net, y, target) == {"Prelu": 1}


@pytest.mark.sim
@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("side", [10, 128])
def test_a_large_mean_does_not_become_a_layer_for_each_channel(net, side, target):
    y = net.QuantizeLinear(net.GlobalAveragePool(image(net, 6, side, side)), *INPUT)
    levels = np.int8([-120, -50, 0, 7, 60, 120])[:, None, None]
    trial = Trial(saved(net, y), {"x": net.samples(2)["x"] // 32 + levels}, target)
    np.testing.assert_allclose(trial.simulated(), trial.expected(), atol=1.01 * INPUT[0], rtol=0)
    assert len(trial.blocks) < 6
