"""No command replaces a file that it reads, that is not ours, or that was changed, and none runs a model's code."""

import json
import signal
import subprocess
import tarfile

import numpy as np
import pytest
from PIL import Image

import tvm_vx
from scripts.common.onnx_graphs import Net
from tests.support import ROOT, saved
from tvm_vx import files
from tvm_vx.destinations import Destinations
from tvm_vx.export import nbg
from tvm_vx.export.projects import folders

MINE = "MY WORK"


@pytest.fixture
def compiling(net, vxc, tmp_path):
    """Runs `vxc compile` on a small model, beside its samples in c.npy."""
    model = saved(net, net.Conv(net.input(1, 3, 8, 8), net.weights(4, 3, 3, 3)))
    np.save(tmp_path / "c.npy", net.random.random((16, 1, 3, 8, 8), np.float32))

    def run(*flags):
        return vxc("compile", model, "--target", "imx8mp", *flags)[0]

    run.model = model
    return run


def test_an_earlier_result_is_replaced_and_no_other_file_is(compiling, vxc, tmp_path):
    writers = {
        "m.tar": lambda *flags: compiling("--calibration", "c.npy", "-o", "m.tar", *flags),
        "m.tar.relax": lambda *flags: compiling("-o", "m.tar", "--dump-code", "relax", *flags),
        "plan": lambda *flags: compiling("--calibration", "c.npy", "--save-quantization", "plan", *flags),
        "out.npz": lambda *flags: vxc("run", "m.tar", "-i", "c.npy", "-o", "out.npz", *flags)[0],
        "table.csv": lambda *flags: vxc("inspect", "m.tar", "--csv", "table.csv", *flags)[0],
        "page.html": lambda *flags: vxc("inspect", "m.tar", "--html", "page.html", *flags)[0],
        "check.html": lambda *x: vxc("verify", compiling.model, "m.tar", "-i", "c.npy", "--html", "check.html", *x)[0],
    }
    for name, write in writers.items():
        (tmp_path / name).write_text(MINE)
        assert (name, write(), (tmp_path / name).read_text()) == (name, 2, MINE)
        assert (name, write("--force"), write()) == (name, 0, 0)
        assert MINE.encode() not in (tmp_path / name).read_bytes()


def test_a_plan_that_was_edited_or_is_read_stays(compiling, tmp_path):
    assert compiling("--calibration", "c.npy", "--save-quantization", "plan.toml") == 0
    (tmp_path / "link.toml").symlink_to("plan.toml")
    assert compiling("--quantization", "plan.toml", "-o", "link.toml") == 2
    assert compiling("--calibration", "c.npy", "--save-quantization", "same", "-o", "same") == 2
    (plan := tmp_path / "plan.toml").write_text(edited := plan.read_text() + f"# {MINE}\n")
    assert compiling("--calibration", "c.npy", "--save-quantization", "plan.toml") == 2
    assert (plan.read_text(), (tmp_path / "same").exists()) == (edited, False)


def test_results_that_are_this_commands_inputs_stay(net, vxc, tmp_path):
    tvm_vx.compile(saved(net, net.Neg(net.input(1, 4, name="neg0"))), "llvm", tmp_path / "m.tar")
    assert vxc("run", "m.tar", "-o", "data/a.npz")[0] == 0
    code, _, said = vxc("run", "m.tar", "-i", "data/a.npz", "-o", "data/a.npz")
    assert (code, "both read and written" in said) == (2, True)


def test_drawings_never_replace_the_photos_behind_links(compiling, vxc, tmp_path):
    for folder in ("originals", "linked"):
        (tmp_path / folder).mkdir()
    Image.effect_noise((8, 8), 60).convert("RGB").save(photo := tmp_path / "originals" / "a.jpg")
    (tmp_path / "linked" / "a.jpg").symlink_to(photo)
    assert compiling("--std", "255", "-o", "m.tar") == 0
    original, verifying = photo.read_bytes(), ("verify", compiling.model, "m.tar", "-i")
    assert (vxc(*verifying, "linked", "--draw", "originals")[0], photo.read_bytes()) == (2, original)
    for _ in range(2):  # The first drawings are neither photos to test on, nor in the way.
        code, printed, _ = vxc(*verifying, "originals", "--draw", "originals/drawn")
        assert (code, printed.startswith("1 sample")) == (0, True)


