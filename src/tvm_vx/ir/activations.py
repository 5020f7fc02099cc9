"""Activation functions by name, in terms of the graph's operators."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm_vx.errors import UnsupportedError, choices_hint
from tvm_vx.ir.builder import Builder
from tvm_vx.ir.graph import Node


def elu(build: Builder, x: Node, alpha: float) -> Node:
    negative = build.linear(build.op("exp", build.clip(x, -math.inf, 0)), alpha, -alpha)
    return build.add(build.op("relu", x), negative)


def gelu(build: Builder, x: Node, approximate: bool) -> Node:
    if approximate:
        gain = math.sqrt(2 / math.pi)
        curve = build.op("tanh", build.multiply(x, build.linear(build.op("square", x), 0.044715 * gain, gain)))
    else:
        curve = build.op("erf", build.linear(x, math.sqrt(0.5)))
    return build.multiply(x, build.linear(curve, 0.5, 0.5))


def log_softmax(build: Builder, x: Node, axis: int) -> Node:
    shifted = build.subtract(x, build.reduce("max", x, [axis]))
    return build.subtract(shifted, build.op("log", build.reduce("sum", build.op("exp", shifted), [axis])))


_FUNCTIONS: dict[str, Callable[[Builder, Node, float, float], Node]] = {
    "affine": lambda build, x, alpha, beta: build.linear(x, alpha, beta),
    "elu": lambda build, x, alpha, _: elu(build, x, alpha),
    "hardsigmoid": lambda build, x, alpha, beta: build.op("hard_sigmoid", x, alpha=alpha, beta=beta),
    "identity": lambda _build, x, *_: x,
    "leakyrelu": lambda build, x, alpha, _: build.op("leakyrelu", x, alpha=alpha),
    "relu": lambda build, x, *_: build.op("relu", x),
    "relu1": lambda build, x, *_: build.clip(x, -1, 1),
    "relu6": lambda build, x, *_: build.clip(x, 0, 6),
    "scaledtanh": lambda build, x, alpha, beta: build.linear(build.op("tanh", build.linear(x, beta)), alpha),
    "sigmoid": lambda build, x, *_: build.op("sigmoid", x),
    "softplus": lambda build, x, *_: build.op("softplus", x),
    "softsign": lambda build, x, *_: build.divide(x, build.linear(build.op("abs", x), 1, 1)),
    "tanh": lambda build, x, *_: build.op("tanh", x),
    "thresholdedrelu": lambda build, x, alpha, _: build.op("where", build.op("greater", x, alpha), x, 0.0),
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
