import numpy as np
import pytest

import tvm_vx
from scripts.common.tflite_graphs import Flat
from scripts.common.trial import Trial, worst_db
from scripts.fuzz.tflite_recurrent_cases import RECURRENT, RELU6
from tests.support import check_simulated, saved_flat

SAME, VALID = 0, 1


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_ops_carry_their_state_like_litert(name):
    flat = Flat()
    trial = Trial(saved_flat(flat, RECURRENT[name](flat)), flat.samples(3))
    assert worst_db(trial.expected(), trial.twin()) >= 60


@pytest.mark.sim
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_ops_on_the_simulator(name):
    flat = Flat()
    path, samples = saved_flat(flat, RECURRENT[name](flat)), flat.samples(3)
    check_simulated(Trial(path, samples, "imx8mp", {"calibration": samples}), floor=20)


def int8(flat, *shape, scale=0.05, zero=-7):
    return flat.tensor(shape, "int8", scale, zero)


def layer(flat, x, name, shape, axis, result, options, first=(), **fields):
    scales = flat.random.uniform(0.0002, 0.002, shape[axis]).astype(np.float32)
    weights, bias = (
        flat.codes(shape, scales, axis=axis),
        flat.codes([shape[axis]], scales * np.float32(0.03), "int32", top=3000),
    )
    return flat.op(name, [*first, weights, x, bias] if first else [x, weights, bias], result, options, **fields)


def same(flat, *shape):
    return int8(flat, *shape, scale=0.03, zero=5)


WINDOW = {"strideH": 2, "strideW": 1, "padding": SAME}
POOL = {**WINDOW, "filterHeight": 3, "filterWidth": 2}
QUANTIZED = {
    "conv": lambda f, x: layer(
        f, x, "CONV_2D", (3, 3, 2, 4), 0, int8(f, 1, 3, 5, 3), "Conv2D", fusedActivationFunction=RELU6, **WINDOW
    ),
    "depthwise": lambda f, x: layer(
        f, x, "DEPTHWISE_CONV_2D", (1, 3, 2, 8), 3, int8(f, 1, 3, 5, 8), "DepthwiseConv2D", depthMultiplier=2, **WINDOW
    ),
    "transposed": lambda f, x: layer(
        f,
        x,
        "TRANSPOSE_CONV",
        (3, 3, 2, 4),
        0,
        int8(f, 1, 12, 5, 3),
        "TransposeConv",
        [f.ints([1, 12, 5, 3])],
        **WINDOW,
    ),
    "fc on 4-D": lambda f, x: layer(f, x, "FULLY_CONNECTED", (7, 120), 0, int8(f, 1, 7), "FullyConnected"),
    "average": lambda f, x: f.op("AVERAGE_POOL_2D", [x], same(f, 1, 3, 5, 4), "Pool2D", **POOL),
    "max": lambda f, x: f.op("MAX_POOL_2D", [x], same(f, 1, 3, 5, 4), "Pool2D", **POOL),
    "add": lambda f, x: f.op("ADD", [x, f.input((1, 6, 5, 4), "int8", 0.02, -9)], int8(f, 1, 6, 5, 4), "Add"),
    "mul": lambda f, x: f.op("MUL", [x, f.codes((4,), 0.01)], int8(f, 1, 6, 5, 4), "Mul"),
    "mean": lambda f, x: f.op("MEAN", [x, f.ints([1, 2])], int8(f, 1, 4, scale=0.01), "Reducer"),
    "logistic": lambda f, x: f.op("LOGISTIC", [x], int8(f, 1, 6, 5, 4, scale=1 / 256, zero=-128)),
    "softmax": lambda f, x: f.op("SOFTMAX", [x], int8(f, 1, 6, 5, 4, scale=1 / 256, zero=-128), "Softmax", beta=0.7),
    "hard swish": lambda f, x: f.op("HARD_SWISH", [x], int8(f, 1, 6, 5, 4)),
    "requantize": lambda f, x: f.op("QUANTIZE", [x], f.tensor((1, 6, 5, 4), "uint8", 0.04, 100)),
    "pad": lambda f, x: f.op("PAD", [x, f.ints([[0, 0], [1, 2], [0, 1], [0, 0]])], same(f, 1, 9, 6, 4)),
    "transpose": lambda f, x: f.op("TRANSPOSE", [x, f.ints([0, 3, 1, 2])], same(f, 1, 4, 6, 5)),
    "split": lambda f, x: f.op("SPLIT", [f.ints(3), x], [same(f, 1, 6, 5, 2) for _ in range(2)], "Split", numSplits=2),
    "strided slice": lambda f, x: f.op(
        "STRIDED_SLICE",
        [x, *map(f.ints, ([0, 1, 4, 2], [1, 6, 0, 3], [1, 2, -1, 1]))],
        same(f, 1, 3, 5),
        "StridedSlice",
        endMask=4,
        shrinkAxisMask=8,
    ),
    "bilinear": lambda f, x: f.op(
        "RESIZE_BILINEAR", [x, f.ints([12, 10])], same(f, 1, 12, 10, 4), "ResizeBilinear", halfPixelCenters=True
    ),
    "nearest": lambda f, x: f.op(
        "RESIZE_NEAREST_NEIGHBOR",
        [x, f.ints([9, 7])],
        same(f, 1, 9, 7, 4),
        "ResizeNearestNeighbor",
        halfPixelCenters=True,
    ),
    "arg max": lambda f, x: f.op("ARG_MAX", [x, f.ints(3)], f.tensor((1, 6, 5), "int32"), "ArgMax", outputType=2),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "llvm") for name in QUANTIZED),
        *(pytest.param(name, "imx8mp", marks=pytest.mark.sim) for name in QUANTIZED),
        *(pytest.param("conv", chip, marks=pytest.mark.sim) for chip in ("a311d", "a733", "s905d3")),
    ],
)
def test_each_quantized_op_is_within_one_step_of_litert(name, target):
    flat = Flat()
    trial = Trial(
        saved_flat(flat, QUANTIZED[name](flat, flat.input((1, 6, 5, 4), "int8", 0.03, 5))), flat.samples(2), target
    )
    results = trial.twin() if target == "llvm" else trial.simulated()
    for port, expected, got in zip(trial.lowered.outputs, trial.expected(), results, strict=True):
        assert np.abs(expected - got).max() <= (port.format.scale * 1.001 if port.format else 0)
    assert (trial.fallbacks, trial.products_on_shader, trial.uses_software) == ([], 0, False)


