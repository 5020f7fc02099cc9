"""`verify --labels` gives the user's own figure."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import tvm_vx
from tests.support import heads, saved
from tests.support.detector import blob_detector, write_blob_photos
from tests.support.heads import BOX, SIZE

COLOURS = ["red", "green", "deep blue"]


@pytest.fixture
def verified(tmp_path):
    """The scores of a model that gives these outputs for two blank photos, `a` and `b`."""
    (photos := tmp_path / "photos").mkdir()
    for name in "ab":
        Image.new("RGB", SIZE).save(photos / f"{name}.png")

    def scores(outputs, labels, **options):
        package = tvm_vx.compile(model := heads.giving(outputs, tmp_path / "m.onnx"), "llvm", std=255, **options)
        found = tvm_vx.verify(model, package, photos, labels=labels).labelled_scores
        assert all(each.source == pytest.approx(each.package) for each in found)
        return {each.metric: each.package for each in found}

    return scores


def written(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.txt").write_bytes(text.encode())
    return folder


def test_map_is_that_of_cocos_tools_on_what_run_prints(net, vxc, tmp_path):
    write_blob_photos(tmp_path / "photos", net.random)
    model = saved(net, blob_detector(net))
    tvm_vx.compile(model, "imx8mp", tmp_path / "m.tar", calibration=tmp_path / "photos", std=255, names=COLOURS)
    results = json.loads(vxc("run", "m.tar", "-i", "photos", "--json", "--min-score", "0.001")[1])["results"]
    ids = [7, 3, 90]
    found = [
        {"image_id": at, "category_id": ids[x["class"]], "score": x["score"], "bbox": [*x["box"][:2], *size.tolist()]}
        for at, entry in enumerate(results)
        for x in entry["objects"]
        for size in [np.subtract(x["box"][2:], x["box"][:2])]
    ]
    moved = [
        x | {"bbox": (x["bbox"] + net.random.normal(0, 1, 4)).tolist()}
        for x in found
        if net.random.random() < x["score"] + 0.1
    ]
    truth = {
        "info": {},
        "images": [
            {"id": at, "file_name": entry["photo"], "width": 128, "height": 128} for at, entry in enumerate(results)
        ],
        "categories": [{"id": number, "name": name.title()} for number, name in zip(ids, COLOURS)],
        "annotations": [x | {"id": at, "area": 256, "iscrowd": at % 9 == 0} for at, x in enumerate(moved, 1)],
    }
    (tmp_path / "coco.json").write_text(json.dumps(truth))
    printed = json.loads(vxc("verify", model, "m.tar", "-i", "photos", "--labels", "coco.json", "--json")[1])
    evaluation = COCOeval(coco := COCO(tmp_path / "coco.json"), coco.loadRes(found), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    assert 0.1 < printed["task"]["labelled"]["package"] == pytest.approx(evaluation.stats[0], abs=1e-9)
    assert printed["labelled"]["source"] == pytest.approx(evaluation.stats[0], abs=0.1)


def shares(*corners):
    return " ".join(f"{each:g}" for each in (np.reshape(corners, (-1, 2)) / SIZE).ravel())


def test_yolos_boxes_outlines_and_key_points(verified, tmp_path):
    """The box of `b` has an IoU of 13/19, which passes four of the ten thresholds. COCO samples 101 recalls."""
    boxes = written(
        tmp_path / "boxes",
        a=f"\ufeff2 {shares(20, 12, 16, 16)}\r\n\r\n",
        b=f"class x y w h\n2 {shares(23, 12, 16, 16)}",
    )
    assert verified([heads.stock_v8()], boxes) == pytest.approx({"mAP50-95": 0.4 + 0.6 * 51 / 101, "mAP50": 1})
    outline = f"2 {shares(12, 4, 20, 4, 20, 20, 12, 20)}"
    assert verified(heads.SEGMENTERS["stock"], written(tmp_path / "masks", a=outline, b=outline))[
        "mask mAP50-95"
    ] == pytest.approx(1)
    near, far = (f"2 {shares(20, 12, 16, 16)} {shares(16, 8)} 2 {shares(x, 16)} 2" for x in (24, 60))
    scores = verified(heads.POSES["stock"], written(tmp_path / "points", a=near, b=far))
    assert (scores["mAP50-95"], scores["OKS mAP50-95"]) == pytest.approx((1, 0.1 + 0.9 * 51 / 101))


def test_masks_are_scored_in_the_photos_pixels(verified, tmp_path):
    truth = np.zeros(SIZE[::-1], np.uint8)
    truth[BOX[1] : BOX[3], BOX[0] : 20] = 255
    (tmp_path / "masks").mkdir()
    for name in "ab":
        Image.fromarray(truth).save(tmp_path / "masks" / f"{name}.png")
    assert verified([heads.class_map(1)], tmp_path / "masks", task="mask") == {"mask IoU": 0.5}


@pytest.mark.parametrize(
    "text",
    [
        "b.png 0\na.png 2",
        "\ufefffile;label\r\nimages\\b.png;red\r\n\r\n;\r\na.png;Deep_Blue\r\n",
        'Test set\nid,label,photo\n1,"deep blue","x, y/a.png"\n2,red,b.png\n3,red,c.png',
        "a.png deep blue\nb.png  red",
        "a\t2.0\nb\t0.0",
        "class\n2\n0\n",
    ],
)
def test_classes_as_people_list_them(verified, tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert verified([np.log([[2, 3, 5]])], tmp_path / "labels.csv", task="classify", names=COLOURS) == {"top-1": 0.5}


@pytest.mark.parametrize("names", [None, COLOURS])
def test_a_folder_for_each_class(verified, tmp_path, names):
    for folder, photo in zip(sorted(COLOURS), "cab"):
        written(tmp_path / "sorted").joinpath(folder).mkdir()
        (tmp_path / "sorted" / folder / f"{photo}.png").touch()
    assert verified([np.log([[2, 5, 3]])], tmp_path / "sorted", task="classify", names=names) == {"top-1": 0.5}


def test_the_character_error_rate(verified, tmp_path):
    labels = written(tmp_path, lines="a.png\taa b\nb.png\ta, bcd") / "lines.txt"
    steps = heads.steps_of([0, 1, 1, 0, 1, 5, 2, 0, 0])
    assert verified([steps], labels, task="text", names=list("abcd")) == {"character error rate": 3 / 10}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("l.json", b'{"images": []}', "not COCO's JSON"),
        ("l.xlsx", b"PK", "is a .xlsx file"),
        ("l/a.txt", b"2 20 12 16 16", "Line 1 of .* is no YOLO label"),
        ("l/a.txt", b"7 .1 .1 .1 .1", "class 7"),
        ("l/a.txt", "2 .1 .1 .1 .1".encode("utf-16"), "not UTF-8"),
        ("l/other.txt", b"", "no YOLO labels"),
    ],
)
def test_labels_that_cannot_be_read_are_named_for_what_they_are(verified, tmp_path, name, content, cause):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    with pytest.raises(tvm_vx.InputError, match=cause):
        verified([heads.stock_v8()], tmp_path / name.split("/")[0])


@pytest.mark.parametrize(
    "text", ["path;class\r\nphotos/a.png;cat\r\nphotos\\b.png;3", '"photos/a.png" a cat\nphotos/b.png 3']
)
def test_a_list_of_photos_may_have_a_header_and_labels(verified, tmp_path, text):
    (tmp_path / "list.csv").write_bytes(text.encode())
    package = tvm_vx.compile(heads.giving([np.ones(1)], tmp_path / "m.onnx"), "llvm", std=255)
    assert [path.name for path in tvm_vx.Runner(package).batch(tmp_path / "list.csv").paths] == ["a.png", "b.png"]
