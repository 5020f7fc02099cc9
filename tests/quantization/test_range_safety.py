"""Models compiled with no calibration data, on numbers that fp16 does not hold."""

import math

import numpy as np
import onnxruntime
import pytest

import tvm_vx
from scripts.common.onnx_graphs import Net
from scripts.common.trial import Trial
from tests.support import saved
from tvm_vx.formats import FP16, decibels
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, parameter
from tvm_vx.ir.graph import Graph
from tvm_vx.notes import explained
from tvm_vx.quantization.statistics.bounds import UNBOUNDED, bounds_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LOWEST = float(np.finfo(np.float32).min)
SHAPE = (1, 6, 32)


def variance_db(expected, got):
    expected = expected.astype(np.float64)
    return decibels(float(expected.var()), float(np.mean((expected - got) ** 2)))


def dense(net, x, scale=1.0):
    return net.MatMul(x, net.weights(32, 8, scale=0.2 * scale))


def layer_norm(net, x):
    return net.LayerNormalization(x, net.weights(32), net.weights(32))


def rms_norm(net, x):
    return net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), [2]), 1e-12)))


def masked(fill):
    def make(net, x):
        padding = net.Cast(net.Greater(net.input(*SHAPE), 0.5), to=1)
        return net.Softmax(net.Add(x, net.Mul(padding, fill)))

    return make


def rounded(net, x, scale, zero_point=128):
    zero_point = zero_point if isinstance(zero_point, np.generic) else np.uint8(zero_point)
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero_point), scale, zero_point)


def quantized_dense(input_scale, weight_scale, bias=0.0):
    def make(net, x):
        weights = net.DequantizeLinear(net.random.integers(-127, 128, (32, 8)).astype(np.int8), weight_scale)
        return net.Add(net.MatMul(rounded(net, x, input_scale), weights), np.full(8, bias, np.float32))

    return make


def shared_offset(net, x):
    """One constant meets a quantized tensor first, and then a real one."""
    offsets = net.Identity(net.weights(32) + 1013)
    coarse = rounded(net, net.Add(rounded(net, net.input(*SHAPE), 4.0), offsets), 8.0, 0)
    return net.Add(net.Mul(coarse, 1e-6), net.Add(x, offsets))


# The model, and the scale and the offset of its first input.
LAYERS = {
    "scaled audio": (lambda net, x: dense(net, net.Div(x, 32768.0)), 4000, 0),
    "faint input": (dense, 1e-6, 0),
    "loud input": (dense, 1e6, 0),
    "large offset": (lambda net, x: dense(net, net.Sub(x, 1013.0)), 0.05, 1013),
    "tiny weights": (lambda net, x: dense(net, net.Clip(x, -1.0, 1.0), 1e-7), 1, 0),
    "huge weights": (lambda net, x: dense(net, net.Clip(x, -1.0, 1.0), 1e7), 1, 0),
    "quantized faint layer": (quantized_dense(3e-8, 1e-3), 1e-6, 0),
    "quantized loud layer": (quantized_dense(3e4, 1.0), 1e6, 0),
    "quantized layer with an offset": (quantized_dense(0.03, 1e-4, 1013), 1, 0),
}
FUNCTIONS = {
    "norm of silent rows": (lambda net, x: layer_norm(net, net.Mul(x, np.float32([[1], [0]] * 3))), 1, 0),
    "norm of loud rows": (layer_norm, 1e6, 0),
    "faint rms norm": (rms_norm, 1e-6, 0),
    "log with a floor": (lambda net, x: net.Log(net.Max(x, 1e-10)), 1, 0),
    "wide softmax": (lambda net, x: net.Softmax(net.Tile(x, [1, 1, 300])), 0.3, 0),
    "flat softmax": (lambda net, x: net.Softmax(x), 1e-4, 0),
    "mask of -1e9": (masked(-1e9), 1, 0),
    "mask of the lowest float": (masked(LOWEST), 1, 0),
    "exp": (lambda net, x: net.Exp(x), 1, 30),
    "tiny sigmoid": (lambda net, x: net.Sigmoid(x), 0.3, -11),
    "faint tanh": (lambda net, x: net.Clip(x, -1.0, 1.0), 1e-7, 0),
    "faint swish": (lambda net, x: net.Mul(x, net.Sigmoid(x)), 1e-6, 0),
    "loud softplus": (lambda net, x: net.Softplus(x), 100, 0),
    "root near an offset": (lambda net, x: net.Sqrt(x), 0.05, 1013),
    "ratio near an offset": (lambda net, x: net.Div(x, net.Add(net.Mul(net.input(*SHAPE), 0.05), 1013.0)), 0.05, 1013),
    "shared constant": (shared_offset, 0.01, -1013),
}
RUNS = [
    pytest.param("imx8mp", Trial.twin, id="twin"),
    pytest.param("a733", Trial.simulated, id="a733", marks=pytest.mark.sim),
]


