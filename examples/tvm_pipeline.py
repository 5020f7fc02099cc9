"""Compile a Relax module for the NPU with `tvm.compile`, export it, and load it again. Needs the SDK."""

from pathlib import Path

import numpy as np
import tvm
from tvm import relax

import tvm_vx

DIGITS = Path(__file__).parent / "digits"
module = tvm_vx.load(DIGITS / "model.onnx").module  # Or any Relax module of your own.

pipeline = relax.get_pipeline("vx", calibration=DIGITS / "calibration.npz")
tvm.compile(module, tvm.target.Target("vx/imx8mp"), relax_pipeline=pipeline).export_library("digits.so")

machine = relax.VirtualMachine(tvm.runtime.load_module("./digits.so"), tvm.cpu())
images, labels = np.load(DIGITS / "test.npz")["image"][:4], np.load(DIGITS / "labels.npy")[:4]
found = [int(machine["main"](tvm.runtime.tensor(image))[0].numpy().argmax()) for image in images]
print("Digits:", found)
np.testing.assert_array_equal(found, labels.ravel())
