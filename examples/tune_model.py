"""Tune the digits classifier for its estimated board time, then compile with the records. Needs the SDK."""

from pathlib import Path

import tvm_vx

DIGITS = Path(__file__).parent / "digits"
options = {"calibration": DIGITS / "calibration.npz", "min_sqnr": 25}

tuning = tvm_vx.tune(DIGITS / "model.onnx", "imx8mp", "records", trials=6, **options)
tvm_vx.compile(DIGITS / "model.onnx", "imx8mp", "digits.tar", tuning_records="records", **options)
print(*tuning.lines(), sep="\n")