@pytest.mark.parametrize(
    ("target", "run", "cases"),
    [
        pytest.param("imx8mp", Trial.twin, LAYERS | FUNCTIONS, id="twin"),
        pytest.param("imx8mp", Trial.simulated, LAYERS, id="imx8mp", marks=pytest.mark.sim),
        pytest.param("a733", Trial.simulated, FUNCTIONS, id="a733", marks=pytest.mark.sim),
    ],
)
def test_numbers_of_any_size_are_right_on_the_npu(net, target, run, cases):
    """The cases share one model, and each chip takes a part: a family of shader kernels takes seconds to compile."""
    inputs = [net.input(*SHAPE) for _ in cases]
    outputs = [make(net, x) for (make, _, _), x in zip(cases.values(), inputs)]
    samples = net.samples(2)
    samples |= {x: samples[x] * scale + offset for (_, scale, offset), x in zip(cases.values(), inputs)}
    trial = Trial(saved(net, outputs), samples, target)
    figures = dict(zip(cases, map(variance_db, trial.expected(), run(trial)), strict=True))
    assert {case: figure for case, figure in figures.items() if figure < 30} == {}
    assert trial.fallbacks == []


@pytest.mark.parametrize(("target", "run"), RUNS)
def test_whole_numbers_pass_through_floats_exactly(net, target, run):
    x, y = (net.Cast(net.input(1, 64, dtype="int32"), to=1) for _ in range(2))
    reals = [net.Add(x, 1.0), net.Div(net.Mul(x, y), y), net.Sqrt(net.Mul(y, y)), net.Pow(y, 2.0)]
    samples = {name: net.random.integers(1, top, (2, 1, 64), np.int32) for name, top in zip(net.inputs, (30_000, 500))}
    trial = Trial(saved(net, [net.Cast(each, to=6) for each in reals]), samples, target)
    np.testing.assert_array_equal(run(trial), trial.expected())


@pytest.mark.parametrize(("target", "run"), RUNS)
def test_a_slow_average_and_a_total_do_not_stall(net, target, run):
    x, average, total = (net.input(1, 4, name=name) for name in ("x", "average", "total"))
    states = [net.Add(net.Mul(average, 0.9999), net.Mul(x, 1e-4)), net.Add(total, x)]
    path = saved(net, [*map(net.Identity, states), *states])
    frames = net.samples(200)["x"] * 0.1 + 1
    frames[0] = 5000  # Takes the state at once to where a step is too small for fp16.
    session, rows = onnxruntime.InferenceSession(path), [np.zeros((4, 1, 4), np.float32)]
    for frame in frames:
        rows.append(session.run(None, {"x": frame, "average": rows[-1][2], "total": rows[-1][3]}))
    got = run(Trial(path, {"x": frames}, target, {"state": dict(zip(states, (average, total)))}))
    assert min(map(variance_db, np.swapaxes(rows[1:], 0, 1)[:2], got)) > 40


def test_a_quantized_layer_gives_fp16_where_its_own_rounding_is_the_coarser(net):
    y = quantized_dense(0.03, 0.01)(net, net.input(*SHAPE))
    plan = Trial(saved(net, y), {}, "imx8mp").planned.plan
    assert ([each.precision for name, each in plan.tensors.items() if "dense" in name], plan.layers) == (["fp16"], {})


def test_a_quantized_layer_that_feeds_real_state_is_computed_in_fp32(net):
    total = net.Add(quantized_dense(0.03, 0.01)(net, net.input(*SHAPE)), net.input(1, 6, 8, name="total"))
    trial = Trial(saved(net, [net.Neg(total), total]), {}, "imx8mp", {"state": {total: "total"}})
    assert [node.args[1].format for node in trial.quantized.graph.nodes if node.is_a(ops.Weighted)] == [None]


