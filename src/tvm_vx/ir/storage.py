"""A graph as JSON, with its constants kept elsewhere."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import tvm

from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, Origin
from tvm_vx.ir.ops.base import OPERATORS
from tvm_vx.ir.relax.calls import TirCall


def _encoded(value: Any) -> Any:
    if isinstance(value, Format):
        return {"format": value.to_json()}
    return {"tvm": tvm.ir.save_json(value)} if isinstance(value, tvm.runtime.Object) else value


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return Format.from_json(value["format"]) if "format" in value else tvm.ir.load_json(value["tvm"])


def graph_to_json(graph: Graph, stored: Callable[[Node], Any]) -> dict[str, Any]:
    """`stored` puts a constant away, and says where."""
    formats: dict[Format | None, int] = {None: 0}
    nodes, regions = [], dict[str, Any]()
    for node in graph.nodes:
        fields = [] if node.is_const else [each for each in dataclasses.fields(node.operator) if each.name != "graph"]
        if isinstance(call := node.operator, ops.RegionCall) and call.name not in regions:
            regions[call.name] = graph_to_json(call.graph, stored)
        entry = {
            "op": node.op,
            "attributes": {each.name: _encoded(getattr(node.operator, each.name)) for each in fields},
            "args": [graph.position(arg) for arg in node.args],
            "shape": [int(extent) for extent in node.shape],
            "dtype": node.dtype,
            "origin": dataclasses.astuple(node.origin),
            "format": formats.setdefault(node.format, len(formats)),
        }
        nodes.append(entry | ({"data": stored(node)} if node.is_const else {}))
    return {
        "formats": [each and each.to_json() for each in formats],
        "regions": regions,
        "nodes": nodes,
        "inputs": [graph.position(node) for node in graph.inputs],
        "outputs": [graph.position(node) for node in graph.outputs],
    }


def graph_from_json(content: Mapping[str, Any], loaded: Callable[[Any], Array]) -> Graph:
    formats = [each and Format.from_json(each) for each in content["formats"]]
    regions = {name: graph_from_json(each, loaded) for name, each in content.get("regions", {}).items()}
    nodes: list[Node] = []
    for entry in content["nodes"]:
        attributes = {name: _decoded(value) for name, value in entry["attributes"].items()}
        kind: type[ops.Operator] = TirCall if "callee" in attributes else OPERATORS[entry["op"]]
        if kind is ops.RegionCall:
            attributes["graph"] = regions[attributes["name"]]
        args, origin = tuple(nodes[at] for at in entry["args"]), Origin(*entry["origin"])
        data = loaded(entry["data"]) if "data" in entry else None
        shape = tuple(entry["shape"])
        nodes.append(Node(kind(**attributes), args, shape, entry["dtype"], origin, formats[entry["format"]], data))
    return Graph(*(tuple(nodes[at] for at in content[key]) for key in ("inputs", "outputs")))
