"""Post-processing, cutting a model short, and judging by detections."""

import json

import numpy as np
import pytest
from flatbuffers import flexbuffers

import tvm_vx
from scripts.common.onnx_graphs import Net
from scripts.common.tflite_graphs import Flat
from tests.support import saved, saved_flat
from tests.support.detector import blob_detector, write_blob_photos
from tvm_vx.package.decoders.boxes import Found
from tvm_vx.tasks.detect.average_precision import average_precision
from tvm_vx.tasks.detect.detections import DetectionCount
from tvm_vx.tasks.detect.heads import recognise
from tvm_vx.verification.sources.runtimes import source_runtime


def agrees_with_its_runtime(model, samples, **options):
    runtime, lengths = source_runtime(model), set()
    with tvm_vx.Runner(tvm_vx.compile(model, options.pop("target", "llvm"), **options)) as runner:
        for values in zip(*samples.values()):
            expected, got = runtime.run(sample := dict(zip(samples, values))), runner.run(sample)
            for name, array in expected.items():
                assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype)
                np.testing.assert_allclose(got[name], array, rtol=1e-5, atol=1e-5, err_msg=name)
                lengths.add(array.shape)
    return lengths


def with_nms(net, centres=0, top=None):
    boxes, scores = net.Mul(net.Sigmoid(net.input(1, 40, 4)), 50.0), net.Sigmoid(net.input(1, 3, 40))
    if top:
        _, best = net.TopK(net.ReduceMax(scores, [0, 1], keepdims=0), [top], outputs=2)
        boxes, scores = net.Gather(boxes, best, axis=1), net.Gather(scores, best, axis=2)
    picks = net.NonMaxSuppression(boxes, scores, [9], np.float32([0.3]), np.float32([0.8]), center_point_box=centres)
    chosen = net.Gather(net.Squeeze(boxes, [0]), net.Gather(picks, 2, axis=1))
    kinds = net.Cast(net.Slice(picks, [1], [2], [1]), to=1)
    return picks, net.Concat(chosen, net.Unsqueeze(net.GatherND(scores, picks), [1]), kinds, axis=1)


@pytest.mark.parametrize("target", ["llvm", "imx8mp"])
@pytest.mark.parametrize(("centres", "top"), [(0, None), (1, 25)])
def test_onnx_suppression_has_its_true_length(net, centres, top, target):
    picks, rows = with_nms(net, centres, top)
    samples = net.samples(5)
    samples["x1"][0] = -9
    outputs = [picks, rows, net.Slice(rows, [0], [6], [0]), net.Shape(picks)]
    assert len(agrees_with_its_runtime(saved(net, outputs), samples, target=target)) > 6


def test_samples_of_unlike_lengths_are_written_and_verified(net, vxc, tmp_path):
    model = saved(net, with_nms(net)[1])
    np.savez(tmp_path / "in.npz", **(samples := net.samples(12)))
    assert vxc("compile", model, "--target", "imx8mp", "--calibration", "in.npz", "-o", "m.tar")[0] == 0
    assert vxc("run", "m.tar", "-i", "in.npz", "-o", "out.npz")[0] == 0
    assert len(np.load(tmp_path / "out.npz").files) == len(samples["x"])
    tvm_vx.compile(model, "llvm", tmp_path / "m.tar")
    code, printed, _ = vxc("verify", model, "m.tar", "-i", "in.npz", "--json")
    found = json.loads(printed)["detections"]
    assert (code, found["lost"], found["invented"], found["kept"] > 50) == (0, 0, 0, True)


def test_work_along_an_unknown_length_is_refused(net):
    rows = with_nms(net)[1]
    for wrong in (net.ReduceSum(rows, [0]), net.Slice(rows, [0], [-1], [0]), net.Concat(rows, rows, axis=0)):
        with pytest.raises(tvm_vx.UnsupportedError, match="depends on the data"):
            tvm_vx.load(saved(net, wrong))


@pytest.mark.parametrize("sigma", [None, 0.0, 0.4])
def test_tflite_suppression(sigma):
    flat = Flat()
    boxes, scores = flat.input((30, 4)), flat.input((30,))
    limits = [flat.tensor((), data=each) for each in (0.3, 0.2, *([] if sigma is None else [sigma]))]
    outputs = [flat.tensor((12,), "int32"), *([] if sigma is None else [flat.tensor((12,))]), flat.tensor((), "int32")]
    flat.op(f"NON_MAX_SUPPRESSION_V{4 if sigma is None else 5}", [boxes, scores, flat.ints(12), *limits], outputs)
    outputs.append(flat.op("GATHER", [boxes, outputs[0]], flat.tensor((12, 4)), "Gather"))
    outputs += flat.op("TOPK_V2", [boxes, flat.ints(2)], [flat.tensor((30, 2)), flat.tensor((30, 2), "int32")])
    agrees_with_its_runtime(saved_flat(flat, outputs), flat.samples(4))


