"""Attention, Einsum and products with 4-bit weights, as ONNX files have them."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import tvm_vx
from scripts.common.onnx_graphs import Net
from scripts.common.trial import Trial, worst_db
from tests.support import calls, check_simulated, on_cpu, on_npu, saved
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const, parameter
from tvm_vx.ir.builders.einsum import einsum
from tvm_vx.ir.graph import in_order
from tvm_vx.quantization.plan import names
from tvm_vx.quantization.stored.upgrade import structure_of


def by_definition(net, outputs, samples):
    """onnxruntime has only some forms of these operators."""
    evaluator = ReferenceEvaluator(net.model(outputs))
    rows = [evaluator.run(None, dict(zip(samples, values))) for values in zip(*samples.values())]
    return [np.stack(column) for column in zip(*rows)]


def decoder_layer(mask):
    """Grouped heads, rotary embeddings and a cache of 4 tokens, for 3 new ones."""
    net = Net(opset=24)
    x, angles = net.input(1, 3, 16), net.random.uniform(0, 6, (7, 2)).astype(np.float32)
    query, key, value = (net.MatMul(x, net.weights(16, width, scale=0.25)) for width in (16, 8, 8))
    tables = np.cos(angles), np.sin(angles), [[4, 5, 6]]
    query, key = (net.RotaryEmbedding(each, *tables, num_heads=heads) for each, heads in ((query, 4), (key, 2)))
    past = [net.input(1, 2, 4, 4) for _ in "kv"]
    samples, keeps = net.samples(12), net.random.random((12, 3, 7)) < 0.7
    keeps[0, 1] = False
    masks = {"bool": keeps, "float32": np.where(keeps, 0, -np.inf).astype(np.float32)}
    if mask in masks:
        samples["mask"] = masks[mask]
    operand = net.input(3, 7, dtype=mask, name="mask") if mask in masks else masks["float32"][0] if mask else None
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    return net, net.Attention(query, key, value, operand, *past, is_causal=1, outputs=3, **heads), samples


@pytest.mark.parametrize("mask", [None, "constant", "bool", "float32"])
def test_attention_on_the_cpu(mask):
    net, outputs, samples = decoder_layer(mask)
    assert worst_db(by_definition(net, outputs, samples), Trial(saved(net, outputs), samples).twin()) > 100


@pytest.mark.sim
@pytest.mark.parametrize(("mask", "chip"), [("constant", "imx8mp"), ("bool", "imx8mp"), ("bool", "a733")])
def test_masked_attention_is_one_region(mask, chip):
    net, outputs, samples = decoder_layer(mask)
    first = {name: each[:2] for name, each in samples.items()}
    trial = Trial(saved(net, outputs), first, chip, {"calibration": samples})
    assert (trial.fallbacks, len(trial.lowered.npu_graphs)) == ([], 1)
    assert worst_db(by_definition(net, outputs, first), trial.simulated()) > 25


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_cache_is_updated_at_a_place_that_is_an_input(mode):
    net = Net(opset=24)
    y = net.TensorScatter(net.input(2, 5, 3), net.input(2, 2, 3), net.input(2, dtype="int64", name="at"), mode=mode)
    samples = net.samples(2) | {"at": np.array([[0, 3], [2, 1]]) + 6 * (mode == "circular")}
    assert worst_db(by_definition(net, y, samples), Trial(saved(net, y), samples).twin()) > 100


@st.composite
def sums(draw):
    sizes = {letter: draw(st.integers(1, 3)) for letter in "abcD"}
    terms = draw(st.lists(st.text("abcD", max_size=3), min_size=1, max_size=3))
    used = sorted(set("".join(terms)))
    result = "".join(draw(st.permutations(used))[: draw(st.integers(0, len(used)))])
    dots = [draw(st.sampled_from([None, (), (2,), (1,), (3, 2)])) for _ in terms]
    shapes = [(*(extra or ()), *(sizes[letter] for letter in term)) for term, extra in zip(terms, dots)]
    left = ",".join("..." * (extra is not None) + term for term, extra in zip(terms, dots))
    return left + draw(st.sampled_from(["", f"->...{result}"])), shapes, [draw(st.booleans()) for _ in terms]


@settings(max_examples=300)
@given(sums())
def test_any_einsum_is_numpys(case):
    (equation, shapes, constant), random = case, np.random.default_rng(0)
    arrays = [random.normal(0, 1, shape).astype(np.float32) for shape in shapes]
    operands = [const(x) if fixed else parameter("x", x.shape, "float32") for x, fixed in zip(arrays, constant)]
    values, result = dict(zip(operands, arrays)), einsum(Builder(), equation, operands)
    for node in in_order([result]):
        if node not in values:
            values[node] = node.value if node.is_const else node.operator.evaluate([values[x] for x in node.args])
    assert result.shape == np.einsum(equation, *arrays).shape
    np.testing.assert_allclose(values[result], np.einsum(equation, *arrays), atol=1e-4)


@pytest.mark.sim
@pytest.mark.parametrize(
    ("equation", "shape", "weights", "transposes"),
    [("nkctv,kvw->nctw", (1, 2, 8, 6, 9), (2, 9, 9), 2), ("oc,nchw->nohw", (1, 8, 6, 5), (7, 8), 0)],
)
def test_einsum_with_a_constant_is_one_convolution(net, equation, shape, weights, transposes):
    operands = [net.input(*shape), net.weights(*weights)][:: 1 if equation[0] == "n" else -1]
    made = calls(on_npu(net, net.Einsum(*operands, equation=equation)))
    assert (made["Conv2d"], made["Transpose"] + made["Gather"]) == (1, transposes)


@pytest.mark.parametrize(("op", "earlier"), [("Einsum", "y | relax"), ("Attention", "y | QScaled | multiply")])
def test_a_plan_of_the_first_release_finds_its_tensors(op, earlier):
    net = Net(opset=23)
    x = net.input(1, 2, 3, 4)
    y = (
        net.Attention(x, x, x, name="y")
        if op == "Attention"
        else net.Einsum(x, x, equation="abij,abkj->abik", name="y")
    )
    today = names(tvm_vx.load(path := saved(net, y)).graph).values()
    assert earlier not in today
    assert earlier in names(tvm_vx.load(path, onnx_forms=structure_of([earlier], 1).onnx_forms).graph).values()
    assert [*names(tvm_vx.load(path, onnx_forms=structure_of(today, 2).onnx_forms).graph).values()] == [*today]


@pytest.mark.sim
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_four_bit_codes_saturate_and_run_on_the_nn_engine(net, dtype):
    def rounded(x, scale, zero):
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero, axis=0), scale, zero, axis=0)

    zero = np.full(5, 7 * (dtype is ml_dtypes.uint4)).astype(dtype)
    weights = rounded(net.weights(5, 4, 3, 3), np.linspace(0.02, 0.04, 5, dtype=np.float32), zero)
    y = rounded(net.Conv(rounded(net.input(1, 4, 6, 6), 0.25, zero[0]), weights), 0.03, np.uint8(128))
    check_simulated(Trial(saved(net, y), net.samples(2), "imx8mp"), 35)


def test_four_bit_weights_in_blocks(net):
    scales = np.abs(net.weights(4, 6)) + 0.05
    codes = net.QuantizeLinear(net.weights(32, 6), scales, axis=0, block_size=8, output_dtype=TensorProto.INT4)
    trial = on_cpu(net, net.MatMul(net.input(2, 32), net.DequantizeLinear(codes, scales, axis=0, block_size=8)))
    assert any(node.is_a(ops.Dense) for node in trial.planned.graph.nodes)


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_matmul_n_bits(net, has_zero_points):
    codes, zeros = (net.random.integers(0, 256, shape).astype(np.uint8) for shape in ((6, 3, 8), (6, 2)))
    operands = net.input(2, 40), codes, net.weights(6, 3), zeros if has_zero_points else None
    on_cpu(net, net.MatMulNBits(*operands, K=40, N=6, bits=4, block_size=16, domain="com.microsoft"))
