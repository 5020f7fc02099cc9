"""A checksum of what a model computes, whatever file it came in."""

from collections.abc import Iterator

from tvm_vx.files import digest
from tvm_vx.frontend.model import Model
from tvm_vx.ir import ops
from tvm_vx.ir.choices import describe


def _content(model: Model) -> Iterator[str | bytes]:
    graph = model.graph
    yield repr([graph.position(node) for node in graph.outputs])
    for node in graph.nodes:
        yield f"{node.name} {node.shape} {node.dtype} {node.format} {[*map(graph.position, node.args)]}"
        if node.is_const:
            yield node.value.tobytes()
        elif not node.is_a(ops.Several):
            yield describe(node)


def graph_checksum(model: Model) -> str:
    return digest(*_content(model))
