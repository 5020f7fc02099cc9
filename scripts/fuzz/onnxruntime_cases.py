"""Small models of onnxruntime's own operators, for the tests and the manual's table."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from scripts.common.onnx_graphs import Net

MS = {"domain": "com.microsoft"}
GRID = np.float32(0.03), np.uint8(120)
TOKENS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]], np.int32)
FLAGS = np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]], np.int32)


def codes(net: Net, *shape: int, dtype: str = "int8") -> Any:
    return net.random.integers(np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2, shape).astype(dtype)


def convolution(activation: Any, *parameters: Any, adds: bool = False) -> Any:
    def make(net: Net) -> Any:
        operands = (
            net.input(1, 3, 5, 5),
            net.weights(4, 3, 3, 3),
            net.weights(4),
            net.input(1, 4, 3, 3) if adds else None,
        )
        extra = {"activation_params": parameters} if parameters else {}
        return net.FusedConv(*operands, activation=activation, **extra, **MS)

    return make


def attention(mask: Any = None, past: bool = False, **attributes: Any) -> Any:
    def make(net: Net) -> Any:
        width = sum(attributes.get("qkv_hidden_sizes", [24]))
        operands = net.input(2, 5, 8), net.weights(8, width, scale=0.4), net.weights(width), mask
        earlier = net.input(2, 2, 2, 3, 4) if past else None
        return net.Attention(*operands, earlier, num_heads=2, outputs=1 + past, **attributes, **MS)

    return make


def grouped_attention(count: int, earlier: int, size: int, **attributes: Any) -> Any:
    def make(net: Net) -> Any:
        operands = [net.input(1, count, width) for width in (64, 32, 32)]
        caches = [net.Mul(net.input(1, 2, size, 16), np.float32(np.arange(size) < earlier)[:, None]) for _ in "kv"]
        lengths = np.int32([earlier + count - 1]), np.int32(earlier + count)
        tables = [net.weights(12, 8, scale=1) for _ in "cs"] if attributes.get("do_rotary") else []
        settings = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **attributes, **MS}
        return net.GroupQueryAttention(*operands, *caches, *lengths, *tables, **settings)

    return make


def embeddings(net: Net) -> Any:
    tables = [net.weights(rows, 8, scale=1) for rows in (10, 6, 2)]
    made = net.EmbedLayerNormalization(TOKENS, FLAGS, *tables, net.weights(8), net.weights(8), FLAGS, outputs=2, **MS)
    return net.Add(made[0], net.input(2, 5, 8)), made[1]


def quantized_embeddings(net: Net) -> Any:
    operands = [codes(net, *shape, dtype="uint8") for shape in ((10, 8), (6, 8), (2, 8), (8,), (8,))]
    settings = *np.float32([0.1, 0.05, 0.02, 0.01, 0.03]), *np.uint8([60, 50, 70, 10, 64])
    made = net.QEmbedLayerNormalization(TOKENS, FLAGS, *operands, FLAGS, *settings, outputs=2, **MS)
    return net.Add(made[0], net.input(2, 5, 8))


def skip_norm(net: Net) -> Any:
    made = net.SkipLayerNormalization(net.input(2, 3, 8), net.input(3, 8), *net.weights(3, 8), outputs=4, **MS)
    return made[0], made[3]


CASES: dict[str, Callable[[Net], Any]] = {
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
    "gelu": lambda n: n.Gelu(n.input(2, 8), **MS),
    "transposed matmul": lambda n: n.TransposeMatMul(n.input(2, 3, 4), n.weights(5, 4), transB=1, **MS),
    "new axis": lambda n: n.Neg(n.ExpandDims(n.input(2, 8), np.int32(1), **MS)),
    "rows": lambda n: n.GatherND(n.input(4, 8), [[3], [1]], **MS),
    "triangle": lambda n: n.Trilu(n.input(5, 5), **MS),
    "grid": lambda n: n.GridSample(n.input(1, 4, 5, 6), n.weights(1, 3, 4, 2, scale=0.7), **MS),
    "rounding": lambda n: n.Neg(n.DequantizeLinear(n.QuantizeLinear(n.input(2, 8), *GRID, **MS), *GRID, **MS)),
    "product of words": lambda n: n.MatMulInteger16(
        n.Cast(n.input(2, 8, dtype="int8"), to=TensorProto.INT16), codes(n, 8, 4, dtype="int16"), **MS
    ),
    "four bits": lambda n: n.MatMulNBits(
        n.input(2, 32), codes(n, 4, 2, 8, dtype="uint8"), n.weights(8, scale=0.1), K=32, N=4, block_size=16, **MS
    ),
}


def _on_codes(op: str, operands: Callable[[Net], list[Any]] = lambda _: [], **attributes: Any) -> Callable[[Net], Any]:
    return lambda net: net.node(op, _image(net), *GRID, *operands(net), *GRID, **attributes, **MS)


def _image(net: Net) -> str:
    return net.input(1, 16, 24, 24, dtype="uint8")


def _weights(net: Net, *shape: int) -> list[Any]:
    return [codes(net, *shape), 0.002, np.int8(0)]


def _dynamic_lstm(net: Net) -> Any:
    grid = np.float32([0.004]), np.int8([0])
    operands = net.input(3, 1, 6), codes(net, 1, 6, 28), codes(net, 1, 7, 28), *[None] * 5, *grid, *grid
    return net.DynamicQuantizeLSTM(*operands, hidden_size=7, **MS)


def _quantized_attention(net: Net) -> Any:
    operands = net.input(2, 5, 8, dtype="uint8"), codes(net, 8, 24), net.weights(24), 0.01, 0.01, None
    return net.QAttention(*operands, np.uint8(128), np.int8(0), num_heads=2, **MS)


# These round, so a result may be a step away from onnxruntime's.
ROUNDING_CASES: dict[str, Callable[[Net], Any]] = {
    "sum": _on_codes("QLinearAdd", lambda n: [_image(n), *GRID]),
    "product": _on_codes("QLinearMul", lambda n: [_image(n), *GRID]),
    "pool": _on_codes("QLinearAveragePool", kernel_shape=[2, 2], strides=[2, 2]),
    "global pool": _on_codes("QLinearGlobalAveragePool"),
    "conv": _on_codes("QLinearConv", lambda n: _weights(n, 8, 16, 1, 1)),
    "leaky": _on_codes("QLinearLeakyRelu", alpha=0.2),
    "sigmoid": _on_codes("QLinearSigmoid"),
    "softmax": lambda n: n.QLinearSoftmax(_image(n), *GRID, 1 / 256, np.uint8(0), axis=-1, opset=13, **MS),
    "concat": lambda n: n.QLinearConcat(*GRID, _image(n), *GRID, _image(n), *GRID, axis=1, **MS),
    "where": lambda n: n.QLinearWhere(n.Less(n.input(24), 0.0), _image(n), *GRID, _image(n), *GRID, *GRID, **MS),
    "gemm": lambda n: n.QGemm(n.input(2, 8, dtype="uint8"), *GRID, *_weights(n, 8, 4), None, *GRID, **MS),
    "dynamic product": lambda n: n.DynamicQuantizeMatMul(n.input(2, 8), *_weights(n, 8, 4), **MS),
    "dynamic lstm": _dynamic_lstm,
    "attention": _quantized_attention,
}
