import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import tvm_vx
from scripts.common.onnx_graphs import Net
from scripts.common.trial import Trial, worst_db
from scripts.fuzz import onnx_node_tests
from tests.support import calibrated, calls, check_simulated, on_cpu, on_npu, saved
from tests.support.recurrent import ACTIVATIONS, GATES, layer
from tvm_vx.codegen.partition.chunks import CHUNK_STEPS, LONGEST_WHOLE


@settings(max_examples=30)
@given(
    kind=st.sampled_from(sorted(GATES)),
    sizes=st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(1, 6), st.integers(1, 9)),
    direction=st.sampled_from(["forward", "reverse", "bidirectional"]),
    extras=st.sets(st.sampled_from(["bias", "lengths", "given_lengths", "states", "given_states", "peepholes"])),
    activation=st.sampled_from([None, *ACTIVATIONS]),
    clip=st.sampled_from([None, 0.6]),
    flag=st.integers(0, 1),
    target=st.sampled_from(["llvm", "imx8mp"]),
)
def test_any_mix_of_options_matches_onnxruntime(kind, sizes, direction, extras, activation, clip, flag, target):
    own = {"LSTM": {"input_forget": flag}, "GRU": {"linear_before_reset": flag}}.get(kind, {})
    net, outputs, samples = layer(kind, *sizes, direction, extras, activation, clip=clip, **own)
    on_cpu(net, outputs, samples, target, precision="fp32")


OPTIONS = {
    **{kind: (kind, {}) for kind in GATES},
    **{f"{kind} {name}": (kind, {"direction": name}) for kind in GATES for name in ("reverse", "bidirectional")},
    **{
        name: ("LSTM", {"extras": [name]})
        for name in ("bias", "lengths", "given_lengths", "states", "given_states", "peepholes")
    },
    **{name: ("GRU", {"activation": name}) for name in ACTIVATIONS},
    "directions joined": ("LSTM", {"direction": "bidirectional", "batch": 1}),
    "clip": ("LSTM", {"clip": 0.7}),
    "input_forget": ("LSTM", {"input_forget": 1}),
    "linear_before_reset": ("GRU", {"linear_before_reset": 1, "extras": ["bias"]}),
}


@pytest.mark.sim
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name in ACTIVATIONS)) for name in OPTIONS]
)
def test_each_option_runs_quantized_on_the_simulator(name):
    kind, options = OPTIONS[name]
    net, outputs, samples = layer(kind, **options)
    on_npu(net, outputs, floor=20, samples=samples)


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.long
def test_onnx_own_node_tests_pass(constant):
    verdicts = {case.name: onnx_node_tests.outcome(case, constant) for case in onnx_node_tests.cases(sorted(GATES))}
    assert len(verdicts) >= 12
    assert {name: verdict for name, verdict in verdicts.items() if verdict[0] != "passed"} == {}


@pytest.mark.parametrize("kind", GATES)
def test_shapes_and_backward_outputs_in_time_order(kind):
    net, outputs, samples = layer(kind, 4, 2, 3, 5, "bidirectional")
    y, last, *_ = on_cpu(net, outputs, samples).twin()
    assert (y.shape[1:], last.shape[1:]) == ((4, 2, 2, 5), (2, 2, 5))
    np.testing.assert_array_equal(y[:, 0, 1], last[:, 1])


@pytest.mark.parametrize("used", [[0], [1], [2], [2, 0]])
def test_any_subset_of_outputs(used):
    net, outputs, samples = layer("LSTM")
    on_cpu(net, [outputs[at] for at in used], samples)


def test_the_two_gru_forms_differ():
    results = [on_cpu(*layer("GRU", extras=["bias"], linear_before_reset=flag)).twin() for flag in (0, 1)]
    assert worst_db(*results) < 30


@pytest.mark.parametrize("device", ["twin", pytest.param("simulated", marks=pytest.mark.sim)])
def test_batch_first_layout_is_the_transposed_layer(device):
    net, outputs, samples = layer("LSTM", direction="bidirectional", extras=["given_states"])
    y, *states = Trial(saved(net, outputs), samples).expected()
    net.nodes[-1].attribute.append(helper.make_attribute("layout", 1))
    net.inputs = {name: ((shape[1], shape[0], shape[2]), dtype) for name, (shape, dtype) in net.inputs.items()}
    turned = {name: each.swapaxes(1, 2) for name, each in samples.items()}
    trial = Trial(saved(net, outputs), turned) if device == "twin" else calibrated(net, outputs, turned)
    got = getattr(trial, device)()
    expected = [each[: len(got[0])] for each in (np.moveaxis(y, 3, 1), *(state.swapaxes(1, 2) for state in states))]
    assert worst_db(expected, got) >= (60 if device == "twin" else 20)


