"""Train the example model: an LSTM that reads scikit-learn's 8x8 digits row by row.

    python -m scripts.docs.train_digits examples/digits

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI, CC BY 4.0).
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits

from scripts.common.onnx_graphs import Net
from tvm_vx.formats import Array

HIDDEN, EPOCHS, BATCH, RATE = 32, 60, 32, 0.01
TEST_SAMPLES, CALIBRATION_SAMPLES = 200, 128
Parameters = dict[str, Array]


def gradients(parameters: Parameters, images: Array, labels: Array) -> Parameters:
    """Of the cross-entropy, by backpropagation through time. The gates are in ONNX's order: i, o, f, c."""
    h = c = np.zeros((len(images), HIDDEN))
    tape = []
    for row in images.transpose(1, 0, 2):
        seen = np.hstack([row, h])
        sums = seen @ parameters["gates"].T + parameters["bias"]
        i, o, f = np.split(1 / (1 + np.exp(-sums[:, : 3 * HIDDEN])), 3, 1)
        g, before = np.tanh(sums[:, 3 * HIDDEN :]), c
        c = f * before + i * g
        h = o * np.tanh(c)
        tape.append((seen, i, o, f, g, before, np.tanh(c)))
    scores = np.exp(h @ parameters["head"].T + parameters["head_bias"])
    error = (scores / scores.sum(1, keepdims=True) - np.eye(10)[labels]) / len(images)
    found = {
        "head": error.T @ h,
        "head_bias": error.sum(0),
        "gates": np.zeros_like(parameters["gates"]),
        "bias": np.zeros(4 * HIDDEN),
    }
    dh, dc = error @ parameters["head"], np.zeros_like(c)
    for seen, i, o, f, g, before, squashed in reversed(tape):
        dc = dc + dh * o * (1 - squashed**2)
        dsums = np.hstack(
            [dc * g * i * (1 - i), dh * squashed * o * (1 - o), dc * before * f * (1 - f), dc * i * (1 - g**2)]
        )
        found["gates"] += dsums.T @ seen
        found["bias"] += dsums.sum(0)
        dh, dc = (dsums @ parameters["gates"])[:, -HIDDEN:], dc * f
    return found


def train(images: Array, labels: Array, random: np.random.Generator) -> Parameters:
    """With Adam."""
    shapes = {"gates": (4 * HIDDEN, 8 + HIDDEN), "bias": (4 * HIDDEN,), "head": (10, HIDDEN), "head_bias": (10,)}
    parameters = {name: random.normal(0, 0.15, shape) for name, shape in shapes.items()}
    moments = {name: np.zeros((2, *shape)) for name, shape in shapes.items()}
    batches = [
        batch for _ in range(EPOCHS) for batch in np.array_split(random.permutation(len(images)), len(images) // BATCH)
    ]
    for step, batch in enumerate(batches, 1):
        for name, gradient in gradients(parameters, images[batch], labels[batch]).items():
            mean, square = moments[name]
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            rate = RATE * (1 - step / len(batches)) * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
            parameters[name] -= rate * (mean / (np.sqrt(square) + 1e-8) + 0.01 * parameters[name])
    return {name: value.astype(np.float32) for name, value in parameters.items()}


def as_onnx(parameters: Parameters) -> onnx.ModelProto:
    net, gates = Net(), parameters["gates"][None]
    rows = net.Reshape(net.input(1, 8, 8, name="image"), [8, 1, 8], name="rows")
    bias = np.concatenate([parameters["bias"], np.zeros_like(parameters["bias"])])[None]
    _, last = net.LSTM(rows, gates[:, :, :8], gates[:, :, 8:], bias, hidden_size=HIDDEN, outputs=2, name="lstm")
    logits = net.Gemm(
        net.Reshape(last, [1, HIDDEN], name="last"),
        parameters["head"],
        parameters["head_bias"],
        transB=1,
        name="classifier",
    )
    net.Softmax(logits, name="softmax")
    net.nodes[-1].output[0] = "probabilities"
    model = net.model("probabilities")
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, (1, 10)))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, digits, random = parser.parse_args().folder, load_digits(), np.random.default_rng(0)
    order = random.permutation(len(digits.images))
    images, labels = (digits.images[order] / 16).astype(np.float32), digits.target[order]
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(as_onnx(train(images[TEST_SAMPLES:], labels[TEST_SAMPLES:], random)), folder / "model.onnx")
    np.savez_compressed(folder / "calibration.npz", image=images[TEST_SAMPLES:][:CALIBRATION_SAMPLES, None])
    np.savez_compressed(folder / "test.npz", image=images[:TEST_SAMPLES, None])
    np.save(folder / "labels.npy", labels[:TEST_SAMPLES].astype(np.uint8))


if __name__ == "__main__":
    main()
