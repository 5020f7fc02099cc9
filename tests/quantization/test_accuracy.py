"""Models whose results one SQNR would call right when they are useless. Each part is checked by formula here."""

import json
import tomllib
import warnings

import numpy as np
import pytest

import tvm_vx
from scripts.common.onnx_graphs import Net
from scripts.common.tflite_graphs import Flat
from scripts.common.trial import Trial
from tests.support import DIGITS_CALIBRATION, DIGITS_MODEL, DIGITS_TEST, saved, saved_flat

LOWEST = float(np.finfo(np.float32).min)
EVERYTHING = [np.s_[...]]


def part_db(expected, got):
    return 10 * np.log10(
        np.var(expected, dtype=np.float64) / max(np.mean((expected - got) ** 2.0, dtype=np.float64), 1e-200)
    )


def dense(net, x, outputs, gain=1.0, bias=0.0):
    weights = net.weights(outputs, 32) * np.float32(gain).reshape(-1, 1)
    return net.Gemm(x, weights, np.broadcast_to(np.float32(bias), outputs).copy(), transB=1)


def scaled_scores(net, x):
    y = net.Mul(net.Sigmoid(dense(net, x, 8)), np.float32([640] * 4 + [1] * 4))
    return y, [np.s_[..., :4], np.s_[..., 4:]]


def joined_head(net, x):
    boxes, scores = dense(net, x, 4, 100, 200), net.Sigmoid(dense(net, x, 20, 1.5, -4))
    return net.Concat(boxes, scores, axis=1), [np.s_[..., :4], np.s_[..., 4:]]


def unlike_rows(net, x):
    return dense(net, x, 6, [1e4, 1e4, 1, 1, 1e-3, 1e-3]), [np.s_[..., at : at + 2] for at in (0, 2, 4)]


def filled(mask):
    return lambda net, x: (net.Where(np.arange(12) >= 8, mask, dense(net, x, 12)), [np.s_[..., :8]])


def added(mask):
    return lambda net, x: (net.Add(dense(net, x, 12), np.float32([0] * 8 + [mask] * 4)), [np.s_[..., :8]])


def offset(bias):
    return lambda net, x: (dense(net, x, 4, bias=bias), [np.s_[..., at] for at in range(4)])


HEADS = {
    "scores scaled to pixels": scaled_scores,
    "boxes joined to scores": joined_head,
    "rows of unlike range": unlike_rows,
    **{f"filled with {mask:g}": filled(mask) for mask in (-1e4, -np.inf)},
    **{f"{mask:g} added": added(mask) for mask in (-1e4, -1e9, LOWEST)},
    "an offset": offset(1013),
    "a huge offset": offset(-3e5),
    "an offset for each column": offset([1013, 293, -50, 101_325]),
}


def check(net, y, parts, calibration, test, target="imx8mp", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        trial = Trial(saved(net, y), test, target, {"calibration": calibration, **options})
    expected = trial.expected()[0]
    for got in (trial.twin()[0], trial.simulated()[0]):
        assert min(part_db(expected[part], got[part]) for part in parts) >= 20
    plan = trial.planned.plan
    assert np.isfinite([(each.low, each.high) for each in plan.tensors.values()]).all()
    return trial


@pytest.mark.sim
@pytest.mark.parametrize("name", HEADS)
def test_every_part_of_a_head_is_right(net, name):
    y, parts = HEADS[name](net, net.input(1, 32))
    calibration = net.samples(64)
    check(net, y, parts, calibration, {"x": net.samples(8)["x"] * 0.8})


@pytest.mark.sim
@pytest.mark.parametrize("scale", [1e-6, 1e-5, 1, 3e4, 1e6])
def test_the_sums_of_a_split_kernel_hold_at_any_scale(net, scale):
    y = net.Conv(net.input(1, 1, 200), net.weights(4, 1, 20))
    calibration, test = ({"x": net.samples(count)["x"] * np.float32(scale)} for count in (16, 2))
    assert check(net, y, EVERYTHING, calibration, test).products_on_shader == 0


def attention(net, form, mask):
    x = net.input(1, 12, 16)
    q, k, v = (net.MatMul(x, net.weights(16, 16, scale=0.15)) for _ in range(3))
    logits = net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))
    given = net.input(1, 1, 12, name="mask", dtype="int64" if form in ("ids", "where") else "float32")
    if form == "where":
        logits = net.Where(net.Equal(given, np.int64(0)), mask, logits)
    elif form == "added":
        logits = net.Add(logits, given)
    else:
        logits = net.Add(logits, net.Mul(net.Sub(1.0, net.Cast(given, to=1)), mask))
    return net.MatMul(net.MatMul(net.Softmax(logits), v), net.weights(16, 16))


