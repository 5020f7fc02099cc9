"""Find the engines that run each ONNX operator, for the manual's table.

    python -m scripts.docs.operator_engines > src/tvm_vx/inspection/engines.toml

Each row of operator_cases.py runs in uint8 on the simulator, whose driver logs where it puts each operation.
"""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import tomlkit

from scripts.common.onnx_graphs import Net
from scripts.common.trial import Trial
from scripts.fuzz.operator_cases import CASES, Case, case_net
from tvm_vx.inspection.operators import MEASURED_ON
from tvm_vx.target.cost import rules

_NAMES = {"NN": "NN", "TP": "TP", "SH": "shader", "SW": "CPU"}
_CHANNELS, _SIDE = 16, 24


def _convolved(net: Net) -> str:
    return str(net.Conv(net.input(1, _CHANNELS, _SIDE, _SIDE), net.weights(_CHANNELS, _CHANNELS, 1, 1)))


# The engine of these depends on their size and their neighbours, so they stand after a convolution, as in a network.
_IN_A_NETWORK: dict[str, Case] = {
    "Add": lambda net, x: net.Add(x, _convolved(net)),
    "AveragePool": lambda net, x: net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]),
    "BatchNormalization": lambda net, x: net.BatchNormalization(x, *(np.abs(net.weights(4, _CHANNELS)) + 0.5)),
    "Clip": lambda net, x: net.Clip(x, 0.0, 6.0),
    "Concat": lambda net, x: net.Concat(x, _convolved(net), axis=1),
    "Flatten": lambda net, x: net.Flatten(x),
    "MaxPool": lambda net, x: net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2]),
    "PRelu": lambda net, x: net.PRelu(x, net.weights(_CHANNELS, 1, 1)),
    "Relu": lambda net, x: net.Relu(x),
    "Reshape": lambda net, x: net.Reshape(x, [_CHANNELS, -1]),
    "Squeeze": lambda net, x: net.Squeeze(x),
    "Unsqueeze": lambda net, x: net.Unsqueeze(x, [2]),
}


def engines(op: str) -> list[str]:
    """Empty for an operator that costs nothing, or only helps another."""
    net, outputs = (net := Net(), _IN_A_NETWORK[op](net, _convolved(net))) if op in _IN_A_NETWORK else case_net(op)
    samples = net.samples(1)
    # The other cases are tiny, so they are lowered by the rule for tensors of a real size.
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(rules, "sooner_on_the_shader", lambda *_: False):
        path = net.save(outputs, Path(scratch) / "model.onnx")
        trial = Trial(path, samples, MEASURED_ON, {"precision": "uint8", "calibration": samples})
        trial.simulated()
    types = {node.origin.source: node.origin.op_type for node in trial.quantized.nodes}
    used = {block.engine for block in trial.blocks if types.get(block.source) == op}
    return [name for engine, name in _NAMES.items() if engine in used]


if __name__ == "__main__":
    print("# Written by scripts/docs/operator_engines.py.")
    print(tomlkit.dumps({op: engines(op) for op in sorted(CASES)}), end="")
