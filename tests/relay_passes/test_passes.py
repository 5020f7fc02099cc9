import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_vx
from scripts.fuzz.operator_cases import CASES, case_net
from scripts.fuzz.recipe import Recipe
from tests.support import calibrated, calls, on_cpu, ops, relax_module, saved, sigmoid, stock_run
from tvm_vx import relay_passes as passes
from tvm_vx.formats import sqnr_db
from tvm_vx.ir.relax.passes import module_of
from tvm_vx.ir.relax.reader import read_function
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.relay_passes.forms.fc_to_conv import default_kernel

KERNELS = Kernels()


def imported(net, outputs, *steps):
    return tvm.transform.Sequential([passes.Simplify(), *steps], opt_level=0)(tvm_vx.load(saved(net, outputs)).module)


@pytest.mark.parametrize(
    ("inputs", "alone", "in_a_batch"),
    [(28, (2, 2), (7, 1)), (256, (8, 8), (4, 1)), (257, (1, 1), (1, 1)), (784, (7, 7), (7, 1)), (1280, (8, 8), (5, 1))],
)
def test_the_kernel_rule(inputs, alone, in_a_batch):
    assert (default_kernel(inputs, 1), default_kernel(inputs, 3)) == (alone, in_a_batch)


def test_fc_to_conv_keeps_the_batch_on_the_width_between_layers(net):
    first, second, x = net.weights(28, 12), net.weights(12, 5), net.weights(3, 28)
    module = relax_module(
        lambda x: relax.op.matmul(relax.op.nn.relu(relax.op.matmul(x, relax.const(first))), relax.const(second)),
        x.shape,
    )
    converted = passes.FCToConv()(module)
    assert (ops(converted)["conv2d"], ops(converted)["dense"], ops(converted)["transpose"]) == (2, 0, 2)
    assert [node.shape for node in read_function(converted["main"]).nodes if node.op == "relu"] == [(1, 12, 1, 3)]
    assert sqnr_db(np.maximum(x @ first, 0) @ second, stock_run(converted, x)) > 100


@pytest.mark.sim
def test_a_quantized_fc_saturates_and_keeps_its_per_channel_scales(net):
    grid, scales = (np.float32(0.1), np.uint8(3)), np.float32([0.001, 0.5, 0.02])
    codes = net.random.integers(-127, 128, (8, 3)).astype(np.int8)
    product = net.MatMul(
        net.DequantizeLinear(net.input(4, 8, dtype="uint8"), *grid), net.DequantizeLinear(codes, scales, axis=1)
    )
    trial = calibrated(net, net.QuantizeLinear(net.Relu(product), *grid), keep_numbers=True)
    (expected,), (got,) = trial.expected(), trial.simulated()
    assert expected.max() == pytest.approx(25.2)
    assert np.abs(expected - got).max() < 0.1001


def test_fcs_that_share_weights_merge(net):
    weights = net.Identity(net.weights(200, 100))
    outputs = [net.MatMul(net.input(1, 200), weights) for _ in range(4)]
    outputs.append(net.MatMul(net.Concat(*outputs[:2], axis=1), weights))
    assert calls(on_cpu(net, outputs, target="imx8mp", precision="fp32"))["Conv2d"] == 2


def test_fcs_that_share_an_input_merge(net):
    x = net.input(1, 20)
    outputs = [net.MatMul(x, net.weights(size, 20).T.copy()) for size in (7, 9)]
    assert calls(on_cpu(net, outputs, target="imx8mp", precision="fp32"))["Conv2d"] == 1


def test_a_hand_unrolled_cell_is_treated_like_a_fused_one(net):
    x, h, c = net.input(1, 6), net.input(1, 5), net.input(1, 5)
    sums = net.Add(net.Add(net.MatMul(x, net.weights(6, 20)), net.MatMul(h, net.weights(5, 20))), net.weights(20))
    i, f, g, o = net.Split(sums, axis=1, num_outputs=4, outputs=4)
    y = net.Mul(
        net.Sigmoid(o),
        net.Tanh(net.Add(net.Mul(net.Sigmoid(f), c), net.Mul(net.Sigmoid(i), net.Tanh(g)), name="state")),
    )
    on_cpu(net, y)
    trial = calibrated(net, y)
    assert (calls(trial)["Sigmoid"], calls(trial)["Tanh"]) == (1, 1)
    assert trial.planned.plan.tensors["state | cell state | add"].precision == "fp16"


FOLDS = {
    "pad": lambda net, x: net.Conv(net.Pad(x, [0, 0, 1, 2, 0, 0, 0, 1]), net.weights(2, 3, 2, 2)),
    "input scale and bias": lambda net, x: net.Conv(
        net.Sub(net.Mul(x, 0.5), net.weights(3, 1, 1)), net.weights(2, 3, 2, 2)
    ),
    "output scale and bias": lambda net, x: net.Add(
        net.Div(net.Conv(x, net.weights(2, 3, 2, 2)), 3.0), net.weights(2, 1, 1)
    ),
    "input transpose": lambda net, x: net.MatMul(net.Flatten(net.Transpose(x, perm=[0, 2, 3, 1])), net.weights(60, 4)),
    "output transpose": lambda net, x: net.Transpose(
        net.Reshape(net.MatMul(net.Flatten(x), net.weights(60, 6)), [2, 3])
    ),
}


@pytest.mark.parametrize("name", FOLDS)
def test_neighbours_fold_into_a_layer(net, name):
    y = FOLDS[name](net, net.input(1, 3, 5, 4))
    on_cpu(net, y)
    assert set(calls(calibrated(net, y))) - {"Reshape"} == {"Conv2d"}


