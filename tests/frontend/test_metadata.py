"""What a model's file says of its task, its classes and its pixels."""

import json
import zipfile

import numpy as np
import onnx
import pytest

import tvm_vx
from scripts.common.tflite_graphs import Flat
from tests.support import heads, saved, saved_flat
from tests.support.detector import blob_detector, write_blob_photos

ULTRALYTICS = {"author": "Ultralytics", "task": "detect", "imgsz": [32, 64], "names": {0: "a", 1: "b", 2: "it's"}}


def test_ultralytics_onnx_needs_no_flag(vxc, tmp_path):
    model = onnx.load(path := heads.giving([heads.stock_v8()], tmp_path / "m.onnx", **ULTRALYTICS))
    for axis in (0, 2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"open {axis}"
    onnx.save(model, path)
    code, _, said = vxc("compile", path, "--target", "llvm")
    assert (code, "the task detect, 3 name(s), the size 64x32, --std 255, --fit letterbox." in said) == (0, True)
    (found,) = tvm_vx.find(tmp_path / "module.tar", np.zeros((64, 64, 3), np.uint8))
    assert (found.label, found.box) == ("it's", pytest.approx((0, 8, 24, 40), abs=1e-3))
    assert "--std" not in vxc("compile", path, "--target", "llvm", "--std", "1")[2]


@pytest.mark.parametrize("names", ["__import__('os').abort()", "{0: 'a'", "[" * 5000, "{0: 'too few'}"])
def test_damaged_names_are_as_good_as_none(tmp_path, names):
    path = heads.giving([heads.stock_v8()], tmp_path / "m.onnx", **ULTRALYTICS | {"names": names})
    assert tvm_vx.find(tvm_vx.compile(path, "llvm"), np.zeros((32, 64), np.uint8))[0].label == "2"


def test_turned_boxes_are_not_taken_for_upright_ones(tmp_path):
    path = heads.giving([heads.stock_v8()], tmp_path / "m.onnx", **ULTRALYTICS | {"task": "obb"})
    manifest = tvm_vx.compile(path, "llvm").manifest
    assert (manifest.task, "'obb'" in manifest.notes[0]) == (None, True)


@pytest.mark.parametrize(("name", "spelled"), [("metadata.json", json.dumps), ("temp_meta.txt", repr)])
def test_ultralytics_tflite(name, spelled):
    flat = Flat()
    means = flat.op("MEAN", [flat.input((1, 32, 64, 3)), flat.ints([1, 2])], flat.tensor((1, 3)), "Reducer")
    with zipfile.ZipFile(path := saved_flat(flat, means), "a") as archive:
        archive.writestr(name, spelled(ULTRALYTICS | {"task": "classify"}))
    (found,) = tvm_vx.find(tvm_vx.compile(path, "llvm"), np.tile(np.uint8([0, 204, 0]), (9, 9, 1)))
    assert (found.label, found.score) == ("b", pytest.approx(0.8, 1e-4))


def test_tflites_own_metadata(entry):
    metadata = tvm_vx.load(entry("mobilenet_v1_uint8").path).metadata
    assert (metadata.task, len(metadata.names), metadata.names[1]) == ("classify", 1001, "tench, Tinca tinca")
    assert metadata.preprocessing == {"mean": [127.5], "std": [127.5]}


def test_a_plan_brings_its_names_and_its_camera(net, tmp_path):
    write_blob_photos(tmp_path / "photos", net.random)
    model, plan = saved(net, blob_detector(net)), tmp_path / "plan.toml"
    given = {"names": ["r", "g", "b"], "camera": "yuyv", "camera_size": (96, 64), "std": 255}
    first = tvm_vx.compile(model, "imx8mp", calibration=tmp_path / "photos", save_quantization=plan, **given)
    second = tvm_vx.compile(model, "imx8mp", quantization=plan)
    assert (second.manifest.task, second.inputs[0].shape) == (first.manifest.task, (1, 64, 96, 2))
    assert second.manifest.task.names == given["names"]
