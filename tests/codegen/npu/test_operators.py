import onnx
import pytest

import tvm_vx
from scripts.common.onnx_graphs import Net
from scripts.common.trial import CALIBRATING, held_out
from scripts.fuzz.operator_cases import CASES, EVERY_CASE, FLOOR_DB, case_files, case_net, complaint
from tests.support import ROOT
from tvm_vx.inspection.operators import imported_operators, operators_by_place, operators_page

PARTS = 24


@pytest.mark.parametrize("op", EVERY_CASE)
def test_as_a_package_for_the_cpu(op, tmp_path):
    assert op not in CASES or op in {node.op_type for node in case_net(op)[0].nodes}
    for path, samples in case_files(op, tmp_path):
        assert tvm_vx.verify(path, tvm_vx.compile(path, "llvm"), samples, min_sqnr=60).passed


def side_by_side(operators, folder):
    """One model that holds all these cases, and its samples."""
    whole, samples = None, {}
    for op in operators:
        ((path, own),) = case_files(op, folder, CALIBRATING + 2)
        model = onnx.compose.add_prefix(onnx.load(path), f"{op}.")
        samples |= {f"{op}.{name}": each for name, each in own.items()}
        if whole is None:
            whole = model
        else:
            whole.graph.MergeFrom(model.graph)
    onnx.save(whole, folder / "whole.onnx")
    return folder / "whole.onnx", samples


@pytest.mark.sim
@pytest.mark.parametrize("part", [0, *(pytest.param(each, marks=pytest.mark.long) for each in range(1, PARTS))])
def test_through_the_printed_cpp(part, tmp_path):
    """The tests below hand the driver its graph as data. This one goes the user's way, with many cases at once."""
    path, samples = side_by_side([op for op in CASES if case_net(op)[0].opset == Net().opset][part::PARTS], tmp_path)
    judged, others = held_out(samples)
    package = tvm_vx.compile(path, "imx8mp", calibration=others, precision="fp16" if part % 2 else "int16")
    assert not package.folder("precompiled")
    result = tvm_vx.verify(path, package, judged, device="sim", min_sqnr=35)
    assert result.passed, [(each.name, each.sqnr_db) for each in result.outputs if each.sqnr_db < 35]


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
