"""The search for precisions: what it measures, what it solves, and what users may rely on."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_vx
from scripts.common.onnx_graphs import Net
from tests.support import DIGITS_CALIBRATION, DIGITS_MODEL, saved
from tvm_vx import parallel, stages
from tvm_vx.package.archive import PLAN_FILE
from tvm_vx.quantization.evaluation import evaluator
from tvm_vx.quantization.search.solver import frontier
from tvm_vx.quantization.search.space import NARROW, WIDE, PrecisionVariable
from tvm_vx.quantization.search.trials import Trials


def uneven_net():
    """Convolutions with loud weights here and there, so that each target has a mix of its own."""
    net = Net()
    y = net.input(1, 8, 40, 40)
    for loudest in (1, 6, 2, 12, 3, 1):
        weights = net.weights(8, 8, 3, 3, scale=0.12)
        weights[0, 0, 0, 0] *= loudest
        y = net.Tanh(net.Conv(y, weights, pads=[1] * 4))
    return saved(net, y), net.samples(20)


def plan_text(path, samples):
    return tvm_vx.compile(path, "imx8mp", calibration=samples).files[PLAN_FILE]


def test_the_order_of_the_samples_changes_nothing():
    images = np.load(DIGITS_CALIBRATION)["image"][:40]
    orders = (np.random.default_rng(seed).permutation(40) for seed in range(3))
    assert len({plan_text(DIGITS_MODEL, {"image": images[order]}) for order in orders}) == 1


def test_a_second_core_changes_nothing(monkeypatch):
    path, samples = uneven_net()
    monkeypatch.setattr(evaluator, "_WORK_WORTH_A_FORK", 0)
    with_two = plan_text(path, samples)
    monkeypatch.setattr(parallel, "_may_fork", lambda: False)
    assert plan_text(path, samples) == with_two


def test_asking_for_less_never_costs_more():
    path, samples = uneven_net()
    cycles = []
    for target in (20, 26, 29, 29.5, 30, 33, 38, 45):
        options = tvm_vx.Options(calibration=samples, min_sqnr=target)
        lowered = stages.by_default(stages.import_model(path, "imx8mp", options))
        assert lowered.planned.outcome.accuracy.sqnr_db >= target
        cycles.append(lowered.estimate().cautious_cycles)
    assert cycles == sorted(cycles)
    assert len(set(cycles)) > 2


class Levels(Trials):
    """Each plan is its own accuracy."""

    def __init__(self):
        pass

    def level(self, plan, target, likely_next=None):
        return plan


@settings(max_examples=200)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=20))
def test_a_lower_target_never_ends_at_a_later_plan_even_if_accuracy_goes_up_and_down(levels):
    plans = [lambda level=level: level for level in levels]
    found = [Levels().first_passing(plans, target, len(plans)) for target in range(11)]
    assert all(levels[at] >= target for target, at in enumerate(found) if at is not None)
    places = [len(plans) if at is None else at for at in found]
    assert places == sorted(places)


class ChainCosts:
    """Layers in a row. A wide one costs more, and so does each change of format."""

    def __init__(self, variables, extra):
        self.variables, self.extra = variables, extra

    def total(self, decisions):
        wide = [decisions[each] == WIDE for each in self.variables]
        return 1000 + np.dot(wide, self.extra) + 40 * sum(a != b for a, b in itertools.pairwise(wide))

    def around(self, variable, decisions):
        return self.total(decisions)

    def neighbours(self, variable):
        return set(self.variables)


@pytest.mark.parametrize("seed", range(5))
def test_the_solutions_are_near_the_best_of_all_combinations(seed):
    random, variables = np.random.default_rng(seed), [PrecisionVariable(None, str(at), ()) for at in range(8)]
    options = {each: {NARROW: 10 ** random.uniform(-4, -2), WIDE: 1e-7} for each in variables}
    costs = ChainCosts(variables, random.uniform(20, 200, 8))
    every = [dict(zip(variables, choices)) for choices in itertools.product((NARROW, WIDE), repeat=8)]
    priced = [(costs.total(each), sum(options[x][choice] for x, choice in each.items())) for each in every]
    solutions = frontier(options, costs, spacing=0.02)
    assert [each.cycles for each in solutions] == pytest.approx([costs.total(each.decisions) for each in solutions])
    for target in (1e-2, 3e-3, 1e-3, 3e-4):
        ours = min((each.cycles for each in solutions if each.noise <= target), default=math.inf)
        assert ours <= 1.1 * min(cycles for cycles, noise in priced if noise <= target)
