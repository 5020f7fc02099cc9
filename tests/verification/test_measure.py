"""The measure of accuracy, on results that are spoiled in known ways."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvm_vx
from tests.support import saved, sigmoid
from tvm_vx.package.ports import Port
from tvm_vx.verification.measure.parts import Measure
from tvm_vx.verification.measure.readings import PLAIN, readings


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 1, shape)


def judged(expected, got, reading=PLAIN, rankings=None):
    port = Port("y", expected.shape[1:], "float32" if expected.dtype.kind == "f" else expected.dtype.name)
    measure = Measure([port], [reading], [[each] for each in expected], rankings)
    return {part.part: part for part in measure.judge([[each] for each in got])}


def worst(*arguments):
    return min(part.sqnr_db for part in judged(*arguments).values())


def reading_of(net, output):
    return readings(tvm_vx.load(saved(net, output)).graph)[0]


@given(st.floats(-1e6, 1e6), st.floats(1e-3, 1e3))
def test_the_signal_is_the_variance_at_any_offset(offset, spread):
    signal, noise = normal(8, 40), 0.01 * normal(8, 40, seed=1)
    by_formula = 10 * np.log10(signal.var() / np.mean(noise**2))
    found = judged(offset + spread * signal, offset + spread * (signal + noise))["values"]
    assert found.sqnr_db == pytest.approx(by_formula, abs=0.01)


def test_each_column_may_have_an_offset_of_its_own():
    expected = normal(16, 4) + np.array([1013, 293, -500, 50])
    assert worst(expected, expected + normal(16, 4, seed=1)) < 3


@pytest.mark.parametrize(("shape", "axis"), [((1, 8), 2), ((1, 8, 50), 2), ((1, 50, 85), 3), ((1, 3, 5, 5, 8), 5)])
def test_columns_of_unlike_range_are_judged_apart(shape, axis):
    large = (np.arange(shape[axis - 1]) < 4).reshape(-1, *[1] * (len(shape) - axis))
    expected = normal(8, *shape) * np.where(large, 300, 0.3)
    parts = judged(expected, expected * large)
    assert sorted(round(part.sqnr_db) for part in parts.values()) == [0, 200]


def test_classes_that_never_win_are_no_parts_of_their_own():
    powers = np.exp(normal(8, 1, 10) + np.linspace(-25, 5, 10))
    expected = powers / powers.sum(-1, keepdims=True)
    assert worst(expected, np.round(expected * 255) / 255) > 40


def test_the_graph_tells_the_parts_of_a_single_sample(net):
    x = net.input(1, 6)
    reading = reading_of(net, net.Concat(net.Mul(net.Sigmoid(x), np.float32([640] * 3 + [1] * 3)), x, axis=1))
    expected = np.hstack([sigmoid(row := normal(1, 6)) * ([640] * 3 + [1] * 3), row])[None]
    parts = judged(expected, np.where(np.arange(12) // 3 == 1, 0.5, expected), reading)
    assert [name for name, part in parts.items() if part.sqnr_db < 20 and not part.decisions] == ["[:, 3:6]"]
    assert parts["over 0.5"].decisions == 3


def test_what_a_mask_filled_is_no_signal(net):
    x = net.input(1, 12)
    reading = reading_of(net, net.Where(net.Greater(net.input(1, 12), 0.0), -100.0, x))
    expected = np.where(normal(8, 1, 12, seed=1) > 0, -100, normal(8, 1, 12))
    assert worst(expected, np.where(expected == -100, -100, 0), reading) < 1


@pytest.mark.parametrize("mask", [-1e4, -1e9, float(np.finfo(np.float32).min), -np.inf])
def test_masks_agree_and_hide_nothing(mask):
    hidden = normal(8, 1, 12, seed=1) > 0.5
    expected = normal(8, 1, 12) + np.where(hidden, mask, 0)
    assert worst(expected, expected) == 200
    assert worst(expected, np.where(hidden, expected, 0)) < 1
    assert worst(expected, np.where(hidden, 0, expected)) == -200


def test_a_nan_agrees_with_nothing():
    expected = np.where(np.arange(8) == 3, np.nan, normal(4, 8))
    assert (worst(expected, expected), worst(normal(4, 8), expected)) == (-200, -200)


@pytest.mark.parametrize(("margin", "passes"), [(0.01, True), (6.0, False)])
def test_a_flipped_choice_costs_its_margin(margin, passes):
    logits = normal(1, 100, 10)
    logits[0, 7, :2] = 4, 4 - margin
    expected = logits.argmax(-1)
    (part,) = judged(expected, expected + (np.arange(100) == 7), PLAIN, {0: list(logits)}).values()
    assert (part.sqnr_db > 30, part.sqnr_db > 20, part.flipped, part.decisions) == (passes, passes, 1, 100)


def test_whole_numbers_are_right_or_wrong():
    expected = np.arange(3000, 3064).reshape(4, 16)
    assert worst(expected, expected // 2 * 2) == pytest.approx(10 * np.log10(2))
