"""TFLite's rarer operators, against LiteRT, and MediaPipe's, against their formulas."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from scripts.common.tflite_graphs import Flat
from scripts.common.trial import Trial, worst_db
from scripts.fuzz.tflite_cases import COMMON, ON_THE_CPU, ON_THE_NPU, SHAPE
from tests.support import check_simulated, saved_flat


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "llvm") for name in ON_THE_NPU | ON_THE_CPU | COMMON),
        *(pytest.param(name, "imx8mp", marks=pytest.mark.sim) for name in ON_THE_NPU),
    ],
)
def test_against_litert(name, target):
    flat = Flat()
    trial = Trial(
        saved_flat(flat, (ON_THE_NPU | ON_THE_CPU | COMMON)[name](flat, flat.input(SHAPE))), flat.samples(4), target
    )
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