@pytest.mark.parametrize(("regular", "each"), [(False, 1), (True, 1), (False, 2)])
def test_detection_post_process(regular, each):
    flat = Flat()
    encoded, scores = flat.input((1, 50, 4)), flat.input((1, 50, 4))
    anchors = flat.tensor((50, 4), data=flat.random.uniform(0.3, 0.6, (50, 4)))
    outputs = flat.op("CUSTOM", [encoded, scores, anchors], [flat.tensor(()) for _ in range(4)])
    flat.model.operatorCodes[-1].customCode = "TFLite_Detection_PostProcess"
    options = {"max_detections": 14, "max_classes_per_detection": each, "detections_per_class": 6, "num_classes": 3}
    options |= {"use_regular_nms": regular, "nms_score_threshold": 1.2, "nms_iou_threshold": 0.45}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    flat.graph.operators[-1].customOptions = list(flexbuffers.Dumps(options))
    model, samples = saved_flat(flat, outputs), flat.samples(4)
    got, runtime = tvm_vx.run(tvm_vx.compile(model, "llvm"), samples), source_runtime(model)
    for at in range(4):
        *lists, (count_name, count) = runtime.run({name: x[at] for name, x in samples.items()}).items()
        assert 0 < count == got[count_name][at]
        for name, expected in lists:  # LiteRT leaves the rows past the count as they were.
            rows = int(count.item()) * each
            assert got[name][at].shape == expected.shape
            np.testing.assert_allclose(got[name][at][:, :rows], expected[:, :rows], atol=1e-5)


def test_a_refusal_suggests_the_cut_that_avoids_it(net, vxc, tmp_path):
    left, right = net.Relu(x := net.input(1, 8), name="left"), net.Tanh(x, name="right")
    model = saved(net, net.Add(net.node("Mystery", left, domain="com.microsoft"), right))
    np.savez(tmp_path / "in.npz", **net.samples(3))
    code, _, said = vxc("compile", model, "--target", "llvm")
    assert (code, f"--cut-after {left} --cut-after {right}" in said) == (2, True)
    assert f"'{left}'" in vxc("compile", model, "--target", "llvm", "--cut-after", "lfet_0")[2]
    assert vxc("compile", model, "--target", "llvm", "--cut-after", right, "--cut-after", left)[0] == 0
    assert [port.name for port in tvm_vx.Package.open(tmp_path / "module.tar").outputs] == [right, left]
    assert vxc("verify", model, "module.tar", "-i", "in.npz")[0] == 0


def test_a_tflite_model_is_cut_before_an_unknown_operator():
    flat = Flat()
    squashed = flat.op("TANH", [flat.input((1, 8))], flat.tensor((1, 8)))
    model = flat.op("CUSTOM", [squashed], flat.tensor((1, 8)))
    flat.model.operatorCodes[-1].customCode = "Mystery"
    with pytest.raises(tvm_vx.UnsupportedError, match="--cut-after t1"):
        tvm_vx.load(path := saved_flat(flat, model))
    package, samples = tvm_vx.compile(path, "llvm", cut_after=["t1"]), flat.samples(2)
    np.testing.assert_allclose(tvm_vx.run(package, samples)["t1"], np.tanh(samples["t0"]), atol=1e-6)
    assert tvm_vx.verify(path, package, samples).passed


def found(*rows):
    boxes = np.array([[x, 0, x + 10, 10] for x, _, _ in rows], float)
    return Found(boxes, *np.array(rows).T[1:], np.arange(len(rows)))


def test_kept_lost_and_invented_follow_the_rule():
    source = found((0, 1, 0.9), (20, 1, 0.41), (40, 1, 0.5), (60, 1, 0.5), (80, 1, 0.3), (100, 1, 0.39))
    ours = found((2, 1, 0.8), (20, 1, 0.26), (40, 2, 0.5), (64, 1, 0.2), (80, 1, 0.6))
    count = DetectionCount.of("yolox", [(source, ours)])
    assert (count.source, count.kept, count.lost, count.ours, count.invented) == (4, 2, 2, 3, 1)
    assert (count.score_drift, count.mean_iou) == pytest.approx((0.125, (8 / 12 + 1) / 2))


@pytest.mark.parametrize("kind", ["yolov5", "yolov8", "yolox"])
def test_heads_are_recognised_and_decoded(kind):
    """At 64x32 there are 42 cells, and the eleventh is in column 2 and row 1 at a stride of 8."""
    rows = np.zeros((126 if kind == "yolov5" else 42, 7 if kind == "yolov8" else 8), np.float32)
    rows[:, :4] = [-0.1, 0.5, 0, 0] if kind == "yolox" else 9
    rows[10, :4] = [0.5, 0.5, np.log(2), 0] if kind == "yolox" else [20, 12, 16, 8]
    rows[10, 4:] = [0, 0, 0.72] if kind == "yolov8" else [0.9, 0, 0, 0.8]
    outputs = [(rows.T if kind == "yolov8" else rows)[None]]
    head = recognise("auto", [outputs], (64, 32))
    assert head.kind == kind
    np.testing.assert_allclose(
        np.hstack([np.ravel(x) for x in head.detections(outputs, 0.25)]), [12, 8, 28, 16, 2, 0.72, 10], 1e-5
    )