@pytest.mark.sim
def test_stacked_layers():
    net, (y, *_), samples = layer("LSTM", hidden=7)
    weights = [net.weights(1, 15, width, scale=0.5) for width in (7, 5)]
    on_npu(net, net.GRU(net.Squeeze(y, [1]), *weights, hidden_size=5), floor=20, samples=samples)


def test_an_unknown_activation_is_refused_not_replaced():
    net, outputs, _ = layer("RNN", activations=["Swish"])
    with pytest.raises(tvm_vx.UnsupportedError, match="activation 'swish' is unknown"):
        tvm_vx.load(saved(net, outputs))


@pytest.mark.sim
def test_an_unrolled_lstm_depends_on_every_step():
    """With the driver's software pipelining on, every step would read the first one's input."""
    net, outputs, samples = layer("LSTM", steps=6, batch=1, features=16, hidden=16)
    base = samples["x"][0]
    changed = np.stack([base, *(np.where(np.arange(6)[:, None, None] == step, -base, base) for step in range(6))])
    trial = Trial(saved(net, outputs[0]), {"x": changed}, "imx8mp", {"calibration": {"x": changed}})
    (y,) = trial.simulated()
    assert worst_db(trial.expected(), [y]) >= 20
    for step in range(6):
        np.testing.assert_array_equal(y[step + 1, :step], y[0, :step])
        assert np.abs(y[step + 1, step] - y[0, step]).max() > 0.1


@pytest.mark.parametrize(("target", "hidden", "copies"), [("imx8mp", 16, 0), ("imx8mp", 13, 3), ("a733", 13, 0)])
def test_a_misaligned_time_slice_is_copied_where_the_chip_needs_it(target, hidden, copies):
    net, outputs, samples = layer("LSTM", batch=1, hidden=hidden)
    (graph,) = calibrated(net, outputs[1], samples, target, opt_level=1).lowered.npu_graphs.values()
    assert (
        sum(
            call.parameters == {"gain": 1.0, "offset": 0.0} and call.outputs[0].size == 4 * hidden
            for call in graph.operations
        )
        == copies
    )


def test_one_sigmoid_and_one_convolution_serve_an_unrolled_step():
    net, outputs, samples = layer("LSTM", batch=1, extras=["given_states"])
    made = calls(calibrated(net, outputs, samples, opt_level=1))
    assert (made["Conv2d"], made["Sigmoid"], made["Tanh"]) == (1 + 4, 4, 4)


@pytest.mark.sim
def test_a_long_sequence_loops_over_one_chunk():
    steps = LONGEST_WHOLE + 2 * CHUNK_STEPS
    net, outputs, samples = layer("GRU", steps=steps, batch=1, hidden=4, extras=["given_states"], linear_before_reset=1)
    trial = calibrated(net, outputs, samples)
    runs = [node.name for node in trial.lowered.partitioned.main.nodes if node.op == "call"]
    assert trial.fallbacks == []
    assert max(map(runs.count, runs)) >= steps // CHUNK_STEPS - 2
    assert 0 < calls(trial)["CoupledCell"] <= 2 * 3 * CHUNK_STEPS
    assert worst_db(trial.expected(), trial.simulated()) >= 20


def _body(*shapes):
    body = Net()
    names = [body.input(*shape, dtype=dtype, name=f"in{at}") for at, (shape, dtype) in enumerate(shapes)]
    return body, names


@pytest.mark.sim
def test_scan_unrolls(net):
    body, (state, row) = _body(((2, 5), "float32"), ((2, 3), "float32"))
    new = body.Tanh(body.Add(body.MatMul(row, body.weights(3, 5)), body.MatMul(state, body.weights(5, 5))))
    attrs = {"num_scan_inputs": 1, "scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [2]}
    outputs = net.Scan(net.input(2, 5), net.input(2, 4, 3), body=body.graph([new, body.Neg(new)]), outputs=2, **attrs)
    on_cpu(net, outputs)
    check_simulated(calibrated(net, outputs), floor=20)


def test_loop_unrolls_with_a_constant_trip_count(net):
    body, (count, going, state) = _body(((), "int64"), ((), "bool"), ((3,), "float32"))
    new = body.Add(body.Sin(state), body.Cast(count, to=1))
    graph = body.graph([body.Identity(going), new, body.Neg(new)])
    on_cpu(net, net.Loop(np.int64(4), np.bool_(True), net.input(3), body=graph, outputs=2))
    with pytest.raises(tvm_vx.UnsupportedError, match="trip count is known only at run time"):
        tvm_vx.load(saved(net, net.Loop(net.input(dtype="int64"), None, "x", body=graph, outputs=2)))
