"""Models that the driver, or a format inside one node's calls, once got wrong with no error."""

import numpy as np
import pytest

from scripts.common.trial import Trial, worst_db
from tests.support import ENOUGH, calibrated, calls, saved
from tvm_vx.ir import ops
from tvm_vx.quantization.plan import LayerPlan, Plan, TensorPlan, names

pytestmark = pytest.mark.sim


def check(trial, floor):
    assert trial.fallbacks == []
    assert worst_db(trial.expected(), trial.simulated()) >= floor
    assert not trial.uses_software


def scaled_samples(net, scale, count=ENOUGH):
    return {name: values * np.float32(scale) for name, values in net.samples(count).items()}


def planned(net, output, scale, target, layers, results):
    """The input and the layers have one precision, and every computed tensor has another."""

    def plan(graph):
        wide, narrow = (TensorPlan(each, -5 * scale, 5 * scale) for each in (results, layers))
        tensors = {name: narrow if node.is_a(ops.Input) else wide for node, name in names(graph).items()}
        return Plan(
            tensors, {name: LayerPlan(narrow) for node, name in names(graph).items() if node.is_a(ops.Weighted)}
        )

    return Trial(saved(net, output), scaled_samples(net, scale, 2), target, planned_by=plan)


def test_a_long_convolution_from_uint8_to_int16(net):
    y = net.Conv(net.input(1, 1, 8200, 1), net.weights(1, 1, 3, 1))
    check(calibrated(net, y, target="s905d3", precision="int16"), 30)


@pytest.mark.parametrize(("target", "results"), [("s905d3", "int16"), ("a311d", "uint8")])
def test_a_kernel_of_two_taps_stays_on_the_nn_engine(net, target, results):
    trial = planned(net, net.Conv(net.input(1, 4, 9), net.weights(4, 4, 2, scale=0.3)), 1, target, "uint8", results)
    check(trial, 30)
    assert trial.products_on_shader == 0


@pytest.mark.parametrize(("target", "precision", "rows"), [("imx8mp", "fp16", 7), ("a311d", "uint8", 8300)])
def test_a_causal_depthwise_layer_on_the_shader_is_right_in_its_first_rows(net, target, precision, rows):
    y = net.Conv(net.input(1, 2, rows, 3), net.weights(2, 1, 3, 1), group=2, pads=[2, 0, 0, 0])
    trial = calibrated(net, y, net.samples(6), target, precision=precision)
    (expected,), (got,) = trial.expected(), trial.simulated()
    assert worst_db([expected[..., :2, :]], [got[..., :2, :]]) > 22


def test_a_layer_on_values_past_any_range_stays_in_fp32(net):
    y = net.Conv(net.input(1, 2, 6, 6), net.weights(2, 2, 1, 1))
    check(calibrated(net, y, scaled_samples(net, 1e32), precision="int16"), 50)


def test_a_relu_of_one_value_into_much_finer_int16_steps(net):
    x = net.input(1, 1)
    trial = calibrated(
        net, [net.Relu(x), net.Neg(x)], {"x": np.float32([[[0.01]], [[0.02]], [[0.03]], [[-9]]])}, precision="int16"
    )
    np.testing.assert_allclose(trial.simulated()[0].ravel(), [0.01, 0.02], atol=0.003)


def test_fp16_does_not_flush_the_epsilon_of_a_norm(net):
    y = net.LayerNormalization(net.input(4, 5), net.weights(5), net.weights(5))
    trial = Trial(
        saved(net, y), {"x": np.zeros((1, 4, 5), np.float32)}, "imx8mp", {"precision": "fp16", "opt_level": 0}
    )
    assert worst_db(trial.expected(), trial.twin()) > 50


def test_an_average_of_codes_past_fp16(net):
    y = net.AveragePool(net.input(2, 2, 4), kernel_shape=[2], strides=[2], pads=[0, 1], count_include_pad=1)
    check(calibrated(net, y, scaled_samples(net, 1e5)), 30)


def test_the_twin_rounds_a_split_kernel_as_a_chip_without_fp16_sums_does(net):
    y = net.Conv(net.input(1, 8, 40), net.weights(2, 8, 33))
    trial = calibrated(net, y, target="a311d", precision="int16")
    assert worst_db(trial.twin(), trial.simulated()) >= worst_db(trial.expected(), trial.twin()) + 3


def test_a_layer_on_a_single_value_stays_out_of_software(net):
    check(planned(net, net.Conv(net.input(1, 1, 1), net.weights(14, 1, 1)), 1, "imx8mp", "uint8", "int16"), 30)


@pytest.mark.parametrize("precision", ["int16", "fp16"])
def test_an_average_counts_padding_that_is_only_above_and_below(net, precision):
    y = net.AveragePool(net.input(1, 3, 7, 5), kernel_shape=[3, 1], pads=[1, 0, 1, 0], count_include_pad=1)
    check(calibrated(net, y, precision=precision), 50)


def test_a_sum_of_large_and_small_int16_images(net):
    x = net.input(2, 4, 2, 3)
    check(calibrated(net, net.Add(net.Mul(x, np.float32(2**15)), net.Neg(x)), precision="int16"), 50)


