import csv
import io
import json
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest

from scripts.common.onnx_graphs import Net
from scripts.fuzz import mutations
from tests.support import DIGITS, DIGITS_CALIBRATION, DIGITS_MODEL, DIGITS_TEST, on_cpu, saved
from tvm_vx import limits
from tvm_vx.cli.values import input_shapes
from tvm_vx.formats import sqnr_db
from tvm_vx.runtime.driver import sdk
from tvm_vx.verification.sources.runtimes import source_runtime

COMPILE = ["compile", DIGITS_MODEL, "--target", "imx8mp"]
IMAGES = np.load(DIGITS_TEST)["image"][:3]


def refused(result, *expected):
    code, stdout, stderr = result
    assert (code, stdout, "Traceback" in stderr) == (2, "", False)
    assert [text for text in expected if text not in stderr] == []


def test_compile_run_verify_inspect(vxc, tmp_path):
    code, stdout, _ = vxc(
        *COMPILE,
        "--calibration",
        DIGITS_CALIBRATION,
        "-o",
        "d.tar",
        "--dump-code",
        "relax,cpp,ll",
        "--print-pass-times",
    )
    assert (code, "UnrollRNN" in stdout) == (0, True)
    for suffix, text in (("relax", '"Codegen": "vx"'), ("cpp", "Conv2d(graph"), ("ll", "define ")):
        assert text in (tmp_path / f"d.tar.{suffix}").read_text()
    code, stdout, _ = vxc(
        "run",
        "d.tar",
        "-i",
        DIGITS_TEST,
        "-o",
        "out.npz",
        "--output-keys",
        "index",
        "--json",
        "--repeat",
        3,
        "--print-top",
        1,
    )
    printed, outputs = json.loads(stdout), np.load(tmp_path / "out.npz")["output_0"]
    assert (outputs.shape, len(printed["times_ms"])) == ((200, 1, 10), 3)
    assert np.mean([top[0]["index"] for top in printed["top"]] == np.load(DIGITS / "labels.npy")) > 0.95
    assert vxc("verify", DIGITS_MODEL, "d.tar", "-i", DIGITS_TEST, "--labels", DIGITS / "labels.npy")[0] == 0
    assert vxc("verify", DIGITS_MODEL, "d.tar", "-i", DIGITS_TEST, "--min-sqnr", 90)[0] == 1
    report = json.loads(vxc("inspect", "d.tar", "--json")[1])
    assert (report["format_version"], report["target"], report["npu_regions"], report["fallbacks"]) == (
        5,
        "imx8mp",
        1,
        [],
    )
    assert [{key: port[key] for key in ("name", "shape", "dtype")} for port in report["inputs"]] == [
        {"name": "image", "shape": [1, 8, 8], "dtype": "float32"}
    ]
    assert [layer["steps"] for layer in report["layers"] if layer["name"] == "lstm"] == [8]


@pytest.mark.sim
def test_inspect_sums_the_cycles_of_the_driver_log(vxc, digits_package, tmp_path):
    assert vxc("run", digits_package, "--device", "sim", "--driver-log", "log.txt")[0] == 0
    logged = sum(
        int(line.split()[1])
        for line in (tmp_path / "log.txt").read_text().splitlines()
        if line.startswith("CycleCount:")
    )
    report = json.loads(vxc("inspect", digits_package, "--json")[1])
    assert sum(report["cycles"].values()) == sum(layer["cycles"] for layer in report["layers"]) == logged > 0
    assert "nothing has run on silicon" in vxc("inspect", digits_package)[1]


@pytest.mark.sim
def test_sdk_commands(vxc, monkeypatch, tmp_path):
    assert "ran correctly" in vxc("sdk", "status")[1]
    root = sdk.require().root
    monkeypatch.setenv("TVM_VX_CACHE", str(tmp_path / "cache"))
    assert vxc("sdk", "install", "--from", root)[0] == 0
    assert "VSIMULATOR_CONFIG=VIPNANOQI_PID0X88" in vxc("sdk", "env", "--target", "a311d")[1]
    (tmp_path / "other.whl").write_bytes(b"PK")
    refused(vxc("sdk", "install", "--from", "other.whl"), "sha256")


def test_without_the_sdk(vxc, monkeypatch, tmp_path):
    monkeypatch.setenv("TVM_VX_CACHE", str(tmp_path / "cache"))
    assert [vxc(*COMPILE, "-o", "d.tar")[0], vxc("run", "d.tar")[0]] == [0, 0]
    assert json.loads(vxc("inspect", "d.tar", "--json")[1])["cycles"] is None
    code, _, stderr = vxc("run", "d.tar", "--device", "sim")
    assert (code, "vxc sdk install" in stderr) == (3, True)


@pytest.mark.parametrize("command", ["compile", "run", "verify", "inspect", "tune", "sdk", "targets", "ops"])
def test_help_has_examples(vxc, command):
    assert f"examples:\n  vxc {command}" in vxc(command, "--help")[1]


