"""Calibration's own ways to run a graph, forwards and backwards."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_vx
from scripts.common.onnx_graphs import Net
from scripts.common.trial import worst_db
from scripts.fuzz.operator_cases import CASES, case_files
from tests.support import saved
from tvm_vx import stages
from tvm_vx.quantization.evaluation.gradients import Backpropagation
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.verification.sources.runtimes import source_runtime

SIDES, SMALL = st.integers(7, 40), st.integers(1, 3)


def interpreter_of(path):
    return Interpreter(stages.prepare(stages.import_model(path, "imx8mp", tvm_vx.Options())).graph, Kernels())


def check_against_the_source(path, sample):
    expected = [np.float64(each) for each in source_runtime(path).run(sample).values()]
    assert worst_db(expected, [np.float64(each) for each in interpreter_of(path).run(sample)]) >= 60


def test_every_operator_case_agrees_with_onnxruntime(tmp_path):
    for op in CASES:
        ((path, samples),) = case_files(op, tmp_path)
        check_against_the_source(path, {name: each[0] for name, each in samples.items()})


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 9), SIDES, SIDES),
    groups=st.sampled_from([1, 1, 2, 5]),
    outputs=st.integers(1, 11),
    window=st.tuples(*[st.tuples(SMALL, SMALL)] * 3),
    pads=st.lists(st.integers(0, 3), min_size=4, max_size=4),
)
def test_one_kernel_serves_every_convolution(shape, groups, outputs, window, pads):
    net, (batch, channels, *plane), (kernel, strides, dilations) = Net(), shape, window
    x, weights = net.input(batch, groups * channels, *plane), net.weights(groups * outputs, channels, *kernel)
    y = net.Conv(x, weights, net.weights(len(weights)), group=groups, strides=strides, dilations=dilations, pads=pads)
    check_against_the_source(saved(net, y), {"x": net.samples(1)["x"][0]})


def lstm(net, x):
    weights = net.weights(1, 20, 36, scale=0.2), net.weights(1, 20, 5, scale=0.4)
    return net.LSTM(net.Reshape(x, [4, 1, 36]), *weights, hidden_size=5)


SMOOTH = {
    "strided": lambda net, x: net.Conv(x, net.weights(6, 2, 3, 3), group=2, strides=[2, 2], pads=[1, 0, 1, 1]),
    "transposed": lambda net, x: net.ConvTranspose(x, net.weights(4, 3, 3, 3), strides=[2, 2], pads=[1, 1, 0, 0]),
    "pools": lambda net, x: net.AveragePool(net.MaxPool(x, kernel_shape=[2, 2]), kernel_shape=[3, 3], pads=[1] * 4),
    "resize": lambda net, x: net.Resize(x, None, np.float32([1, 1, 2, 1.5]), mode="linear"),
    "attention": lambda net, x: net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2]))), x),
    "norm": lambda net, x: net.Gelu(net.LayerNormalization(x, net.weights(6), net.weights(6))),
    "gate": lambda net, x: net.Mul(x, net.Sigmoid(net.ReduceMean(x, [2, 3]))),
    "moves": lambda net, x: net.Concat(net.Gather(x, [3, 0, 0], axis=1), net.Slice(x, [1], [3], [1]), axis=1),
    "lstm": lstm,
}


@pytest.mark.parametrize("kind", SMOOTH)
def test_a_gradient_predicts_what_a_small_change_does_in_onnxruntime(net, kind):
    path = saved(net, SMOOTH[kind](net, net.input(1, 4, 6, 6)))
    x, values = net.samples(1)["x"][0], interpreter_of(path)
    weights, backwards = net.weights(*values.run({"x": x})[0].shape), Backpropagation(values, net.random)
    backwards.add(values.graph.outputs[0], weights)
    gradient = dict(backwards.gradients())[values.graph.inputs[0]]
    step = 1e-3 * np.sign(gradient) * net.random.uniform(0, 1, x.shape).astype(np.float32)
    (before,), (after,) = (source_runtime(path).run({"x": each}).values() for each in (x - step, x + step))
    assert np.sum(weights * (after - before)) == pytest.approx(2 * np.sum(gradient * step), rel=0.02)
