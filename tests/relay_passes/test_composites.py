"""LayerNorm, GELU and recurrent cells give the source's values when they go through the passes whole."""

import functools

import numpy as np
import pytest

from scripts.common.onnx_graphs import Net
from scripts.common.trial import Trial, worst_db
from tests.support import calibrated, calls, check_simulated, on_cpu, saved
from tvm_vx import relay_passes as passes
from tvm_vx.ir.ops import OPERATORS, Composite

COMPOSITES = {name for name, kind in OPERATORS.items() if issubclass(kind, Composite)} - {"attention"}
WHOLE = {"disabled_pass": ["Decompose"]}


def every_composite(net):
    x = net.input(2, 2, 6)

    def layer(op, gates, *more, **attributes):
        weights = (net.weights(1, gates * 5, width, scale=0.5) for width in (6, 5))
        return net.node(op, x, *weights, net.weights(1, gates * 10, scale=0.3), *more, hidden_size=5, **attributes)

    return [
        net.Gelu(x),
        net.Gelu(x, approximate="tanh"),
        net.LayerNormalization(x, net.weights(6), net.weights(6)),
        net.RMSNormalization(x, net.weights(2, 6), axis=1),
        *layer("LSTM", 4, outputs=3),
        layer("LSTM", 4, None, None, None, net.weights(1, 15, scale=0.5), clip=1.5),
        layer("GRU", 3),
        layer("GRU", 3, linear_before_reset=1),
    ]


@pytest.fixture
def net():
    return Net(opset=23)


def test_on_the_twin(net):
    trial = on_cpu(net, every_composite(net), **WHOLE)
    assert {node.op for node in trial.lowered.partitioned.whole.nodes} >= COMPOSITES


@pytest.mark.parametrize(
    ("keep", "target"),
    [({"gelu", "lstm_cell"}, "llvm"), pytest.param({"layer_norm", "gru_cell"}, "imx8mp", marks=pytest.mark.sim)],
)
def test_decompose_keeps_what_it_is_told_to(net, monkeypatch, keep, target):
    monkeypatch.setattr(passes, "Decompose", functools.partial(passes.Decompose, keep))
    trial = Trial(saved(net, every_composite(net)), net.samples(2), target)
    assert {node.op for node in trial.quantized.graph.nodes} & COMPOSITES == keep
    assert worst_db(trial.expected(), trial.twin() if target == "llvm" else trial.simulated()) >= 45


@pytest.mark.sim
@pytest.mark.parametrize(("target", "precision", "floor"), [("imx8mp", "uint8", 25), ("a733", "int16", 40)])
def test_on_the_simulator(net, target, precision, floor):
    trial = calibrated(net, every_composite(net), target=target, precision=precision, **WHOLE)
    assert {node.op for node in trial.quantized.graph.nodes} >= COMPOSITES
    assert worst_db(trial.expected(), trial.twin()) >= floor
    assert worst_db(trial.expected(), trial.simulated()) >= floor
    assert (trial.fallbacks, trial.uses_software) == ([], False)


def exact_gelu(net, x):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)


def tanh_gelu(net, x):
    inner = net.Mul(net.Add(x, net.Mul(net.Pow(x, 3.0), 0.044715)), 0.7978845608)
    return net.Mul(net.Mul(x, 0.5), net.Add(net.Tanh(inner), 1.0))


def spelled_norm(net, x):
    centred = net.Sub(x, net.ReduceMean(x, [-1]))
    spread = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), [-1]), 1e-5))
    return net.Add(net.Mul(net.Div(centred, spread), net.weights(24)), net.weights(24))


@pytest.mark.sim
@pytest.mark.parametrize("target", ["imx8mp", "a733"])
@pytest.mark.parametrize(
    ("make", "call"),
    [
        (exact_gelu, "Gelu"),
        (tanh_gelu, "Gelu"),
        (lambda net, x: net.Gelu(x), "Gelu"),
        (spelled_norm, "LayerNormalization"),
    ],
)
def test_one_call_however_it_was_exported(net, make, call, target):
    x = net.input(1, 10, 24)
    trial = calibrated(net, make(net, x), target=target)
    assert set(calls(check_simulated(trial, floor=30))) - {"Reshape"} == {call}


def test_a_function_that_is_nearly_gelu_stays_as_it_is(net):
    x = net.input(1, 24)
    trial = calibrated(net, net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 1.42)), 1.0)), 0.5))
    assert "Gelu" not in calls(trial)


def encoder_layer(net, mask):
    """Of 16 tokens and 2 heads, after a norm whose gain makes two channels 40 times as loud."""
    gain = np.float32([40, 1, 1, 1] + [1] * 19 + [40])
    x = net.LayerNormalization(net.input(1, 16, 24), gain, net.weights(24, scale=0.1))

    def heads(*order):
        sums = net.Add(net.MatMul(x, net.weights(24, 24) / gain[:, None]), net.weights(24, scale=0.1))
        return net.Transpose(net.Reshape(sums, [1, 16, 2, 12]), perm=order)

    scores = net.Div(net.MatMul(heads(0, 2, 1, 3), heads(0, 2, 3, 1)), 12**0.5)
    if mask == "causal":
        scores = net.Where(np.tri(16, dtype=bool), scores, np.float32(-np.inf))
    elif mask == "padding":
        scores = net.Add(scores, net.Mul(net.Sub(1.0, net.input(1, 1, 1, 16, name="mask")), -3.4e38))
    seen = net.Transpose(net.MatMul(net.Softmax(scores), heads(0, 2, 1, 3)), perm=[0, 2, 1, 3])
    return net.MatMul(net.Reshape(seen, [1, 16, 24]), net.weights(24, 24))


@pytest.mark.sim
@pytest.mark.parametrize("target", ["imx8mp", "a733"])
@pytest.mark.parametrize("mask", [None, "causal", "padding"])
def test_attention_in_8_bits_with_outliers(net, mask, target):
    y, samples = encoder_layer(net, mask), net.samples(8)
    if mask == "padding":
        samples["mask"] = np.float32(np.arange(16) < np.arange(9, 17).reshape(8, 1, 1, 1, 1))
    trial = calibrated(net, y, samples, target)
    assert (trial.fallbacks, len(trial.lowered.npu_graphs)) == ([], 1)
    assert worst_db(trial.expected(), trial.simulated()) >= 25
    assert (calls(trial)["Conv2d"], calls(trial)["Matmul"]) == (2, 2)


def test_an_embedding_table_is_stored_in_8_bits(net):
    table = net.weights(2048, 32) * np.exp(net.weights(2048, 1, scale=1))
    y = net.MatMul(net.Gather(table, net.input(8, dtype="int64")), net.weights(32, 4))
    trial = calibrated(net, y, {"x": net.random.integers(0, 2048, (8, 8))}, precision="int16")
    assert [node.format.dtype for node in trial.quantized.graph.nodes if node.size == table.size] == ["uint8"]
    assert worst_db(trial.expected(), trial.twin()) >= 38


@pytest.mark.sim
@pytest.mark.parametrize(("target", "precision"), [("a733", "uint8"), ("a733", "int16"), ("t527", "uint8")])
def test_attention_runs_on_the_nn_engine_of_the_chips_that_can(net, target, precision):
    trial = calibrated(net, encoder_layer(net, "causal"), net.samples(8), target, precision=precision)
    check_simulated(trial, floor=25 if precision == "uint8" else 45)
