"""Which operators a model file uses, found without importing it."""

from collections.abc import Iterable, Iterator

import onnx
import tflite


def _op_types(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield node.op_type
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _op_types(graph.node)


def onnx_operators(content: bytes) -> set[str]:
    """Those in subgraphs and local functions too."""
    model = onnx.ModelProto.FromString(content)
    return {op_type for body in (model.graph, *model.functions) for op_type in _op_types(body.node)}


def tflite_custom_operators(content: bytes) -> set[str]:
    model = tflite.Model.GetRootAs(content, 0)
    names = (model.OperatorCodes(at).CustomCode() for at in range(model.OperatorCodesLength()))
    return {name.decode(errors="replace") for name in names if name}
