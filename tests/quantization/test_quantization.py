import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvm_vx
from scripts.common.trial import Trial, worst_db
from tests.support import (
    DIGITS_CALIBRATION,
    DIGITS_MODEL,
    DIGITS_TEST,
    ENOUGH,
    calibrated,
    calls,
    check_simulated,
    saved,
    stateful_net,
)
from tests.support.per_channel import per_channel_conv
from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import const
from tvm_vx.ir.builders.weights import response
from tvm_vx.ir.graph import Node
from tvm_vx.quantization.rounding.shaped import shaped_rounding
from tvm_vx.quantization.statistics.observation import Distribution

ANYTHING = (-np.inf, np.inf)


@given(st.floats(-1e4, 1e4), st.floats(0, 1e4))
def test_uint8_holds_zero_exactly_and_its_range_within_a_step(low, width):
    stored, values = Format.uint8(low, low + width), np.float32([0, low, low + width])
    assert stored.round(values)[0] == 0
    assert np.abs(stored.round(values) - values).max() <= stored.scale * 1.001


@given(st.floats(1e-6, 10), st.integers(-128, 127))
def test_int8_moves_to_uint8_exactly(scale, zero_point):
    stored, codes = Format.of("int8", scale, zero_point), np.arange(-128, 128)
    np.testing.assert_array_equal(stored.as_uint8().decode(codes + 128), stored.decode(codes))


def test_the_methods_treat_an_outlier_differently():
    values, seen = np.random.default_rng(0).normal(0, 1, (200, 5000)).astype(np.float32), Distribution()
    values[100, 0] = 40
    for row in values:
        seen.add(row)
    ranges = {method: seen.range(method, ANYTHING) for method in ("minmax", "percentile", "mse")}
    assert ranges["minmax"] == (values.min(), 40)
    np.testing.assert_allclose(ranges["percentile"], np.percentile(values, [0.01, 99.99]), atol=0.1)
    errors = {method: np.mean((Format.uint8(*limits).round(values) - values) ** 2) for method, limits in ranges.items()}
    assert errors["mse"] < 0.8 * errors["minmax"]


def test_calibration_memory_does_not_grow_with_the_samples(net):
    path = saved(net, net.Relu(net.input(1, 4096)))

    def peak(count):
        tracemalloc.start()
        Trial(path, {}, "imx8mp", {"calibration": (net.weights(1, 4096) for _ in range(count))})
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(2000)[0] < peak(300)[0] + 2**20


def test_a_file_a_folder_and_an_iterator_give_the_same_plan(net, tmp_path):
    path, samples = saved(net, net.MatMul(net.input(1, 6), net.weights(6, 3))), net.samples(12)
    np.savez(tmp_path / "all.npz", **samples)
    (folder := tmp_path / "parts").mkdir()
    np.savez(folder / "part1.npz", x=samples["x"][:3])
    for at in range(3, 12):
        np.save(folder / f"part{at}.npy", samples["x"][at])
    plans = [
        Trial(path, {}, "imx8mp", {"calibration": each}).planned.plan
        for each in (tmp_path / "all.npz", folder, iter(samples["x"]))
    ]
    assert plans[0] == plans[1] == plans[2]


def test_state_that_is_left_out_is_calibrated_by_streaming(net):
    outputs, state = stateful_net(net)
    frames = {"x": net.samples(40)["x"]}
    package = tvm_vx.compile(path := saved(net, outputs), "imx8mp", calibration=frames, state=state)
    assert tvm_vx.verify(path, package, frames, min_sqnr=25).passed
    assert [port.stored for port in package.inputs[1:]] == [port.stored for port in package.outputs[1:]]
    assert {port.stored_dtype for port in package.inputs[1:]} <= {"float16", "float32"}


def test_errors_that_add_up_in_carried_state_count_against_the_target(net):
    x, total = net.input(1, 16, name="x"), net.input(1, 16, name="total")
    y = net.Add(total, net.MatMul(x, net.weights(16, 16)))
    # Each frame all but undoes the one before, so the sum stays small and its errors do not.
    frames = {"x": np.diff(net.samples(49)["x"], axis=0)}
    package = tvm_vx.compile(path := saved(net, y), "imx8mp", calibration=frames, state={y: "total"})
    assert tvm_vx.verify(path, package, frames, min_sqnr=24).passed


@pytest.mark.sim
def test_small_gates_of_a_cell_stay_off_the_tp_engine(net):
    trial = check_simulated(calibrated(net, stateful_net(net)[0], precision="auto"))
    assert {block.engine for block in trial.blocks} == {"NN", "SH"}


@pytest.mark.sim
def test_the_twin_flushes_what_the_npu_flushes(net):
    samples = {"x": np.float32([[[1e-5, -3e-5, 1e-4, 0.5]]] * 3)}
    trial = calibrated(net, net.Mul(x := net.input(1, 4), net.Add(x, 1000.0)), samples, precision="fp16")
    for got in (trial.twin(), trial.simulated()):
        np.testing.assert_allclose(got[0][0].ravel(), [0, 0, 0.1, 500.25], rtol=0.002)


