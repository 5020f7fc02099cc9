"""Masks, classes, raw heads, and objects with masks or key points."""

import json
import re

import numpy as np
import pytest

import tvm_vx
from scripts.common.onnx_graphs import Net
from tests.support import saved
from tests.support.detector import write_blob_photos
from tvm_vx.tasks.best_class import BestClass
from tvm_vx.tasks.detect.heads import recognise
from tvm_vx.tasks.mask import Mask, mask_in
from tvm_vx.tasks.recognition import Wanted, of_head

SIZE, STRIDES = (64, 32), (8, 16, 32)
PIXELS = ("--target", "imx8mp", "--calibration", "photos", "--std", "255")


def test_the_iou_of_masks_follows_its_formula():
    theirs, ours = np.zeros((2, 1, 16, 16), np.float32)
    theirs[0, :4], ours[0, 1:6] = 0.9, 0.6
    task = Mask(0, None)
    (score,) = task.scores([(task.result([theirs]), task.result([ours]))])
    assert (score.score, score.passed) == (pytest.approx(3 / 6), False)


@pytest.mark.parametrize(("shape", "axis"), [((1, 21, 32, 32), 1), ((1, 32, 32, 21), 3), ((1, 1, 20, 30), None)])
def test_a_masks_classes_are_found(shape, axis):
    assert mask_in(0, np.zeros((2, *shape), np.float32)).axis == axis


def test_a_flipped_class_counts_by_the_sources_margin():
    theirs, ours = np.float32([[[5, 1, 0], [2, 1.9, 0]], [[5, 1, 0], [1.9, 2, 0]]])
    task = BestClass("classify", 0, 1)
    (score,) = task.scores([(task.result([theirs]), task.result([ours]))])
    assert score.score == pytest.approx(1 - 0.1 / 4.1)


def raw_outputs(kind, extras=0):
    """One object of class 2, in column 2 and row 1 at a stride of 8, whose box is (12, 4) to (28, 20)."""
    box = {"yolov8": np.tile(30 * np.eye(16)[1], 4), "yolox": [0.5, 0.5, np.log(2), np.log(2)]}[kind]
    scores = [-9, -9, 2] if kind == "yolov8" else [20, -9, -9, 2]
    images = []
    for stride in STRIDES:
        image = np.full((1, len(box) + len(scores) + extras, SIZE[1] // stride, SIZE[0] // stride), 0.1, np.float32)
        image[0, len(box) : len(box) + len(scores)] = -9
        images.append(image)
    images[0][0, : len(box) + len(scores), 1, 2] = [*box, *scores]
    return images


@pytest.mark.parametrize("kind", ["yolov8", "yolox"])
@pytest.mark.parametrize("layout", ["first", "last", "apart"])
def test_raw_heads_are_recognised_and_decoded(kind, layout):
    outputs, box_width = raw_outputs(kind), 64 if kind == "yolov8" else 4
    if layout == "last":
        outputs = [each.transpose(0, 2, 3, 1) for each in outputs]
    if layout == "apart":
        outputs = [part for each in outputs for part in (each[:, box_width:], each[:, :box_width])]
    head = recognise("auto", [outputs], SIZE)
    found = head.detections(outputs, 0.25)
    assert (head.kind, found.classes.tolist()) == (kind, [2])
    np.testing.assert_allclose([*found.boxes[0], *found.scores], [12, 4, 28, 20, 1 / (1 + np.exp(-2))], 1e-5)


def scores_of(theirs, ours):
    task = of_head(recognise("auto", [theirs], SIZE), Wanted(size=SIZE), [theirs])
    return task.name, [each.score for each in task.scores([(task.result(theirs), task.result(ours))])]


def test_key_points_are_scored_by_their_distance():
    theirs, ours = raw_outputs("yolov8", 6), raw_outputs("yolov8", 6)
    ours[0][0, -6] += 1 / 16  # One pixel, for the first of two points.
    spread = np.mean([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
    near = np.exp(-1 / (2 * 16 * 16 * (2 * spread) ** 2))
    assert scores_of(theirs, ours) == ("pose", pytest.approx([1, (near + 1) / 2], 1e-4))


def test_an_objects_mask_is_scored_inside_its_box():
    prototypes = np.ones((1, 32, SIZE[1] // 4, SIZE[0] // 4), np.float32)
    lost = prototypes.copy()
    lost[..., :4] = -1  # The box has columns 3 to 6.
    head = raw_outputs("yolov8", 32)
    assert scores_of([*head, prototypes], [*head, lost]) == ("segment", pytest.approx([1, 3 / 4]))


def segmenter(net, level=-30.0):
    logits = net.Conv(net.input(1, 3, 64, 64), np.full((1, 3, 1, 1), 40, np.float32), np.float32([level]))
    return net.Sigmoid(logits)


def test_a_segmenter_is_judged_by_its_masks(net, vxc, tmp_path):
    write_blob_photos(tmp_path / "photos", net.random)
    model = saved(net, segmenter(net))
    code, printed, _ = vxc("compile", model, *PIXELS)
    assert (code, float(re.search(r"IoU of (\S+)", printed)[1]) >= 0.987) == (0, True)
    task = json.loads(vxc("verify", model, "module.tar", "-i", "photos", "--json")[1])["task"]
    assert (task["name"], task["metric"], task["floor"], task["score"] >= 0.97) == ("mask", "IoU", 0.97, True)
    other = Net()
    assert vxc("compile", saved(other, segmenter(other, -34.0)), *PIXELS)[0] == 0
    code, printed, _ = vxc("verify", model, "module.tar", "-i", "photos")
    assert (code, "IoU" in printed) == (1, True)


def test_a_picture_is_not_taken_for_a_mask(net, tmp_path):
    write_blob_photos(tmp_path / "photos", net.random)
    model = saved(net, net.Sigmoid(net.Conv(net.input(1, 3, 64, 64), net.weights(1, 3, 3, 3))))
    package = tvm_vx.compile(model, "imx8mp", calibration=tmp_path / "photos", std=255)
    assert tvm_vx.verify(model, package, tmp_path / "photos").task["name"] == "values"


def test_the_steps_of_a_text_are_not_taken_for_a_mask(net, tmp_path):
    write_blob_photos(tmp_path / "photos", net.random)
    steps = net.Reshape(net.input(1, 3, 64, 64), [1, 32, 384])
    model = saved(net, net.Softmax(net.MatMul(steps, net.weights(384, 100))))
    package = tvm_vx.compile(model, "imx8mp", calibration=tmp_path / "photos", std=255)
    assert tvm_vx.verify(model, package, tmp_path / "photos").task["name"] == "values"


@pytest.mark.parametrize("name", ["classify", "text"])
def test_a_stated_task_stays_with_its_package(net, name):
    model = saved(net, net.MatMul(net.input(1, 5, 16), net.weights(16, 10)))
    package = tvm_vx.compile(model, "imx8mp", calibration=net.samples(40), task=name)
    result = tvm_vx.verify(model, package, net.samples(40))
    assert (result.task["name"], result.task["metric"], result.passed) == (name, "agreement", True)


@pytest.mark.parametrize("name", ["detect", "segment", "pose", "mask"])
def test_a_task_that_the_outputs_do_not_suit_is_refused(net, name):
    model = saved(net, net.MatMul(net.input(1, 16), net.weights(16, 10)))
    with pytest.raises(tvm_vx.InputError, match=f"--task {name} needs"):
        tvm_vx.compile(model, "imx8mp", calibration=net.samples(8), task=name)
