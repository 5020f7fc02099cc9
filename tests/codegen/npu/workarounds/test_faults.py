import re
from dataclasses import replace

import pytest

from scripts.boards.fault_cases import CASES
from scripts.boards.survey_faults import Finding, survey, try_fault
from scripts.common.trial import stop_drivers
from tests.support import ROOT
from tvm_vx.target import chips, find_chip
from tvm_vx.target.faults import faults


@pytest.fixture
def own_drivers(monkeypatch):
    """A fault may hang the driver instead of crashing it, or damage it for the tests that follow."""
    stop_drivers()
    monkeypatch.setenv("TVM_VX_DRIVER_TIMEOUT", "60")
    yield
    stop_drivers()


def test_the_fault_page_is_current(vxc):
    assert vxc("targets", "--faults")[:2] == (0, (ROOT / "docs" / "driver-faults.md").read_text(encoding="utf-8"))


def test_the_code_asks_for_exactly_the_faults_that_nothing_else_keeps():
    package = ROOT / "src" / "tvm_vx"
    # Some of the package's folders are links, which a recursive glob enters only when it starts from them.
    sources = [*package.glob("*.py"), *(path for folder in package.glob("*/") for path in folder.rglob("*.py"))]
    asked = {name for path in sources for name in re.findall(r'has_fault\(\s*"(.+?)"', path.read_text("utf-8"))}
    assert asked == {name for name, fault in faults().items() if not fault.kept_by}


def test_each_fault_has_a_reproducer_that_showed_it_or_says_why_not():
    reproduced = {name for name, fault in faults().items() if not (fault.no_reproducer or fault.reported_in)}
    assert set(CASES) == reproduced
    assert {name for name, fault in faults().items() if fault.seen_on} == reproduced


def test_the_chips_that_faults_name_exist():
    for fault in faults().values():
        assert {*(() if fault.chips == "all" else fault.chips), *fault.but, *fault.seen_on} <= set(chips()), fault.name


def test_a_rule_is_followed_wherever_its_fault_was_seen():
    assert [(name, chip) for name, fault in faults().items() for chip in fault.seen_on if not fault.affects(chip)] == []


@pytest.mark.sim
@pytest.mark.parametrize(
    ("fault", "chip", "finding"),
    [
        ("strided-slice", "a733", Finding.PRESENT),
        ("strided-slice", "imx8mp", Finding.ABSENT),
        ("joined-transposes", "a733", Finding.PRESENT),
        ("fp16-subnormals", "imx8mp", Finding.PRESENT),
    ],
)
def test_a_reproducer_is_right_with_the_rule_and_wrong_only_where_the_fault_is(fault, chip, finding):
    assert try_fault(fault, find_chip(chip)) == finding


@pytest.mark.sim
@pytest.mark.long  # The driver may hang here instead of crashing, and then gets its full minute.
def test_the_survey_fails_on_a_chip_that_lacks_a_rule_and_outlives_a_crash(capsys, own_drivers):
    unlisted = replace(find_chip("a733"), name="unlisted")
    assert survey(["long-32-bit-rows", "one-axis-maximum"], [unlisted]) == 1
    table, details = capsys.readouterr()
    assert re.search("the driver (crashed|gave no answer)", details)
    assert "| long-32-bit-rows | present |\n| one-axis-maximum | present |" in table
    assert "`long-32-bit-rows` is present on `unlisted`" in table
    assert "`one-axis-maximum`" not in table


@pytest.mark.sim
def test_the_survey_fails_where_a_rule_does_not_help(monkeypatch, capsys):
    (case,) = CASES["fp16-subnormals"]
    never_follows_the_rule = replace(case, make=lambda raw, _: case.make(raw, False))
    monkeypatch.setitem(CASES, "fp16-subnormals", [never_follows_the_rule])
    assert survey(["fp16-subnormals"], [find_chip("imx8mp")]) == 1
    assert "| fp16-subnormals | rule fails |" in capsys.readouterr().out
