"""Activation functions, some by name, in terms of the graph's operators."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm_vx.errors import UnsupportedError, choices_hint
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node


def elu(build: Builder, x: Node, alpha: float) -> Node:
    negative = build.linear(build.op(ops.Exp(), build.clip(x, -math.inf, 0)), alpha, -alpha)
    return build.add(build.op(ops.Relu(), x), negative)


def clip_limits(node: Node) -> tuple[float, float] | None:
    if node.is_a(ops.Relu) and node.is_real:
        return 0.0, math.inf
    return (node.operator.low, node.operator.high) if isinstance(node.operator, ops.Clip) else None


def batch_norm(build: Builder, x: Node, *statistics: Node, epsilon: float) -> Node:
    """`statistics` are the scale, the offset, the mean and the variance, shaped to broadcast."""
    scale, offset, mean, variance = statistics
    gain = build.divide(scale, build.op(ops.Sqrt(), build.linear(variance, 1, epsilon)))
    return build.add(build.multiply(x, gain), build.subtract(offset, build.multiply(mean, gain)))


def group_norm(build: Builder, x: Node, groups: int, scale: Node, offset: Node, epsilon: float) -> Node:
    """Channels are on axis 1. The scale and the offset are for each channel, or for each group."""
    normal = build.normalize(build.reshape(x, (x.shape[0], groups, -1)), [2], epsilon)
    rows = build.reshape(normal, (x.shape[0], scale.size, -1))
    scale, offset = (build.reshape(each, (1, -1, 1)) for each in (scale, offset))
    return build.reshape(build.add(build.multiply(rows, scale), offset), x.shape)


def log_softmax(build: Builder, x: Node, axis: int) -> Node:
    shifted = build.subtract(x, build.reduce(ops.ReduceMax, x, [axis]))
    return build.subtract(
        shifted, build.op(ops.Log(), build.reduce(ops.ReduceSum, build.op(ops.Exp(), shifted), [axis]))
    )


_FUNCTIONS: dict[str, Callable[[Builder, Node, float, float], Node]] = {
    "affine": lambda build, x, alpha, beta: build.linear(x, alpha, beta),
    "elu": lambda build, x, alpha, _: elu(build, x, alpha),
    "hardsigmoid": lambda build, x, alpha, beta: build.op(ops.HardSigmoid(alpha=alpha, beta=beta), x),
    "identity": lambda _build, x, *_: x,
    "leakyrelu": lambda build, x, alpha, _: build.op(ops.LeakyRelu(alpha), x),
    "relu": lambda build, x, *_: build.op(ops.Relu(), x),
    "relu1": lambda build, x, *_: build.clip(x, -1, 1),
    "relu6": lambda build, x, *_: build.clip(x, 0, 6),
    "scaledtanh": lambda build, x, alpha, beta: build.linear(build.op(ops.Tanh(), build.linear(x, beta)), alpha),
    "sigmoid": lambda build, x, *_: build.op(ops.Sigmoid(), x),
    "softplus": lambda build, x, *_: build.op(ops.Softplus(), x),
    "softsign": lambda build, x, *_: build.divide(x, build.linear(build.op(ops.Abs(), x), 1, 1)),
    "tanh": lambda build, x, *_: build.op(ops.Tanh(), x),
    "thresholdedrelu": lambda build, x, alpha, _: build.op(ops.Where(), build.op(ops.Greater(), x, alpha), x, 0.0),
}
PARAMETERS = {
    "affine": (1.0, 0.0),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "scaledtanh": (1.0, 1.0),
    "thresholdedrelu": (1.0,),
}
"""The default alpha, and beta, of the functions that take them."""


@dataclass(frozen=True)
class Activation:
    name: str
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        if self.name not in _FUNCTIONS:
            raise UnsupportedError(f"the activation '{self.name}' is unknown. {choices_hint(self.name, _FUNCTIONS)}")

    def __call__(self, build: Builder, x: Node) -> Node:
        defaults = (*PARAMETERS.get(self.name, ()), 0.0, 0.0)
        alpha, beta = (default if given is None else given for given, default in zip((self.alpha, self.beta), defaults))
        return _FUNCTIONS[self.name](build, x, alpha, beta)


SIGMOID, TANH = Activation("sigmoid"), Activation("tanh")
