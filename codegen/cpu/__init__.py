"""Kernels for TVM's LLVM target, which runs the twin, calibration and whatever the NPU cannot."""
