"""LSTM and GRU cells through the driver's own gating call."""

import numpy as np
import pytest

import tvm_vx
from scripts.common.tflite_graphs import Flat
from scripts.common.trial import Trial, worst_db
from tests.support import calibrated, calls, check_simulated, saved, saved_flat
from tests.support.recurrent import layer

TANH = 4


def shader_operations(trial):
    return sum(block.engine == "SH" for block in trial.blocks)


@pytest.mark.sim
@pytest.mark.parametrize(
    ("chip", "kind", "per_step"), [("imx8mp", "LSTM", 1), ("imx8mp", "GRU", 2), ("a733", "LSTM", 1)]
)
def test_a_step_takes_few_shader_operations(chip, kind, per_step):
    def compiled(steps):
        own = {"linear_before_reset": 1} if kind == "GRU" else {}
        net, outputs, samples = layer(kind, steps, batch=1, hidden=20, extras=["bias", "given_states"], **own)
        return check_simulated(calibrated(net, outputs, samples, chip), floor=30)

    assert 0 < shader_operations(compiled(7)) - shader_operations(compiled(4)) <= 3 * per_step


@pytest.mark.sim
def test_a_gru_on_the_stream_processor_needs_no_shader_for_its_steps():
    def compiled(steps):
        extras = ["bias", "given_states"]
        net, outputs, samples = layer("GRU", steps, batch=1, hidden=20, extras=extras, linear_before_reset=1)
        return check_simulated(calibrated(net, outputs, samples, "a733"), floor=28)

    assert shader_operations(compiled(7)) == shader_operations(compiled(4))


@pytest.mark.sim
@pytest.mark.parametrize("clip", [2.0, 6.0])
def test_a_cell_state_that_reaches_its_clip_comes_back_as_in_litert(clip):
    flat, cells = Flat(), 6
    # The input is the candidate, and the other gates are open: 12 steps up, then 12 down.
    weights = [flat.tensor((cells, 1), data=np.full((cells, 1), gain, np.float32)) for gain in (0, 0, 3, 0)]
    recurrent = [flat.weights(cells, cells) for _ in range(4)]
    biases = [flat.tensor((cells,), data=np.full(cells, bias, np.float32)) for bias in (6, 6, 0, 6)]
    states = [flat.tensor((1, cells), variable=True) for _ in range(2)]
    operands = [flat.input((1, 24, 1)), *weights, *recurrent, *[None] * 3, *biases, None, None, *states, *[None] * 4]
    fields = {"fusedActivationFunction": TANH, "cellClip": clip}
    y = flat.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", operands, flat.tensor((1, 24, cells)), "UnidirectionalSequenceLSTM", **fields
    )
    path = saved_flat(flat, [y])
    frames = np.float32([1, 0.9, 0.8])[:, None] * np.repeat(np.float32([1, -1]), 12)
    samples = {tvm_vx.load(path).inputs[0].name: frames.reshape(3, 1, 24, 1)}
    trial = check_simulated(Trial(path, samples, "imx8mp", {"calibration": samples}), floor=30)
    assert calls(trial)["LstmCell"] == (24 if clip > 5 else 0)


@pytest.mark.sim
def test_a_hidden_state_that_nothing_reads_leaves_the_cell_state_right():
    net, outputs, samples = layer("LSTM", steps=1, batch=2, extras=["given_states"])
    assert calls(check_simulated(calibrated(net, [outputs[2]], samples), floor=30))["LstmCell"] == 1


@pytest.mark.parametrize("options", [{"opt_level": 0}, {"target": "a311d"}])
def test_cells_stay_unrolled_without_optimisation_or_fp16_sums(options):
    trial = calibrated(*layer("LSTM"), **options)
    assert "LstmCell" not in calls(trial)
    assert worst_db(trial.expected(), trial.twin()) >= 20


@pytest.mark.parametrize("written_at", [1, 2])
def test_a_saved_plan_keeps_its_form_of_cell(written_at, tmp_path):
    net, outputs, samples = layer("LSTM")
    path, plan = saved(net, outputs), tmp_path / "plan.toml"
    tvm_vx.compile(path, "imx8mp", calibration=samples, opt_level=written_at, save_quantization=plan)
    trial = Trial(path, samples, "imx8mp", {"quantization": plan})
    assert ("LstmCell" in calls(trial)) == (written_at == 2)
    assert worst_db(trial.expected(), trial.twin()) >= 25


@pytest.mark.sim
def test_wide_sums_agree_with_the_twin_on_a_chip_that_writes_no_fp16(net):
    x = net.input(1, 96)
    parts = [net.MatMul(x, net.weights(96, 8, scale=scale)) for scale in (0.001, 1.0)]
    trial = calibrated(net, net.Concat(*parts, axis=1), target="a311d", precision="auto", min_sqnr=60)
    assert worst_db(trial.twin(), trial.simulated()) >= 55


@pytest.mark.sim
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("scale", [1e-6, 1e-4, 1e-2])
def test_faint_signals_are_not_flushed(kind, scale):
    net, outputs, samples = layer(kind, steps=3, batch=1, hidden=4)
    faint = {name: values * np.float32(scale) for name, values in samples.items()}
    check_simulated(calibrated(net, outputs, faint, precision="auto"), floor=28)


@pytest.mark.sim
def test_joined_directions_are_parted_in_moves_that_do_not_grow_with_the_steps():
    def copies(steps):
        net, outputs, samples = layer("GRU", steps, batch=1, hidden=4, direction="bidirectional", linear_before_reset=1)
        trial = check_simulated(calibrated(net, outputs, samples, precision="int16"), floor=40)
        return sum(block.engine == "TP" for block in trial.blocks)

    assert copies(9) == copies(5)
