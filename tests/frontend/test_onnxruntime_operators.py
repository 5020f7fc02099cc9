"""What onnxruntime's optimiser and quantizers write, against onnxruntime."""

import numpy as np
import onnx
import pytest

import tvm_vx
from scripts.benchmarks.rewritten import dynamic, optimised
from scripts.common.trial import Trial, held_out, worst_db
from scripts.fuzz.onnxruntime_cases import CASES, MS, ROUNDING_CASES, codes
from tests.support import ENOUGH, calibrated, check_simulated, on_cpu, saved
from tvm_vx.verification.sources.runtimes import source_runtime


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


def attending(net):
    return net.Attention(net.input(2, 5, 8), net.weights(8, 24), net.weights(24), num_heads=2, **MS)


@pytest.mark.parametrize("model", [layers, attending])
@pytest.mark.parametrize("rewrites", [[dynamic], [dynamic, optimised]])
def test_a_dynamically_quantized_file_is_compiled_without_its_rounding(net, model, rewrites):
    path = saved(net, model(net))
    for rewrite in rewrites:
        path = rewrite(path, path.with_stem(rewrite.__name__))
    trial, runtime = Trial(path, net.samples(2)), source_runtime(path, kernels="unrounded")
    expected = np.stack([next(iter(runtime.run(sample).values())) for sample in trial.each_sample()])
    assert worst_db([expected], trial.twin()) > 100 > worst_db([expected], trial.expected())


def test_verify_tells_a_files_own_rounding_from_a_packages(net, tmp_path):
    # The loud input sets onnxruntime's steps, and the weights read only the others.
    loud = net.Concat(net.Mul(net.input(1, 1, name="loud"), 1000.0), net.input(1, 31), axis=1)
    weights = net.weights(32, 8) * (np.arange(32) > 0)[:, None].astype(np.float32)
    path, samples = dynamic(saved(net, net.MatMul(loud, weights)), tmp_path / "dynamic.onnx"), net.samples(ENOUGH)
    tvm_vx.compile(path, "imx8mp", tmp_path / "right.tar", calibration=samples)
    right = tvm_vx.verify(path, tmp_path / "right.tar", samples)
    assert right.passed and right.sqnr_db < 10 and right.layer_check.unrounded

    quiet = {name: values / 100 for name, values in samples.items()}
    tvm_vx.compile(path, "imx8mp", tmp_path / "saturated.tar", calibration=quiet, precision="int16")
    wrong = tvm_vx.verify(path, tmp_path / "saturated.tar", samples)
    assert not wrong.passed and "without its rounding" in wrong.layer_check.complaint


@pytest.mark.parametrize(("axis", "count"), [(1, 1), (2, 0)])
def test_a_layer_norm_is_found_with_its_mean_before_a_transpose(net, axis, count):
    """The optimiser leaves it so. Along the other axis it is no LayerNorm."""
    y = net.Conv(net.input(1, 3, 8), net.weights(8, 3, 1))
    mean = net.Reshape(net.ReduceMean(y, [axis]), [1, 8, 1])
    centred = net.Sub(net.Transpose(y, perm=[0, 2, 1]), mean)
    spread = net.Sqrt(net.Add(net.ReduceMean(net.Mul(centred, centred), [2]), 1e-5))
    trial = calibrated(net, net.MatMul(net.Div(centred, spread), net.weights(8, 4)), precision="int16")
    assert sum(node.op == "layer_norm" for node in trial.planned.graph.nodes) == count
    assert worst_db(trial.expected(), trial.twin()) > 40
