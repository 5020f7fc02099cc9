"""The builtin operators of each of ours, one family to a file. All are in TensorFlow Lite 2.6."""

from tvm_vx.codegen.tflite.ops import elementwise, layers, movement, reductions, selection  # noqa: F401
