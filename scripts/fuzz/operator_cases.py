"""Small models of the source operators that reach the NPU. A new operator adds a row here.

The tests hold each row against the source runtime on the twin and on the simulator, and against stock TVM.

python -m scripts.fuzz.operator_cases CHIP [OPERATOR ...]      runs each on the simulator, in every format
"""

import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from scripts.common.onnx_graphs import Net
from scripts.common.tflite_graphs import Flat
from scripts.common.trial import CALIBRATING, Samples, Trial, held_out, worst_db
from tvm_vx.formats import Array

SHAPE = (1, 4, 5, 6)
Case = Callable[[Net, str], Any]
"""From a net and its input of `SHAPE` to the outputs."""


def _positive(net: Net, x: str) -> str:
    return str(net.Add(net.Abs(x), 0.5))


def _other(net: Net) -> str:
    return net.input(*SHAPE)


def _real(net: Net, flags: str) -> str:
    return str(net.Cast(flags, to=TensorProto.FLOAT))


def _on_a_grid(net: Net, x: str) -> str:
    """Whole numbers, so that comparisons meet equal values."""
    return str(net.Round(x))


def _unary(op: str, prepare: Case = lambda _, x: x, **attributes: Any) -> tuple[str, Case]:
    return op, lambda net, x: net.node(op, prepare(net, x), **attributes)


def _with(op: str, *constants: Any, **attributes: Any) -> tuple[str, Case]:
    return op, lambda net, x: net.node(op, x, *constants, **attributes)


def _binary(op: str) -> tuple[str, Case]:
    return op, lambda net, x: net.node(op, x, net.input(4, 1, 6))


def _comparison(op: str) -> tuple[str, Case]:
    return op, lambda net, x: net.node(op, _on_a_grid(net, x), _on_a_grid(net, _other(net)))


def _logic(op: str) -> tuple[str, Case]:
    return op, lambda net, x: net.node(op, net.Greater(x, 0.0), net.Less(_other(net), 0.5))


def _recurrent(op: str, gates: int) -> tuple[str, Case]:
    def build(net: Net, x: str) -> Any:
        weights = [net.weights(1, gates * 7, width, scale=0.4) for width in (6, 7)]
        return net.node(op, net.Reshape(net.Slice(x, [0], [1], [1]), [5, 1, 6]), *weights, hidden_size=7)

    return op, build


def _normalization(op: str, *shapes: int, **attributes: Any) -> tuple[str, Case]:
    return op, lambda net, x: net.node(op, x, *(np.abs(net.weights(size)) + 0.5 for size in shapes), **attributes)


def _codes(net: Net, x: str) -> list[Any]:
    grid = np.float32(0.03), np.uint8(120)
    return [net.QuantizeLinear(x, *grid), *grid]


def _quantized(op: str, operands: Callable[[Net], list[Any]], **attributes: Any) -> tuple[str, Case]:
    grid = np.float32(0.05), np.uint8(130)
    return op, lambda net, x: net.DequantizeLinear(
        net.node(op, *_codes(net, x), *operands(net), *grid, **attributes), *grid
    )


def _weight_codes(*shape: int) -> Callable[[Net], list[Any]]:
    return lambda net: [net.random.integers(0, 256, shape).astype(np.uint8), np.float32(0.003), np.uint8(125)]


def _rows(net: Net, x: str) -> str:
    return str(net.Reshape(x, [1, 120, 1]))


def _in_opset(opset: int, op: str, case: Case) -> tuple[str, Case]:
    """For an operator that is newer or older than the usual opset."""

    def build(net: Net, x: str) -> Any:
        net.opset = opset
        return case(net, x)

    return op, build


def _branches(net: Net, x: str) -> Any:
    then, otherwise = Net(), Net()
    bodies = {"then_branch": then.graph(then.Tanh(x)), "else_branch": otherwise.graph(otherwise.Neg(x))}
    return net.If(net.Greater(net.ReduceMean(x, keepdims=0), 0.0), **bodies)