def test_targets_and_a_raw_simulator_id(vxc):
    assert "VIP9000PICO_PID0XEE" in vxc("targets")[1]
    assert "for VIP8000OI_PID0XA5" in vxc("compile", DIGITS_MODEL, "--target", "VIP8000OI_PID0XA5")[1]


BAD_MODELS = {
    "empty": (b"", "empty"),
    "truncated": (DIGITS_MODEL.read_bytes()[:9000], "truncated"),
    "text": (b"hello, world\n" * 9, "not an ONNX or TFLite model"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
    "truncated tflite": (b"\x1c\0\0\0TFL3\x14\0", "truncated"),
}


@pytest.mark.parametrize("name", BAD_MODELS)
def test_a_bad_model_is_refused(vxc, tmp_path, name):
    (tmp_path / "bad.onnx").write_bytes(BAD_MODELS[name][0])
    (tmp_path / "out.tar").write_bytes(b"old")
    refused(vxc("compile", "bad.onnx", "--target", "imx8mp", "-o", "out.tar"), "bad.onnx", BAD_MODELS[name][1])
    assert (tmp_path / "out.tar").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--target", "imx8pm"], ["--target", "Did you mean 'imx8mp'"]),
        (["--target", "imx8mp, llvm -mcpu=nonsense"], ["--target", "nonsense"]),
        (["--input-shapes", "image:[1,8,8] junk"], ["--input-shapes", "junk"]),
        (["--input-shapes", "image:[1,-8,8]"], ["--input-shapes", "malformed"]),
        (["--input-shapes", "imgae:[1,8,8]"], ["--input-shapes", "Did you mean 'image'"]),
        (["--input-shapes", "image:[1,9,8]"], ["[1, 9, 8]", "[1, 8, 8]"]),
        (["--state", "probabilities=image"], ["--state", "[1, 10]", "[1, 8, 8]"]),
        (["--freeze", "image=many"], ["--freeze"]),
        (["--disabled-pass", "FCtoConv"], ["Did you mean 'FCToConv'"]),
        (["--precision", "uint8"], ["--calibration"]),
        (["--tuning-records", "nowhere"], ["nowhere"]),
        (["-o", DIGITS_MODEL], ["would be lost"]),
    ],
)
def test_a_bad_flag_is_refused(vxc, flags, expected):
    refused(vxc(*COMPILE, *flags), *expected)


def test_input_shape_names_may_hold_punctuation():
    assert input_shapes("a/b.c-d:0:[1, 2], x y:[3] s:[]") == {"a/b.c-d:0": [1, 2], "x y": [3], "s": []}


BAD_DATA = {
    "unknown": ({"image": IMAGES, "extra": IMAGES}, ["'extra'"]),
    "missing": ({}, ["'image'"]),
    "shape": ({"image": IMAGES[..., :7]}, ["[1, 8, 8]", "[3, 1, 8, 7]"]),
    "empty": ({"image": IMAGES[:0]}, ["empty"]),
    "nan": ({"image": IMAGES * np.nan}, ["NaN", "'image'"]),
    "infinity": ({"image": IMAGES + np.inf}, ["infinity"]),
    "pickled": ({"image": np.array([{}], object)}, ["plain numbers"]),
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_bad_calibration_data_is_refused(vxc, name):
    np.savez("data.npz", **BAD_DATA[name][0])
    refused(vxc(*COMPILE, "--calibration", "data.npz"), *BAD_DATA[name][1])


def repacked(source, path, changes):
    with tarfile.open(source) as old, tarfile.open(path, "w") as new:
        contents = {member.name: old.extractfile(member).read() for member in old}
        for name, content in (
            contents | {name: change(contents.get(name)) for name, change in changes.items()}
        ).items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            new.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"regions/vx_region_0.weights": lambda old: b"\1" + old[:-1]}, "vx_region_0.weights"),
        ({"manifest.json": lambda old: old.replace(b'"format_version": 5', b'"format_version": 6')}, "Upgrade tvm-vx"),
        ({"../escape": lambda _: b"x"}, "'../escape'"),
        ({"/absolute": lambda _: b"x"}, "'/absolute'"),
    ],
)
def test_a_bad_package_is_refused(vxc, digits_package, changes, expected):
    repacked(digits_package, "bad.tar", changes)
    for command in ("run", "inspect"):
        refused(vxc(command, "bad.tar"), "bad.tar", expected)


def test_a_package_for_another_chip_is_refused(vxc, digits_package):
    refused(vxc("run", digits_package, "--target", "a733"), "imx8mp", "a733")


def test_inspect_runs_no_code_from_a_package(vxc, digits_package):
    import tvm_vx

    package = tvm_vx.Package.open(digits_package)
    tvm_vx.Package(
        package.manifest,
        {name: b"junk" if name.endswith((".so", ".cc", ".h")) else content for name, content in package.files.items()},
    ).save("junk.tar")
    assert vxc("inspect", "junk.tar")[1] == vxc("inspect", digits_package)[1] != ""