def test_states_packed_in_one_tensor_get_their_own_ranges(net):
    hidden, cell = net.Split(net.input(2, 16), axis=0, num_outputs=2, outputs=2)
    outputs = [net.MatMul(hidden, net.weights(16, 64)), net.Mul(cell, 0.5)]
    trial = calibrated(net, outputs, {"x": net.samples(200)["x"] * np.float32([[1], [900]])}, calibration_method="auto")
    assert trial.lowered.inputs[0].stored == Format("float16")
    assert worst_db(trial.expected(), trial.twin()) > 30


@pytest.mark.parametrize(("curve", "end"), [("Sigmoid", 6.25), ("Erf", 2.25)])
def test_a_range_stops_where_the_following_curve_saturates(net, curve, end):
    trial = calibrated(net, net.node(curve, net.MatMul(net.input(8, 16), net.weights(16, 8, scale=10), name="wide")))
    planned = trial.planned.plan.tensors["wide | dense"]
    assert (planned.low, planned.high) == (-end, end)


def test_a_concat_does_not_coarsen_a_tensor_that_others_read(net):
    small = net.Mul(net.input(4, 8), 0.001)
    trial = calibrated(net, [net.Neg(small), net.Tanh(net.Concat(small, net.input(4, 8), axis=0))])
    assert worst_db(trial.expected(), trial.twin()) > 30


def test_bias_correction_removes_the_mean_error_of_the_weights(net):
    y, samples = (
        net.MatMul(net.input(16, 256), weights := net.weights(256, 8)),
        {"x": net.samples(ENOUGH)["x"] * 0.05 + 5},
    )
    layer = next(node for node in calibrated(net, y, samples).lowered.partitioned.whole.nodes if node.op == "conv2d")
    error = 5 * (layer.args[1].value.reshape(8, -1) - weights.T).sum(1)
    assert np.abs(error + layer.args[2].value).max() < 0.05 * np.abs(error).max()


