"""From a picture to labelled objects, for each kind of head."""

import json

import numpy as np
import pytest
from flatbuffers import flexbuffers
from PIL import Image
from pycocotools import mask as coco_masks

import tvm_vx
from scripts.common.tflite_graphs import Flat
from tests.support import heads, saved, saved_flat
from tests.support.detector import blob_detector
from tests.support.heads import BOX, SCORE, SIZE, giving
from tvm_vx.tasks.detect.heads import recognise

PIXELS = np.zeros((*SIZE[::-1], 3), np.uint8)
NAMES = ["cat", "dog", 'a "bus"']


@pytest.fixture
def compiled(tmp_path):
    return lambda outputs, **options: tvm_vx.compile(giving(outputs, tmp_path / "m.onnx"), "llvm", std=255, **options)


@pytest.mark.parametrize("kind", heads.DETECTORS)
def test_a_head_gives_its_object(compiled, kind):
    package = compiled(heads.DETECTORS[kind], names=NAMES, **heads.OPTIONS.get(kind, {}))
    (found,) = tvm_vx.find(tvm_vx.Package.from_bytes(package.to_bytes()), PIXELS)
    assert (found.class_id, found.label, found.keypoints, found.mask) == (2, NAMES[2], None, None)
    np.testing.assert_allclose([*found.box, found.score], [*BOX, SCORE], 1e-4)
    assert tvm_vx.find(package, PIXELS, min_score=0.9) == []


@pytest.mark.parametrize("kind", heads.POSES)
def test_a_pose_has_its_key_points(compiled, kind):
    (found,) = tvm_vx.find(compiled(heads.POSES[kind]), PIXELS)
    np.testing.assert_allclose(found.keypoints, heads.POINTS, 1e-4)


def test_key_points_may_have_another_unit_than_their_boxes():
    table = np.tile(np.float32([0.5, 0.3, 0.1, 0.1, 0, 9, 9, 0.5]), (84, 1))
    table[10, 4:] = 0.9, 16, 8, 0.7
    head = recognise("auto", [outputs := [table.T[None]]], (64, 64))
    np.testing.assert_allclose(head.key_points(outputs, np.array([10])), [[[16, 8, 0.7]]], 1e-5)


@pytest.mark.parametrize("kind", heads.SEGMENTERS)
def test_an_object_has_its_mask_in_cocos_form(compiled, kind):
    (found,) = tvm_vx.find(compiled(heads.SEGMENTERS[kind]), PIXELS.repeat(2, 0).repeat(2, 1))
    expected = np.zeros((64, 128), np.uint8)
    expected[8:40, 24:40] = 1
    np.testing.assert_array_equal(coco_masks.decode(coco_masks.frPyObjects(found.to_json()["mask"], 64, 128)), expected)


def test_a_raw_yolov5_gives_no_boxes_from_guessed_anchors(compiled):
    for stated in ({}, {"task": "detect"}, {"detections": "yolov5"}):
        assert compiled(heads.DETECTORS["raw yolov5"], **stated).manifest.task is None
    anchors = [1, 1, 32, 15, *range(1, 15)]
    (found,) = tvm_vx.find(compiled(heads.DETECTORS["raw yolov5"], anchors=anchors), PIXELS)
    np.testing.assert_allclose(found.box, [4, 8, 36, 16], 1e-4)


def test_movenet_and_a_face_mesh_give_one_object(compiled):
    points = np.tile([0.5, 0.25, 0.1], (1, 1, 17, 1))
    points[0, 0, :2] = [0.25, 0.5, 0.9], [0.75, 0.75, 0.5]
    (found,) = tvm_vx.find(compiled([points]), PIXELS)
    np.testing.assert_allclose([*found.box, found.score, *found.keypoints[2]], [32, 8, 48, 24, 0.7, 16, 16, 0.1], 1e-4)
    (found,) = tvm_vx.find(compiled([[[2.0]], np.tile([20, 10, -3], (1, 468))], task="pose"), PIXELS)
    np.testing.assert_allclose(found.keypoints, np.tile([20, 10, SCORE], (468, 1)), 1e-4)


