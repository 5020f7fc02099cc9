"""Operators with no converter, where ONNX's own package defines or can evaluate them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from tvm_vx.frontend.bundles import is_bundle
from tvm_vx.frontend.onnx.reading import Narrow, subgraphs, working_array
from tvm_vx.ir.builders.builder import const
from tvm_vx.ir.graph import Node

# Their results are random, or their sizes follow from values that nothing has checked.
_NOT_FOLDED = ("Random", "Bernoulli", "Multinomial", "Sequence", "Optional", "Window", "Grid", "Unpool")


def schema_of(node: onnx.NodeProto, opset: int) -> Any:
    domain = "" if node.domain == "ai.onnx" else node.domain
    known = domain in ("", "ai.onnx.preview") and isinstance(node.op_type, str)
    return (
        onnx.defs.get_schema(node.op_type, opset, domain)
        if known and onnx.defs.has(node.op_type, opset, domain)
        else None
    )


def has_body(node: onnx.NodeProto, opset: int) -> bool:
    schema = schema_of(node, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def type_of(value: Node) -> onnx.TypeProto:
    if is_bundle(value):
        return onnx.helper.make_sequence_type_proto(type_of(value.args[0]) if value.args else onnx.TypeProto())
    dtype = value.operator.source_dtype if isinstance(value.operator, Narrow) else value.dtype
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), value.shape)


def body(node: onnx.NodeProto, inputs: Sequence[Node | None], opset: int) -> onnx.FunctionProto | None:
    """The operator's definition in simpler ones, with this node's attributes filled in."""
    schema = schema_of(node, opset)
    given = {attribute.name: attribute for attribute in node.attribute}
    if schema is None or not has_body(node, opset) or not set(given) <= set(schema.attributes):
        return None
    if schema.has_function:
        text = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    else:
        version = max(schema.context_dependent_function_opset_versions)
        types = [type_of(value).SerializeToString() if value else b"" for value in inputs]
        text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    function = onnx.FunctionProto.FromString(text)
    defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    absent = {name for at, name in enumerate(function.input) if at >= len(inputs) or inputs[at] is None}
    for inner in function.node:
        inner.input[:] = ["" if name in absent else name for name in inner.input]
        for attribute in list(inner.attribute):
            if reference := attribute.ref_attr_name:
                name = attribute.name
                inner.attribute.remove(attribute)
                if (value := (defaults | given).get(reference)) is not None:
                    inner.attribute.append(value)
                    inner.attribute[-1].name = name
    function.output[:] = [name if wanted else "" for name, wanted in zip(function.output, node.output)]
    return function if function.node else None


def fold(node: onnx.NodeProto, inputs: Sequence[Node | None], opset: int) -> list[Node] | None:
    """The results of a node whose inputs are all constant."""
    from onnx.reference import ReferenceEvaluator

    if schema_of(node, opset) is None or subgraphs(node) or any(word in node.op_type for word in _NOT_FOLDED):
        return None
    feeds = {name: value.value for name, value in zip(node.input, inputs) if value is not None}
    try:
        results = ReferenceEvaluator(node, opsets={"": opset}).run(None, feeds)
        return [const(working_array(np.asarray(result))) for result in results]
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None