@pytest.mark.parametrize(
    "operator", [ops.Conv2d(padding=(0, 6, 0, 6)), ops.Conv2d((2, 1), (0, 9, 0, 3), (2, 1), groups=2)]
)
def test_a_bias_is_not_corrected_for_taps_that_meet_only_padding(net, operator):
    weights, means = net.weights(6, 4 // operator.groups, 3, 13), net.weights(4, scale=1)
    operands = np.broadcast_to(means[:, None, None], (1, 4, 5, 1)), weights, np.zeros(6, np.float32)
    results = operator.evaluate(operands)
    layer = Node(operator, tuple(map(const, operands)), results.shape, "float32")
    np.testing.assert_allclose(response(weights, means, layer), results.mean((0, 2, 3)), atol=1e-5)


def test_rounding_errors_of_a_kernel_cancel_on_a_smooth_input(net):
    weights, stored = net.weights(64, 4, 3, 3), Format.uint8(-1, 1)
    smooth = net.weights(500, 4, 1, 1, scale=1) + net.weights(500, 4, 3, 3, scale=0.2)
    shaped = shaped_rounding(weights, stored, (0.9, 0.9))
    errors = [
        np.mean(np.tensordot(smooth, each - weights, ((1, 2, 3),) * 2) ** 2) for each in (stored.round(weights), shaped)
    ]
    np.testing.assert_array_equal(stored.round(shaped), shaped)
    assert errors[1] < errors[0] / 2


def test_a_normalization_survives_a_silent_input(net):
    y = net.LayerNormalization(net.input(2, 16), np.ones(16, np.float32), net.weights(16), epsilon=1e-9)
    trial = calibrated(net, y, precision="auto")
    trial.samples = {"x": np.zeros((1, 2, 16), np.float32)}
    assert worst_db(trial.expected(), trial.twin()) > 25


def test_a_constant_tensor_gives_no_zero_scale(net):
    dead = net.Relu(net.Sub(net.Tanh(net.input(1, 4)), 2.0))
    trial = calibrated(net, net.Add(net.MatMul(dead, net.weights(4, 3)), np.float32([1, 2, 3])))
    assert min(node.format.scale for node in trial.lowered.partitioned.whole.nodes if node.format) > 0
    assert worst_db(trial.expected(), trial.twin()) > 35


def touchy_net(net):
    """The layer "touchy" has one huge weight on a feature that is nearly zero, which ruins its uint8 scale."""
    weights, gains = net.weights(16, 16), np.float32([1e-3, *[1] * 15])
    weights[0] *= 300
    y = net.MatMul(net.Tanh(net.MatMul(net.input(8, 16), weights, name="touchy")), net.weights(16, 4096), name="easy")
    return y, {"x": net.samples(16)["x"] * gains}


UNBALANCED = {"disabled_pass": ["Balance"]}


def test_balancing_mends_a_huge_weight_on_a_faint_feature(net):
    trial = calibrated(net, *touchy_net(net), precision="uint8")
    assert worst_db(trial.expected(), trial.twin()) > 20


def test_auto_widens_only_the_layer_that_needs_it(net):
    y, samples = touchy_net(net)
    plain, mixed = (calibrated(net, y, samples, precision=each, **UNBALANCED) for each in ("uint8", "auto"))
    assert worst_db(plain.expected(), plain.twin()) < 15
    assert worst_db(mixed.expected(), mixed.twin()) > 28
    assert {name: layer.input.precision for name, layer in mixed.planned.plan.layers.items()} == {
        "touchy | dense": "int16",
        "easy | dense": "uint8",
    }


def test_a_target_out_of_reach_is_said_with_the_layers(net):
    y, samples = touchy_net(net)
    (note,) = tvm_vx.compile(
        saved(net, y), "imx8mp", calibration=samples, precision="int16", min_sqnr=120
    ).manifest.notes
    assert "120 dB is not reached" in note
    assert "'touchy'" in note


@pytest.mark.sim
def test_spare_accuracy_buys_narrower_weights_and_fewer_cycles(net):
    y = net.MatMul(net.Tanh(net.MatMul(net.input(1, 512), net.weights(512, 512, scale=0.04))), net.weights(512, 16))
    path, samples = saved(net, y), net.samples(32)
    packages = [tvm_vx.compile(path, "imx8mp", calibration=samples, min_sqnr=target) for target in (34, 20)]
    tight, loose = (tvm_vx.inspect(package).total_cycles for package in packages)
    assert loose < 0.8 * tight
    assert tvm_vx.verify(path, packages[1], net.samples(8), device="sim", min_sqnr=19).passed


@pytest.mark.parametrize(("keep", "multiplies"), [(False, 0), (True, 1)])
def test_requantizing_is_reported_and_can_be_forbidden(net, keep, multiplies):
    path, options = (
        saved(net, per_channel_conv(net, 5)[0]),
        {"calibration": net.samples(16), "keep_numbers": keep, "min_sqnr": 15},
    )
    assert calls(Trial(path, {}, "imx8mp", options))["Multiply"] == multiplies
    assert any("Numbers changed" in note for note in tvm_vx.compile(path, "imx8mp", **options).manifest.notes) != keep


def test_without_data_a_float_model_gets_fp32_and_a_warning(caplog):
    package = tvm_vx.compile(DIGITS_MODEL, "imx8mp")
    assert {layer.format for layer in package.manifest.layers} == {"fp32"}
    assert "--calibration" in caplog.text


def test_a_saved_plan_reads_back_and_can_be_edited(tmp_path):
    first = tvm_vx.compile(
        DIGITS_MODEL, "imx8mp", calibration=DIGITS_CALIBRATION, save_quantization=(plan := tmp_path / "plan.toml")
    )
    assert tvm_vx.compile(DIGITS_MODEL, "imx8mp", quantization=plan).folder("regions") == first.folder("regions")
    lines = [
        line.replace("uint8", "int16") if line.startswith('"classifier | dense"') else line
        for line in plan.read_text().splitlines()
    ]
    plan.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    edited = tvm_vx.compile(DIGITS_MODEL, "imx8mp", quantization=plan)
    assert "int16" in next(layer.format for layer in edited.manifest.layers if layer.name == "classifier")
    assert tvm_vx.verify(DIGITS_MODEL, edited, DIGITS_TEST).passed
    for old, new, complaint in (
        ("classifier |", "clasifier |", "Did you mean 'classifier"),
        ("version = 7", "version = 8", "Upgrade"),
        ("int16", "int9", "int9"),
    ):
        plan.write_text("\n".join(lines).replace(old, new))
        with pytest.raises(tvm_vx.InputError, match=complaint):
            tvm_vx.compile(DIGITS_MODEL, "imx8mp", quantization=plan)


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.sim)])
def test_per_layer_verification_puts_the_worst_layer_first(net, device):
    y, samples = touchy_net(net)
    package = tvm_vx.compile(path := saved(net, y), "imx8mp", calibration=samples, precision="uint8", **UNBALANCED)
    result = tvm_vx.verify(path, package, samples, per_layer=True, device=device)
    layers = {layer.name: layer for layer in result.layers}
    assert (result.passed, result.layers[0].name, result.first_departure) == (False, "touchy", None)
    assert layers["easy"].own_db > 30 > layers["easy"].accumulated_db
    assert all(a.own_db <= b.own_db for a, b in itertools.pairwise(result.layers))


@pytest.mark.parametrize(("chip", "narrowed"), [("imx8mp", True), ("a311d", False), ("stm32mp25", False)])
def test_weights_are_narrowed_only_where_the_driver_compresses_them(net, chip, narrowed):
    y = net.MatMul(net.Relu(net.MatMul(net.input(1, 512), net.weights(512, 512))), net.weights(512, 8))
    plan = calibrated(net, y, net.samples(16), target=chip, precision="auto", min_sqnr=22).planned.plan
    assert any(layer.levels < 255 for layer in plan.layers.values()) == narrowed
