"""The commands of the README and of the task pages run, on the example or on small stand-ins for their models."""

import json
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

import tvm_vx
from scripts.common.onnx_graphs import Net
from scripts.docs.flag_reference import PAGE, tables
from tests.support import DIGITS, ROOT, stateful_net
from tests.support.detector import blob_detector, write_blob_photos

PAGES = ["quick-start", "compiling", "quantization", "accuracy", "speed", "detectors", "transformers"]
PAGES += ["deployment", "tflite", "tuning", "tasks", "results", "pictures-in-c", "sound"]
RELEASED = json.loads((ROOT / "tests" / "fixtures" / "released-manual.json").read_text())
"""What the manual of version 0.1.0 shows. Never write it anew."""
NUMBER = r"(?<![\w.])\d[\d,]*(?:\.\d+)?"
SENTENCES = ("Wrote", "Estimated", "Top-1", "Agreement", "PASS", "estimate:")
OF_THIS_MACHINE = "machine:"


def blocks(page, *kinds):
    return re.findall(rf"^```(?:{'|'.join(kinds)})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def sessions(page):
    """Each command's arguments, and the lines that the page shows it printing."""
    found = []
    for block in blocks(page, "sh", "console"):
        shown = []
        for line in block.replace("\\\n", " ").splitlines():
            if re.match(r"(\$ )?vxc ", line):
                found.append((shlex.split(line.removeprefix("$ "), comments=True)[1:], shown := []))
            elif line.startswith("$ "):
                shown = []
            elif block.startswith("$ ") and re.search(r"\w", line):
                shown.append(line)
    return found


def words(line):
    return re.sub(NUMBER, "#", line).split()


def numbers(line):
    return [float(each.replace(",", "")) for each in re.findall(NUMBER, line)]


def check_printed(shown, printed, of_the_example):
    """A stand-in gives only the sentences of the real model. The example gives its tables and figures too."""
    for line in shown:
        alike = [each for each in printed.splitlines() if words(each) == words(line)]
        if line.startswith(SENTENCES) and of_the_example:
            assert pytest.approx(numbers(line), rel=0.1) in map(numbers, alike), (line, printed)
        elif of_the_example or line.startswith(("Wrote", "PASS")):
            assert alike or line.startswith(OF_THIS_MACHINE), (line, printed)


def write_detectors(folder):
    (detector := Net()).save(blob_detector(detector, gain=24 / 255), folder / "yolox_nano.onnx")
    for name in ("calibration", "test"):
        write_blob_photos(folder / "photos" / name, detector.random)
    described = (other := Net()).model(blob_detector(other))
    onnx.helper.set_model_props(described, {"author": "Ultralytics", "task": "detect"})
    onnx.save(described, folder / "yolov8n.onnx")
    shutil.copy(folder / "photos" / "test" / "0.png", folder / "coffee.png")


def save_renamed(model, renamed, path):
    for names in (each for node in model.graph.node for each in (node.input, node.output)):
        names[:] = [renamed.get(name, name) for name in names]
    for value in (*model.graph.input, *model.graph.output):
        value.name = renamed.get(value.name, value.name)
    onnx.save(model, path)


def write_dtln(folder):
    outputs, state = stateful_net(net := Net())
    renamed = {next(iter(state)): "tf_op_layer_stack_2", "h": "input_3"}
    save_renamed(net.model(outputs), renamed, folder / "dtln1.onnx")
    samples = net.samples(16)
    for name in ("speech", "frames"):
        np.savez(folder / f"{name}.npz", x=samples["x"], c=samples["c"])


def write_gtcrn(folder):
    spectrum = made = (net := Net()).input(1, 257, 1, 2)
    following = {}
    for name in ("conv", "tra", "inter"):
        made = net.Add(made, net.Mul(net.input(1, 257, 1, 2, name=f"{name}_cache"), 0.1))
        following[net.Mul(spectrum, 0.5)] = f"{name}_cache_out"
    save_renamed(net.model([made, *following]), {made: "enh", **following}, folder / "gtcrn.onnx")
    (folder / "noisy-speech").mkdir()
    for name, loudness in (("noisy-speech/0.wav", 0.2), ("noisy.wav", 0.1)):
        soundfile.write(folder / name, net.random.normal(0, loudness, 4000), 16_000)


@pytest.fixture
def folder(tmp_path, digits_package):
    shutil.copytree(DIGITS, tmp_path, dirs_exist_ok=True)
    shutil.copy(digits_package, tmp_path / "model.tar")
    for write in (write_detectors, write_dtln, write_gtcrn):
        write(tmp_path)
    return tmp_path


@pytest.mark.sim
@pytest.mark.parametrize("name", ["../README", *PAGES])
def test_the_commands_run(name, folder, vxc):
    page = ROOT / "docs" / f"{name}.md"
    # A script that uses tvm-vx needs what the commands write, and any other writes what they read.
    scripts = blocks(page, "python")
    for script in (each for each in scripts if "tvm_vx.Runner" not in each):
        pytest.importorskip("torch")
        exec(script, {})
    todays = sessions(page)
    released = map(shlex.split, RELEASED["commands"].get(page.name, ()))
    dropped = [each for each in released if each not in [x for x, _ in todays]]
    assert todays
    for arguments, shown in [*todays, *((each, []) for each in dropped)]:
        code, printed, said = vxc(*arguments)
        assert code == 0, (arguments, said)
        check_printed(shown, printed, of_the_example=not re.search("yolo|dtln|gtcrn", " ".join(arguments)))
    for script in (each for each in scripts if "tvm_vx.Runner" in each):
        exec(script, {})


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_the_released_flags_are_still_taken(command, vxc):
    assert set(RELEASED["flags"][command]) <= set(re.findall(r"--?[a-zA-Z][\w-]*", vxc(*command.split(), "--help")[1]))


@pytest.mark.parametrize("name", RELEASED["names"])
def test_the_released_names_are_still_there(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.long
def test_the_detector_example(folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    arguments = ["yolox_nano.onnx", "photos/calibration", "photos/test", "--std", "1", "--fit", "letterbox"]
    subprocess.run(
        ["sh", ROOT / "examples/detector.sh", *arguments], cwd=folder, env=os.environ | {"PATH": path}, check=True
    )
    assert len(list((folder / "drawn").iterdir())) == 16


def test_the_reference_is_that_of_the_parser():
    assert tables() in PAGE.read_text(), "Run scripts/docs/flag_reference.py --write."


def test_each_listed_message_is_in_the_code():
    sources = (path for name in ("src", "codegen", "target") for path in (ROOT / name).rglob("*.py"))
    code = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in sources))
    text = (ROOT / "docs" / "errors.md").read_text()
    messages = re.findall(r"^\| ([^|]+) \|[^|]+\|[^|]+\|$", text, re.MULTILINE)
    assert {each for each in messages if each not in code} == {"It says"}


def test_every_link_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in slugs, (page.name, path, anchor)


def test_every_public_name_is_listed():
    page = (ROOT / "docs" / "python-api.md").read_text()
    assert [name for name in tvm_vx.__all__ if f"`{name}`" not in page] == []