def test_mediapipes_faces_lie_from_their_cells_centres(compiled):
    """The eleventh cell has the rows 20 and 21, and its centre is at (20, 12)."""
    values, logits = np.full((1, 2 * 32 + 6 * 8, 16), 5.0), np.full((1, 2 * 32 + 6 * 8, 1), -9.0)
    values[0, 21, :6], logits[0, 21] = [0, 0, 16, 16, -4, 2], 2
    (found,) = tvm_vx.find(compiled([logits, values]), PIXELS)
    np.testing.assert_allclose([*found.box, *found.keypoints[0]], [*BOX, 16, 14, SCORE], 1e-4)


@pytest.mark.parametrize("classes", [1, 3])
def test_a_class_map_gives_an_object_for_each_class(compiled, classes):
    (found,) = tvm_vx.find(compiled([heads.class_map(classes)], task="mask"), PIXELS)
    score = SCORE if classes == 1 else np.exp(2) / np.exp([0, -2, 2]).sum()
    assert (found.class_id, found.mask.whole.sum()) == (max(classes - 1, 1), 16 * 16)
    np.testing.assert_allclose([*found.box, found.score], [*BOX, score], 1e-4)


def test_a_classifiers_logits_become_probabilities(compiled):
    found = tvm_vx.find(compiled([np.log([[2, 5, 3]])], task="classify", names=NAMES), PIXELS)
    assert [(x.label, round(x.score, 4), x.box) for x in found] == [("dog", 0.5, None), (NAMES[2], 0.3, None)]


@pytest.mark.parametrize(("blank", "names", "text"), [(0, "abcd", "aa b"), (5, "xabcd", "aa")])
def test_text_loses_its_repeats_and_blanks(compiled, blank, names, text):
    classes = [blank, 1, 1, blank, 1, 5, 2 if blank == 0 else blank, blank, blank]
    (found,) = tvm_vx.find(compiled([heads.steps_of(classes)], task="text", names=list(names)), PIXELS)
    assert (found.label, found.score) == (text, pytest.approx(0.9, 1e-4))


def listed(net, with_suppression):
    """The blob detector's rows of corners, a score and a class."""
    rows = net.Transpose(blob_detector(net), perm=[0, 2, 1])
    centres, sizes, scores = (net.Slice(rows, [a], [b], [2]) for a, b in ((0, 2), (2, 4), (4, 7)))
    boxes = net.Concat(net.Sub(centres, net.Mul(sizes, 0.5)), net.Add(centres, net.Mul(sizes, 0.5)), axis=2)
    best, classes = net.ReduceMax(scores, [2]), net.Cast(net.ArgMax(scores, axis=2), to=1)
    table = net.Concat(boxes, best, classes, axis=2)
    if not with_suppression:
        return net.Gather(table, net.TopK(net.Reshape(best, [-1]), [10], outputs=2)[1], axis=1)
    picks = net.NonMaxSuppression(boxes, net.Reshape(best, [1, 1, -1]), [10], np.float32([0.5]), np.float32([0.3]))
    return net.Gather(net.Squeeze(table, [0]), net.Gather(picks, 2, axis=1))


def green_blob(width, height, box):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2], 1] = 255
    return pixels


@pytest.mark.parametrize("with_suppression", [False, True])
def test_a_model_that_chooses_its_objects(net, with_suppression):
    package = tvm_vx.compile(saved(net, listed(net, with_suppression)), "llvm", std=255)
    (found,) = tvm_vx.find(package, green_blob(64, 64, (16, 40, 24, 48)))
    assert (found.class_id, found.box) == (1, pytest.approx((16, 40, 24, 48), abs=1.5))


