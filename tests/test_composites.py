"""LayerNorm, GELU and recurrent cells give the source's values when they go through the passes whole."""

import functools

import pytest
from onnx_graphs import Net
from support import calibrated, calls, check_simulated, on_cpu, saved
from trial import Trial, worst_db

from tvm_vx import relay_passes as passes
from tvm_vx.ir.ops import OPERATORS, Composite

COMPOSITES = {name for name, kind in OPERATORS.items() if issubclass(kind, Composite)}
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
    assert {node.op for node in trial.quantized.nodes} & COMPOSITES == keep
    assert worst_db(trial.expected(), trial.twin() if target == "llvm" else trial.simulated()) >= 45


@pytest.mark.sim
@pytest.mark.parametrize(("target", "precision", "floor"), [("imx8mp", "uint8", 25), ("a733", "int16", 40)])
def test_on_the_simulator(net, target, precision, floor):
    trial = calibrated(net, every_composite(net), target=target, precision=precision, **WHOLE)
    assert {node.op for node in trial.quantized.nodes} >= COMPOSITES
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
