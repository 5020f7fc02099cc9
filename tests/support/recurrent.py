"""One recurrent layer of ONNX, with any of its options."""

import numpy as np

from scripts.common.onnx_graphs import Net
from tests.support import ENOUGH

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


FUNCTIONS = {"LSTM": 3, "GRU": 2, "RNN": 1}


ACTIVATIONS = {
    "Affine": (0.5, 0.1),
    "Elu": (0.8,),
    "HardSigmoid": (0.3, 0.4),
    "LeakyRelu": (0.2,),
    "Relu": (),
    "ScaledTanh": (0.9, 1.2),
    "Softplus": (),
    "Softsign": (),
    "ThresholdedRelu": (0.0,),
}


def layer(kind, steps=4, batch=3, features=5, hidden=13, direction="forward", extras=(), activation=None, **attrs):
    """A net with one layer, its outputs, and samples. `extras` names the optional inputs."""
    net, count, rows = Net(), 1 + (direction == "bidirectional"), GATES[kind] * hidden
    x, state = net.input(steps, batch, features), (count, batch, hidden)
    lengths = np.int32([steps, 1, max(steps - 1, 1)][:batch])
    optional = {
        "bias": lambda: net.weights(count, 2 * rows, scale=0.3),
        "lengths": lambda: lengths,
        "given_lengths": lambda: net.input(batch, dtype="int32", name="lengths"),
        "states": lambda: net.weights(*state, scale=0.5),
        "given_states": lambda: net.input(*state),
        "peepholes": lambda: net.weights(count, 3 * hidden, scale=0.4),
    }

    def pick(name):
        return next((optional[each]() for each in (name, f"given_{name}") if each in extras), None)

    inputs = [x, *(net.weights(count, rows, width, scale=width**-0.5) for width in (features, hidden))]
    inputs += [pick(name) for name in ("bias", "lengths", "states", *["states", "peepholes"] * (kind == "LSTM"))]
    if activation:
        names = ["Sigmoid", activation, "Tanh"][: FUNCTIONS[kind]] if kind != "RNN" else [activation]
        attrs["activations"] = names * count
        attrs |= {
            f"activation_{key}": [value] * count for key, value in zip(("alpha", "beta"), ACTIVATIONS[activation])
        }
    outputs = net.node(kind, *inputs, outputs=2 + (kind == "LSTM"), hidden_size=hidden, direction=direction, **attrs)
    samples = net.samples(ENOUGH)
    return (
        net,
        outputs,
        samples | ({"lengths": np.stack([lengths, lengths[::-1]] * (ENOUGH // 2))} if "lengths" in samples else {}),
    )
