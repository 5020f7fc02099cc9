"""Files that version 0.1.0 wrote still open, and mean what they meant. Never write these fixtures anew."""

import json
import platform
from dataclasses import dataclass, replace

import numpy as np
import pytest

import tvm_vx
from tests.support import DIGITS_MODEL, DIGITS_TEST, ROOT
from tvm_vx import stages
from tvm_vx.quantization.search.outcome import Goal
from tvm_vx.quantization.stored.reading import parse_plan
from tvm_vx.quantization.stored.writing import plan_text
from tvm_vx.runtime.driver import sdk
from tvm_vx.tuning import candidates
from tvm_vx.tuning.candidates import tuned
from tvm_vx.tuning.records import Records

FIXTURES = ROOT / "tests" / "fixtures"
DEVICES = ["cpu", pytest.param("sim", marks=pytest.mark.sim)]
STRIDED = FIXTURES / "strided-v1.onnx"
STRIDED_OPTIONS = {"quantization": FIXTURES / "strided-v1.toml", "opt_level": 1}


@pytest.fixture
def any_sdk(monkeypatch):
    """Records only count for the SDK that made them, unless there is none to ask."""
    monkeypatch.setattr(sdk, "find", lambda: None)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored package holds x86-64 code")
@pytest.mark.parametrize("device", DEVICES)
def test_a_version_1_package_still_opens_and_runs(device):
    package = tvm_vx.Package.open(FIXTURES / "digits-v1.tar.gz")
    assert (package.manifest.format_version, tvm_vx.inspect(package).npu_regions) == (1, 1)
    assert tvm_vx.verify(DIGITS_MODEL, package, {"image": np.load(DIGITS_TEST)["image"][:8]}, device=device).passed


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored package holds x86-64 code")
@pytest.mark.parametrize("device", DEVICES)
def test_a_released_package_with_state_and_a_part_on_the_cpu_still_runs(device):
    package = tvm_vx.Package.open(FIXTURES / "mixed-released.tar.gz")
    frames = {"x": np.random.default_rng(1).normal(0, 1, (8, 1, 3, 6, 5)).astype(np.float32)}
    assert [each.node for each in package.manifest.fallbacks] == ["odd"]
    assert tvm_vx.verify(FIXTURES / "mixed-released.onnx", package, frames, device=device, min_sqnr=25).passed


def test_version_1_records_and_plans_still_open():
    assert {record.kind for record in Records(FIXTURES / "records-v1").all} >= {"kernel", "trial", "model"}
    assert tvm_vx.verify(
        DIGITS_MODEL, tvm_vx.compile(DIGITS_MODEL, "imx8mp", quantization=FIXTURES / "digits-v1.toml"), DIGITS_TEST
    ).passed


@pytest.mark.parametrize("name", ["digits-v1.toml", "strided-v1.toml", "digits-v2.toml", "clipped-v2.toml"])
def test_a_plan_is_written_back_with_the_same_content(name):
    old = parse_plan((FIXTURES / name).read_text()).plan
    assert old.tensors
    assert parse_plan(plan_text(old)).plan == old


def test_records_still_find_their_model_when_goals_gain_a_field(any_sdk, monkeypatch):
    @dataclass(frozen=True)
    class LaterGoal(Goal):
        added_later: int = 0

    monkeypatch.setattr(stages, "Goal", LaterGoal)
    records = Records(FIXTURES / "strided-records-v1")
    # What won for a layer also serves other models, so it would hide a key that has changed.
    records.all = [record for record in records.all if record.kind == "model"]
    package = tvm_vx.compile(STRIDED, "imx8mp", tuning_records=FIXTURES / "strided-records-v1", **STRIDED_OPTIONS)
    assert [choice[-1] for choice in package.manifest.choices if choice[0] == "stride"] == ["pool"]
    monkeypatch.setattr(candidates, "_for_like_models", lambda *_: None)
    options = tvm_vx.Options(**STRIDED_OPTIONS)
    assert list(tuned(records, stages.import_model(STRIDED, "imx8mp", options)).choices.values()) == ["pool"]
    assert not tuned(records, stages.import_model(STRIDED, "imx8mp", replace(options, min_sqnr=31.0))).choices


def test_a_recorded_plan_is_applied(any_sdk):
    imported = stages.import_model(DIGITS_MODEL, "imx8mp", tvm_vx.Options(quantization=FIXTURES / "digits-v1.toml"))
    winner = tuned(Records(FIXTURES / "replanned-records-v1"), imported)
    assert winner.planned.plan.layers["lstm | input | dense"].levels == 63


@pytest.mark.sim
def test_an_nbg_is_described_as_it_was(tmp_path):
    """Users' own programs read the description, and may rely on every key."""
    tvm_vx.compile(STRIDED, "imx8mp", tmp_path / "model.nb", output_format="nbg", **STRIDED_OPTIONS)
    old, new = (json.loads(path.read_text()) for path in (FIXTURES / "strided-v1.json", tmp_path / "model.json"))
    assert {key: new[key] for key in old} == old
