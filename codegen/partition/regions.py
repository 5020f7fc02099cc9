"""Moving each region into a function of its own, which takes and returns codes."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax

from tvm_vx.codegen.npu.graph_builder import OPS, Refusal
from tvm_vx.codegen.npu.workarounds.unknown_faults import Avoided
from tvm_vx.codegen.partition.chunks import find_chunks, with_chunk_boundaries
from tvm_vx.codegen.partition.placement import place
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, parameter
from tvm_vx.ir.builders.decomposition import decomposed
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, Node, in_order, items, redirect, substitute, tuple_node
from tvm_vx.ir.relax.writer import write_function
from tvm_vx.target import Chip

CODEGEN = "vx"


@dataclass(frozen=True)
class Partitioned:
    main: Graph
    """Regions are `call` nodes in it."""
    regions: dict[str, Graph]
    fallbacks: dict[Node, Refusal]
    whole: Graph
    """The graph before the regions left it."""


def _encoded(node: Node) -> Node:
    build = Builder(node.origin)
    if node.format is not None:
        return build.op(ops.Quantize(node.format.as_uint8()), node)
    return build.astype(node, "int32") if node.dtype == "int64" else node


def _decoded(codes: Node, like: Node) -> Node:
    build = Builder(replace(like.origin, step=None))
    if like.format is not None:
        return build.op(ops.Dequantize(like.format.as_uint8()), codes)
    return build.astype(codes, like.dtype)


def _signature(region: Graph) -> Hashable:
    position = {node: at for at, node in enumerate(region.nodes)}

    def entry(node: Node) -> Hashable:
        content = node.value.tobytes() if node.is_const else node.operator
        return node.shape, node.dtype, node.format, content, tuple(position[arg] for arg in node.args)

    return tuple(map(entry, region.nodes)), tuple(position[node] for node in region.outputs)


def _without_round_trips(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if (
            node.is_a(ops.Quantize)
            and (real := node.args[0]).is_a(ops.Dequantize)
            and real.as_(ops.Coding).format == node.as_(ops.Coding).format
        ):
            return real.args[0]
        return None

    return graph.rewrite(rule)


def outline(
    group: list[Node], leaving: list[Node], order: Mapping[Node, int] | None = None
) -> tuple[list[Node], Graph]:
    """What a group reads from outside, those in `order` first, and a graph from their codes to those of `leaving`."""
    members = set(group)
    reached = in_order(leaving, stop=lambda node: node not in members)
    entering = [node for node in reached if node not in members and not node.is_const]
    if order:
        entering.sort(key=lambda node: order.get(node, len(order)))
    inputs = tuple(parameter(f"input{at}", node.shape, _encoded(node).dtype) for at, node in enumerate(entering))
    inner = substitute(leaving, {node: _decoded(given, node) for node, given in zip(entering, inputs)})
    return entering, Graph(inputs, tuple(map(_encoded, inner)))


def partition(
    graph: Graph,
    chip: Chip,
    prefix: str = "vx_region_",
    ending: Callable[[Graph], Collection[Node]] = lambda _: (),
    choices: Choices | None = None,
    avoided: Avoided | None = None,
    most_weights: float = math.inf,
) -> Partitioned:
    """`ending` picks nodes that stay on the CPU because it is sooner done with them. `most_weights` limits a region."""
    graph = with_chunk_boundaries(decomposed(graph, keep=OPS))
    groups, fallbacks = place(graph, chip, chunks := find_chunks(graph), ending(graph), choices, avoided, most_weights)
    decoded = [next((user for user in graph.users[node] if user.is_a(ops.Dequantize)), node) for node in graph.inputs]
    encoded = [node.args[0] if node.is_a(ops.Quantize) else node for node in graph.outputs]
    ports = {node: at for at, node in enumerate(dict.fromkeys([*decoded, *encoded]))}
    regions: dict[str, Graph] = {}
    names: dict[Hashable, str] = {}
    replacements: dict[Node, Node] = {}
    for group in groups:
        members = set(group)
        leaving = [node for node in group if graph.is_output(node) or not members.issuperset(graph.users[node])]
        if group[0] in chunks:  # Equal chunks have to list their results in the same order.
            leaving.sort(key=lambda node: (node.origin.step or 0, node.origin.role))
        else:
            leaving.sort(key=lambda node: ports.get(node, len(ports)))
        entering, region = outline(group, leaving, None if group[0] in chunks else ports)
        args = [_encoded(node) for node in entering]
        name = names.setdefault(_signature(region), f"{prefix}{len(regions)}")
        results = [(node.shape, node.dtype) for node in region.outputs]
        call = tuple_node(ops.RegionCall(results, name, regions.setdefault(name, region)), args, group[0].origin)
        replacements |= {node: _decoded(result, node) for node, result in zip(leaving, items(call))}
    return Partitioned(_without_round_trips(redirect(graph, replacements)), regions, fallbacks, graph)


def add_regions(builder: Any, partitioned: Partitioned, chip: Chip) -> dict[str, Any]:
    """Add each region to a block builder as a function that `RunCodegen` hands to `relax.ext.vx`."""
    variables = {}
    for name, region in partitioned.regions.items():
        attrs = {"Codegen": CODEGEN, "global_symbol": name, "vx_chip": chip.simulator_id}
        variables[name] = builder.add_func(write_function(region, as_tuple=True).with_attrs(attrs), name)
    return variables


def as_module(partitioned: Partitioned, chip: Chip) -> tvm.IRModule:
    builder = relax.BlockBuilder()
    main = write_function(partitioned.main, True, add_regions(builder, partitioned, chip))
    builder.add_func(main.with_attr("global_symbol", "main"), "main")
    return builder.get()