@pytest.mark.sim
def test_pack_of_one_tensor_twice_stays_in_one_region():
    flat, plain = Flat(), {"strideH": 1, "strideW": 1, "padding": VALID}
    first = flat.op(
        "CONV_2D",
        [flat.input((1, 5, 4, 3)), flat.weights(2, 2, 2, 3), flat.weights(2)],
        flat.tensor((1, 4, 3, 2)),
        "Conv2D",
        **plain,
    )
    packed = flat.op("PACK", [first, first], flat.tensor((1, 4, 3, 2, 2)), "Pack", valuesCount=2, axis=3)
    merged = flat.op("RESHAPE", [packed, flat.ints([1, 4, 6, 2])], flat.tensor((1, 4, 6, 2)))
    last = flat.op(
        "CONV_2D", [merged, flat.weights(3, 2, 3, 2), flat.weights(3)], flat.tensor((1, 3, 4, 3)), "Conv2D", **plain
    )
    path, samples = saved_flat(flat, last), flat.samples(3)
    check_simulated(Trial(path, samples, "imx8mp", {"calibration": samples}))


def test_unsupported_ops_are_listed_together():
    flat = Flat()
    x = flat.input((4,))
    outputs = [flat.op(name, [x], flat.tensor((4,))) for name in ("UNIQUE", "WHERE")]
    with pytest.raises(tvm_vx.UnsupportedError, match=r"(?s)UNIQUE \('t1'\).*WHERE \('t2'\)"):
        tvm_vx.load(saved_flat(flat, outputs))


@pytest.mark.parametrize("block", [1, 2])
def test_sparse_constants_are_made_dense(block):
    flat = Flat()
    kept = flat.random.random((4, 6 // block)) < 0.5
    blocks = flat.random.normal(0, 1, (kept.sum(), block))
    sparse = flat.sparse((4, 6), kept, blocks)
    y = flat.op("ADD", [flat.input((4, 6)), flat.op("DENSIFY", [sparse], flat.tensor((4, 6)))], flat.tensor((4, 6)))
    trial = Trial(saved_flat(flat, y), flat.samples(1))
    assert worst_db(trial.expected(), trial.twin()) > 100
