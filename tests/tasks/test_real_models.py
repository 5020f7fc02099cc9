"""Public models give the objects that their own runtime does, through decoders that share nothing with ours."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import tvm_vx
from scripts.common import corpus
from tvm_vx.verification.sources.runtimes import source_runtime

VISION = corpus.FOLDER.with_name("vision")
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not VISION.is_dir(), reason=f"the vision models are not at {VISION}"),
]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Each file with its upright pixels. Every other one is stored on its side."""
    folder, found = tmp_path_factory.mktemp("photos"), []
    for at, path in enumerate(sorted((VISION / "photos" / "test").glob("*.jpg"))):
        (exif := Image.Exif())[0x112] = 6 if at % 2 else 1
        upright = Image.open(path).convert("RGB")
        upright.rotate(90 * (at % 2), expand=True).save(folder / f"{at}.png", exif=exif)
        found.append((folder / f"{at}.png", upright))
    return found


def letterboxed(photo, side, fill):
    """The pixels, and the way back from their positions."""
    size = np.rint(np.multiply(photo.size, side / max(photo.size))).astype(int)
    canvas, corner = Image.new("RGB", (side, side), (fill,) * 3), (side - size) // 2
    canvas.paste(photo.resize(size.tolist(), Image.Resampling.BILINEAR), corner.tolist())
    return np.asarray(canvas)[None], lambda xy: np.clip((xy - corner) * photo.size / size, 0, photo.size)


def stretched(photo, side):
    return np.asarray(photo.resize((side, side), Image.Resampling.BILINEAR))[None]


def iou(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared / (np.prod(np.subtract(a[2:], a[:2])) + np.prod(np.subtract(b[2:], b[:2])) - shared)


def overlap_with(found, class_id, box):
    return max((iou(box, each.box) for each in found if each.class_id == class_id), default=0)


def test_yolox(photos):
    model, overlaps = VISION / "yolox_nano.onnx", []
    cells = np.array([(x, y, stride) for stride in (8, 16, 32) for y, x in np.ndindex(416 // stride, 416 // stride)])
    source = source_runtime(model)
    with tvm_vx.Runner(tvm_vx.compile(model, "llvm", std=1, channel_order="bgr", fit="letterbox")) as runner:
        for path, photo in photos:
            pixels, back = letterboxed(photo, 416, 114)
            ((rows,),) = source.run({source.inputs[0]: np.float32(pixels[..., ::-1].transpose(0, 3, 1, 2))}).values()
            centres, halves = (rows[:, :2] + cells[:, :2]) * cells[:, 2:], np.exp(rows[:, 2:4]) * cells[:, 2:] / 2
            boxes, scores, kept = np.hstack([centres - halves, centres + halves]), rows[:, 4:5] * rows[:, 5:], []
            for at in sorted(np.flatnonzero(scores.max(1) > 0.3), key=lambda at: -scores[at].max()):
                if all(scores[at].argmax() != scores[k].argmax() or iou(boxes[at], boxes[k]) < 0.45 for k in kept):
                    kept.append(at)
            found = runner.find(path)
            overlaps += [overlap_with(found, scores[at].argmax(), back(boxes[at].reshape(2, 2)).ravel()) for at in kept]
    assert (len(overlaps) > 80, min(overlaps) > 0.9, np.mean(overlaps) > 0.995) == (True, True, True)


def test_an_ssd_with_its_own_suppression(photos):
    model, overlaps = VISION / "traffic_ssd.tflite", []
    state = {f"raw_outputs/lstm_{each}": f"raw_inputs/init_lstm_{each}" for each in "ch"}
    source = source_runtime(model)
    with tvm_vx.Runner(package := tvm_vx.compile(model, "llvm", state=state)) as runner:
        for path, photo in photos:
            runner.reset()
            sample = {port.name: port.start() for port in package.inputs}
            outputs = source.run(sample | {package.preprocessing.port.name: stretched(photo, 256)})
            (boxes,), (classes,), (scores,) = (outputs[f"TFLite_Detection_PostProcess{x}"] for x in ("", ":1", ":2"))
            found, corners = runner.find(path, min_score=0.02), boxes[:, [1, 0, 3, 2]].clip(0, 1) * (photo.size * 2)
            overlaps += [overlap_with(found, *each) for each in zip(classes[scores > 0.1], corners[scores > 0.1])]
    assert (len(overlaps) > 5, np.median(overlaps) > 0.85) == (True, True)


def test_movenet(photos):
    """It amplifies rounding, so ours may lie as far from LiteRT's points as those of LiteRT's other kernels do."""
    model, distances = VISION / "movenet_quant.tflite", []
    sources = [source := source_runtime(model), source_runtime(model, kernels=source.KERNEL_SETS[0])]
    with tvm_vx.Runner(tvm_vx.compile(model, "llvm", fit="letterbox", pad_value=0)) as runner:
        for path, photo in photos:
            pixels, back = letterboxed(photo, 192, 0)
            theirs, others = (next(iter(each.run({source.inputs[0]: pixels}).values()))[0, 0] for each in sources)
            (found,) = runner.find(path, min_score=0)
            gaps = back(theirs[:, 1::-1] * 192) - [found.keypoints[:, :2], back(others[:, 1::-1] * 192)]
            distances += np.linalg.norm(gaps, axis=2).T[theirs[:, 2] > 0.4].tolist()
    ours, own = np.quantile(distances, [0.5, 0.9], 0).T
    assert (len(distances) > 50, (ours < 1.5 * own).all()) == (True, True)


def test_the_selfie_segmenter(photos, entry):
    model, shared, either = entry("selfie_segmentation").path, 0, 0
    source = source_runtime(model)
    with tvm_vx.Runner(tvm_vx.compile(model, "llvm", std=255)) as runner:
        for path, photo in photos:
            (scores,) = source.run({source.inputs[0]: np.float32(stretched(photo, 256) / 255)}).values()
            wanted = np.asarray(Image.fromarray(scores[0, ..., 0]).resize(photo.size, Image.Resampling.BILINEAR)) > 0.5
            got = sum(each.mask.whole for each in runner.find(path)) > 0
            shared, either = shared + (wanted & got).sum(), either + (wanted | got).sum()
    assert shared / either > 0.995


def test_a_classifier_with_its_own_labels(photos, entry):
    model = entry("mobilenet_v1_uint8").path
    source, names = source_runtime(model), tvm_vx.load(model).metadata.names
    with tvm_vx.Runner(tvm_vx.compile(model, "llvm")) as runner:
        for path, photo in photos:
            ((codes,),) = source.run({source.inputs[0]: stretched(photo, 128)}).values()
            if codes.max() > 150:
                assert runner.find(path)[0].label == names[codes.argmax()]


def test_the_text_recogniser(entry):
    model, font = entry("ppocr_crnn_bilstm").path, ImageFont.load_default(22)
    source, pixels = source_runtime(model), {"mean": 127.5, "std": 127.5, "channel_order": "bgr"}
    package = tvm_vx.compile(model, "llvm", task="text", input_shapes={"x": [1, 3, 32, 192]}, **pixels)
    for text in ("Platform 9", "best before 2200", "lot 48"):
        ImageDraw.Draw(line := Image.new("RGB", (192, 32), "white")).text((4, 2), text, "black", font)
        ((steps,),) = source.run({"x": np.float32(line).transpose(2, 0, 1)[None] / 127.5 - 1}).values()
        best = steps.argmax(1).tolist()
        numbers = [each for each, last in zip(best, [0, *best]) if each not in (0, last)]
        assert tvm_vx.find(package, line)[0].label == " ".join(map(str, numbers))