def test_an_offset_that_cancels_a_quantized_tensor_is_not_rounded(net):
    x = rounded(net, net.input(*SHAPE), 1 / 32, np.int16(0))
    y = rounded(net, net.Sub(x, net.weights(32, scale=0.2) + 1013), 1 / 64)
    trial = Trial(saved(net, y), {"x": net.samples(2)["x"] * 0.2 + 1013}, "imx8mp")
    assert variance_db(trial.expected()[0], trial.twin()[0]) > 30


def test_explicit_fp16_stays_but_for_a_pole_and_names_the_tensors_at_risk(net, caplog):
    floored = net.Max(net.Sigmoid(net.input(*SHAPE, name="audio")), 1e-10, name="floor")
    trial = Trial(saved(net, net.Log(floored)), {}, "imx8mp", {"precision": "fp16"})
    explained(trial.planned)
    computed = (node for node in trial.quantized.graph.nodes if not node.is_a(ops.Input))
    assert {node.origin.source for node in computed if node.format != FP16} == {"floor"}
    assert "'audio' may pass 65,504" in caplog.text


def test_weights_that_fp16_would_lose_are_not_rounded_to_it(net):
    trial = Trial(saved(net, dense(net, net.input(*SHAPE), 1e-5)), {}, "imx8mp", {"precision": "fp16"})
    trial.samples = {"x": net.samples(2)["x"] * 1000}
    assert variance_db(trial.expected()[0], trial.twin()[0]) > 40


def test_per_layer_verification_rebuilds_the_plan(net):
    path, samples = saved(net, layer_norm(net, net.input(*SHAPE))), {"x": net.samples(2)["x"] * 1e4}
    layers = tvm_vx.verify(path, tvm_vx.compile(path, "imx8mp"), samples, per_layer=True).layers
    assert min(layer.own_db for layer in layers) > 100


def test_an_operator_with_no_rule_is_unbounded():
    build, x = Builder(), parameter("x", (4,), "float32")
    product = build.reduce(ops.ReduceProd, squashed := build.op(ops.Tanh(), x), [0])
    bounds = bounds_of(Graph((x,), (product,)))
    assert [bounds[node] for node in (x, squashed, product)] == [UNBOUNDED, (-1, 1), UNBOUNDED]


def random_step(net, x, other):
    gain, offset = (float(each) for each in net.random.normal(0, 2, 2))
    steps = [
        *(lambda name=name: net.node(name, x) for name in ("Abs", "Cos", "Erf", "Floor", "Gelu", "HardSwish")),
        *(lambda name=name: net.node(name, x) for name in ("Relu", "Sigmoid", "Softmax", "Softplus", "Tanh")),
        *(lambda name=name: net.node(name, x, other) for name in ("Add", "Div", "MatMul", "Max", "Min", "Mul", "Sub")),
        lambda: net.Add(net.Mul(x, gain), offset),
        lambda: net.Exp(net.Min(x, 3.0)),
        lambda: net.Log(net.Add(net.Abs(x), 0.1)),
        lambda: net.Div(other, net.Sqrt(net.Add(net.Mul(x, x), 0.1))),
        lambda: net.LeakyRelu(x, alpha=gain),
        lambda: net.Conv(x, net.weights(2, 2, 3, 3), net.weights(2), pads=[1] * 4),
        lambda: net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
        lambda: net.Pad(x, [0, 0, 0, 1, 0, 0, 0, -1], 5 * offset),
        lambda: net.Add(net.ReduceSum(x, [3]), other),
        lambda: net.Where(net.Greater(x, other), x, 5 * offset),
        lambda: rounded(net, x, abs(gain) / 8, 30),
    ]
    return steps[net.random.integers(len(steps))]()


@pytest.mark.parametrize("seed", range(3))
def test_real_values_stay_inside_the_bounds(seed):
    net, tensors = Net(seed), []
    for _ in range(12):
        chain = [net.Clip(net.input(1, 2, 4, 4), *sorted(map(float, net.random.normal(0, 3, 2))))]
        for _ in range(5):
            chain.append(random_step(net, chain[-1], chain[net.random.integers(len(chain))]))
        tensors += chain
    path = saved(net, tensors)
    graph = tvm_vx.load(path).graph
    bounds = bounds_of(graph)
    assert sum(math.isfinite(bounds[node].peak) for node in graph.outputs) > 0.8 * len(tensors)
    samples = {name: values * 5 for name, values in net.samples(40).items()}
    for node, values in zip(graph.outputs, Trial(path, samples).expected(), strict=True):
        low, high = bounds[node]
        slack = 1e-5 * (1 + bounds[node].peak)
        assert not ((values < low - slack) | (values > high + slack)).any(), node