def test_a_detector_from_photos_to_drawn_boxes(net, vxc, tmp_path):
    write_blob_photos(tmp_path / "photos", net.random)
    model, compiling = saved(net, blob_detector(net)), ("--target", "imx8mp", "--calibration", "photos", "--std", "255")
    code, printed, _ = vxc("compile", model, *compiling)
    assert (code, "AP50-95 of" in printed) == (0, True)
    code, printed, _ = vxc("verify", model, "module.tar", "-i", "photos", "--json", "--draw", "drawn")
    found = json.loads(printed)["detections"]
    assert (code, found["kind"], found["source"] > 20, found["lost"]) == (0, "yolov8", True, 0)
    assert len(list((tmp_path / "drawn").iterdir())) == 16
    dimmer = Net()
    assert vxc("compile", saved(dimmer, blob_detector(dimmer, gain=18.0)), *compiling)[0] == 0
    code, printed, _ = vxc("verify", model, "module.tar", "-i", "photos", "--detections", "yolov8")
    assert (code, "FAIL" in printed and "lost" in printed) == (1, True)
    assert vxc("verify", model, "module.tar", "-i", "photos", "--detections", "ssd")[0] == 2


def test_average_precision_follows_its_formula():
    """One box has an IoU of 9/11, a false one comes second, and the third label is missed."""
    source = found((0, 1, 0.9), (20, 1, 0.6), (40, 1, 0.3), (60, 1, 0.2))
    ours = found((1, 1, 0.9), (80, 1, 0.8), (20, 1, 0.7), (40, 2, 0.1))
    loose, tight = (1 + 2 / 3) / 3, (1 / 3) / 3
    assert average_precision([(source, ours)]) == pytest.approx(0.7 * loose + 0.3 * tight)


def test_boxes_that_are_all_kept_but_coarse_fail(net, vxc, tmp_path):
    write_blob_photos(tmp_path / "photos", net.random)
    model, moved = saved(net, net.Add(blob_detector(net), 0.0)), Net()
    offsets = np.float32([1, 1, 0, 0, 0, 0, 0])[:, None]
    tvm_vx.compile(saved(moved, moved.Add(blob_detector(moved), offsets)), "llvm", tmp_path / "m.tar", std=255)
    code, printed, _ = vxc("verify", model, "m.tar", "-i", "photos", "--json")
    result = json.loads(printed)
    assert result["detections"]["kept"] > 0.9 * result["detections"]["source"]
    assert (code, result["task"]["name"], result["task"]["floor"]) == (
        1,
        "detect",
        0.85,
    )
    assert 0.1 < result["task"]["score"] < 0.4  # A box of 8 pixels has an IoU of 0.62.


def test_a_detectors_other_output_gets_the_target(net, tmp_path):
    write_blob_photos(tmp_path / "photos", net.random)
    head, weights = blob_detector(net), net.weights(8, 3, 1, 1)
    depth = net.Sub(*(net.Tanh(net.Conv("x", each)) for each in (weights, weights + net.weights(8, 3, 1, 1) / 50)))
    package = tvm_vx.compile(model := saved(net, [head, depth]), "imx8mp", calibration=tmp_path / "photos", std=255)
    result = tvm_vx.verify(model, package, tmp_path / "photos")
    assert (result.detections.score > 0.9, result.outputs[1].sqnr_db > 25) == (True, True)


@pytest.mark.parametrize("suppressed", [False, True])
def test_key_points_are_judged(suppressed, tmp_path):
    def posing(gain):
        net = Net()
        if not suppressed:
            head = blob_detector(net)
            return net, net.Concat(head, net.Mul(net.Slice(head, [0], [2], [1]), gain), axis=1)
        picks, rows = with_nms(net)
        points = net.Mul(net.Squeeze(net.input(1, 40, 6), [0]), gain)
        return net, [rows, net.Gather(points, net.Gather(picks, 2, axis=1))]

    net, outputs = posing(2.0)
    write_blob_photos(tmp_path / "photos", net.random)
    inputs, pixels = (net.samples(4), {}) if suppressed else (tmp_path / "photos", {"std": 255})
    for gain, passes in ((2.0, True), (2.6, False)):
        package = tvm_vx.compile(saved(*posing(gain)), "llvm", **pixels)
        result = tvm_vx.verify(saved(net, outputs), package, inputs, detections="auto" if suppressed else "yolov8")
        assert (result.detections.passed, result.passed) == (True, passes)
