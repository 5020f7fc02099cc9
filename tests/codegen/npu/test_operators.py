import pytest

from scripts.common.trial import Trial, worst_db
from scripts.fuzz.operator_cases import CASES, EVERY_CASE, FLOOR_DB, case_files, case_net, complaint
from tests.support import ROOT
from tvm_vx.inspection.operators import imported_operators, operators_by_place, operators_page


def test_at_least_135_onnx_operators_have_a_case():
    assert len(CASES) >= 135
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


@pytest.mark.parametrize(("source", "expanded"), [("ONNX", CASES), ("TFLite", ())])
def test_the_page_places_every_operator_once(source, expanded):
    placed = [name for _, names in operators_by_place(source) for name in names.split(", ")]
    assert sorted(placed) == sorted({*imported_operators()[source], *expanded})
