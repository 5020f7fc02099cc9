"""What onnxruntime's optimiser and quantizers write, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic

import tvm_vx
from scripts.common.trial import Trial, held_out, worst_db
from tests.support import ENOUGH, check_simulated, on_cpu, saved

MS = {"domain": "com.microsoft"}
TOKENS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]], np.int32)
FLAGS = np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]], np.int32)


def codes(net, *shape, dtype="int8"):
    return net.random.integers(np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2, shape).astype(dtype)


def convolution(activation, *parameters, adds=False):
    def make(net):
        operands = (
            net.input(1, 3, 5, 5),
            net.weights(4, 3, 3, 3),
            net.weights(4),
            net.input(1, 4, 3, 3) if adds else None,
        )
        extra = {"activation_params": parameters} if parameters else {}
        return net.FusedConv(*operands, activation=activation, **extra, **MS)

    return make


def attention(mask=None, past=False, **attributes):
    def make(net):
        width = sum(attributes.get("qkv_hidden_sizes", [24]))
        operands = net.input(2, 5, 8), net.weights(8, width, scale=0.4), net.weights(width), mask
        earlier = net.input(2, 2, 2, 3, 4) if past else None
        return net.Attention(*operands, earlier, num_heads=2, outputs=1 + past, **attributes, **MS)

    return make


def grouped_attention(count, earlier, size, **attributes):
    def make(net):
        operands = [net.input(1, count, width) for width in (64, 32, 32)]
        caches = [net.Mul(net.input(1, 2, size, 16), np.float32(np.arange(size) < earlier)[:, None]) for _ in "kv"]
        lengths = np.int32([earlier + count - 1]), np.int32(earlier + count)
        tables = [net.weights(12, 8, scale=1) for _ in "cs"] if attributes.get("do_rotary") else []
        settings = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **attributes, **MS}
        return net.GroupQueryAttention(*operands, *caches, *lengths, *tables, **settings)

    return make


def embeddings(net):
    tables = [net.weights(rows, 8, scale=1) for rows in (10, 6, 2)]
    made = net.EmbedLayerNormalization(TOKENS, FLAGS, *tables, net.weights(8), net.weights(8), FLAGS, outputs=2, **MS)
    return net.Add(made[0], net.input(2, 5, 8)), made[1]


def quantized_embeddings(net):
    operands = [codes(net, *shape, dtype="uint8") for shape in ((10, 8), (6, 8), (2, 8), (8,), (8,))]
    settings = *np.float32([0.1, 0.05, 0.02, 0.01, 0.03]), *np.uint8([60, 50, 70, 10, 64])
    made = net.QEmbedLayerNormalization(TOKENS, FLAGS, *operands, FLAGS, *settings, outputs=2, **MS)
    return net.Add(made[0], net.input(2, 5, 8))


def skip_norm(net):
    made = net.SkipLayerNormalization(net.input(2, 3, 8), net.input(3, 8), *net.weights(3, 8), outputs=4, **MS)
    return made[0], made[3]


CASES = {
    "conv relu": convolution("Relu", adds=True),
    "conv clip": convolution("Clip", -0.5, 0.75),
    "conv leaky": convolution("LeakyRelu", 0.2),
    "conv hard sigmoid": convolution("HardSigmoid", 0.3, 0.4),
    "gemm": lambda n: n.FusedGemm(
        n.input(2, 5), n.weights(3, 5), n.weights(3), transB=1, activation="LeakyRelu", activation_alpha=0.3, **MS
    ),
    "matmul": lambda n: n.FusedMatMul(n.input(4, 2, 3), n.input(2, 5, 3), transBatchA=1, transB=1, alpha=0.5, **MS),
    "bias gelu": lambda n: n.BiasGelu(n.input(2, 8), n.weights(8), **MS),
    "fast gelu": lambda n: n.FastGelu(n.input(2, 8), n.weights(8), **MS),
    "quick gelu": lambda n: n.QuickGelu(n.input(2, 8), alpha=1.3, **MS),
    "skip norm": skip_norm,
    "skip rms norm": lambda n: n.SkipSimplifiedLayerNormalization(
        n.input(2, 3, 8), n.input(2, 3, 8), *n.weights(2, 8), **MS
    ),
    "rms norm": lambda n: n.SimplifiedLayerNormalization(n.input(2, 8), n.weights(8)),
    "embeddings": embeddings,
    "quantized embeddings": quantized_embeddings,
    "attention with flags": attention(FLAGS),
    "attention with lengths": attention(np.int32([3, 4]), scale=0.3),
    "attention with ends and starts": attention(np.int32([4, 5, 1, 2])),
    "causal attention with a past": attention(past=True, unidirectional=1),
    "attention of unequal sizes": attention(qkv_hidden_sizes=[4, 4, 12]),
    "cross attention": lambda n: n.MultiHeadAttention(
        n.input(2, 3, 8),
        n.input(2, 5, 8),
        n.input(2, 5, 4),
        n.weights(20),
        FLAGS,
        n.input(1, 2, 3, 5),
        num_heads=2,
        **MS,
    ),
    "grouped prompt": grouped_attention(4, 0, 8, do_rotary=1),
    "grouped step": grouped_attention(1, 5, 8, do_rotary=1, rotary_interleaved=1),
    "grouped window": grouped_attention(1, 5, 8, local_window_size=3),
    "rotary": lambda n: n.RotaryEmbedding(n.input(2, 3, 8), np.int64([2]), *n.weights(2, 6, 2, scale=1), **MS),
    "block table": lambda n: n.Add(
        n.GatherBlockQuantized(codes(n, 10, 16, dtype="uint8"), TOKENS, n.weights(10, 2), block_size=16, **MS),
        n.input(32),
    ),
    "product of codes": lambda n: n.MatMulIntegerToFloat(
        n.input(3, 8, dtype="uint8"),
        codes(n, 8, 4),
        0.1,
        n.weights(4),
        np.uint8(100),
        np.int8([0] * 4),
        n.weights(4),
        **MS,
    ),
    "pool of codes": lambda n: n.NhwcMaxPool(n.input(1, 5, 6, 3, dtype="uint8"), kernel_shape=[2, 3], **MS),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_what_onnxruntime_does(net, name):
    on_cpu(net, CASES[name](net))


def layers(net):
    x = net.Relu(net.Conv(net.input(1, 3, 8, 8), net.weights(8, 3, 3, 3), net.weights(8), strides=[2, 2]))
    rows = net.Reshape(x, [8, 1, 9])
    cell = net.weights(1, 32, 9, scale=0.3), net.weights(1, 32, 8, scale=0.3), net.weights(1, 64)
    made = net.Reshape(net.LSTM(rows, *cell, hidden_size=8), [1, 64])
    return net.Add(net.MatMul(net.Relu(net.MatMul(made, net.weights(64, 16))), net.weights(16, 10)), net.weights(10))


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(made := path.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(path, options)
    return made


def dynamic(path):
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(path)), path)
    quantize_dynamic(
        path, made := path.with_name("dynamic.onnx"), weight_type=onnxruntime.quantization.QuantType.QUInt8
    )
    return made


@pytest.mark.sim
@pytest.mark.parametrize("rewrite", [optimised, dynamic, lambda path: optimised(dynamic(path))])
def test_a_file_that_onnxruntime_wrote_runs_on_the_nn_engine(net, rewrite):
    path, (judged, others) = rewrite(saved(net, layers(net))), held_out(net.samples(ENOUGH))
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
