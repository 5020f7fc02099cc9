"""The pipelines that tables of cases go through."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import tvm
from tvm import relax

from scripts.common.trial import CALIBRATING, Trial, held_out, worst_db
from tvm_vx.formats import Format
from tvm_vx.ir.relax.reader import read_function
from tvm_vx.package.manifest import RegionTensor
from tvm_vx.runtime.driver import precompiled

ROOT = Path(__file__).resolve().parents[2]
DIGITS = ROOT / "examples" / "digits"
DIGITS_MODEL, DIGITS_CALIBRATION, DIGITS_TEST = (
    DIGITS / name for name in ("model.onnx", "calibration.npz", "test.npz")
)
ENOUGH = CALIBRATING + 2
"""Samples for `calibrated`."""
SCRATCH = tempfile.TemporaryDirectory(prefix="vxc-tests-")


def saved(net, outputs):
    return net.save(outputs, Path(tempfile.mkdtemp(dir=SCRATCH.name)) / "model.onnx")


def saved_flat(flat, outputs):
    (path := Path(tempfile.mkdtemp(dir=SCRATCH.name)) / "model.tflite").write_bytes(flat.content(outputs))
    return path


def on_cpu(net, outputs, samples=None, target="llvm", **options):
    """Checks the float result against onnxruntime."""
    trial = Trial(saved(net, outputs), samples or net.samples(2), target, options)
    assert worst_db(trial.expected(), trial.twin()) >= 60
    return trial


def calibrated(net, outputs, samples=None, target="imx8mp", choices=None, **options):
    """The first two samples judge it, and the others calibrate it."""
    judged, others = held_out(samples or net.samples(ENOUGH))
    options = {"precision": "uint8", "calibration_method": "minmax", "calibration": others, **options}
    return Trial(saved(net, outputs), judged, target, options, choices or {})


def check_simulated(trial, floor=25, expected=None):
    """Checks that everything runs on the NPU's own engines and matches the source runtime."""
    assert trial.fallbacks == []
    assert len(trial.lowered.npu_graphs) == 1
    reached = worst_db(expected or trial.expected(), trial.simulated())
    assert reached >= floor, f"{reached:.1f} dB, where {floor} are needed"
    assert (trial.products_on_shader, trial.uses_software) == (0, False)
    return trial


def on_npu(net, outputs, floor=25, **options):
    return check_simulated(calibrated(net, outputs, **options), floor)


def calls(trial):
    return Counter(operation.call for graph in trial.lowered.npu_graphs.values() for operation in graph.operations)


def ops(module):
    return Counter(node.op for node in read_function(module["main"]).nodes)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def mixed_net(net):
    """Two convolutions with an operator between them that only the CPU has."""
    first = net.Conv(net.input(1, 3, 6, 5), net.weights(4, 3, 3, 3), name="first")
    return net.Conv(net.Atan(first, name="odd"), net.weights(2, 4, 1, 1), name="second")


def stateful_net(net):
    """An LSTM step whose hidden and cell states are the inputs `h` and `c`, and the outputs after the first."""
    x, h, c = (net.input(1, 1, size, name=name) for name, size in (("x", 6), ("h", 8), ("c", 8)))
    weights = net.weights(1, 32, 6, scale=0.4), net.weights(1, 32, 8, scale=0.4)
    y, *states = net.LSTM(x, *weights, None, None, h, c, hidden_size=8, outputs=3, name="cell")
    return [net.MatMul(y, net.weights(8, 3)), *states], dict(zip(states, "hc"))


def relax_module(make, *shapes):
    builder = relax.BlockBuilder()
    inputs = [relax.Var(f"x{at}", relax.TensorType(shape, "float32")) for at, shape in enumerate(shapes)]
    with builder.function("main", inputs):
        with builder.dataflow():
            output = builder.emit_output(make(*inputs))
        builder.emit_func_output(output)
    return builder.get()


def stock_run(module, *arrays):
    """Through TVM's own pipeline, which shares no kernel with ours."""
    result = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"](*map(tvm.runtime.tensor, arrays))
    return result.numpy() if hasattr(result, "numpy") else [each.numpy() for each in result]


def load_nbg(driver, binary, inputs, outputs):
    """As a user's program would, from a description of each tensor."""

    def described(tensor):
        stored = tensor["npu_format"] and Format.from_json(tensor["npu_format"])
        return precompiled.described(RegionTensor(tuple(tensor["shape"]), tensor["dtype"], stored))

    return driver.load("nbg", binary, [*map(described, inputs)], [*map(described, outputs)])
