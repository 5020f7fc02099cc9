"""Every operator, and random graphs, as TFLite's builtins against onnxruntime."""

from argparse import Namespace

import pytest

from scripts.fuzz.delegates import operator_verdict, recipe_verdict
from scripts.fuzz.differential import recipes, varied
from scripts.fuzz.operator_cases import EVERY_CASE
from scripts.fuzz.outcomes import Outcome

IN_LITERT = Namespace(chip="imx8mp", delegate="vx", simulator=False)


@pytest.mark.parametrize("op", EVERY_CASE)
def test_each_operator_in_litert(op):
    verdicts = [operator_verdict(op, in_uint8, IN_LITERT) for in_uint8 in (True, False)]
    assert [each for each in verdicts if each.outcome != Outcome.PASSED] == []


@pytest.mark.sim
def test_a_floor_division_is_exact_under_the_delegate():
    """Its own FLOOR_DIV makes 10 of 1 // 0.1."""
    found = operator_verdict("FLOOR_DIV", False, Namespace(chip="imx8mp", delegate="vx", simulator=True))
    assert found.outcome == Outcome.PASSED, found.reason


@pytest.mark.parametrize(
    ("delegate", "simulator", "count"),
    [
        ("vx", False, 40),
        ("teflon", False, 60),
        pytest.param("vx", True, 300, marks=[pytest.mark.sim, pytest.mark.long]),
    ],
)
def test_random_graphs(delegate, simulator, count):
    given = Namespace(chip="imx8mp", delegate=delegate, simulator=simulator)
    verdicts = {x.seed: recipe_verdict(x, given) for x in varied(recipes(range(count), ["imx8mp"]), False)}
    assert {seed: each.reason for seed, each in verdicts.items() if each.outcome == Outcome.WRONG} == {}
    assert sum(each.outcome == Outcome.PASSED for each in verdicts.values()) > count / 2
