"""Tune the digits classifier against the vendor's cycle model, then compile with the records. Needs the SDK."""

from pathlib import Path

import tvm_vx

DIGITS = Path(__file__).parent / "digits"
options = {"calibration": DIGITS / "calibration.npz", "min_sqnr": 25}

tuning = tvm_vx.tune(DIGITS / "model.onnx", "imx8mp", "records", trials=12, **options)
package = tvm_vx.compile(DIGITS / "model.onnx", "imx8mp", "digits.tar", tuning_records="records", **options)
print(f"Estimated cycles: {tuning.npu['default_cycles']:,} by default, {tvm_vx.inspect(package).total_cycles:,} tuned")
