"""The twin against stock `tvm.compile` of the same graph's Relax, with which it shares no kernel.

The operators come from the models of `operator_cases.py`. Each is cut out with the operands that it met there, and
all are compiled as one module.
"""

import functools
import tempfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_vx
from scripts.common.onnx_graphs import Net
from scripts.fuzz.operator_cases import EVERY_CASE, case_files
from tests.support import calibrated, mixed_net, saved, stock_run
from tvm_vx.codegen.cpu.build import build
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.partition.regions import as_module
from tvm_vx.formats import FP16, Format, sqnr_db
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const, parameter
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, items
from tvm_vx.ir.relax.passes import module_of
from tvm_vx.pipeline import Pipeline
from tvm_vx.quantization.plan import Structure
from tvm_vx.relay_passes import RecogniseAttention, RecogniseTables, UnrollRNN
from tvm_vx.target import Host

# These compute nothing by themselves, so whole models check them.
STRUCTURAL = {"call", "const", "input", "item", "recurrent", "relax"}
VARIANTS = 4
PARTS = 8
"""LLVM is much slower on one large module."""


def run_twin(graph, *arrays):
    main = relax.VirtualMachine(build(graph, machine_for(Host())), tvm.cpu())["main"]
    return [each.numpy() for each in main(*map(tvm.runtime.tensor, arrays))]


def rare_forms():
    """Attributes that the table leaves at their defaults, and what only a pass makes."""
    net = Net(opset=23)
    x, scales = net.input(2, 4, 5, 6), np.float32([0.01, 0.02, 0.05, 0.1])
    window = {"strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 2], "group": 2}
    sequence, peepholes = net.input(2, 3, 6), net.weights(1, 9)
    outputs = [
        net.Conv(x, net.weights(6, 2, 3, 2), net.weights(6), **window),
        net.ConvTranspose(x, net.weights(4, 3, 3, 2), net.weights(6), output_padding=[1, 0], **window),
        net.AveragePool(x, kernel_shape=[2, 3], pads=[1, 1, 0, 1], count_include_pad=1),
        *(
            net.Resize(x, None, None, [2, 4, 8, 11], mode="linear", coordinate_transformation_mode=mode)
            for mode in ("align_corners", "asymmetric")
        ),
        net.DequantizeLinear(net.QuantizeLinear(x, scales, np.int8([0, 3, -5, 9])), scales, np.int8([0, 3, -5, 9])),
        net.DequantizeLinear(net.input(2, 4, dtype="int8"), scales, np.int8([0, 3, -5, 9])),
        net.DequantizeLinear(net.input(2, 4, dtype="uint8"), np.float32(0.1), np.uint8(7)),
        net.Gelu(x, approximate="tanh"),
        net.Mish(x),
        net.Elu(x, alpha=0.7),
        net.MatMul(net.Softmax(net.MatMul(x, net.input(2, 4, 6, 3))), net.input(2, 4, 3, 7)),
        net.NonMaxSuppression(net.input(1, 9, 4), net.input(1, 2, 9), [3], np.float32([0.3]), np.float32([0])),
        net.RMSNormalization(x, net.weights(5, 6), axis=2),
        net.Mul(x, net.Sigmoid(x)),
        net.PRelu(net.Slice(x, [0], [1], [3]), net.input(4, 1, 1)),
        net.LSTM(sequence, net.weights(1, 12, 6), net.weights(1, 12, 3), *[None] * 4, peepholes, hidden_size=3),
        net.LSTM(sequence, net.weights(1, 12, 6), net.weights(1, 12, 3), hidden_size=3),
        net.GRU(sequence, net.weights(1, 9, 6), net.weights(1, 9, 3), hidden_size=3, linear_before_reset=1),
    ]
    return saved(net, outputs), net.samples(1)


def evaluated(node, operands):
    """Each result by NumPy. A cell has no arithmetic but its decomposition, which folds on constants."""
    if node.is_a(ops.TimeStep):
        return [each.value for each in node.operator.decompose(Builder(), [*map(const, operands)])]
    with np.errstate(all="ignore"):
        return [np.asarray(node.operator.evaluate(operands)).astype(node.dtype)]


def with_operands(graph, sample):
    """Each node that computes, with the values of its operands."""
    values = {}
    for node in graph.nodes:
        if node.is_a(ops.Input, ops.Constant):
            values[node] = [node.value if node.is_const else sample[node.name][0]]
        elif node.is_a(ops.Opaque, ops.Recurrent) or not all(arg in values for arg in node.args):
            continue
        elif node.is_a(ops.Item):
            values[node] = [values[node.args[0]][node.operator.index]]
        else:
            operands = [values[arg][0] for arg in node.args]
            values[node] = [node.format.round(each) if node.format else each for each in evaluated(node, operands)]
            yield node, operands


def prepared(graph, structure=None, disabled=()):
    return Pipeline(None, disabled=disabled).prepare(graph, structure or Structure(), structure is not None, Choices())


@functools.cache
def specimens():
    """Up to `VARIANTS` nodes of each operator that differ in their attributes, types or model."""
    found, counts = {}, Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for path, sample in [rare_forms(), *(case for op in EVERY_CASE for case in case_files(op, Path(scratch)))]:
            imported = tvm_vx.load(path).graph
            whole = prepared(imported, disabled=["Decompose"])
            recurs = any(node.is_a(ops.Recurrent) for node in imported.nodes)
            attending = RecogniseAttention().on_graph(imported)
            for graph in (
                imported,
                whole,
                attending,
                RecogniseTables().on_graph(whole),
                *([prepared(imported, Structure(keeps_composites=True, fuses_cells=True))] if recurs else []),
            ):
                for node, operands in with_operands(graph, sample):
                    key = node.operator, tuple(arg.dtype for arg in node.args), path
                    if key not in found and counts[node.op] < VARIANTS:
                        found[key], counts[node.op] = (node, operands), counts[node.op] + 1
    return found.values()


def format_for(values, turn):
    low, high = float(values.min()), float(values.max())
    # The uint8 range is too narrow on purpose, so that some values saturate.
    return (Format.uint8(0.9 * low, 0.9 * high), Format.int16(low, high), FP16)[turn % 3]


def check_alike(expected, got, stored, what):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected, what)
    elif stored is None:
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, err_msg=what)
    else:
        # A last bit can tip a value over to the next code, but seldom does.
        step = {"rtol": 2**-10, "atol": 2**-24} if stored.is_float else {"atol": 1.001 * max(stored.scales)}
        np.testing.assert_allclose(got, expected, err_msg=what, **step)
        assert np.mean(got == expected) > 0.95, what


