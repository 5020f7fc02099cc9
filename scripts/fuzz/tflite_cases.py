"""Small models of TFLite's operators, for the tests and the manual's table."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from scripts.common.tflite_graphs import Flat

SHAPE = (1, 4, 6, 3)
Case = Callable[[Flat, int], Any]
"""From a model and its input of `SHAPE` to the outputs."""


def flags(f: Flat, x: int) -> Any:
    return f.op("GREATER", [x, f.tensor((), data=0.3)], f.tensor(SHAPE, "bool"))


def branches(f: Flat, x: int) -> Any:
    bodies = [f.subgraph(), f.subgraph()]
    then, otherwise = (
        b.returning(b.op(op, [b.input(SHAPE)], b.tensor(SHAPE))) for b, op in zip(bodies, ("TANH", "NEG"))
    )
    mean = f.op("MEAN", [x, f.ints([0, 1, 2, 3])], f.tensor(()), "Reducer")
    condition = f.op("GREATER", [mean, f.tensor((), data=0)], f.tensor((), "bool"))
    return f.op("IF", [condition, x], f.tensor(SHAPE), "If", thenSubgraphIndex=then, elseSubgraphIndex=otherwise)


def composite(f: Flat, x: int) -> Any:
    body = f.subgraph()
    index = body.returning(body.op("TANH", [body.input(SHAPE)], body.tensor(SHAPE)))
    y = f.op("STABLEHLO_COMPOSITE", [x], f.tensor(SHAPE))
    f.graph.operators[-1].builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    f.graph.operators[-1].builtinOptions2 = schema.StableHLOCompositeOptionsT("squash", index, [0])
    return y


def svdf(f: Flat, x: int) -> Any:
    rows = f.op("RESHAPE", [x, f.ints([2, 36])], f.tensor((2, 36)))
    operands = [rows, f.weights(8, 36), f.weights(8, 3), f.weights(4), f.tensor((2, 24), variable=True)]
    return f.op("SVDF", operands, f.tensor((2, 4)), "SVDF", rank=2, fusedActivationFunction=1)


def to_batch(f: Flat, x: int) -> Any:
    return f.op("SPACE_TO_BATCH_ND", [x, f.ints([2, 3]), f.ints([[1, 1], [3, 0]])], f.tensor((6, 3, 3, 3)))


WINDOW = {"strideH": 2, "strideW": 1, "filterHeight": 3, "filterWidth": 2}
ON_THE_NPU: dict[str, Case] = {
    "batch to space": lambda f, x: f.op(
        "BATCH_TO_SPACE_ND", [to_batch(f, x), f.ints([3, 2]), f.ints([[2, 0], [0, 1]])], f.tensor((1, 7, 5, 3))
    ),
    "composite": composite,
    "cumsum": lambda f, x: f.op("CUMSUM", [x, f.ints(2)], f.tensor(SHAPE), "Cumsum", exclusive=True, reverse=True),
    "floor mod": lambda f, x: f.op("FLOOR_MOD", [x, f.tensor((3,), data=[0.7, -0.9, 2])], f.tensor(SHAPE)),
    "if": branches,
    "l2 pool": lambda f, x: f.op("L2_POOL_2D", [x], f.tensor((1, 2, 6, 3)), "Pool2D", **WINDOW),
    "lrn": lambda f, x: f.op(
        "LOCAL_RESPONSE_NORMALIZATION",
        [x],
        f.tensor(SHAPE),
        "LocalResponseNormalization",
        radius=1,
        bias=2,
        alpha=0.3,
        beta=0.6,
    ),
    "reduce all": lambda f, x: f.op("REDUCE_ALL", [flags(f, x), f.ints([3])], f.tensor(SHAPE[:3], "bool"), "Reducer"),
    "reduce any": lambda f, x: f.op("REDUCE_ANY", [flags(f, x), f.ints([3])], f.tensor(SHAPE[:3], "bool"), "Reducer"),
    "reverse sequence": lambda f, x: f.op(
        "REVERSE_SEQUENCE", [x, f.ints([3])], f.tensor(SHAPE), "ReverseSequence", seqDim=2
    ),
    "scatter": lambda f, x: f.op(
        "SCATTER_ND", [f.ints([[[0], [4], [2], [5]]]), x, f.ints([7, 6, 3])], f.tensor((7, 6, 3))
    ),
    "space to batch": to_batch,
    "svdf": svdf,
    "update": lambda f, x: f.op(
        "DYNAMIC_UPDATE_SLICE", [x, f.input((1, 2, 3, 3)), f.ints([0, 9, 1, 0])], f.tensor(SHAPE)
    ),
}


def places(f: Flat, x: int) -> Any:
    return f.op(
        "ARG_MAX",
        [f.op("RESHAPE", [x, f.ints([4, 18])], f.tensor((4, 18))), f.ints(1)],
        f.tensor((4,), "int32"),
        "ArgMax",
        outputType=2,
    )


ON_THE_CPU: dict[str, Case] = {
    "embedding": lambda f, x: f.op("EMBEDDING_LOOKUP", [places(f, x), f.codes((18, 5), 0.1)], f.tensor((4, 5))),
    "one hot": lambda f, x: f.op(
        "ONE_HOT",
        [places(f, x), f.ints(9), *(f.tensor((), data=v) for v in (2, -1))],
        f.tensor((4, 9)),
        "OneHot",
        axis=-1,
    ),
    "range": lambda f, x: f.op(
        "ADD", [x, f.op("RANGE", [f.tensor((), data=v) for v in (1, 0, -0.4)], f.tensor((3,)))], f.tensor(SHAPE), "Add"
    ),
    "moving update": lambda f, x: f.op(
        "DYNAMIC_UPDATE_SLICE", [f.input((2, 19, 7, 3)), x, places(f, x)], f.tensor((2, 19, 7, 3))
    ),
}


def _op(
    op: str, *constants: Any, shape: Any = SHAPE, dtype: str = "float32", options: Any = None, **fields: Any
) -> Case:
    """Whole numbers among the constants are int32."""

    def build(f: Flat, x: int) -> Any:
        given = [
            f.tensor(np.shape(each), "float32" if np.asarray(each).dtype.kind == "f" else "int32", data=each)
            for each in constants
        ]
        return f.op(op, [x, *given], f.tensor(shape, dtype), options, **fields)

    return build


def _after(first: Case, second: Case) -> Case:
    return lambda f, x: second(f, first(f, x))


def _pair(op: str, shape: Any = SHAPE, dtype: str = "float32", options: str | None = None, **fields: Any) -> Case:
    return lambda f, x: f.op(op, [x, f.input(SHAPE)], f.tensor(shape, dtype), options, **fields)


def _layer(op: str, weights: tuple[int, ...], shape: tuple[int, ...], options: str, **fields: Any) -> Case:
    return lambda f, x: f.op(op, [x, f.weights(*weights), f.weights(shape[-1])], f.tensor(shape), options, **fields)


def _transposed(op: str, weights: tuple[int, ...], shape: tuple[int, ...], options: str, **fields: Any) -> Case:
    return lambda f, x: f.op(op, [f.ints(shape), f.weights(*weights), x], f.tensor(shape), options, **fields)


def _added(constant: Case) -> Case:
    def build(f: Flat, x: int) -> Any:
        made = constant(f, x)
        return f.op("ADD", [x, f.op("CAST", [made], f.tensor(f.graph.tensors[made].shape))], f.tensor(SHAPE), "Add")

    return build


def _part_of_a_spectrum(op: str) -> Case:
    return _after(_op("RFFT2D", [8, 4], shape=(1, 4, 8, 3), dtype="complex64"), _op(op, shape=(1, 4, 8, 3)))


def _suppression(version: int) -> Case:
    def build(f: Flat, _: int) -> Any:
        limits = [f.tensor((), data=each) for each in (0.3, 0.2, 0.5)[: version - 2]]
        outputs = [f.tensor((5,), "int32"), *(f.tensor((5,)) for _ in range(version - 4)), f.tensor((), "int32")]
        return f.op(f"NON_MAX_SUPPRESSION_V{version}", [f.input((30, 4)), f.input((30,)), f.ints(5), *limits], outputs)

    return build


def _detections(f: Flat, _: int) -> Any:
    options = {"max_detections": 5, "max_classes_per_detection": 1, "num_classes": 3, "nms_iou_threshold": 0.5}
    options |= dict.fromkeys(("nms_score_threshold", "y_scale", "x_scale", "h_scale", "w_scale"), 1.0)
    operands: list[int | None] = [f.input((1, 50, 4)), f.input((1, 50, 4)), f.weights(50, 4)]
    return f.custom(
        "TFLite_Detection_PostProcess", operands, [f.tensor(()) for _ in range(4)], flexbuffers.Dumps(options)
    )


def _variable(f: Flat, x: int) -> Any:
    def handle(graph: Flat) -> Any:
        return graph.op("VAR_HANDLE", [], graph.tensor((), "resource"), "VarHandle", container="", sharedName="sum")

    first = f.subgraph()
    first.op("ASSIGN_VARIABLE", [handle(first), first.weights(*SHAPE)], [])
    f.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=first.returning([]))
    total = f.op("ADD", [x, f.op("READ_VARIABLE", [variable := handle(f)], f.tensor(SHAPE))], f.tensor(SHAPE), "Add")
    f.op("ASSIGN_VARIABLE", [variable, total], [])
    return f.op("NEG", [total], f.tensor(SHAPE))


def _loop(f: Flat, x: int) -> Any:
    test, body = f.subgraph(), f.subgraph()
    at, _ = test.input((), "int32"), test.input(SHAPE)
    going = test.returning(test.op("LESS", [at, test.ints(2)], test.tensor((), "bool")))
    count = body.op("ADD", [body.input((), "int32"), body.ints(1)], body.tensor((), "int32"), "Add")
    step = body.returning([count, body.op("TANH", [body.input(SHAPE)], body.tensor(SHAPE))])
    results = [f.tensor((), "int32"), f.tensor(SHAPE)]
    return f.op("WHILE", [f.ints(0), x], results, "While", condSubgraphIndex=going, bodySubgraphIndex=step)[1]


def _lists(f: Flat, x: int) -> Any:
    def call(verb: str, operands: list[int | None], shape: Any = (), dtype: str = "variant") -> Any:
        return f.custom(f"FlexTensorList{verb}", operands, f.tensor(shape, dtype))

    row = f.ints(SHAPE[1:])
    rows = call("FromTensor", [x, row])
    item = f.op("TANH", [call("GetItem", [rows, f.ints(0), row], SHAPE[1:], "float32")], f.tensor(SHAPE[1:]))
    reserved = call("Reserve", [row, call("Length", [rows], dtype="int32")])
    return call("Stack", [call("SetItem", [reserved, f.ints(0), item]), row], SHAPE, "float32")


def _sparse(f: Flat, x: int) -> Any:
    dense = f.op("DENSIFY", [f.sparse((6, 3), np.eye(6, 3, dtype=bool), np.ones((3, 1)))], f.tensor((6, 3)))
    return f.op("ADD", [x, dense], f.tensor(SHAPE), "Add")


def _unpooled(f: Flat, x: int) -> Any:
    window = struct.pack("<6i", 1, 2, 2, 2, 2, 0)
    pooled = f.custom("MaxPoolingWithArgmax2D", [x], [f.tensor((1, 2, 3, 3)) for _ in range(2)], window)
    return f.custom("MaxUnpooling2D", pooled, f.tensor(SHAPE), window)


def _cropped(f: Flat, x: int) -> Any:
    size = {"output_height": 4, "output_width": 6}
    crop = size | {
        "left_rotation_idx": 0,
        "right_rotation_idx": 1,
        "scale_x": 1.5,
        "scale_y": 2.0,
        "subset_idxs": [0, 1],
    }
    matrix = f.custom(
        "Landmarks2TransformMatrix", [f.input((1, 3, 3))], f.tensor((1, 4, 4)), flexbuffers.Dumps(crop), 2
    )
    return [
        f.custom("TransformTensorBilinear", [x, matrix], f.tensor(SHAPE), flexbuffers.Dumps(size), 2),
        f.custom("TransformLandmarks", [f.input((1, 5, 2)), matrix], f.tensor((1, 5, 2)), b"", 2),
    ]


def _pooled_volume(op: str) -> Case:
    window = flexbuffers.Dumps({"ksize": [1, 2, 2, 2, 1], "strides": [1, 2, 2, 2, 1], "padding": "VALID"})
    return lambda f, _: f.custom(op, [f.input((1, 4, 24, 24, 16))], f.tensor((1, 2, 12, 12, 16)), window)


_UNARY = """
    ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN
    SIN SQUARE TANH"""
_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
_PLANE = {"strideH": 1, "strideW": 1}
_VOLUME = {"strideD": 1, **_PLANE}
_PADS, _PADDED, _HALF, _ROW = [[0, 0], [1, 0], [0, 2], [0, 0]], (1, 5, 8, 3), (1, 2, 6, 3), [0.2, 0.5, 1.5]
_positive = _after(_op("ABS"), _op("ADD", 0.5, options="Add"))
_deepened = _op("EXPAND_DIMS", 1, shape=(1, *SHAPE))
_to_depth = _op("SPACE_TO_DEPTH", shape=(1, 2, 3, 12), options="SpaceToDepth", blockSize=2)

COMMON: dict[str, Case] = {
    **{op: _op(op) for op in _UNARY.split()},
    **{op: _after(_positive, _op(op)) for op in ("LOG", "RSQRT", "SQRT")},
    **{op: _pair(op) for op in ("ADD_N", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")},
    **{op: _pair(op, options=op.title()) for op in ("ADD", "MUL", "SUB")},
    **{op: _after(_op("ROUND"), _op(op, 0.0, dtype="bool")) for op in _COMPARISONS.split()},
    **{
        op: _op(op, [1], shape=(1, 6, 3), options="Reducer")
        for op in ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM")
    },
    **{op: _op(op, shape=_HALF, options="Pool2D", **WINDOW) for op in ("AVERAGE_POOL_2D", "MAX_POOL_2D")},
    **{op: _part_of_a_spectrum(op) for op in ("COMPLEX_ABS", "IMAG", "REAL")},
    **{f"NON_MAX_SUPPRESSION_V{version}": _suppression(version) for version in (4, 5)},
    "ARG_MAX": _op("ARG_MAX", 3, shape=SHAPE[:3], dtype="int32", options="ArgMax", outputType=2),
    "ARG_MIN": _op("ARG_MIN", 3, shape=SHAPE[:3], dtype="int32", options="ArgMin", outputType=2),
    "BATCH_MATMUL": _op("BATCH_MATMUL", [_ROW, _ROW[::-1]], shape=(1, 4, 6, 2), options="BatchMatMul", adjY=True),
    "BROADCAST_ARGS": _added(
        lambda f, _: f.op("BROADCAST_ARGS", [f.ints([2, 1, 1]), f.ints([4])], f.tensor((3,), "int32"))
    ),
    "BROADCAST_TO": _op("BROADCAST_TO", [2, 4, 6, 3], shape=(2, 4, 6, 3)),
    "CAST": _after(flags, _op("CAST")),
    "CONCATENATION": _pair("CONCATENATION", (1, 4, 6, 6), options="Concatenation", axis=3),
    "CONV_2D": _layer("CONV_2D", (3, 3, 3, 3), SHAPE, "Conv2D", **_PLANE),
    "CONV_3D": _after(_deepened, _layer("CONV_3D", (2, 3, 3, 3, 3), (1, *SHAPE), "Conv3D", **_VOLUME)),
    "CONV_3D_TRANSPOSE": _after(
        _deepened, _transposed("CONV_3D_TRANSPOSE", (2, 3, 3, 3, 3), (1, *SHAPE), "Conv3D", **_VOLUME)
    ),
    "DENSIFY": _sparse,
    "DEPTHWISE_CONV_2D": _layer(
        "DEPTHWISE_CONV_2D", (1, 3, 3, 3), SHAPE, "DepthwiseConv2D", depthMultiplier=1, **_PLANE
    ),
    "DEPTH_TO_SPACE": _after(
        _after(_to_depth, _op("NEG", shape=(1, 2, 3, 12))), _op("DEPTH_TO_SPACE", options="DepthToSpace", blockSize=2)
    ),
    "DIV": lambda f, x: f.op("DIV", [f.input(SHAPE), _positive(f, x)], f.tensor(SHAPE), "Div"),
    "FILL": _added(lambda f, _: f.op("FILL", [f.ints([3]), f.ints(2)], f.tensor((3,), "int32"))),
    "FLOOR_DIV": _op("FLOOR_DIV", 0.7),
    "FULLY_CONNECTED": _layer("FULLY_CONNECTED", (5, 72), (1, 5), "FullyConnected"),
    "GATHER": _op("GATHER", [3, 0], shape=_HALF, options="Gather", axis=1),
    "GATHER_ND": _op("GATHER_ND", [[0, 3], [0, 1]], shape=(2, 6, 3)),
    "L2_NORMALIZATION": _op("L2_NORMALIZATION", options="L2Norm"),
    "LEAKY_RELU": _op("LEAKY_RELU", options="LeakyRelu", alpha=0.2),
    "LOGICAL_AND": lambda f, x: f.op("LOGICAL_AND", [flags(f, x), flags(f, f.input(SHAPE))], f.tensor(SHAPE, "bool")),
    "LOGICAL_NOT": _after(flags, _op("LOGICAL_NOT", dtype="bool")),
    "LOGICAL_OR": lambda f, x: f.op("LOGICAL_OR", [flags(f, x), flags(f, f.input(SHAPE))], f.tensor(SHAPE, "bool")),
    "MIRROR_PAD": _op("MIRROR_PAD", _PADS, shape=_PADDED, options="MirrorPad"),
    "PACK": _pair("PACK", (2, *SHAPE), options="Pack", valuesCount=2),
    "PAD": _op("PAD", _PADS, shape=_PADDED),
    "PADV2": _op("PADV2", _PADS, 0.5, shape=_PADDED),
    "POW": _after(_positive, _op("POW", 1.3)),
    "PRELU": _op("PRELU", _ROW),
    "QUANTIZE": _after(lambda f, x: f.op("QUANTIZE", [x], f.tensor(SHAPE, "int8", 0.03)), _op("DEQUANTIZE")),
    "RANK": _added(_op("RANK", shape=(), dtype="int32")),
    "RESHAPE": _op("RESHAPE", [4, 18], shape=(4, 18)),
    "RESIZE_BILINEAR": _op("RESIZE_BILINEAR", [8, 12], shape=(1, 8, 12, 3), options="ResizeBilinear"),
    "RESIZE_NEAREST_NEIGHBOR": _op(
        "RESIZE_NEAREST_NEIGHBOR", [8, 12], shape=(1, 8, 12, 3), options="ResizeNearestNeighbor"
    ),
    "REVERSE_V2": _op("REVERSE_V2", [2]),
    "SELECT": lambda f, x: f.op("SELECT", [flags(f, x), x, f.input(SHAPE)], f.tensor(SHAPE)),
    "SELECT_V2": lambda f, x: f.op("SELECT_V2", [flags(f, x), x, f.weights(3)], f.tensor(SHAPE)),
    "SHAPE": _added(
        _after(
            _op("SHAPE", shape=(4,), dtype="int32", options="Shape", outType=2),
            _op("SLICE", [1], [3], shape=(3,), dtype="int32"),
        )
    ),
    "SLICE": _op("SLICE", [0, 1, 0, 0], _HALF, shape=_HALF),
    "SOFTMAX": _op("SOFTMAX", options="Softmax", beta=1.0),
    "SPLIT": lambda f, x: f.op("SPLIT", [f.ints(1), x], [f.tensor(_HALF), f.tensor(_HALF)], "Split", numSplits=2),
    "SPLIT_V": lambda f, x: f.op(
        "SPLIT_V", [x, f.ints([2, 2]), f.ints(1)], [f.tensor(_HALF), f.tensor(_HALF)], "SplitV", numSplits=2
    ),
    "SQUEEZE": _op("SQUEEZE", shape=SHAPE[1:], options="Squeeze", squeezeDims=[0]),
    "STRIDED_SLICE": _op("STRIDED_SLICE", [0] * 4, SHAPE, [1, 2, 1, 1], shape=_HALF, options="StridedSlice"),
    "TILE": _op("TILE", [1, 2, 2, 1], shape=(1, 8, 12, 3)),
    "TOPK_V2": lambda f, x: f.op(
        "TOPK_V2", [x, f.ints(2)], [f.tensor((1, 4, 6, 2), kind) for kind in ("float32", "int32")]
    ),
    "TRANSPOSE": _op("TRANSPOSE", [0, 2, 1, 3], shape=(1, 6, 4, 3)),
    "TRANSPOSE_CONV": _transposed("TRANSPOSE_CONV", (3, 2, 2, 3), (1, 8, 12, 3), "TransposeConv", strideH=2, strideW=2),
    "UNPACK": lambda f, x: f.op("UNPACK", [x], [f.tensor(SHAPE[:3]) for _ in range(3)], "Unpack", num=3, axis=3),
    "VAR_HANDLE": _variable,
    "WHILE": _loop,
    "ZEROS_LIKE": _added(_op("ZEROS_LIKE")),
}
# LiteRT lacks these or leaves part of their results unwritten, so other tests hold them against formulas.
WITHOUT_A_RUNTIME: dict[str, Case] = {
    "average of a volume": _pooled_volume("AveragePool3D"),
    "crop": _cropped,
    "detections": _detections,
    "largest of a volume": _pooled_volume("MaxPool3D"),
    "lists": _lists,
    "transposed": lambda f, x: f.custom(
        "Convolution2DTransposeBias",
        [x, f.weights(3, 2, 2, 3), f.weights(3)],
        f.tensor((1, 8, 12, 3)),
        struct.pack("<3i", 1, 2, 2),
    ),
    "unpool": _unpooled,
}
