"""Run every kind of convolution, between every two formats, before every operator that the driver may fuse with it.

Random graphs seldom meet one particular mix of these. Exits with 1 if any differs from onnxruntime on a simulator.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scripts.common.onnx_graphs import Net
from scripts.common.trial import Trial, stop_drivers
from tvm_vx.formats import FLOOR_DB, Shape, sqnr_db
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph
from tvm_vx.quantization.plan import LayerPlan, Plan, TensorPlan, names
from tvm_vx.target import chips

_CHANNELS, _SIDE, _REACH = 16, 8, 6.0
_KERNELS = {"pointwise": (1, 1, 1), "depthwise": (3, _CHANNELS, 1), "strided": (3, 1, 2)}
"""Their size, groups and stride."""
_FOLLOWERS: dict[str, Callable[[Net, str, Shape], str]] = {
    "relu": lambda net, y, _: net.Relu(y),
    "relu and pool": lambda net, y, _: net.MaxPool(net.Relu(y), kernel_shape=[2, 2], strides=[2, 2]),
    "pool": lambda net, y, _: net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]),
    "clip": lambda net, y, _: net.Clip(y, -1.0, 1.0),
    "relu6": lambda net, y, _: net.Clip(y, 0.0, 6.0),
    "leaky relu": lambda net, y, _: net.LeakyRelu(y, alpha=0.2),
    "hard swish": lambda net, y, _: net.HardSwish(y),
    "swish": lambda net, y, _: net.Mul(y, net.Sigmoid(y)),
    "sum": lambda net, y, shape: net.Add(y, net.input(*shape)),
    "sum and relu": lambda net, y, shape: net.Relu(net.Add(net.input(*shape), y)),
    "relu and sum": lambda net, y, shape: net.Add(net.Relu(y), net.input(*shape)),
    "difference": lambda net, y, shape: net.Sub(net.input(*shape), y),
    "product": lambda net, y, shape: net.Mul(y, net.Tanh(net.input(*shape))),
}


class Case(NamedTuple):
    kernel: str
    reads: str
    writes: str
    follower: str
    result: str
    """The precision of the follower and of its other operand."""


def _add(net: Net, case: Case) -> tuple[str, dict[str, str]]:
    """The output, and the precision of each new input and node."""
    (size, groups, stride), inputs, nodes = _KERNELS[case.kernel], len(net.inputs), len(net.nodes)
    x, weights = net.input(1, _CHANNELS, _SIDE, _SIDE), net.weights(_CHANNELS, _CHANNELS // groups, size, size)
    window = {"group": groups, "strides": [stride] * 2, "pads": [size // 2] * 4}
    y = net.Conv(x, weights, net.weights(_CHANNELS, scale=0.3), **window)
    output = _FOLLOWERS[case.follower](net, y, (1, _CHANNELS, _SIDE // stride, _SIDE // stride))
    added = [*list(net.inputs)[inputs:], *(node.name for node in net.nodes[nodes:])]
    return output, dict.fromkeys(added, case.result) | {x: case.reads, net.nodes[nodes].name: case.writes}


def wrong_cases(cases: list[Case], chip: str) -> list[tuple[Case, float]]:
    net, outputs, precisions = Net(), list[str](), dict[str, str]()
    for case in cases:
        output, added = _add(net, case)
        outputs, precisions = [*outputs, output], precisions | added

    def planned(graph: Graph) -> Plan:
        named = names(graph)
        tensors = {name: TensorPlan(precisions[node.origin.source], -_REACH, _REACH) for node, name in named.items()}
        layers = {name: LayerPlan(tensors[named[x.args[0]]]) for x, name in named.items() if x.is_a(ops.Weighted)}
        return Plan(tensors, layers)

    samples = {name: np.clip(values, -2.5, 2.5) for name, values in net.samples(1).items()}
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(net.save(outputs, Path(folder, "model.onnx")), samples, chip, planned_by=planned)
        figures = [*map(sqnr_db, trial.expected(), trial.simulated())]
    return [(case, figure) for case, figure in zip(cases, figures) if figure < FLOOR_DB]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", nargs="+", choices=[*chips()], default=[*chips()])
    parser.add_argument("--kernels", nargs="+", choices=[*_KERNELS], default=[*_KERNELS])
    arguments, wide, failures = parser.parse_args(), ("uint8", "int16", "fp16"), 0
    for chip in arguments.chips:
        for kernel, reads in itertools.product(arguments.kernels, wide[:2]):
            cases = [Case(kernel, reads, *rest) for rest in itertools.product(wide, _FOLLOWERS, wide)]
            for case, figure in wrong_cases(cases, chip):
                print(f"{chip}: {case} has {figure:.1f} dB", flush=True)
                failures += 1
        stop_drivers()
    print(f"{failures} wrong")
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
