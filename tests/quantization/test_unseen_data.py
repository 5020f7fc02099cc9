"""Data that calibration did not see gives a right result, or an error."""

import json

import numpy as np
import pytest
from PIL import Image

import tvm_vx
from tests.support import saved
from tvm_vx.quantization.search import search
from tvm_vx.quantization.stored.reading import parse_plan


def plan_of(package):
    return parse_plan(package.files["quantization.toml"].decode()).plan


def worst(model, samples, tests, **options):
    result = tvm_vx.verify(model, tvm_vx.compile(model, "imx8mp", calibration=samples, **options), tests)
    return min(output.sqnr_db for output in result.outputs)


def test_a_log_spectrum_of_loud_sound_is_right_on_quiet_sound(net):
    x = net.input(1, 1, 256)
    real, imaginary = (net.Pow(net.Conv(x, net.weights(16, 1, 64), strides=[32]), 2.0) for _ in range(2))
    model, sound = saved(net, net.Log(net.Max(net.Add(real, imaginary), 1e-10))), net.samples(40)["x"]
    assert worst(model, sound[:32] * 4000, sound[32:] * 12) >= 20


def test_quiet_samples_are_a_part_of_their_own(net, vxc, tmp_path):
    model, samples = saved(net, net.MatMul(net.input(1, 64), net.weights(64, 32))), net.samples(48)["x"]
    mixed = samples * np.where(np.arange(48) % 6, 1, 0.003).astype("f4")[:, None, None]
    result = tvm_vx.verify(model, tvm_vx.compile(model, "imx8mp", calibration=samples, precision="uint8"), mixed)
    assert [part.passed for part in result.outputs[0].parts if "quieter" in part.name] == [False]
    assert result.outputs[0].overall_db > 30
    assert worst(model, mixed[:36], mixed[36:]) >= 25


def test_few_samples_leave_headroom_for_logits(net):
    hidden = net.Relu(net.MatMul(net.input(1, 64), net.weights(64, 32)))
    model, samples = saved(net, net.MatMul(hidden, net.weights(32, 4))), net.samples(412)["x"]
    assert worst(model, samples[:12], samples[12:], precision="uint8") >= 30


def test_dull_photos_calibrate_for_vivid_ones(net, tmp_path):
    edges = net.weights(8, 3, 3, 3)
    model = saved(net, net.Conv(net.input(1, 3, 24, 24), edges - edges.mean((2, 3), keepdims=True)))
    for folder, reach in (("dull", 50), ("vivid", 66)):
        (tmp_path / folder).mkdir()
        for at in range(16):
            coarse = Image.fromarray((128 + reach * net.random.choice([-1, 1], (6, 6, 3))).astype("u1"))
            coarse.resize((24, 24), Image.Resampling.BILINEAR).save(tmp_path / folder / f"{at}.png")
    assert worst(model, tmp_path / "dull", tmp_path / "vivid", std=255, precision="uint8") >= 30


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_a_running_mean_is_right_late_in_a_stream(net, dtype):
    x, count, mean = net.input(1, 8), net.input(1, dtype=dtype, name="count"), net.input(1, 8, name="mean")
    following = net.Add(count, np.ones(1, dtype))
    frames = net.Cast(following, to=1)
    total = net.Add(net.Mul(mean, net.Sub(frames, 1.0)), net.MatMul(x, net.weights(8, 8)))
    next_mean = net.Mul(total, net.Reciprocal(frames))
    model = saved(net, [net.MatMul(next_mean, net.weights(8, 8)), following, next_mean])
    samples = net.samples(64)["x"] + 1
    late = {"x": samples[:3], "count": np.array([[17_000], [100_000], [3_000_000]], dtype), "mean": samples[3:6] / 2}
    package = tvm_vx.compile(model, "imx8mp", calibration=samples, state={following: "count", next_mean: "mean"})
    assert tvm_vx.verify(model, package, late).sqnr_db >= 25
    assert "fp32" not in list(plan_of(package).layers.values())[-1].input.precision


