"""The chips, with their limits, faults and costs, and the `--target` text."""

from tvm_vx.target.chips import Chip, chips, find_chip
from tvm_vx.target.parsing import Host, Target, parse_target

__all__ = ["Chip", "Host", "Target", "chips", "find_chip", "parse_target"]
