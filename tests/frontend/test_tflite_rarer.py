"""TFLite's rarer operators, against LiteRT, and MediaPipe's, against their formulas."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from scripts.common.tflite_graphs import Flat
from scripts.common.trial import Trial, worst_db
from tests.support import check_simulated, saved_flat

SHAPE = (1, 4, 6, 3)


def flags(f, x):
    return f.op("GREATER", [x, f.tensor((), data=0.3)], f.tensor(SHAPE, "bool"))


def branches(f, x):
    bodies = [f.subgraph(), f.subgraph()]
    then, otherwise = (
        b.returning(b.op(op, [b.input(SHAPE)], b.tensor(SHAPE))) for b, op in zip(bodies, ("TANH", "NEG"))
    )
    mean = f.op("MEAN", [x, f.ints([0, 1, 2, 3])], f.tensor(()), "Reducer")
    condition = f.op("GREATER", [mean, f.tensor((), data=0)], f.tensor((), "bool"))
    return f.op("IF", [condition, x], f.tensor(SHAPE), "If", thenSubgraphIndex=then, elseSubgraphIndex=otherwise)


def composite(f, x):
    body = f.subgraph()
    index = body.returning(body.op("TANH", [body.input(SHAPE)], body.tensor(SHAPE)))
    y = f.op("STABLEHLO_COMPOSITE", [x], f.tensor(SHAPE))
    f.graph.operators[-1].builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    f.graph.operators[-1].builtinOptions2 = schema.StableHLOCompositeOptionsT("squash", index, [0])
    return y


def svdf(f, x):
    rows = f.op("RESHAPE", [x, f.ints([2, 36])], f.tensor((2, 36)))
    operands = [rows, f.weights(8, 36), f.weights(8, 3), f.weights(4), f.tensor((2, 24), variable=True)]
    return f.op("SVDF", operands, f.tensor((2, 4)), "SVDF", rank=2, fusedActivationFunction=1)


def to_batch(f, x):
    return f.op("SPACE_TO_BATCH_ND", [x, f.ints([2, 3]), f.ints([[1, 1], [3, 0]])], f.tensor((6, 3, 3, 3)))


WINDOW = {"strideH": 2, "strideW": 1, "filterHeight": 3, "filterWidth": 2}
ON_THE_NPU = {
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


def places(f, x):
    return f.op(
        "ARG_MAX",
        [f.op("RESHAPE", [x, f.ints([4, 18])], f.tensor((4, 18))), f.ints(1)],
        f.tensor((4,), "int32"),
        "ArgMax",
        outputType=2,
    )


ON_THE_CPU = {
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


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "llvm") for name in ON_THE_NPU | ON_THE_CPU),
        *(pytest.param(name, "imx8mp", marks=pytest.mark.sim) for name in ON_THE_NPU),
    ],
)
def test_against_litert(name, target):
    flat = Flat()
    trial = Trial(saved_flat(flat, (ON_THE_NPU | ON_THE_CPU)[name](flat, flat.input(SHAPE))), flat.samples(4), target)
    assert worst_db(trial.expected(), trial.twin() if target == "llvm" else trial.simulated()) > 55
    assert trial.fallbacks == []


@pytest.mark.sim
def test_four_bit_weights_run_on_the_nn_engine():
    flat = Flat()
    nibbles = flat.random.integers(-7, 8, 5 * 16) & 15
    weights = flat.tensor((5, 16), "int8", 0.04, data=(nibbles[::2] | nibbles[1::2] << 4).astype(np.int8))
    flat.graph.tensors[weights].type = schema.TensorType.INT4
    y = flat.op(
        "FULLY_CONNECTED",
        [flat.input((3, 16), "int8", 0.03), weights, None],
        flat.tensor((3, 5), "int8", 0.04),
        "FullyConnected",
    )
    check_simulated(Trial(saved_flat(flat, y), flat.samples(2), "imx8mp"), 40)


@pytest.mark.sim
def test_int16_codes_of_any_scale_run_on_the_npu_and_still_saturate():
    flat = Flat()
    x = flat.input((4, 8), "int16", 0.00013)
    y = flat.op("ADD", [x, flat.codes((8,), 0.00007, "int16", top=30000)], flat.tensor((4, 8), "int16", 0.00007), "Add")
    samples = {"t0": flat.random.integers(-32768, 32768, (2, 4, 8)).astype(np.int16)}
    trial = check_simulated(Trial(saved_flat(flat, y), samples, "imx8mp"), 70)
    assert (np.abs(trial.expected()[0]) > 2.29).mean() > 0.2


def test_mediapipe_pools_and_unpools():
    flat, options = Flat(), struct.pack("<6i", 1, 2, 2, 2, 2, 0)
    pooled = flat.custom(
        "MaxPoolingWithArgmax2D", [flat.input(SHAPE)], [flat.tensor((1, 2, 3, 3)) for _ in "vi"], options
    )
    path, samples = (
        saved_flat(flat, flat.custom("MaxUnpooling2D", pooled, flat.tensor(SHAPE), options)),
        flat.samples(2),
    )
    tiles = samples["t0"].reshape(2, 2, 2, 3, 2, 3)
    wanted = np.where(tiles == tiles.max((2, 4), keepdims=True), tiles, 0).reshape(2, *SHAPE)
    np.testing.assert_array_equal(Trial(path, samples).twin()[0], wanted)


def test_mediapipe_crops_around_landmarks_and_maps_points_back():
    """The image holds its own coordinates, so the crop shows where each of its pixels came from."""
    flat, size = Flat(), {"output_height": 4, "output_width": 6}
    crop = size | {
        "left_rotation_idx": 0,
        "right_rotation_idx": 1,
        "scale_x": 1.5,
        "scale_y": 2.0,
        "subset_idxs": [0, 1, 2],
    }
    marks, image, points = (flat.input(shape) for shape in ((1, 3, 3), (1, 20, 20, 2), (1, 24, 2)))
    matrix = flat.custom("Landmarks2TransformMatrix", [marks], flat.tensor((1, 4, 4)), flexbuffers.Dumps(crop), 2)
    warped = flat.custom(
        "TransformTensorBilinear", [image, matrix], flat.tensor((1, 4, 6, 2)), flexbuffers.Dumps(size), 2
    )
    path = saved_flat(
        flat, [warped, flat.custom("TransformLandmarks", [points, matrix], flat.tensor((1, 24, 2)), b"", 2)]
    )
    # A box of 8 by 3 around (5, 9), turned by half a radian.
    turn, centre = np.array([[np.cos(0.5), np.sin(0.5)], [-np.sin(0.5), np.cos(0.5)]]), np.array([5, 9])
    corners = np.array([[-4, -1.5], [4, -1.5], [1, 1.5]]) @ turn + centre
    whole, pixels = (np.moveaxis(np.indices(shape)[::-1], 0, -1) + 0.5 for shape in ((20, 20), (4, 6)))
    given = np.c_[corners, np.ones(3)], whole, pixels.reshape(24, 2)
    warped, mapped = Trial(path, {f"t{at}": np.float32(x)[None, None] for at, x in enumerate(given)}).twin()
    wanted = ((pixels - [3, 2]) * [8 * 1.5 / 6, 3 * 2.0 / 4]) @ turn + centre
    inside = (np.abs(wanted - 10) <= 9.5).all(-1, keepdims=True)
    assert 0 < inside.sum() < 24
    np.testing.assert_allclose(mapped.reshape(4, 6, 2), wanted, atol=1e-4)
    np.testing.assert_allclose(warped[0, 0], wanted * inside, atol=1e-4)