def _loop(net: Net, x: str) -> Any:
    body = Net()
    _, going, carried = (
        body.input(dtype="int64", name="i"),
        body.input(dtype="bool", name="on"),
        body.input(*SHAPE, name="h"),
    )
    return net.Loop(np.int64(3), True, x, body=body.graph([body.Identity(going), body.Tanh(body.Add(carried, x))]))


def _scan(net: Net, x: str) -> Any:
    body = Net()
    total = body.Tanh(body.Add(body.input(1, 5, 6, name="total"), body.input(1, 5, 6, name="row")))
    return net.Scan(net.input(1, 5, 6), x, body=body.graph(total), num_scan_inputs=1, scan_input_axes=[1])


def _listed(net: Net, x: str) -> str:
    return str(net.SplitToSequence(net.Tanh(x), axis=1))


def _joined(net: Net, tensors: str) -> str:
    return str(net.ConcatFromSequence(tensors, axis=2))


_PLAIN = """
    Abs Ceil Celu Cos Cosh Elu Erf Exp Floor Flatten Gelu GlobalAveragePool GlobalLpPool GlobalMaxPool HardSigmoid
    HardSwish Hardmax LeakyRelu LogSoftmax LpNormalization MeanVarianceNormalization Mish Neg Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Squeeze Tanh ThresholdedRelu Transpose Trilu
"""
_REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"
_WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
_PICKS = np.arange(24).reshape(1, 4, 1, 6) % 5

