"""Three spatial axes, computed weights, sampling at computed places, and selection between layers."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from numpy.lib.stride_tricks import sliding_window_view

import tvm_vx
from scripts.common.tflite_graphs import Flat
from scripts.common.trial import Trial, held_out, worst_db
from tests.support import ENOUGH, calibrated, check_simulated, on_cpu, on_npu, saved, saved_flat
from tvm_vx.verification.measure.rows import in_expected_order

VOLUME = (2, 4, 5, 6, 7)
VOLUMES = {
    "conv": lambda n, x: n.Conv(x, n.weights(6, 4, 3, 2, 3), n.weights(6), pads=[1, 0, 1, 2, 1, 0], strides=[2, 1, 2]),
    "grouped": lambda n, x: n.Conv(x, n.weights(6, 2, 2, 3, 3), group=2, dilations=[2, 1, 1]),
    "depthwise": lambda n, x: n.Conv(x, n.weights(4, 1, 3, 3, 3), group=4, pads=[1] * 6),
    "doubling": lambda n, x: n.ConvTranspose(x, n.weights(4, 3, 2, 2, 2), n.weights(3), strides=[2] * 3),
    "overlapping": lambda n, x: n.ConvTranspose(
        x, n.weights(4, 3, 3, 3, 3), n.weights(6), strides=[2] * 3, pads=[1] * 6, output_padding=[1] * 3, group=2
    ),
    "dilated transposed": lambda n, x: n.ConvTranspose(
        x, n.weights(4, 2, 2, 1, 2), strides=[3, 1, 1], dilations=[2, 1, 1]
    ),
    "max pool": lambda n, x: n.MaxPool(x, kernel_shape=[2, 3, 2], strides=[2, 2, 2], pads=[0, 1, 0] * 2, ceil_mode=1),
    "average pool": lambda n, x: n.AveragePool(x, kernel_shape=[3] * 3, pads=[1] * 6, strides=[2, 1, 2]),
    "padded average": lambda n, x: n.AveragePool(x, kernel_shape=[3] * 3, pads=[1] * 6, count_include_pad=1),
}


@pytest.mark.sim
@pytest.mark.parametrize("name", VOLUMES)
def test_a_volume_runs_as_planes(net, name):
    on_cpu(net, made := VOLUMES[name](net, net.input(*VOLUME)))
    on_npu(net, made)


def tflite_volume(flat, name, padding):
    x, steps = flat.input((1, 4, 5, 6, 3)), {"strideD": 2, "strideH": 1, "strideW": 2, "padding": padding}
    if name == "CONV_3D":
        operands, shape = [x, flat.weights(2, 3, 3, 3, 4)], (1, 2, 5, 3, 4) if padding == 0 else (1, 2, 3, 2, 4)
    else:
        shape = (1, 8, 5, 12, 4) if padding == 0 else (1, 8, 7, 13, 4)
        operands = [flat.ints(shape), flat.weights(2, 3, 3, 4, 3), x]
    return flat.op(name, [*operands, flat.weights(4)], flat.tensor(shape), "Conv3D", fusedActivationFunction=1, **steps)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("name", ["CONV_3D", "CONV_3D_TRANSPOSE"])
def test_tflites_volumes(name, padding):
    trial = Trial(saved_flat(flat := Flat(), tflite_volume(flat, name, padding)), flat.samples(2), "imx8mp")
    assert worst_db(trial.expected(), trial.twin()) > 60
    assert trial.fallbacks == []


@pytest.mark.parametrize(("name", "reduce"), [("MaxPool3D", np.max), ("AveragePool3D", np.mean)])
def test_tflites_custom_pools(name, reduce):
    flat, options = Flat(), {"ksize": [1, 2, 3, 2, 1], "strides": [1, 2, 1, 2, 1], "padding": "VALID"}
    made = flat.custom(name, [flat.input((1, 4, 5, 6, 3))], flat.tensor((1, 2, 3, 3, 3)), flexbuffers.Dumps(options))
    (x,) = (samples := flat.samples(1)).values()
    expected = reduce(sliding_window_view(x, (2, 3, 2), (2, 3, 4))[:, :, ::2, :, ::2], (-3, -2, -1))
    assert worst_db([expected], Trial(saved_flat(flat, made), samples).twin()) > 100


def boxes(net):
    """Some reach past the image, and one is far larger than it."""
    corners = np.float32([[2, 3, 14, 12], [-6, -4, 8, 9], [10, 1, 30, 22], [-90, -70, 120, 100], [5, 5, 5.5, 5.2]])
    return net.Add(net.input(5, 4), corners)


def aligned(batch, **attributes):
    def make(net):
        images = np.arange(5) % batch
        return net.RoiAlign(
            net.input(batch, 3, 9, 11),
            boxes(net),
            images,
            output_height=2,
            output_width=3,
            spatial_scale=0.5,
            **attributes,
        )

    return make


def deformed(groups, sets, **attributes):
    def make(net):
        plane = (3, 3) if attributes else (4, 5)
        offsets, mask = net.input(2, 12 * sets, *plane), net.input(2, 6 * sets, *plane)
        operands = net.input(2, 4, 6, 6), net.weights(6, 4 // groups, 3, 2), offsets, net.weights(6), mask
        return net.DeformConv(*operands, group=groups, offset_group=sets, **attributes)

    return make


def warps(net):
    x = y = net.input(1, 4, 6, 7)
    for mode in ("zeros", "border"):
        y = net.Add(
            y,
            net.GridSample(
                x, net.Transpose(net.Conv(y, net.weights(2, 4, 1, 1)), perm=[0, 2, 3, 1]), padding_mode=mode
            ),
        )
    return net.Conv(y, net.weights(4, 4, 1, 1))


COMPUTED = {
    "regions": aligned(1, sampling_ratio=2),
    "regions of a batch": aligned(2, sampling_ratio=3, coordinate_transformation_mode="output_half_pixel"),
    "adaptive regions": aligned(2),
    "largest of regions": aligned(1, sampling_ratio=2, mode="max"),
    "deformable": deformed(1, 1),
    "deformable groups": deformed(2, 2, strides=[2, 2], pads=[1, 0, 1, 1], dilations=[1, 2]),
    "warps": warps,
    "template": lambda n: n.Conv(n.input(1, 4, 8, 9), n.input(4, 1, 3, 2), group=4),
    "templates": lambda n: n.Conv(
        n.input(2, 4, 8, 9), n.input(6, 2, 3, 2), group=2, pads=[1] * 4, strides=[2, 1], dilations=[1, 2]
    ),
}


@pytest.mark.sim
@pytest.mark.parametrize("name", COMPUTED)
def test_computed_places_and_weights_stay_in_one_region(net, name):
    trial = on_cpu(net, COMPUTED[name](net), target="imx8mp")
    assert (trial.fallbacks, len(trial.lowered.npu_graphs)) == ([], 1)
    assert worst_db(trial.expected(), trial.simulated()) > 50


@pytest.mark.sim
@pytest.mark.parametrize("chip", ["imx8mp", "a733"])
def test_calibrated_warps(net, chip):
    on_npu(net, warps(net), target=chip, precision="auto")


def test_an_index_that_may_leave_its_axis_stays_on_the_cpu(net):
    places = net.Cast(net.Clip(net.Mul(net.input(50), 4.0), 0.0, 6.0), to=6)
    trial = Trial(saved(net, net.Gather(net.input(6, 300), places)), net.samples(1), "imx8mp")
    assert any("would not check them" in each.reason for each in trial.fallbacks)


def chosen_rows(net):
    x = net.Relu(net.Conv(net.input(1, 3, 12, 12), net.weights(16, 3, 3, 3), pads=[1] * 4))
    rows = net.Transpose(net.Reshape(x, [1, 16, 144]), perm=[0, 2, 1])
    _, places = net.TopK(net.ReduceMax(net.MatMul(rows, net.weights(16, 4)), [2], keepdims=0), [40], outputs=2)
    picked = net.GatherElements(rows, net.Tile(net.Unsqueeze(places, [2]), [1, 1, 16]), axis=1)
    return net.MatMul(picked, net.weights(16, 8))


@pytest.mark.sim
def test_rows_that_a_top_k_chose_may_come_in_any_order(net):
    path, (judged, others) = saved(net, chosen_rows(net)), held_out(net.samples(ENOUGH))
    package = tvm_vx.compile(path, "imx8mp", calibration=others)
    assert (package.manifest.fallbacks, tvm_vx.inspect(package).products_on_shader) == ([], 0)
    assert tvm_vx.verify(path, package, judged, device="sim").passed


def test_only_a_few_of_the_last_rows_may_be_others():
    expected = np.random.default_rng(0).normal(size=(1, 40, 8))

    def wrong_rows(replaced):
        got = expected.copy()
        got[0, replaced] = 9
        return int((in_expected_order([expected], [got[:, ::-1]], {0: 1})[0] != expected).any(2).sum())

    assert [*map(wrong_rows, ([], [36, 39], [0], range(34, 40)))] == [0, 0, 1, 2]


@pytest.mark.sim
def test_picking_peaks_leaves_the_convolution_on_the_nn_engine(net):
    heat = net.Sigmoid(net.Conv(net.input(1, 3, 16, 16), net.weights(2, 3, 7, 7), pads=[3] * 4))
    is_a_peak = net.Equal(net.MaxPool(heat, kernel_shape=[3, 3], pads=[1] * 4), heat)
    check_simulated(calibrated(net, net.Mul(heat, net.Cast(is_a_peak, to=1)), net.samples(26), precision="auto"), 20)


def test_neighbours_of_a_peak_are_not_rounded_to_its_height(net):
    """They differ by a fifth of fp16's step."""
    heat = net.Conv(net.input(1, 1, 4, 16), np.ones((1, 1, 1, 2), np.float32))
    is_a_peak = net.Equal(net.MaxPool(heat, kernel_shape=[1, 3], pads=[0, 1, 0, 1]), heat)
    path, ramp = saved(net, net.Cast(is_a_peak, to=1)), np.float32(0.55 + 1e-4 * np.arange(16))
    package = tvm_vx.compile(path, "imx8mp", calibration=np.clip(net.samples(32)["x"] / 4, -0.6, 0.6))
    (peaks,) = tvm_vx.run(package, np.broadcast_to(ramp, (1, 1, 4, 16))).values()
    assert peaks[0, 0].tolist() == 4 * [14 * [0] + [1]]


def test_a_layer_on_the_shader_is_said_to_be(net, tmp_path):
    path, plan = (
        saved(net, net.Conv(net.input(1, 3, 6, 6), net.weights(4, 3, 3, 3), name="slow")),
        tmp_path / "plan.toml",
    )
    tvm_vx.compile(path, "imx8mp", calibration=net.samples(ENOUGH), precision="uint8", save_quantization=plan)
    plan.write_text(plan.read_text().replace('"uint8"', '"fp16"'))
    assert any(
        "slow shader" in note and "'slow'" in note
        for note in tvm_vx.compile(path, "imx8mp", quantization=plan).manifest.notes
    )


def test_a_model_of_float16_has_no_fallback(net):
    x = net.Conv(net.input(1, 3, 4, 4, dtype="float16"), net.weights(4, 3, 4, 4).astype("float16"))
    assert calibrated(net, net.Flatten(x)).fallbacks == []