def test_a_private_file_stays_private(tmp_path):
    (path := tmp_path / "secret").touch(0o600)
    Destinations().write({path: b"new"})
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def export(folder, content, force=False):
    folders.write_folder(folder, content, Destinations(force=force))
    listed = (path for path in folder.rglob("*") if path.is_file() and path.name != folders.RECORD)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in listed}


def test_a_project_keeps_its_users_work(tmp_path):
    first = {"main.c": b"demo", "model.c": b"one", "vx_region_0.nb": b"0", "vx_region_1.nb": b"1", "old.c": b"old"}
    export(folder := tmp_path / "project", first)
    mine = {"main.c": b"mine", "old.c": b"mine too", "vx_region_notes.txt": b"notes"}
    for name, content in mine.items():
        (folder / name).write_bytes(content)
    second, place = {"main.c": b"demo", "model.c": b"two", "vx_region_0.nb": b"00"}, folder.stat().st_ino
    assert (export(folder, second), folder.stat().st_ino) == (second | mine, place)
    with pytest.raises(tvm_vx.InputError, match=r"main\.c.*--force"):
        export(folder, third := second | {"main.c": b"new demo", "model.c": b"three"})
    assert (folder / "model.c").read_bytes() == b"two"
    assert export(folder, third, force=True) == mine | third


def test_a_projects_list_deletes_nothing_outside_it(tmp_path):
    export(tmp_path / "other", {"kept.c": b"x"})
    (folder := tmp_path / "project").mkdir()
    (folder / folders.RECORD).write_text(
        (tmp_path / "other" / folders.RECORD).read_text().replace("kept", "../other/kept")
    )
    export(folder, {"main.c": b"demo"})
    assert (tmp_path / "other" / "kept.c").exists()


def test_ctrl_c_waits_until_all_files_are_in_place(tmp_path, monkeypatch):
    export(folder := tmp_path / "project", {"a.c": b"old", "b.c": b"old"})
    replace = files.Path.replace
    monkeypatch.setattr(files.Path, "replace", lambda *paths: (signal.raise_signal(signal.SIGINT), replace(*paths)))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        export(folder, {"a.c": b"new", "b.c": b"new"})
    signal.signal(signal.SIGINT, before)
    assert [(folder / name).read_bytes() for name in ("a.c", "b.c")] == [b"new", b"new"]
    assert subprocess.run(["sha256sum", "--quiet", "-c", folders.RECORD], cwd=folder).returncode == 0


@pytest.mark.sim
def test_an_nbg_spares_a_description_that_is_not_its_own(compiling, tmp_path):
    flags, description = ("--calibration", "c.npy", "-f", "nbg", "-o", "model.nb"), tmp_path / "model.json"
    description.write_text(json.dumps({"labels": MINE}))
    assert (compiling(*flags), (tmp_path / "model.nb").exists()) == (2, False)
    assert (compiling(*flags, "--force"), compiling(*flags)) == (0, 0)
    description.write_text(description.read_text().replace('"x"', '"renamed"', 1))
    assert compiling(*flags) == 2


def test_results_of_the_last_release_are_known_as_results():
    fixtures = ROOT / "tests" / "fixtures"
    assert nbg.is_an_untouched_description(fixtures / "strided-released.json")
    assert nbg.is_described(*[fixtures / "strided-released.nb"] * 2)
    Destinations().claim(fixtures / "digits-v1.tar.gz")


def test_a_package_holds_none_of_its_samples(tmp_path):
    net = Net()
    model, secret = saved(net, net.MatMul(net.input(1, 16), net.weights(16, 8))), net.weights(16)
    alike = secret + net.weights(16, 1, 16, scale=1e-4)
    tvm_vx.compile(model, "imx8mp", tmp_path / "m.tar", calibration=alike, precision="uint8")
    with tarfile.open(tmp_path / "m.tar") as archive:
        plan = archive.extractfile("quantization.toml").read().decode()
    assert "[bias_corrections]" in plan
    assert sum(f"{value:.2f}"[:-1] in plan for value in secret[np.abs(secret) > 0.1]) < 8


def test_a_file_past_the_limit_is_refused_unread(vxc, tmp_path):
    with (tmp_path / "big.tar").open("wb") as stream:
        stream.truncate((2 << 30) + 1)
    for command in ("inspect", "run", "selftest"):
        code, _, said = vxc(command, "big.tar")
        assert (code, "limit of 2 GiB" in said) == (2, True)
