"""The bridge between the graph and TVM's Relax."""

from tvm_vx.ir.relax import own_ops

__all__ = ["own_ops"]