@pytest.mark.parametrize(
    "save",
    [
        lambda: np.savez("in.npz", image=np.asfortranarray(IMAGES.astype(np.float64))),
        lambda: np.savez("in.npz", IMAGES),
        lambda: np.savez("in.npz", image=IMAGES[:, 0]),
        lambda: (np.save("in.npy", IMAGES), shutil.move("in.npy", "in.npz")),
    ],
)
def test_ordinary_arrays_just_work(vxc, digits_package, save):
    save()
    assert vxc("run", digits_package, "-i", "in.npz", "-o", "out.npz")[0] == 0
    expected = [source_runtime(DIGITS_MODEL).run({"image": image})["probabilities"] for image in IMAGES]
    assert sqnr_db(expected, np.load("out.npz")["probabilities"]) > 20


def test_float_data_for_a_quantized_input_is_quantized_with_a_note(vxc, net):
    y = net.Neg(net.DequantizeLinear(net.input(3, dtype="int8"), np.float32(0.5), np.int8(4)))
    vxc("compile", saved(net, y), "--target", "imx8mp", "-o", "q.tar")
    np.save("in.npy", [1.0, -2.4, 62])
    assert "quantized" in vxc("run", "q.tar", "-i", "in.npy", "-o", "out.npz")[2]
    assert np.load("out.npz")[y].tolist() == [-1, 2.5, -61.5]
    np.save("in.npy", [1.0, 128, 255])
    refused(vxc("run", "q.tar", "-i", "in.npy"), "save them as int8")


HOSTILE = '=x"); system("touch owned"); /* \\\n<script>alert(1)</script>$(touch owned) ../é\x1b[2J'


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.sim)])
def test_names_and_paths_stay_text(vxc, net, tmp_path, device):
    (folder := tmp_path / "mes modèles $(touch owned)").mkdir()
    net.save(net.Tanh(net.input(1, 4, name=HOSTILE + "in"), name=HOSTILE), model := folder / "MODÈLE.ONNX")
    package = folder / "p.TAR"
    np.save(data := folder / "data.npy", net.weights(5, 1, 4))
    assert (
        vxc(
            "compile",
            model,
            "--target",
            "imx8mp",
            "--calibration",
            data,
            "--save-quantization",
            "plan",
            "-o",
            package,
        )[0]
        == 0
    )
    assert vxc("compile", model, "--target", "imx8mp", "--quantization", "plan")[0] == 0
    assert vxc("verify", model, package, "-i", data, "--device", device)[0] == 0
    assert "\x1b" not in vxc("inspect", package)[1]
    vxc("inspect", package, "--csv", "r.csv", "--html", "r.html")
    with open("r.csv", newline="") as stream:
        assert [row["name"] for row in csv.DictReader(stream)] == ["'" + HOSTILE]
    assert "<script>" not in (tmp_path / "r.html").read_text()
    assert list(tmp_path.rglob("owned")) == []


def nested_ifs(net):
    body = Net().graph("x")
    for _ in range(limits.NESTING):
        inner = Net()
        body = inner.graph(inner.If(np.bool_(True), then_branch=body, else_branch=Net().graph("x")))
    return net.If(np.bool_(True), then_branch=body, else_branch=Net().graph(net.input(1)))


@pytest.mark.parametrize(
    "make",
    [
        lambda net: net.Relu(net.input(1 << 20, 1 << 20)),
        lambda net: net.Add(net.input(1), net.ConstantOfShape([1 << 20, 1 << 20])),
        lambda net: net.Tile(net.input(4), [1 << 40]),
        lambda net: net.RNN(net.input(limits.UNROLLED_STEPS + 1, 1, 1), net.weights(1, 1, 1), net.weights(1, 1, 1)),
    ],
)
def test_limits_are_refused_before_memory_is_spent(vxc, net, make):
    refused(vxc("compile", saved(net, make(net)), "--target", "imx8mp"), "limit")


def test_the_limits_on_nesting_and_file_size(vxc, net, monkeypatch):
    monkeypatch.setattr(limits, "NESTING", 8)
    refused(vxc("compile", saved(net, nested_ifs(net)), "--target", "imx8mp"), "nest more than 8")
    with open("huge.onnx", "wb") as stream:
        stream.truncate(limits.FILE_BYTES + 1)
    refused(vxc("compile", "huge.onnx", "--target", "imx8mp"), "limit of 2 GiB")


def test_mutated_inputs_end_in_success_or_a_refusal():
    counts, crashes = mutations.fuzz(500)
    assert crashes == []
    assert {verdict for _, verdict in counts} == {"accepted", "refused"}


def test_tvms_scatter_is_built_in_silence(net, capfd):
    made = net.ScatterElements(net.input(4, 6), net.ArgMax(net.input(4, 6)), net.input(1, 6))
    on_cpu(net, made)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("flags", [[], ["-v"]])
def test_the_libraries_logs_show_only_when_asked_for(net, flags, tmp_path):
    target = "llvm -mtriple=aarch64-linux-gnu -mattr=+unheard-of"
    arguments = ["compile", saved(net, net.Tanh(net.input(4))), "--target", target, "-o", tmp_path / "a.tar", *flags]
    done = subprocess.run([sys.executable, "-m", "tvm_vx", *arguments], capture_output=True, text=True, check=True)
    assert ("unheard-of" in done.stderr) == bool(flags)
