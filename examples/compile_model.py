"""Compile the digits classifier, check it against onnxruntime, and read its report."""

from pathlib import Path

import tvm_vx

DIGITS = Path(__file__).parent / "digits"

package = tvm_vx.compile(DIGITS / "model.onnx", "imx8mp", "digits.tar", calibration=DIGITS / "calibration.npz")
result = tvm_vx.verify(DIGITS / "model.onnx", package, DIGITS / "test.npz", labels=DIGITS / "labels.npy")
print(f"{result.sqnr_db:.1f} dB; right out of {result.samples}: {result.top1}")
for layer in tvm_vx.inspect(package).layers:
    print(layer["name"], layer["engine"], layer["format"], f"an estimated {layer['ms']:.3f} ms")
raise SystemExit(not result.passed)
