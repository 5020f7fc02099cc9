"""The chips, with their limits, faults and costs, and the `--target` text."""

from tvm_vx.target.chips import Chip, chips, find_chip
from tvm_vx.target.parsing import TAG_PREFIX, Host, Target, parse_target

__all__ = ["TAG_PREFIX", "Chip", "Host", "Target", "chips", "find_chip", "parse_target"]
