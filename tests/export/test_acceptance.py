"""`compile` asks the driver, and goes round the layers at which it fails."""

import logging
import time
from dataclasses import replace

import numpy as np
import pytest

import tvm_vx
from scripts.boards.fault_cases import CASES
from scripts.common.onnx_graphs import Net
from scripts.common.trial import Trial
from tests.support import calls, on_npu, saved
from tvm_vx import progress
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.errors import DriverError
from tvm_vx.target import Target, find_chip

pytestmark = pytest.mark.sim


def without_the_rule(fault):
    """The real driver then has a fault that tvm-vx does not know."""
    (case,), net = CASES[fault], Net()
    path, samples = saved(net, case.make(net)), net.samples(2)
    chip = replace(find_chip("imx8mp"), ignored_faults=frozenset([fault]))
    return path, Target(chip), {"precision": case.precision, "calibration": samples, "calibration_method": "minmax"}


@pytest.mark.parametrize(("fault", "layer"), [("reshaped-concat-part", "concat"), ("one-axis-dilation", "conv")])
def test_an_unknown_fault_is_narrowed_to_its_layer_and_gone_round(fault, layer):
    path, target, options = without_the_rule(fault)
    package = tvm_vx.compile(path, target, precompile=True, **options)
    (note,) = (note for note in package.manifest.notes if "the driver" in note)
    assert note.startswith(f"At the layer '{layer}")
    assert tvm_vx.verify(path, package, options["calibration"], device="sim").passed


def three_layers(net):
    first = net.Relu(net.Conv(net.input(1, 3, 8, 8), net.weights(4, 3, 1, 1), name="first"))
    middle = net.Conv(first, net.weights(5, 4, 3, 3), name="middle")
    return saved(net, net.Conv(net.Relu(middle), net.weights(2, 5, 1, 1), name="last")), net.samples(4)


def failing_with(monkeypatch, *layers):
    """The driver's answers stand, except for graphs that hold all of these layers."""
    exported = DriverCompiler.exported

    def export(model, graph, *arguments, **options):
        if {call.source for call in graph.operations} >= set(layers):
            raise DriverError("NPU region: the driver crashed (SIGSEGV).", "crashed (SIGSEGV)")
        return exported(model, graph, *arguments, **options)

    monkeypatch.setattr(DriverCompiler, "exported", export)
    monkeypatch.setattr(DriverCompiler, "check_export", export)


@pytest.mark.parametrize(
    ("layers", "regions", "on_the_cpu", "outcome"),
    [(("first", "middle"), 2, [], "starts a new NPU region"), (("middle",), 2, ["middle"], "runs on the CPU")],
)
def test_where_no_form_helps_the_region_is_cut(net, monkeypatch, layers, regions, on_the_cpu, outcome):
    path, samples = three_layers(net)
    failing_with(monkeypatch, *layers)
    package = tvm_vx.compile(path, "imx8mp", calibration=samples, precompile=True)
    manifest = package.manifest
    assert (len(manifest.regions), [each.node for each in manifest.fallbacks]) == (regions, on_the_cpu)
    assert f"'middle', the driver crashed (SIGSEGV). So it {outcome}" in manifest.notes[-1]
    assert tvm_vx.verify(path, package, samples, device="sim").passed


def test_a_single_graph_that_cannot_be_had_is_refused_by_its_layer(net, monkeypatch, vxc, tmp_path):
    path, _ = three_layers(net)
    failing_with(monkeypatch, "middle")
    code, printed, said = vxc("compile", path, "--target", "imx8mp", "-f", "nbg")
    assert (code, printed, list(tmp_path.iterdir())) == (3, "", [])
    assert "The layer 'middle' cannot be exported in any form" in said
    assert "--output-format c" in said


def test_an_sdk_that_fails_on_everything_blames_no_layer(net, monkeypatch):
    path, _ = three_layers(net)
    failing_with(monkeypatch)
    with pytest.raises(tvm_vx.SdkError, match=r"^NPU region: the driver crashed"):
        tvm_vx.compile(path, "imx8mp")


@pytest.mark.parametrize("chip", ["imx8mp", "a311d"])
def test_compile_and_inspect_give_one_estimate(net, chip):
    path, samples = three_layers(net)
    package = tvm_vx.compile(path, chip, calibration=samples)
    estimate, report = package.manifest.estimate, tvm_vx.inspect(package)
    assert (estimate["latency_basis"], estimate["latency_ms"]) == ("schedule", report.latency_ms)
    assert report.work["operation_start"] == 3


@pytest.mark.parametrize(
    ("image", "kernel", "dilations", "pads", "group"),
    [
        ((100,), (7,), [12], [36, 36], 1),
        ((61,), (3,), [9], [18, 0], 4),
        ((70,), (2,), [32], [5, 0], 1),
        ((41, 6), (3, 3), [8, 1], [7, 1, 3, 2], 2),
        ((5, 40), (2, 5), [1, 6], [0, 12, 1, 20], 1),
    ],
)
def test_a_long_dilation_along_one_axis_stays_on_the_nn_engine(net, image, kernel, dilations, pads, group):
    weights = net.weights(4, 4 // group, *kernel)
    layer = net.Conv(net.input(1, 4, *image), weights, net.weights(4), dilations=dilations, pads=pads, group=group)
    trial = on_npu(net, layer, floor=30, target="a311d")
    assert calls(trial)["Conv2d"] + calls(trial)["GroupedConv2d"] == 1


def test_a_long_wait_says_how_much_is_left(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0)
    with caplog.at_level(logging.INFO, "tvm_vx"), progress.waiting("Simulating", expected_seconds=1e4):
        while not caplog.messages:
            time.sleep(0.01)
    assert np.isclose(float(caplog.messages[0].split("about ")[1].split()[0]), 1e4, atol=60)


@pytest.mark.parametrize("operator", ["Add", "Conv", "Concat", "MaxPool", "Identity"])
@pytest.mark.parametrize("step", [1e-35, 1e-21, 1e7])
def test_a_step_far_from_the_results_is_rescaled_as_onnxruntime_does(net, operator, step):
    def rounded(x, step):
        encoding = np.float32(step), np.uint8(0)
        return net.DequantizeLinear(net.QuantizeLinear(x, *encoding), *encoding)

    x = rounded(net.input(1, 80, 8, 8), 0.02)
    first, second = (rounded(net.Mul(x, np.float32(50 * step * gain)), step * gain) for gain in (1, 3))
    weights = net.DequantizeLinear(np.eye(80, dtype="uint8")[..., None, None], np.float32(0.5), np.uint8(0))
    made = {
        "Add": lambda: net.Add(first, second),
        "Conv": lambda: net.Conv(first, weights),
        "Concat": lambda: net.Concat(first, x, axis=1),
        "MaxPool": lambda: net.MaxPool(first, kernel_shape=[2, 2]),
        "Identity": lambda: first,
    }[operator]()
    trial = Trial(saved(net, rounded(made, 0.02)), net.samples(1), "imx8mp")
    assert not trial.fallbacks
    np.testing.assert_allclose(*trial.simulated(), *trial.expected(), atol=0.021)


def test_a_product_after_a_reshaped_convolution_is_right(net):
    path, samples = saved(net, CASES["reshaped-fused-product"][0].make(net)), net.samples(4)
    assert tvm_vx.verify(path, tvm_vx.compile(path, "a733", calibration=samples), samples, device="sim").passed