@pytest.fixture
def matched_filter(net, tmp_path):
    """Random inputs never line up with its weights, and the input that does is within their range."""
    weights = net.weights(256, 16)
    model = saved(net, net.MatMul(net.Relu(net.MatMul(net.input(1, 256), weights, name="filter")), net.weights(16, 8)))
    samples = net.random.uniform(-1, 1, (48, 1, 256)).astype("f4")
    tvm_vx.compile(model, "imx8mp", tmp_path / "m.tar", calibration=samples, precision="uint8")
    np.save(tmp_path / "in.npy", np.concatenate([samples[:5], 0.9 * np.sign(weights.T[:1, None])]))
    return model, samples


def test_a_layer_that_saturates_is_named(matched_filter, vxc, tmp_path):
    code, _, said = vxc("run", "m.tar", "-i", "in.npy", "-o", "out.npz")
    assert (code, "Sample 5: The layer 'filter' reaches" in said, "1 of the 6" in said) == (1, True, True)
    assert [len(each) for each in np.load(tmp_path / "out.npz").values()] == [6]
    code, printed, _ = vxc("verify", matched_filter[0], "m.tar", "-i", "in.npy", "--json")
    assert (code, "'filter'" in json.loads(printed)["saturation"]) == (1, True)
    assert vxc("run", "m.tar", "--fill-mode", "ones")[0] == 0


@pytest.mark.parametrize(("gain", "cause"), [(4, "saturates the range"), (0.01, "quieter"), (np.nan, "holds NaN")])
def test_an_input_at_another_level_is_an_error(matched_filter, gain, cause, tmp_path):
    with tvm_vx.Runner(tmp_path / "m.tar") as runner:
        with pytest.raises(tvm_vx.AccuracyError, match=cause) as raised:
            runner.run({"x": matched_filter[1][0] * np.float32(gain)})
        assert [each.shape for each in raised.value.outputs.values()] == [(1, 8)]
        runner.run({"x": matched_filter[1] * np.float32(0.9)})


def test_a_nan_leaves_the_state_as_it_was(net):
    total = net.Add(net.input(1, 4), net.input(1, 4, name="sum"))
    package, ones = tvm_vx.compile(saved(net, total), "imx8mp", state={total: "sum"}), np.ones((1, 4), "f4")
    with tvm_vx.Runner(package) as runner:
        runner.run({"x": ones})
        with pytest.raises(tvm_vx.AccuracyError):
            runner.run({"x": ones * np.float32("nan")})
        assert runner.run({"x": ones})[total].tolist() == (2 * ones).tolist()


def test_samples_that_never_vary_are_refused(net):
    model = saved(net, net.MatMul(net.input(1, 16), net.weights(16, 8)))
    with pytest.raises(tvm_vx.InputError, match="every value of 'x' is 0"):
        tvm_vx.compile(model, "imx8mp", calibration=np.zeros((8, 1, 16), "f4"))


def test_what_follows_from_an_unvaried_input_stays_in_floating_point(net, caplog):
    first = net.MatMul(net.input(1, 16), net.weights(16, 16), name="first")
    model = saved(net, net.MatMul(net.Add(first, net.input(1, 16, name="side")), net.weights(16, 8), name="second"))
    samples = net.samples(24)
    package = tvm_vx.compile(model, "imx8mp", calibration=samples | {"side": 0 * samples["side"]})
    assert tvm_vx.verify(model, package, samples | {"side": 50 * samples["side"]}).sqnr_db >= 30
    assert [layer.input.precision == "fp32" for layer in plan_of(package).layers.values()] == [False, True]
    assert "'side' never varies" in caplog.text


