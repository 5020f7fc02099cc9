"""The forms that save trips through DDR. Each is forced on a small block, and compared with onnxruntime."""

import os

import numpy as np
import pytest

from scripts.common.trial import Trial, worst_db
from scripts.fuzz.blocks import BlockMaker
from tests.support import ENOUGH, calibrated, calls, check_simulated, saved
from tvm_vx import stages
from tvm_vx.ir import ops
from tvm_vx.options import Options
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.quantization.stored.writing import plan_text
from tvm_vx.target.cost import prices

# Set CHIPS to try others.
CHIPS = os.environ.get("CHIPS", "imx8mp").split()
SHAPE = (1, 3, 8, 6)
FOLDS = {
    "focus": ("focus", "strided"),
    "separable": ("depthwise", "folded"),
    "shuffle": ("shuffle", "folded"),
    "siblings": ("siblings", "merged"),
    "squeeze_and_excite": ("gate", "folded"),
    "upsampled": ("pointwise", "first"),
    "sums": ("sum", "folded"),
}
FORMS = {
    "clamped": ("clamp", "convolution"),
    "cross_stage": ("slices", "first"),
    "head": ("transposes", "first"),
}


def block(net, name, shape=SHAPE):
    maker = BlockMaker(net, [], np.random.default_rng(1), 1.0)
    return getattr(maker, {"sums": "siblings"}.get(name, name))(net.input(*shape), shape)[0]


def real_results(trial):
    interpreter = Interpreter(trial.planned.graph, Kernels())
    return [np.stack([interpreter.run(sample)[0].copy() for sample in trial.each_sample()])]


def chosen(trial, knob):
    return {offer.chosen for (each, _), offer in trial.lowered.choices.items() if each == knob}


@pytest.mark.sim
@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", FOLDS)
def test_a_fold_keeps_the_real_result_and_runs(net, name, target):
    knob, option = FOLDS[name]
    trial = calibrated(net, block(net, name), target=target, choices={knob: option})
    assert set(trial.planned.plan.structure.folds[knob].values()) == {option}
    assert worst_db(trial.expected(), real_results(trial)) > 100
    check_simulated(trial, floor=20)


@pytest.mark.sim
@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", FORMS)
def test_a_form_runs(net, name, target):
    knob, option = FORMS[name]
    trial = calibrated(net, block(net, name), target=target, choices={knob: option})
    assert chosen(trial, knob) == {option}
    check_simulated(trial, floor=20)


@pytest.mark.sim
def test_tiles_of_channels_keep_wide_images_out_of_ddr(net):
    y, samples = block(net, "bottleneck", (1, 2, 48, 48)), net.samples(4)
    whole, tiled = (calibrated(net, y, samples, choices={"tiles": each}) for each in ("given", "halves"))
    np.testing.assert_array_equal(whole.twin(), tiled.twin())
    check_simulated(tiled, floor=20)
    (graph,) = tiled.lowered.npu_graphs.values()
    widest = max(call.outputs[0].byte_size for call in graph.operations if call.call == "Conv2d")
    assert 2 * widest < prices.board_of("imx8mp").sram_bytes


@pytest.mark.parametrize(("channels", "is_folded"), [(8, True), (128, False)])
def test_a_depthwise_layer_is_folded_only_where_that_is_cheaper(net, channels, is_folded):
    y = net.Conv(net.input(1, channels, 96, 96), net.weights(channels, 1, 3, 3), group=channels, pads=[1] * 4)
    model = saved(net, net.Conv(y, net.weights(channels, channels, 1, 1)))
    prepared = stages.prepare(stages.import_model(model, "imx8mp", Options(calibration=net.samples(1))))
    assert sum(node.is_a(ops.Conv2d) for node in prepared.graph.nodes) == 2 - is_folded


def test_a_saved_plan_brings_its_folds(net, tmp_path):
    y, samples = block(net, "focus"), net.samples(ENOUGH)
    for option in ("given", "strided"):
        trial = calibrated(net, y, samples, choices={"focus": option})
        (plan := tmp_path / f"{option}.toml").write_text(plan_text(trial.planned.stored_plan))
        again = Trial(trial.path, trial.samples, "imx8mp", {"quantization": plan})
        assert calls(again) == calls(trial)
        np.testing.assert_array_equal(again.twin(), trial.twin())


SPELLINGS = {
    "clipped hard-swish": (
        lambda net, x: net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)), 6.0),
        "hard_swish",
    ),
    "hard-swish by its gate": (lambda net, x: net.Mul(net.HardSigmoid(x, alpha=1 / 6), x), "hard_swish"),
    "SiLU by an exponent": (lambda net, x: net.Div(x, net.Add(net.Exp(net.Neg(x)), 1.0)), "silu"),
    "quick GELU": (lambda net, x: net.Mul(x, net.Sigmoid(net.Mul(x, 1.702))), "silu"),
    "Mish": (lambda net, x: net.Mul(x, net.Tanh(net.Softplus(x))), "mish"),
    "Mish by a logarithm": (lambda net, x: net.Mul(x, net.Tanh(net.Log(net.Add(net.Exp(x), 1.0)))), "mish"),
}


@pytest.mark.sim
@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_an_activation_between_affine_steps_is_one_table(net, name, target):
    spell, table = SPELLINGS[name]
    x = net.Add(net.Mul(net.Conv(net.input(*SHAPE), net.weights(4, 3, 1, 1)), 0.7), 0.4)
    y = net.Conv(net.Add(net.Mul(spell(net, x), 1.3), -0.2), net.weights(2, 4, 1, 1))
    trial = calibrated(net, y, target=target)
    assert [node.op for node in trial.planned.graph.nodes if node.is_a(ops.Elementwise)] == [table]
    assert worst_db(trial.expected(), real_results(trial)) > 100
    check_simulated(trial)


def test_a_gate_of_another_value_is_no_table(net):
    x = net.Conv(net.input(*SHAPE), net.weights(4, 3, 1, 1))
    trial = calibrated(net, net.Mul(net.Add(x, 1.0), net.Sigmoid(x)))
    assert worst_db(trial.expected(), real_results(trial)) > 100