def test_values_past_any_planned_range_stay_in_fp32(net):
    x = net.input(4, 8)
    check(calibrated(net, net.Mul(x, x), scaled_samples(net, 1e15), precision="int16"), 50)


def test_a_softmax_keeps_the_fine_steps_of_large_int16_logits(net):
    y, samples = net.Softmax(net.input(4, 8)), net.samples(ENOUGH)
    trial = calibrated(net, y, {name: values + 100 for name, values in samples.items()}, precision="int16")
    check(trial, 45)


def test_a_tall_column_of_too_many_bytes_falls_back(net):
    y = net.Conv(net.input(1, 1, 33_000, 1), net.weights(1, 1, 3, 1))
    assert "65,535 bytes" in planned(net, y, 1, "t527", "int16", "int16").fallbacks[0].reason


def test_a_strided_scaling_of_one_plane_stays_out_of_software(net):
    y = net.Conv(net.input(1, 1, 6, 6), np.ones((2, 1, 1, 1), np.float32), strides=[1, 2])
    check(planned(net, y, 1, "imx8mp", "uint8", "int16"), 30)


@pytest.mark.parametrize(
    ("target", "layers", "results", "scale", "floor"),
    [
        ("imx8mp", "uint8", "fp32", 1e6, 30),
        ("imx8mp", "int16", "fp32", 1e-6, 60),
        ("s905d3", "int16", "int16", 1e6, 60),
        ("s905d3", "int16", "int16", 1e-6, 60),
        ("a311d", "int16", "fp32", 1e-7, 55),
        ("a311d", "int16", "uint8", 1, 30),
        ("s905d3", "int16", "int16", 1e10, 60),
    ],
)
def test_a_convolution_keeps_what_its_format_holds(net, target, layers, results, scale, floor):
    y = net.Conv(net.input(1, 3, 5, 5), net.weights(4, 3, 3, 3), net.weights(4, scale=0.3 * scale))
    check(planned(net, y, scale, target, layers, results), floor)


def test_an_operand_that_is_repeated_and_then_added(net):
    product = net.Mul(net.input(1, 2, 6, 8), net.input(1, 2, 6, 8))
    check(calibrated(net, net.Sub(net.Mul(product, product), product)), 25)


def test_a_layers_result_added_to_itself(net):
    y = net.MatMul(net.input(2, 4), net.weights(4, 2))
    check(calibrated(net, net.Add(y, y), target="a733", opt_level=1), 25)


def test_a_split_kernel_on_a_single_column(net):
    y = net.Conv(net.input(1, 3, 4, 1), net.weights(2, 3, 20, 1), pads=[10, 0, 9, 0])
    check(calibrated(net, y, target="a733", precision="int16"), 50)


def test_one_result_as_two_outputs(net):
    y = net.Conv(net.input(1, 4, 1, 1), net.weights(3, 4, 1, 1))
    check(calibrated(net, [y, net.Reshape(y, [3])], target="a733", precision="int16"), 50)


def test_a_square_alone_needs_no_copy(net):
    x = net.Tanh(net.input(1, 2, 6, 8))
    assert "Linear" not in calls(calibrated(net, net.Mul(x, x)))


@pytest.mark.parametrize(("target", "kind", "shape"), [("imx8mp", "Add", (4,)), ("a733", "Mul", (4, 3, 4))])
def test_a_constant_that_does_not_follow_a_convolutions_channels(net, target, kind, shape):
    y = net.Conv(net.input(1, 4, 3, 4), net.weights(4, 4, 1, 1))
    check(calibrated(net, net.node(kind, y, net.weights(*shape, scale=1)), target=target), 25)


def test_a_function_of_a_grouped_convolution(net):
    y = net.Tanh(net.Conv(net.input(1, 6, 7, 4), net.weights(4, 3, 1, 1), group=2))
    check(calibrated(net, y, target="a733"), 25)


@pytest.mark.parametrize(
    ("kind", "precision", "scale", "floor"),
    [
        ("Relu", "int16", 0.01, 60),
        ("HardSwish", "int16", 1e6, 60),
        ("Tanh", "uint8", 1e-6, 30),
        ("Softplus", "uint8", 100, 30),
    ],
)
def test_a_function_of_codes_at_any_scale(net, kind, precision, scale, floor):
    check(planned(net, net.node(kind, net.input(4, 64)), scale, "imx8mp", precision, precision), floor)


def test_a_clip_keeps_its_corners_in_int16(net):
    check(planned(net, net.Clip(net.input(4, 64), -1.3, 1.7), 1, "imx8mp", "int16", "int16"), 75)


@pytest.mark.parametrize("sizes", [(1, 1), (5, 4)])
def test_fp16_sums_of_a_grouped_convolution_are_converted_whole(net, sizes):
    grouped = net.Conv(net.input(1, 4, *sizes), net.weights(2, 2, 3, 1, scale=0.3), group=2, pads=[0, 0, 2, 0])
    trial = planned(net, net.Conv(grouped, net.weights(2, 2, 1, 1, scale=0.5)), 1, "a733", "uint8", "fp16")
    check(trial, worst_db(trial.expected(), trial.twin()) - 1)
