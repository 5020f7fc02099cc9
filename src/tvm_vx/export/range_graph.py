"""What a package holds so that `run` can tell when a sample leaves the ranges that it was compiled for."""

import gzip
import json
import math
from typing import Any

from tvm_vx.codegen.cpu.store import WeightStore
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import clip_limits
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.storage import graph_to_json
from tvm_vx.quantization.evaluation.saturation import FORMAT_VERSION, cut_key
from tvm_vx.quantization.plan import Plan, names
from tvm_vx.quantization.rounding.weights import is_integer
from tvm_vx.quantization.statistics.format_groups import HEADROOM, wanted_ranges

# uint8 tensors have about this much room past what calibration saw.
_ROOM_IN_UINT8 = 1.25


def _is_cut_at_once(graph: Graph, given: Node, plan: Plan) -> bool:
    """Whether a layer in integers reads an input as it is."""
    named, copies = names(graph), graph.onwards([given], lambda node: node.copies_values)
    layers = (plan.layers.get(named[user]) for node in copies for user in graph.users[node])
    return any(layer and is_integer(layer.input.format) for layer in layers)


def calibrated_limits(graph: Graph, plan: Plan, carried: set[str]) -> dict[str, list[float]]:
    """For inputs in 16 bits or more, which hold more than the integer tensors after them do."""
    named, limits = names(graph), {}
    for node in graph.inputs:
        entry = plan.tensors.get(named[node])
        if not entry or entry.precision == "uint8" or entry.low >= entry.high or node.name in carried:
            continue
        after = [named[each] for each in graph.onwards([node], lambda _: True)]
        precisions = {plan.tensors[name].precision for name in after if name in plan.tensors}
        precisions |= {plan.layers[name].input.precision for name in after if name in plan.layers}
        if precisions & {"uint8", "int16"} and (entry.precision != "fp32" or _is_cut_at_once(graph, node, plan)):
            share = _ROOM_IN_UINT8 / HEADROOM if "uint8" in precisions else 1
            limits[node.name] = [entry.low * share, entry.high * share]
    return limits


def _meant_cuts(real: Graph, plan: Plan) -> dict[str, tuple[float, float]]:
    """By `cut_key`: the values past which cutting a tensor off is no loss.

    That is where the model itself cuts, by a ReLU or by its own formats, and where a sigmoid is flat.
    """
    meant, wanted = dict[str, tuple[float, float]](), wanted_ranges(real, saturating=True)
    for node, name in names(real).items():
        own = node.as_(ops.Coding).format if node.is_a(ops.Coding) else node.format
        stored = own or (plan.tensors[name].format if name in plan.tensors else None)
        if stored is None or stored.is_float or stored.axis is not None:
            continue
        (low, high), (least, most), step = stored.limits, clip_limits(node) or wanted[node], stored.scale
        # A clip that ends where its format does is dropped, and its operand takes the format.
        is_dropped = clip_limits(node) is not None and low >= least - step and high <= most + step
        for key in (cut_key(each, stored) for each in (node, *node.args[:is_dropped])):
            before = meant.get(key, (-math.inf, math.inf))
            meant[key] = (
                max(low, least) if low <= least + step else low if own else before[0],
                min(high, most) if high >= most - step else high if own else before[1],
            )
    return meant


def range_graph(final: Graph, real: Graph, plan: Plan, store: WeightStore) -> bytes:
    """`final` is the graph after the last pass, and `real` the one that the plan names."""
    content: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "graph": graph_to_json(final, store.place),
        "meant_cuts": [[key, *map(str, ends)] for key, ends in _meant_cuts(real, plan).items()],
        "input_levels": plan.input_levels,
        "task": plan.task,
        "detector": plan.detector,
    }
    return gzip.compress(json.dumps(content).encode(), 6, mtime=0)


def has_ranges(plan: Plan) -> bool:
    if plan.structure.is_a_decoder:
        return True
    entries = (*plan.tensors.values(), *(layer.input for layer in plan.layers.values()))
    return any(is_integer(each.format) or (each.format and each.low < each.high) for each in entries)
