"""What onnxruntime's optimiser and quantizers write, against onnxruntime."""

import numpy as np
import onnx
import pytest

import tvm_vx
from scripts.benchmarks.rewritten import dynamic, optimised
from scripts.common.trial import Trial, held_out, worst_db
from scripts.fuzz.onnxruntime_cases import CASES, ROUNDING_CASES, codes
from tests.support import ENOUGH, check_simulated, on_cpu, saved


@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_what_onnxruntime_does(net, name):
    on_cpu(net, CASES[name](net))


@pytest.mark.parametrize("name", ROUNDING_CASES)
def test_an_operator_that_rounds_is_near_onnxruntime(net, name):
    trial = Trial(saved(net, ROUNDING_CASES[name](net)), net.samples(2))
    assert worst_db(trial.expected(), trial.twin()) > 30


def layers(net):
    x = net.Relu(net.Conv(net.input(1, 3, 8, 8), net.weights(8, 3, 3, 3), net.weights(8), strides=[2, 2]))
    rows = net.Reshape(x, [8, 1, 9])
    cell = net.weights(1, 32, 9, scale=0.3), net.weights(1, 32, 8, scale=0.3), net.weights(1, 64)
    made = net.Reshape(net.LSTM(rows, *cell, hidden_size=8), [1, 64])
    return net.Add(net.MatMul(net.Relu(net.MatMul(made, net.weights(64, 16))), net.weights(16, 10)), net.weights(10))


@pytest.mark.sim
@pytest.mark.parametrize("rewrites", [[optimised], [dynamic], [dynamic, optimised]])
def test_a_file_that_onnxruntime_wrote_runs_on_the_nn_engine(net, rewrites):
    path, (judged, others) = saved(net, layers(net)), held_out(net.samples(ENOUGH))
    for rewrite in rewrites:
        path = rewrite(path, path.with_stem(rewrite.__name__))
    assert any(node.domain == "com.microsoft" for node in onnx.load(path).graph.node)
    check_simulated(Trial(path, judged, "imx8mp", {"calibration": others, "precision": "int16"}))


def test_dynamic_codes_that_something_else_reads_stay_exact(net):
    rounded, scale, zero = net.DynamicQuantizeLinear(net.input(3, 8), outputs=3)
    product = net.Cast(net.MatMulInteger(rounded, codes(net, 8, 4), zero), to=onnx.TensorProto.FLOAT)
    on_cpu(net, [net.Mul(product, scale), product])


@pytest.mark.sim
@pytest.mark.parametrize("zeros", [[128] * 4, [100, 128, 90, 140]])
def test_activations_with_a_scale_for_each_channel_reach_the_nn_engine(net, zeros):
    def rounded(x):
        settings = np.float32([0.03, 0.01, 0.05, 0.02]), np.uint8(zeros)
        return net.DequantizeLinear(net.QuantizeLinear(x, *settings, axis=1), *settings, axis=1)

    x = rounded(net.Conv(rounded(net.input(1, 4, 6, 6)), net.weights(4, 4, 3, 3), pads=[1] * 4))
    path, (judged, others) = (
        saved(net, net.Conv(x, net.weights(4, 4, 3, 3), pads=[1] * 4)),
        held_out(net.samples(ENOUGH)),
    )
    check_simulated(Trial(path, judged, "imx8mp", {"calibration": others}))


def test_external_data_may_be_a_hubs_links_and_may_lack_its_length(net, tmp_path):
    model = net.model(net.MatMul(net.MatMul(net.input(1, 64), net.weights(64, 48)), net.weights(48, 32)))
    for folder in ("blobs", "snapshot", "other"):
        (tmp_path / folder).mkdir()
    onnx.save(model, tmp_path / "blobs/m.onnx", save_as_external_data=True, location="m.data")
    plain = Trial(tmp_path / "blobs/m.onnx", samples := net.samples(1)).expected()
    for tensor in (model := onnx.load(tmp_path / "blobs/m.onnx", load_external_data=False)).graph.initializer:
        tensor.external_data.remove(next(entry for entry in tensor.external_data if entry.key == "length"))
    (tmp_path / "blobs/1a").write_bytes(model.SerializeToString())
    (tmp_path / "blobs/m.data").rename(tmp_path / "blobs/2b")
    (tmp_path / "snapshot/m.onnx").symlink_to("../blobs/1a")
    (link := tmp_path / "snapshot/m.data").symlink_to("../blobs/2b")
    assert worst_db(plain, Trial(tmp_path / "snapshot/m.onnx", samples).twin()) > 100

    (tmp_path / "blobs/2b").rename(tmp_path / "other/2b")
    link.unlink()
    link.symlink_to("../other/2b")
    with pytest.raises(tvm_vx.InputError, match="outside the model's folder"):
        tvm_vx.load(tmp_path / "snapshot/m.onnx")
