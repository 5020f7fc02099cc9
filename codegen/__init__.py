"""From a quantized graph to NPU regions, their TIM-VX C++, and kernels for the CPU."""

from tvm_vx.codegen.npu.graph_builder import Lowering, Refusal, lowers

__all__ = ["Lowering", "Refusal", "lowers"]
