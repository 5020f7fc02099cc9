"""Each NPU operator's constraints and lowering, one family to a file. Importing this registers them."""

from tvm_vx.codegen.npu.ops import cells, composites, convolution, elementwise, movement, pooling, prelu, reductions

__all__ = ["cells", "composites", "convolution", "elementwise", "movement", "pooling", "prelu", "reductions"]
