"""Moving a filter between layouts, such as KCHW and HWCK, where K is outputs and C inputs."""

from tvm_vx.errors import InputError
from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node


def permutation(source: str, destination: str) -> list[int]:
    if sorted(source) != sorted(destination) or len(set(source)) != len(source):
        raise InputError(f"The layouts '{source}' and '{destination}' must have the same letters, each once.")
    return [source.index(letter) for letter in destination]


def relayout(build: Builder, x: Node, source: str, destination: str) -> Node:
    return build.transpose(x, permutation(source, destination))


def convert_filter(
    values: Array, source: str, destination: str, number_format: Format | None = None
) -> tuple[Array, Format | None]:
    """The filter in another layout, and its format with the per-channel axis moved to match."""
    node = Node(ops.Constant(), (), values.shape, values.dtype.name, format=number_format, data=values)
    moved = relayout(Builder(), node, source, destination)
    return moved.value, moved.format
