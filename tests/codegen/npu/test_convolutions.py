import itertools

import numpy as np
import pytest

import tvm_vx
from scripts.common.trial import Trial
from tests.support import calibrated, calls, check_simulated, on_cpu, on_npu, saved
from tests.support.per_channel import per_channel_conv
from tvm_vx.export.stored_graphs import npu_graphs
from tvm_vx.formats import Format
from tvm_vx.relay_passes import convert_filter


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.sim)])
def test_uint8_grouped_convolution_is_exact(net, device):
    corners = np.uint8([[1, 0, 1], [0, 1, 0], [1, 0, 1]])
    grid, kernels = (np.float32(1), np.uint8(0)), np.stack([corners, 1 - corners])[:, None]
    x, weights = net.DequantizeLinear(net.input(1, 2, 3, 3, dtype="uint8"), *grid), net.DequantizeLinear(kernels, *grid)
    y = net.QuantizeLinear(net.Conv(x, weights, group=2, pads=[1] * 4), *grid)
    rows = np.repeat(np.arange(1, 7, dtype=np.uint8), 3).reshape(1, 2, 3, 3)
    result = tvm_vx.run(tvm_vx.compile(saved(net, y), "imx8mp"), {"x": rows}, device=device)[y]
    assert result.dtype == np.uint8
    assert result.ravel().tolist() == [3, 5, 3, 6, 10, 6, 5, 7, 5, 9, 13, 9, 15, 20, 15, 11, 17, 11]


