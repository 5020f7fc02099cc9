import numpy as np
import pytest

from scripts.fuzz.differential import recipes
from scripts.fuzz.intervals import Interval, result_interval
from scripts.fuzz.recipe import Recipe, shrink
from scripts.fuzz.seeded_bugs import BUGS, catching_graph
from scripts.fuzz.verdict import Outcome, verdict
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.target import chips


def _wrong(chosen, simulator):
    return [
        (str(each), found.reason) for each in chosen if (found := verdict(each, simulator)).outcome == Outcome.WRONG
    ]


def test_random_graphs_on_the_twin():
    assert _wrong(recipes(range(1000, 1007), [*chips()]), simulator=False) == []


@pytest.mark.sim
def test_random_graphs_on_the_simulator():
    assert _wrong(recipes(range(3), ["imx8mp"]), simulator=True) == []


@pytest.mark.parametrize(
    "name", ["weights-zeroed", "ranges-a-fifth-short", pytest.param("padding-on-the-wrong-side", marks=pytest.mark.sim)]
)
def test_a_seeded_bug_is_caught(name):
    assert catching_graph(BUGS[name])


@pytest.mark.parametrize(
    "operator", [ops.Softmax(1), ops.HardSwish(), ops.Silu(), ops.Sin(), ops.PRelu(), ops.Divide()]
)
def test_an_interval_holds_every_result_and_little_more(operator):
    random, count = np.random.default_rng(0), 1 + isinstance(operator, ops.Broadcasting)
    middles = np.linspace(-3, 3, 12).reshape(6, 2), np.full((6, 2), -2.0)
    operands = [Interval(middle - 0.3, middle + 0.3) for middle in middles[:count]]
    results = [operator.evaluate([random.uniform(*each) for each in operands]) for _ in range(500)]
    low, high = result_interval(Node(operator, (), (6, 2), "float32"), operands)
    assert ((low <= results) & (results <= high)).all()
    assert (high - low).sum() < 2 * np.ptp(results, 0).sum()


def test_a_failing_graph_shrinks_to_the_step_that_fails():
    recipe = Recipe(1, (("pad", 1), ("dense", 2), ("softmax", 3), ("clip", 4)))
    smallest = shrink(recipe, lambda each: any(node.op_type == "Pad" for node in each.net()[0].nodes))
    assert smallest.steps == (("pad", 1),)