@pytest.mark.sim
@pytest.mark.parametrize(("form", "mask"), [("ones", -1e4), ("ids", LOWEST), ("where", -1e9), ("added", -1e9)])
def test_a_mask_works_although_calibration_saw_no_padding(net, form, mask):
    y = attention(net, form, mask)
    calibration, test = net.samples(24), net.samples(4)
    kept = np.arange(12) < np.array([2, 5, 9, 12]).reshape(4, 1, 1, 1)
    test["mask"] = np.where(kept, *((0, mask) if form == "added" else (1, 0))).astype(test["mask"].dtype)
    calibration["mask"][...] = form != "added"
    plan = check(net, y, EVERYTHING, calibration, test).planned.plan
    assert max(-each.low for each in plan.tensors.values() if each.precision != "fp32") < 100


STATES = {
    "slow average": lambda net, x, s: [y := net.Add(net.Mul(s, 0.9995), net.Mul(x, 0.0005)), net.Identity(y)],
    "stepwise average": lambda net, x, s: [y := net.Add(s, net.Mul(net.Sub(x, s), 0.0002)), net.Identity(y)],
    "counter": lambda net, x, s: [net.Mul(total := net.Add(s, x), 0.5), total],
    "layer on a counter": lambda net, x, s: [net.MatMul(total := net.Add(s, x), net.weights(4, 4)), total],
}


@pytest.mark.parametrize("name", STATES)
def test_state_that_adds_up_holds_over_a_stream_longer_than_calibration(net, name):
    y, following = STATES[name](net, net.input(1, 4), net.input(1, 4, name="s"))
    frames = 1 + 0.1 * net.samples(3000)["x"]
    package = tvm_vx.compile(
        path := saved(net, [y, following]), "imx8mp", calibration={"x": frames[:200]}, state={following: "s"}
    )
    assert tvm_vx.verify(path, package, {"x": frames}, min_sqnr=30).passed


def test_parts_of_unlike_range_stay_apart_even_in_uint8(net):
    y, parts = scaled_scores(net, net.input(1, 32))
    trial = Trial(saved(net, y), samples := net.samples(16), "imx8mp", {"calibration": samples, "precision": "uint8"})
    assert part_db(trial.expected()[0][parts[1]], trial.twin()[0][parts[1]]) > 25


@pytest.mark.parametrize("name", ["scores scaled to pixels", "filled with -10000", "an offset"])
def test_verify_fails_an_output_in_one_8_bit_scale(net, vxc, tmp_path, name):
    y, _ = HEADS[name](net, net.input(1, 32))
    np.savez("data.npz", **net.samples(16))
    flags = [path := saved(net, y), "--target", "imx8mp"]
    assert vxc("compile", *flags, "--calibration", "data.npz", "--save-quantization", "plan.toml")[0] == 0
    assert vxc("verify", path, "module.tar", "-i", "data.npz")[0] == 0
    plan = (tmp_path / "plan.toml").read_text()
    for precision in ("fp32", "fp16", "int16"):
        plan = plan.replace(f'"{precision}"', '"uint8"')
    (tmp_path / "plan.toml").write_text(plan)
    assert vxc("compile", *flags, "--quantization", "plan.toml")[0] == 0
    code, text, _ = vxc("verify", path, "module.tar", "-i", "data.npz", "--json")
    (output,) = json.loads(text)["outputs"]
    assert (code, output["overall_db"] > 30, min(part["sqnr_db"] for part in output["parts"]) < 10) == (1, True, True)