def test_tflites_own_suppression_in_any_order():
    flat = Flat()
    means = flat.op("MEAN", [flat.input((1, 32, 64, 3)), flat.ints([1, 2])], flat.tensor((1, 3)), "Reducer")
    scores = flat.op("RESHAPE", [means, flat.ints([1, 1, 3])], flat.tensor((1, 1, 3)))
    anchors = flat.tensor((1, 4), data=np.float32([[12 / 32, 20 / 64, 16 / 32, 16 / 64]]))
    operands = [flat.tensor((1, 1, 4), data=np.zeros((1, 1, 4), np.float32)), scores, anchors]
    boxes, classes, scores, count = flat.op("CUSTOM", operands, [flat.tensor(()) for _ in range(4)])
    flat.model.operatorCodes[-1].customCode = "TFLite_Detection_PostProcess"
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 3, "nms_score_threshold": 0.1}
    options |= {"nms_iou_threshold": 0.5, **dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 1.0)}
    flat.graph.operators[-1].customOptions = list(flexbuffers.Dumps(options))
    package = tvm_vx.compile(saved_flat(flat, [scores, boxes, count, classes]), "llvm", std=255)
    (found,) = tvm_vx.find(package, PIXELS + np.uint8([0, 0, 204]), min_score=0)
    np.testing.assert_allclose([found.class_id, found.score, *found.box], [2, 0.8, *BOX], 1e-4)


@pytest.mark.parametrize(
    ("fit", "size", "region", "box"),
    [
        ("stretch", (128, 96), None, [24, 12, 56, 60]),
        ("letterbox", (256, 64), None, [48, 0, 112, 48]),
        ("letterbox", (48, 64), None, [0, 8, 16, 40]),
        ("crop", (128, 128), None, [24, 40, 56, 72]),
        ("stretch", (200, 200), (100, 50, 164, 82), [112, 54, 128, 70]),
        ("stretch", (200, 200), (-20, 184, 44, 216), [0, 188, 8, 200]),
    ],
)
def test_boxes_are_in_the_pictures_own_pixels(compiled, fit, size, region, box):
    (found,) = tvm_vx.find(compiled([heads.stock_v8()], fit=fit), Image.new("RGB", size), region=region)
    np.testing.assert_allclose(found.box, box, atol=1e-3)


def test_run_prints_and_draws_upright_photos(net, vxc, tmp_path):
    (exif := Image.Exif())[0x112] = 6
    upright = Image.fromarray(green_blob(256, 128, (64, 32, 96, 64)))
    (tmp_path / "photos").mkdir()
    upright.rotate(90, expand=True).save(tmp_path / "photos" / "turned.png", exif=exif)
    (tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbfred\r\ngreen \r\nblue\r\n\r\n")
    flags = "--target", "llvm", "--std", "255", "--fit", "letterbox", "--names", "names.txt"
    assert vxc("compile", saved(net, blob_detector(net)), *flags)[0] == 0
    (entry,) = json.loads(vxc("run", "module.tar", "-i", "photos", "--json", "--draw", "drawn")[1])["results"]
    (found,) = entry["objects"]
    assert (entry["photo"], found["class"], found["label"]) == ("photos/turned.png", 1, "green")
    assert found["box"] == pytest.approx([64, 32, 96, 64], abs=5)
    assert Image.open(tmp_path / "drawn" / "turned.jpg").size == (256, 128)
    assert vxc("run", "module.tar", "-i", "photos", "--print-top", "2", "-o", "out.npz")[1].count(" at (") == 2
    for wrong in (["--min-score", "2"], ["--region", "300,0,400,50"], ["--draw", "photos"]):
        assert vxc("run", "module.tar", "-i", "photos", *wrong)[0] == 2


def test_names_that_do_not_fit_are_refused(compiled):
    with pytest.raises(tvm_vx.InputError, match=r"has 2 name\(s\), and the model has 3 classes"):
        compiled([heads.stock_v8()], names=NAMES[:2])
    with pytest.raises(tvm_vx.InputError, match="has none"):
        compiled([np.ones((1, 7))], names=NAMES)
    with pytest.raises(tvm_vx.InputError, match="gives only tensors"):
        tvm_vx.find(compiled([np.ones((1, 7))]), PIXELS)
