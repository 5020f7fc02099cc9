"""Kernels for TVM's LLVM target, which runs the twin and whatever the NPU cannot."""