def test_a_bias_does_not_fold_through_padding(net):
    y = net.Conv(net.Add(net.input(1, 3, 5, 4), 2.0), net.weights(2, 3, 2, 2), pads=[1, 1, 0, 0])
    assert calls(on_cpu(net, y, target="imx8mp", precision="fp32"))["Linear"] == 1


def test_hard_swish_is_recognised(net):
    x = net.input(2, 7)
    y = net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)), 6.0)
    graph = on_cpu(net, y, target="imx8mp", precision="fp32").lowered.graph
    assert [node.op for node in graph.nodes] == ["input", "hard_swish"]


def test_strided_slices_share_one_transpose(net):
    x = net.input(1, 2, 2100, 2)
    parts = [net.Tanh(net.Slice(x, [a, b], [a + 1, b + 1], [1, 3])) for a in (0, 1) for b in (0, 1)]
    assert calls(on_cpu(net, parts, target="imx8mp", precision="fp32"))["Transpose"] == 1


def test_equalization_evens_the_channels_and_keeps_the_result(net):
    gains, x = np.float32([0.02, 1, 5, 0.3]), net.weights(1, 3, 5, 4)
    first = net.Relu(net.Conv(net.input(*x.shape), net.weights(4, 3, 2, 2) * gains[:, None, None, None], gains))
    module = imported(net, net.Conv(first, net.weights(2, 4, 1, 1) / gains[:, None, None]))
    equalized = passes.Equalize()(module)
    peaks = next(
        np.abs(node.args[1].value).max((1, 2, 3))
        for node in read_function(equalized["main"]).nodes
        if node.op == "conv2d"
    )
    assert peaks.max() / peaks.min() < 5
    assert sqnr_db(stock_run(module, x), stock_run(equalized, x)) > 100


def _read_back(trial):
    """The pipeline stays on graphs, but a pass that is used alone reads the Relax that the last one wrote."""
    written = trial.lowered.graph
    sample = {name: each[0] for name, each in trial.samples.items()}
    return [Interpreter(graph, KERNELS).run(sample) for graph in (written, read_function(module_of(written)["main"]))]


@pytest.mark.parametrize("source", [*range(6), *list(CASES)[::9]])
def test_a_quantized_module_reads_back_from_relax(source):
    for kept, read in zip(
        *_read_back(calibrated(*(case_net(source) if source in CASES else Recipe.random(source).net())))
    ):
        assert sqnr_db(kept, read) > 100


def reference_lstm(x, w, r, b):
    """Gates in the order i, f, o, c."""
    h = c = np.zeros((x.shape[1], r.shape[1]))
    outputs = []
    for row in x:
        i, f, o, g = np.split(row @ w.T + h @ r.T + b, 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        outputs.append(h := sigmoid(o) * np.tanh(c))
    return np.stack(outputs)


def test_the_caffe_lstm(net):
    x, weights = net.weights(2, 4, 1, 3, scale=1), [net.weights(20, 3), net.weights(20, 5), net.weights(20)]
    module = relax_module(lambda x: passes.caffe_lstm(x, *map(relax.const, weights)), x.shape)
    assert ops(module)["recurrent"] == 1
    expected = reference_lstm(x[:, :, 0].swapaxes(0, 1), *weights).swapaxes(0, 1)[:, :, None]
    np.testing.assert_allclose(stock_run(passes.UnrollRNN()(module), x), expected, atol=1e-5)


@pytest.mark.parametrize(("kind", "gates"), [("lstm", 4), ("gru", 3), ("rnn", 1)])
def test_the_builders_follow_onnx(net, kind, gates):
    weights = [net.weights(2, gates * 5, 3), net.weights(2, gates * 5, 5), net.weights(2, gates * 10)]
    outputs = net.node(kind.upper(), net.input(4, 2, 3), *weights, hidden_size=5, direction="bidirectional", outputs=2)
    trial = on_cpu(net, outputs)
    module = relax_module(
        lambda x: getattr(passes, kind)(x, *map(relax.const, weights), direction="bidirectional")[:2], (4, 2, 3)
    )
    reloaded = tvm.ir.load_json(tvm.ir.save_json(module))
    for expected, got in zip(trial.expected(), stock_run(passes.UnrollRNN()(reloaded), trial.samples["x"][0])):
        assert sqnr_db(expected[0], got) > 100


def test_lstm_block_cell(net):
    x, c, h, w, wci, wcf, wco, b = operands = [
        net.weights(*shape, scale=0.7) for shape in [(2, 3), (2, 5), (2, 5), (8, 20), (5,), (5,), (5,), (20,)]
    ]
    module = relax_module(
        lambda *given: passes.lstm_block_cell(
            *given, *map(relax.const, operands[3:]), forget_bias=0.5, cell_clip=0.6, use_peephole=True
        ),
        *(each.shape for each in operands[:3]),
    )
    i, ci, f, o = np.split(np.hstack([x, h]) @ w + b, 4, 1)
    i, f, ci = sigmoid(i + c * wci), sigmoid(f + 0.5 + c * wcf), np.tanh(ci)
    cs = np.clip(ci * i + c * f, -0.6, 0.6)
    o = sigmoid(o + cs * wco)
    np.testing.assert_allclose(stock_run(module, x, c, h), [i, cs, f, o, ci, np.tanh(cs), np.tanh(cs) * o], atol=1e-5)


def test_a_builder_error_names_both_sizes(net):
    with pytest.raises(tvm_vx.InputError, match=r"W is \[1, 20, 7\].* 3 features.* needs \[1, 20, 3\]"):
        relax_module(
            lambda x: passes.lstm(x, relax.const(net.weights(1, 20, 7)), relax.const(net.weights(1, 20, 5))), (4, 2, 3)
        )