CASES: dict[str, Case] = dict(
    [
        *(_unary(op) for op in _PLAIN.split()),
        *(_unary(op, _positive) for op in ("Log", "Reciprocal", "Sqrt")),
        *(_binary(op) for op in ("Add", "Max", "Mean", "Min", "Mul", "Sub", "Sum")),
        *(_comparison(op) for op in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")),
        *(_logic(op) for op in ("And", "Or", "Xor")),
        *(_with(f"Reduce{name}", [2]) for name in _REDUCTIONS.split()),
        *(_unary(op, axis=1) for op in ("ArgMax", "ArgMin")),
        *(_unary(op, **_WINDOW) for op in ("AveragePool", "LpPool", "MaxPool")),
        _unary("Dropout", lambda net, x: net.Neg(x)),
        _unary("Identity", lambda net, x: net.Neg(x)),
        _unary("DepthToSpace", blocksize=2),
        _unary("LRN", size=3, alpha=0.3),
        _unary("Not", lambda net, x: net.Greater(x, 0.25)),
        _unary("SpaceToDepth", lambda net, x: net.Slice(x, [0], [4], [2]), blocksize=2),
        _unary("Tan", lambda net, x: net.Tanh(x)),
        _normalization("BatchNormalization", 4, 4, 4, 4),
        _normalization("GroupNormalization", 4, 4, num_groups=2),
        _normalization("InstanceNormalization", 4, 4),
        _normalization("LayerNormalization", 6, 6),
        _recurrent("GRU", 3),
        _recurrent("LSTM", 4),
        _recurrent("RNN", 1),
        _with("Clip", -0.5, 1.25),
        _with("Compress", np.array([True, False, True, True]), axis=1),
        _with("CumSum", np.int64(2)),
        _with("Expand", [3, 1, 1, 1]),
        _with("Gather", [3, 0, 0, 2], axis=2),
        _with("GatherElements", _PICKS, axis=2),
        _with("GatherND", [[0, 3], [0, 1]]),
        _with("Pad", [0, 0, 1, 0, 0, 1, 2, 1], 0.5),
        _with("PRelu", np.float32([0.1, 1.5, -0.3, 0.5]).reshape(4, 1, 1)),
        _with("Reshape", [6, 20]),
        _with("Resize", None, None, [1, 4, 10, 9], mode="linear"),
        _with("ReverseSequence", [3], batch_axis=0, time_axis=1),
        _with("Slice", [1, 5], [4, 0], [2, 3], [2, -2]),
        _with("Split", [2, 4], axis=3, outputs=2),
        _with("Tile", [1, 2, 1, 2]),
        _with("Unsqueeze", [2]),
        _quantized("QLinearConv", _weight_codes(3, 4, 3, 2)),
        _quantized("QLinearMatMul", _weight_codes(6, 7)),
        ("Cast", lambda net, x: net.Mul(_real(net, net.Cast(net.Relu(x), to=TensorProto.BOOL)), _other(net))),
        ("CastLike", lambda net, x: net.CastLike(net.Greater(x, 0.0), x)),
        ("Concat", lambda net, x: net.Concat(x, net.Neg(_other(net)), x, axis=2)),
        ("Conv", lambda net, x: net.Conv(x, net.weights(5, 4, 3, 2), net.weights(5), pads=[1, 0, 2, 1])),
        ("ConvTranspose", lambda net, x: net.ConvTranspose(x, net.weights(4, 3, 3, 2), net.weights(3), strides=[2, 2])),
        ("DequantizeLinear", lambda net, x: net.Neg(net.DequantizeLinear(*_codes(net, x)))),
        ("Div", lambda net, x: net.Div(x, _positive(net, _other(net)))),
        ("Gemm", lambda net, x: net.Gemm(net.Reshape(x, [4, 30]), net.weights(7, 30), net.weights(7), transB=1)),
        ("MatMul", lambda net, x: net.MatMul(x, net.input(1, 4, 6, 3))),
        ("Pow", lambda net, x: net.Pow(_positive(net, x), 1.3)),
        ("QuantizeLinear", lambda net, x: _codes(net, net.Neg(x))[0]),
        ("ReduceLogSum", lambda net, x: net.ReduceLogSum(_positive(net, x), [1])),
        ("ScatterElements", lambda net, x: net.ScatterElements(x, _PICKS, net.input(1, 4, 1, 6), axis=2)),
        ("ScatterND", lambda net, x: net.ScatterND(x, [[0, 2], [0, 0]], net.input(2, 5, 6))),
        _unary("DFT", lambda net, x: net.Reshape(x, [4, 30, 1]), onesided=1),
        _with("CenterCropPad", [3, 8], axes=[2, 3]),
        _in_opset(9, *_with("Upsample", np.float32([1, 1, 2, 2]))),
        _in_opset(10, "Scatter", lambda net, x: net.Scatter(x, _PICKS, net.input(1, 4, 1, 6), axis=2)),
        _in_opset(
            23, "Attention", lambda net, x: net.Attention(x, *(net.input(1, 2, 5, 6) for _ in "kv"), is_causal=1)
        ),
        _in_opset(23, *_normalization("RMSNormalization", 6)),
        _in_opset(23, "RotaryEmbedding", lambda net, x: net.RotaryEmbedding(x, *net.weights(2, 1, 5, 3, scale=1))),
        _in_opset(24, *_unary("Swish")),
        _in_opset(24, "TensorScatter", lambda net, x: net.TensorScatter(x, net.input(1, 4, 2, 6), [1])),
        _in_opset(26, "CumProd", lambda net, x: net.CumProd(net.Add(net.Sigmoid(x), 0.5), np.int64(2))),
        ("Col2Im", lambda net, x: net.Col2Im(net.Reshape(x, [1, 8, 15]), [4, 6], [2, 2])),
        ("ConcatFromSequence", lambda net, x: _joined(net, _listed(net, x))),
        ("Einsum", lambda net, x: net.Einsum(x, net.weights(4, 6, 3), equation="nctv,cvw->ntw")),
        ("GridSample", lambda net, x: net.GridSample(x, net.weights(1, 3, 4, 2, scale=0.7))),
        ("If", _branches),
        ("Loop", _loop),
        ("STFT", lambda net, x: net.STFT(_rows(net, x), np.int64(10), np.hanning(32).astype(np.float32))),
        ("Scan", _scan),
        ("SequenceAt", lambda net, x: net.SequenceAt(_listed(net, x), np.int64(-2))),
        ("SequenceConstruct", lambda net, x: _joined(net, net.SequenceConstruct(net.Neg(x), x))),
        ("SequenceErase", lambda net, x: _joined(net, net.SequenceErase(_listed(net, x), np.int64(1)))),
        ("SequenceInsert", lambda net, x: _joined(net, net.SequenceInsert(_listed(net, x), net.input(1, 1, 5, 6)))),
        ("SplitToSequence", lambda net, x: net.SequenceAt(net.SplitToSequence(x, np.int64(4), axis=3), np.int64(1))),
        ("Where", lambda net, x: net.Where(net.Greater(x, 0.0), _other(net), x)),
    ]
)


def case_net(op: str) -> tuple[Net, Any]:
    net = Net()
    return net, CASES[op](net, net.input(*SHAPE))


_PAIRS = np.meshgrid([-42, -7, -6, -1, 0, 1, 6, 7, 21, 41], [-7, -3, -1, 1, 2, 3, 41], sparse=True)
"""Two operands that broadcast, with every mix of signs, equal values and exact multiples."""


def _pairs(dtype: str, unit: float = 1) -> list[Array]:
    return [(each * unit).astype(dtype) for each in _PAIRS]


def _tflite(op: str, *operand_lists: list[Array], result: str | None = None) -> tuple[str, Any]:
    """A model for each list of operands. Its result has their type, unless `result` names another."""
    return op, [(operands, result or operands[0].dtype.name) for operands in operand_lists]


# Elementwise operators that no ONNX operator above is imported as.
TFLITE_CASES: dict[str, list[tuple[list[Array], str]]] = dict(
    [
        _tflite("FLOOR_DIV", _pairs("float32"), _pairs("float32", 0.1), _pairs("int32")),
        _tflite("NOT_EQUAL", _pairs("float32"), result="bool"),
        _tflite("RSQRT", [np.float32([[0.25, 1, 2], [3, 4, 7.5]])]),
        _tflite("SQUARED_DIFFERENCE", _pairs("float32", 0.1)),
    ]
)
EVERY_CASE = [*CASES, *TFLITE_CASES]
FLOOR_DB = {"uint8": 25, "int16": 45, "fp16": 45, "fp32": 55}


def _on_fp16(values: Array) -> Array:
    return values.astype(np.float16).astype(values.dtype) if values.dtype.kind == "f" else values


def case_files(op: str, folder: Path, count: int = 2) -> Iterator[tuple[Path, Samples]]:
    """Each model of a row, with its samples."""
    if op in CASES:
        net, outputs = case_net(op)
        yield (
            net.save(outputs, folder / f"{op}.onnx"),
            {name: _on_fp16(each) for name, each in net.samples(count).items()},
        )
    for number, (operands, result) in enumerate(TFLITE_CASES.get(op, ())):
        flat, path = Flat(), folder / f"{op}{number}.tflite"
        inputs = [flat.input(each.shape, each.dtype.name) for each in operands]
        path.write_bytes(flat.content(flat.op(op, [*inputs], flat.tensor(np.broadcast(*operands).shape, result))))
        yield path, {flat.graph.tensors[at].name: np.stack([each] * count) for at, each in zip(inputs, operands)}


def complaint(op: str, chip: str, precision: str) -> str | None:
    with tempfile.TemporaryDirectory() as scratch:
        found = (_complaint(*case, chip, precision) for case in case_files(op, Path(scratch), CALIBRATING + 2))
        return next(filter(None, found), None)


def _complaint(path: Path, samples: Samples, chip: str, precision: str) -> str | None:
    if precision == "fp16":  # So that a step function sees the values that the source runtime sees.
        samples = {name: _on_fp16(each) for name, each in samples.items()}
    judged, others = held_out(samples)
    trial = Trial(path, judged, chip, {"precision": precision, "calibration": others})
    try:
        found = worst_db(trial.expected(), trial.simulated())
    except RuntimeError as error:
        return str(error)
    if found < FLOOR_DB[precision]:
        return f"{found:.1f} dB"
    # The NPU does no arithmetic on integers.
    fallbacks = trial.fallbacks if any(each.dtype.kind == "f" for each in samples.values()) else []
    problems = [*fallbacks, *trial.mismatches(), *["software"] * trial.uses_software]
    return str(problems[0]) if problems else None


def main(chip: str, *operators: str) -> int:
    count = 0
    for op, precision in itertools.product(operators or EVERY_CASE, FLOOR_DB):
        if text := complaint(op, chip, precision):
            count += 1
            print(op, precision, text, flush=True)
    print(f"{count} wrong")
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
