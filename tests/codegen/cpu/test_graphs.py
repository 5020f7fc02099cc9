"""Whole graphs on the CPU, whose tensors change layout and share memory."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvm_vx
from scripts.common.onnx_graphs import Net
from tests.support import on_cpu, saved
from tvm_vx.codegen.cpu.forms import for_cpu
from tvm_vx.codegen.cpu.layouts import laid_out
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.ir.analysis.lifetimes import ALIGNMENT, Life, places
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.target import Host


class QuantizedNet(Net):
    """Its convolutions have 8-bit operands. Scales are powers of two, so that every order of sums is exact."""

    def Conv(self, x, weights, **attributes):
        given = np.float32(1 / 32), np.uint8(100)
        x = self.DequantizeLinear(self.QuantizeLinear(x, *given), *given)
        weights = self.DequantizeLinear(np.int8(np.rint(weights * 128).clip(-127, 127)), np.float32(1 / 128))
        return self.node("Conv", x, weights, **attributes)


def _layer(net, x, shape, made):
    """One more step of a network with many channels and small planes, and its shape."""
    random, (batch, channels, height, width) = net.random, shape
    other, kind = int(random.choice([5, 16, 24, 32, 40])), random.integers(11)
    halved = (batch, channels, (height + 1) // 2, (width + 1) // 2)
    alike = [name for name, each in made if each == shape]
    if kind < 2:
        return net.Relu(net.Conv(x, net.weights(other, channels, 1, 1))), (batch, other, height, width)
    if kind == 2:
        return net.Conv(x, net.weights(other, channels, 3, 3), pads=[1] * 4), (batch, other, height, width)
    if kind < 5:
        strides = [kind - 2] * 2
        y = net.Conv(x, net.weights(channels, 1, 3, 3), pads=[1] * 4, group=channels, strides=strides)
        return net.HardSwish(y), shape if kind == 3 else halved
    if kind == 5:
        pool = random.choice(["MaxPool", "AveragePool"])
        return net.node(pool, x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]), halved
    if kind == 6:
        gate = net.Sigmoid(net.Conv(net.GlobalAveragePool(x), net.weights(channels, channels, 1, 1)))
        return net.Mul(x, gate), shape
    if kind == 7:
        return net.Add(x, net.Mul(random.choice(alike), net.weights(channels, 1, 1))), shape
    if kind == 8:
        return net.Concat(x, random.choice(alike), axis=1), (batch, 2 * channels, height, width)
    if kind == 9 and height < 8:
        scales, mode = np.float32([1, 1, 2, 2]), random.choice(["nearest", "linear"])
        return net.Resize(x, None, scales, mode=str(mode)), (batch, channels, 2 * height, 2 * width)
    return net.Softmax(x, axis=int(random.integers(1, 4))), shape


def wide_net(seed, quantized=False):
    net = (QuantizedNet if quantized else Net)(seed)
    shape = (int(net.random.integers(1, 3)), 16, *map(int, net.random.integers(3, 11, 2)))
    made = [(net.input(*shape), shape)]
    for _ in range(10):
        made.append(_layer(net, *made[-1], made))
    return net, [made[-1][0], made[int(net.random.integers(1, 10))][0]]


def test_the_networks_here_have_tensors_of_every_layout():
    graph = for_cpu(tvm_vx.load(saved(*wide_net(0, quantized=True))).graph)
    layouts = [group.layout(group.root) for group in laid_out(graph, machine_for(Host())).values()]
    assert {each.channels_last for each in layouts} == {bool(each.codes) for each in layouts} == {False, True}


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_layouts_and_chains_keep_the_results(seed, quantized):
    on_cpu(*wide_net(seed, quantized))


def test_a_frugal_interpreter_gives_onnxruntimes_results_in_less_memory():
    trial = on_cpu(*wide_net(1))
    graph = tvm_vx.load(trial.path).graph
    interpreter = Interpreter(graph, Kernels(), read_only=True, reuse_buffers=True)
    for got, expected in zip(interpreter.run({"x": trial.samples["x"][0]}), trial.expected(), strict=True):
        np.testing.assert_allclose(got, expected[0], atol=1e-4)
    kinds = interpreter, Interpreter(graph, Kernels(), read_only=True)
    fewer, usual = (len({each[node].ctypes.data for node in graph.nodes}) for each in kinds)
    assert fewer < usual


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4), st.integers(1, 900)), max_size=12))
def test_tensors_that_are_alive_together_never_overlap(drawn):
    lives = {at: Life(first, first + span, size) for at, (first, span, size) in enumerate(drawn)}
    offsets, size = places(lives)
    assert all(offsets[at] % ALIGNMENT == 0 and offsets[at] + life.size <= size for at, life in lives.items())
    for (a, one), (b, other) in itertools.combinations(lives.items(), 2):
        if one.first <= other.last and other.first <= one.last:
            assert offsets[a] + one.size <= offsets[b] or offsets[b] + other.size <= offsets[a]