CONVOLUTIONS = {
    "groups": ((1, 4, 6, 5), (6, 2, 3, 3), {"group": 2, "pads": [0, 1, 2, 1]}),
    "groups in a batch": ((2, 4, 6, 5), (6, 2, 3, 3), {"group": 2, "pads": [0, 1, 2, 1]}),
    "960 channels": ((1, 960, 4, 3), (960, 1, 3, 2), {"group": 960}),
    "multiplier 8": ((1, 3, 6, 5), (24, 1, 3, 2), {"group": 3, "strides": [2, 2]}),
    "dilated": ((1, 3, 9, 11), (4, 3, 2, 3), {"dilations": [3, 2], "pads": [1, 0, 0, 2]}),
    "1-D": ((2, 3, 17), (5, 3, 4), {"strides": [3], "pads": [2, 1]}),
    "same lower": ((1, 3, 7, 6), (4, 3, 2, 4), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    "over the kernel limit": ((1, 2, 22, 20), (3, 2, 17, 18), {"pads": [2, 0, 1, 1]}),
    "large depthwise": ((1, 3, 4, 40), (3, 1, 2, 31), {"group": 3, "strides": [1, 2]}),
    "long stride": ((1, 1, 200), (6, 1, 64), {"strides": [32]}),
}
TRANSPOSED = {
    "plain": ((1, 3, 4, 5), (3, 2, 4, 3), {"strides": [2, 2], "pads": [1, 0, 2, 1]}),
    "groups": ((1, 4, 4, 5), (4, 3, 3, 2), {"group": 2, "strides": [2, 3]}),
    "depthwise": ((2, 3, 4, 5), (3, 1, 3, 2), {"group": 3, "strides": [2, 2]}),
    "dilation": ((1, 3, 4, 5), (3, 2, 3, 2), {"dilations": [2, 3], "strides": [2, 1], "pads": [1, 0, 0, 1]}),
    "output padding": ((1, 3, 4, 5), (3, 2, 3, 2), {"strides": [3, 2], "output_padding": [2, 1]}),
    "output shape": ((1, 3, 4, 5), (3, 2, 3, 3), {"strides": [2, 2], "output_shape": [8, 10]}),
    "same": ((1, 3, 4, 5), (3, 2, 3, 4), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    "1-D": ((1, 3, 7), (3, 2, 5), {"strides": [2], "pads": [1, 2]}),
}
ALL = [("Conv", name) for name in CONVOLUTIONS] + [("ConvTranspose", name) for name in TRANSPOSED]


def biased_layer(net, op, name):
    shape, kernel, attrs = (CONVOLUTIONS if op == "Conv" else TRANSPOSED)[name]
    outputs = kernel[0] if op == "Conv" else kernel[1] * attrs.get("group", 1)
    return net.Relu(net.node(op, net.input(*shape), net.weights(*kernel), net.weights(outputs, scale=0.3), **attrs))


@pytest.mark.parametrize(("op", "name"), ALL)
def test_on_the_cpu(net, op, name):
    on_cpu(net, biased_layer(net, op, name))


@pytest.mark.sim
@pytest.mark.parametrize(("precision", "floor"), [("uint8", 28), ("int16", 55)])
@pytest.mark.parametrize(("op", "name"), ALL)
def test_on_the_nn_engine(net, op, name, precision, floor):
    trial = on_npu(net, biased_layer(net, op, name), floor, precision=precision)
    assert precision != "uint8" or calls(trial)["Relu"] == 0


@pytest.mark.parametrize(("name", "multiplier"), [("960 channels", 1), ("multiplier 8", 8)])
def test_depthwise_takes_the_multiplier_form(net, name, multiplier):
    (graph,) = calibrated(net, biased_layer(net, "Conv", name)).lowered.npu_graphs.values()
    assert [(call.call, call.parameters["multiplier"]) for call in graph.operations] == [("Conv2d", multiplier)]


@pytest.mark.sim
@pytest.mark.parametrize("form", ["native", "pool", "space_to_depth"])
def test_every_form_of_a_stride(net, form):
    y = net.Conv(net.input(1, 3, 29, 28), net.weights(4, 3, 3, 4), strides=[2, 2], pads=[1, 2, 0, 1])
    made = calls(check_simulated(calibrated(net, y, choices={"stride": form}), floor=30))
    assert (made["Pool2d"], made["Transpose"]) == (form == "pool", form == "space_to_depth")


@pytest.mark.sim
@pytest.mark.parametrize("form", ["native", "subpixel"])
def test_every_form_of_a_transposed_convolution(net, form):
    trial = check_simulated(
        calibrated(net, biased_layer(net, "ConvTranspose", "plain"), choices={"deconv": form}), floor=30
    )
    assert calls(trial)["DeConv2d"] == (form == "native")


def test_the_size_of_a_transposed_convolution(net):
    y = net.ConvTranspose(net.input(1, 1, 4, 4), net.weights(1, 1, 3, 3), strides=[2, 2], pads=[0, 2, 0, 2])
    assert on_cpu(net, y).twin()[0].shape[-2:] == (9, 5)


@pytest.mark.sim
def test_two_nodes_share_one_weight_and_bias(net):
    weights, bias = net.Identity(net.weights(3, 3, 2, 2)), net.Identity(net.weights(3))
    first = net.Mul(net.Conv(net.input(1, 3, 6, 5), weights, bias), np.float32([[[0.5]], [[2]], [[-1]]]))
    outputs = [first, net.Conv(first, weights, bias)]
    on_cpu(net, outputs)
    on_npu(net, outputs)


def test_batch_norm_folds_into_the_convolution(net):
    y = net.Conv(net.input(1, 3, 6, 5), net.weights(4, 3, 3, 2))
    y = net.BatchNormalization(y, *(np.abs(net.weights(4)) + 0.3 for _ in range(4)))
    on_cpu(net, y)
    assert calls(calibrated(net, y)) == {"Conv2d": 1}


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
def test_filter_layouts_follow_from_their_letters(dtype):
    layouts, sizes = ["KCHW", "KHWC", "CKHW", "CHWK", "HWCK", "HWKC"], {"K": 2, "C": 3, "H": 4, "W": 5}
    for source, destination in itertools.product(layouts, repeat=2):
        values = np.arange(120).astype(dtype).reshape([sizes[letter] for letter in source])
        per_channel = Format.of("int8", [0.5, 0.25], 0, source.index("K"))
        moved, moved_format = convert_filter(values, source, destination, per_channel)
        np.testing.assert_array_equal(moved, np.einsum(f"{source}->{destination}", values), strict=True)
        assert moved_format == Format.of("int8", [0.5, 0.25], 0, destination.index("K"))


@pytest.mark.sim
@pytest.mark.parametrize("outputs", [3, 1100])
def test_per_channel_convolution_compiles_and_keeps_its_scales(net, outputs):
    y, scales = per_channel_conv(net, outputs)
    path, samples = saved(net, y), net.samples(2)
    trial = Trial(path, samples, "imx8mp")
    (weights,) = (node.args[1] for node in trial.planned.graph.nodes if node.op == "conv2d")
    assert Format.from_json(weights.format.to_json()).scales == tuple(scales.tolist())
    package = tvm_vx.compile(path, "imx8mp")
    assert tvm_vx.verify(path, package, samples, device="sim").outputs[0].largest_error <= 0.0401
    assert tvm_vx.inspect(package).products_on_shader == 0
    assert max(len(text) for name, text in package.files.items() if name.endswith(".cc")) < 4000
    assert len(npu_graphs(package)) == 1


@pytest.mark.sim
@pytest.mark.parametrize("target", ["imx8mp", "stm32mp25"])
def test_a_pruned_channel_does_not_swamp_the_others(net, target):
    scales, grid = np.float32([0.002, 1e-9, 0.0005, 0.003, 0.001]), (np.float32(0.04), np.int8(-11))
    codes = net.random.integers(-127, 128, (5, 3, 2, 1)).astype(np.int8)
    weights = net.DequantizeLinear(codes, scales, np.zeros(5, np.int8), axis=0)
    x = net.DequantizeLinear(net.input(1, 3, 4, 3, dtype="int8"), *grid)
    y = net.QuantizeLinear(net.Conv(x, weights, np.float32([0.1, 0.9, -0.2, 0, 0.3])), *grid)
    trial = Trial(saved(net, y), net.samples(2), target)
    np.testing.assert_allclose(trial.simulated(), trial.expected(), atol=0.0401)


def test_a_stride_as_long_as_a_spectrogram_hop(net):
    on_cpu(net, net.Conv(net.input(1, 2, 700), net.weights(3, 2, 100), strides=[64], pads=[30, 11]))
