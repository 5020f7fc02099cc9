"""Where LiteRT works on codes, whatever their scales say."""

import numpy as np
import pytest

from scripts.common.tflite_graphs import Flat
from scripts.common.trial import Trial
from tests.support import saved_flat

SHAPE, POOL = (1, 4, 4, 4), {"filterHeight": 2, "filterWidth": 2, "strideH": 2, "strideW": 2}
CASES = {
    "MAXIMUM": lambda f: ([f.input(SHAPE, "int8", 0.2, 7)], SHAPE, {}),
    "MINIMUM": lambda f: ([f.codes(SHAPE, 0.2)], SHAPE, {}),
    "RESIZE_BILINEAR": lambda f: ([f.ints([8, 8])], (1, 8, 8, 4), {"options": "ResizeBilinear"}),
    "RESIZE_NEAREST_NEIGHBOR": lambda f: ([f.ints([8, 8])], (1, 8, 8, 4), {"options": "ResizeNearestNeighbor"}),
    "DEPTH_TO_SPACE": lambda f: ([], (1, 8, 8, 1), {"options": "DepthToSpace", "blockSize": 2}),
    "SPACE_TO_DEPTH": lambda f: ([], (1, 2, 2, 16), {"options": "SpaceToDepth", "blockSize": 2}),
    "MAX_POOL_2D": lambda f: ([], (1, 2, 2, 4), {"options": "Pool2D", **POOL}),
    "AVERAGE_POOL_2D": lambda f: ([], (1, 2, 2, 4), {"options": "Pool2D", **POOL}),
    "GATHER_ND": lambda f: ([f.ints([[0, 2], [0, 1]])], (2, 4, 4), {}),
    "PAD": lambda f: ([f.ints([[0, 0], [1, 1], [1, 1], [0, 0]])], (1, 6, 6, 4), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_unequal_scales(name):
    x = (flat := Flat()).input(SHAPE, "int8", 0.05, -3)
    others, shape, settings = CASES[name](flat)
    made = flat.op(name, [x, *others], flat.tensor(shape, "int8", 0.11, 20), **settings)
    trial = Trial(saved_flat(flat, made), flat.samples(2))
    np.testing.assert_allclose(trial.twin()[0], trial.expected()[0], atol=0.111)


@pytest.mark.parametrize("name", ["ADD", "MUL", "SUB"])
def test_a_fused_tanh_is_ignored(name):
    flat, options = Flat(), name.title()
    made = flat.op(
        name, [flat.input((4, 4)), flat.weights(4, 4)], flat.tensor((4, 4)), options, fusedActivationFunction=4
    )
    trial = Trial(saved_flat(flat, made), flat.samples(2))
    np.testing.assert_allclose(trial.twin()[0], trial.expected()[0], atol=1e-5)