def test_constant_masks_types_and_first_states_still_quantize(net):
    x, mask = net.input(6, 1, 8), net.input(6, 1, 1, name="mask")
    types, hidden = net.input(6, 1, dtype="int64", name="types"), net.input(1, 1, 8, name="h")
    table = net.weights(2, 8, scale=1) * np.float32([[0.1], [4]])
    embedded = net.MatMul(net.Mul(net.Add(x, net.Gather(table, types)), mask), net.weights(8, 8))
    model = saved(
        net, net.GRU(embedded, net.weights(1, 24, 8), net.weights(1, 24, 8), None, None, hidden, hidden_size=8)
    )
    plain = {"x": net.samples(32)["x"], "mask": np.ones((6, 1, 1)), "types": np.zeros((6, 1)), "h": np.zeros((1, 1, 8))}
    package = tvm_vx.compile(model, "imx8mp", calibration=plain)
    assert "fp32" not in [layer.input.precision for layer in plan_of(package).layers.values()]
    others = {"mask": np.arange(6)[:, None, None] < 4, "types": np.arange(6)[:, None] > 2, "h": np.full((1, 1, 8), 0.5)}
    assert tvm_vx.verify(model, package, plain | others).passed


def test_a_result_under_the_floor_is_not_written_unless_it_was_asked_for(net, vxc, tmp_path, monkeypatch):
    """The difference of two like layers drowns in their rounding."""
    x, weights = net.input(1, 64), net.weights(64, 32)
    model = saved(net, net.Sub(*(net.Tanh(net.MatMul(x, each)) for each in (weights, weights * np.float32(1.00001)))))
    np.save(tmp_path / "c.npy", net.samples(16)["x"])
    compiling = "compile", model, "--target", "imx8mp", "--calibration", "c.npy"
    code, _, said = vxc(*compiling, "--precision", "uint8", "-o", "asked.tar")
    assert (code, "likely to be wrong" in said, vxc("verify", model, "asked.tar", "-i", "c.npy")[0]) == (0, True, 1)
    assert (vxc(*compiling, "-o", "right.tar")[0], vxc("verify", model, "right.tar", "-i", "c.npy")[0]) == (0, 0)
    monkeypatch.setattr(search, "frontier", lambda *_: [])  # Nothing but 16 bits is left to try.
    code, _, said = vxc(*compiling, "-o", "wrong.tar")
    assert (code, "likely to be wrong" in said, (tmp_path / "wrong.tar").exists()) == (1, True, False)
    assert vxc(*compiling, "--min-sqnr", "-60", "-o", "lower.tar")[0] == 0


def test_an_input_far_wider_than_its_clip_keeps_the_values_inside(net):
    model, inside = saved(net, net.Clip(net.input(1, 8), -1.0, 1.0)), net.samples(4)["x"]
    samples = np.sign(net.samples(16)["x"]) * 1000
    assert worst(model, samples, inside, precision="uint8") >= 30


def test_a_relu_does_not_excuse_another_int16_tensor_of_its_scale(net):
    total, other = (net.ReduceSum(net.input(1, 256, name=name), [1]) for name in "xz")
    values = net.samples(32)["x"]
    values[:16] = -values[16:]
    samples = {"x": values, "z": values}
    package = tvm_vx.compile(saved(net, [total, net.Relu(other)]), "imx8mp", calibration=samples, precision="int16")
    with pytest.raises(tvm_vx.AccuracyError, match="saturates"):
        tvm_vx.run(package, {"x": np.full((1, 256), -1.2, np.float32), "z": values[0]})


def test_a_result_far_fainter_than_calibration_s_is_an_error(net):
    square = net.Mul(x := net.input(1, 64), x)
    path = saved(net, net.Mul(net.Mul(square, square), square))
    package = tvm_vx.compile(path, "imx8mp", calibration=net.samples(32), precision="uint8")
    with pytest.raises(tvm_vx.AccuracyError, match="uses only"):
        tvm_vx.run(package, {"x": np.linspace(-1.2, 1.2, 64, dtype=np.float32)[None]})


@pytest.mark.sim
def test_a_simulator_that_aborts_on_an_overflow_is_explained(net):
    x = net.input(1, 4, 4, 4)
    cube = net.Add(net.Mul(net.Mul(x, x), x), x)
    model, samples = saved(net, [net.Tanh(cube), cube]), net.samples(8)
    package = tvm_vx.compile(model, "imx8mp", calibration=samples, min_sqnr=45)
    with pytest.raises(tvm_vx.SdkError, match=r"(?s)crashed.*The likely cause: .* saturates"):
        tvm_vx.run(package, {"x": samples["x"][0] * 1000}, device="sim")
