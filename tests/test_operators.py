import differential
import pytest
from operator_cases import CASES, EVERY_CASE, FLOOR_DB, case_files, case_net, complaint
from support import ROOT
from trial import Trial, worst_db

from tvm_vx.report.operators import operators_page


def test_at_least_a_hundred_onnx_operators_have_a_case():
    assert len(CASES) >= 100
    assert all(op in {node.op_type for node in case_net(op)[0].nodes} for op in CASES)


@pytest.mark.parametrize("op", EVERY_CASE)
def test_on_the_cpu(op, tmp_path):
    for case in case_files(op, tmp_path):
        trial = Trial(*case)
        assert worst_db(trial.expected(), trial.twin()) >= 60


@pytest.mark.sim
@pytest.mark.parametrize("op", EVERY_CASE)
def test_on_the_simulator_in_every_format(op):
    assert {precision: found for precision in FLOOR_DB if (found := complaint(op, "imx8mp", precision))} == {}


def test_the_operator_page_is_current():
    assert (ROOT / "docs" / "operators.md").read_text() == operators_page()


def test_random_graphs_on_the_twin():
    assert list(differential.failures(range(1000, 1030), simulator=False)) == []


@pytest.mark.sim
def test_random_graphs_on_the_simulator():
    assert list(differential.failures(range(0, 40, 2), simulator=True)) == []


def test_a_failing_graph_shrinks_to_the_step_that_fails():
    recipe = differential.Recipe(1, (("pad", 1), ("dense", 2), ("softmax", 3), ("clip", 4)))
    smallest = differential.shrink(recipe, lambda each: any(node.op_type == "Softmax" for node in each.net()[0].nodes))
    assert smallest.steps == (("softmax", 3),)