def test_an_argmax_may_flip_at_near_ties(net):
    path = saved(net, net.ArgMax(net.MatMul(net.input(50, 32), net.weights(32, 10)), axis=1))
    package = tvm_vx.compile(path, "imx8mp", calibration=net.samples(8), precision="uint8")
    result = tvm_vx.verify(path, package, net.samples(8), min_sqnr=30)
    assert (result.passed, result.outputs[0].parts[0].flipped > 0) == (True, True)


def test_the_reported_figure_holds_on_other_samples_or_is_doubted():
    package = tvm_vx.compile(DIGITS_MODEL, "imx8mp", calibration=DIGITS_CALIBRATION)
    reported, found = package.manifest.calibration, tvm_vx.verify(DIGITS_MODEL, package, DIGITS_TEST).sqnr_db
    assert min(reported.sqnr_db, 40) <= found + 3 or any("unlike" in note for note in package.manifest.notes)


@pytest.mark.parametrize(("count", "doubted"), [(6, True), (32, False)])
def test_too_few_samples_are_said_to_be(net, count, doubted):
    path = saved(net, net.MatMul(net.input(16, 32), net.weights(32, 16)))
    package = tvm_vx.compile(path, "imx8mp", calibration=net.samples(count))
    assert ["too few" in note for note in package.manifest.notes] == [True] * doubted
    assert doubted or package.manifest.calibration.sqnr_db < tvm_vx.verify(path, package, net.samples(8)).sqnr_db + 3


@pytest.mark.parametrize(("width", "narrowed"), [(96, False), (1024, True)])
def test_weights_are_narrowed_only_where_it_buys_time_and_never_for_scores(net, width, narrowed):
    hidden = net.Relu(net.MatMul(net.input(1, width), net.weights(width, width), name="hidden"))
    path = saved(net, net.Sigmoid(net.MatMul(hidden, net.weights(width, 64, scale=0.03), name="scores")))
    package = tvm_vx.compile(path, "imx8mp", calibration=net.samples(16), min_sqnr=20)
    layers = tomllib.loads(package.files["quantization.toml"].decode())["layers"]
    assert [layer["weight_levels"] < 255 for layer in layers.values()] == [narrowed, False]


@pytest.mark.parametrize("precision", ["uint8", "int16"])
def test_inputs_that_saturate_are_named(net, precision):
    path = saved(net, net.MatMul(net.input(8, 32, name="sensor"), net.weights(32, 4)))
    package = tvm_vx.compile(path, "imx8mp", calibration=net.samples(32), precision=precision)
    tvm_vx.run(package, net.samples(4))
    with pytest.raises(tvm_vx.AccuracyError, match="'sensor' reaches"):
        tvm_vx.run(package, {"sensor": net.samples(4)["sensor"] * 6})


def chaotic_model(corrupted=None):
    """int8 layers that each amplify a step of rounding, so that LiteRT's own kernel sets drift far apart."""
    flat = Flat()
    x = flat.input((1, 6, 6, 16), "int8", 0.01)
    for at in range(14):
        weights = flat.codes((16, 3, 3, 16), np.linspace(0.003, 0.004, 16) * (1.5 if at == corrupted else 1))
        bias, result = (
            flat.codes((16,), np.linspace(0.003, 0.004, 16) * 0.01 * (1.5 if at == corrupted else 1), "int32"),
            flat.tensor((1, 6, 6, 16), "int8", 0.01),
        )
        x = flat.op("CONV_2D", [x, weights, bias], result, "Conv2D", strideH=1, strideW=1, padding=0)
    return saved_flat(flat, x)


@pytest.mark.parametrize("target", ["llvm", "imx8mp"])
def test_a_quantized_model_is_judged_against_its_own_spread(target):
    path, codes = chaotic_model(), Net().random.integers(-128, 128, (16, 1, 6, 6, 16)).astype(np.int8)
    right = tvm_vx.verify(path, tvm_vx.compile(path, target), codes, min_sqnr=40)
    assert (right.passed, right.sqnr_db < 40, right.layer_check.checked) == (True, True, 14)
    assert not tvm_vx.verify(path, tvm_vx.compile(chaotic_model(corrupted=12), target), codes, min_sqnr=40).passed
