"""The zoo's recipes are well formed, and its runner takes a model the whole way."""

import hashlib
import shlex

import pytest

from scripts.common import whole_way
from scripts.zoo import recipes, samples
from scripts.zoo.run import GROUPS
from scripts.zoo.sources import Sources, Unavailable
from tests.support import DIGITS
from tvm_vx.cli.arguments import parser
from tvm_vx.options import TASKS


def test_each_recipe_has_flags_that_compile_takes():
    known = recipes.read_all().values()
    assert len(known) >= 20
    assert {recipe.group for recipe in known} == set(GROUPS)
    for recipe in known:
        parser().parse_args(["compile", "model", "--target", "imx8mp", *shlex.split(recipe.flags)])
        assert recipe.task in TASKS
        assert recipe.samples in samples.KINDS
        assert recipe.sha256 or recipe.made_by


def test_a_file_is_known_by_its_checksum(tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(b"another")
    (tmp_path / "renamed.onnx").write_bytes(b"wanted")
    monkeypatch.setattr("scripts.zoo.sources._from_repository", lambda *_: b"published")
    sources, source = Sources([tmp_path], tmp_path / "downloads"), "owner/repository@0:model.onnx"
    for content in (b"wanted", b"published"):
        assert sources.get(source, hashlib.sha256(content).hexdigest()).read_bytes() == content
    with pytest.raises(Unavailable, match="checksum differs"):
        sources.get(source, "0" * 64)


@pytest.mark.sim
@pytest.mark.long
def test_a_success_is_kept_and_a_failure_is_reported(needs, tmp_path, capsys):
    needs("cmake")
    good = whole_way.Job("good", DIGITS / "model.onnx", "t527", calibration=DIGITS / "calibration.npz")
    bad = whole_way.Job("bad", DIGITS / "model.onnx", "t527", ["--name", "9"])
    for tried in (["good", "bad"], ["bad"]):
        passed, failed = whole_way.outcomes([good, bad], tmp_path, 1)
        assert (passed.formats, passed.failure) == ({"c": "passed"}, "")
        assert "cannot start a C name" in failed.failure
        assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == [f"{name}:" for name in tried]