def test_every_operator_has_a_case():
    missing = ops.OPERATORS.keys() - STRUCTURAL - {node.op for node, _ in specimens()}
    assert not missing, "Add a row to scripts/fuzz/operator_cases.py for each."


@pytest.mark.parametrize("part", range(PARTS))
def test_stock_tvm_numpy_and_the_twin_agree(part):
    given, by_numpy, rounded = {}, {}, set()

    def operand(arg, value):
        if arg.is_const:
            return arg
        given[node := parameter(f"x{len(given)}", arg.shape, arg.dtype)] = np.array(value, order="C")
        return node

    for node, operands in specimens():
        if zlib.crc32(node.op.encode()) % PARTS != part:
            continue
        alone = node.with_args(*map(operand, node.args, operands))
        alone = alone if node.is_a(ops.Dequantize) else alone.with_format(None)
        for result, values in zip(items(alone), evaluated(node, operands), strict=True):
            by_numpy[result] = values
            if result.is_real and result.format is None and node.op not in rounded:
                stored = format_for(values, len(rounded))
                by_numpy[result.with_format(stored)] = stored.round(values)
                rounded.add(node.op)
    graph = Graph(tuple(given), tuple(by_numpy))
    by_stock, by_twin = stock_run(module_of(graph), *given.values()), run_twin(graph, *given.values())
    for node, stock, twin in zip(graph.outputs, by_stock, by_twin, strict=True):
        check_alike(stock, twin, node.format, f"the twin on {node.operator} in {node}")
        check_alike(stock, by_numpy[node], node.format, f"NumPy on {node.operator} in {node}")


def test_a_partitioned_model_agrees_after_every_pass(net):
    """With quantized weights, two regions, and an operator between them that the graph does not know."""
    trial = calibrated(net, mixed_net(net))
    partitioned, (port,) = trial.lowered.partitioned, trial.lowered.inputs
    assert {node.op for node in partitioned.whole.nodes + partitioned.main.nodes} >= STRUCTURAL - {"recurrent"}
    module = as_module(partitioned, trial.imported.target.chip)
    for name in partitioned.regions:
        module[name] = module[name].without_attr("Codegen")
    codes = port.to_stored(trial.samples["x"][0])
    (stock,), (twin,) = stock_run(module, codes), run_twin(partitioned.main, codes)
    assert np.abs(stock.astype(int) - twin).max() <= 1 < np.ptp(stock)
    assert np.mean(stock == twin) > 0.95


def test_a_recurrent_layer_agrees_once_it_is_unrolled(net):
    y = net.LSTM(net.input(2, 2, 3), net.weights(1, 20, 3), net.weights(1, 20, 5), net.weights(1, 40), hidden_size=5)
    model, x = tvm_vx.load(saved(net, y)), net.weights(2, 2, 3, scale=1)
    assert "recurrent" in {node.op for node in model.graph.nodes}
    (stock,), (twin,) = stock_run(UnrollRNN()(model.module), x), run_twin(prepared(model.graph), x)
    assert sqnr_db(stock, twin) > 100
