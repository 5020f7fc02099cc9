"""Which operators a delegate takes, and the partitions that LiteRT makes of them. Each is one run of the NPU."""

from dataclasses import dataclass

from tvm_vx.codegen.tflite.builtins import CHANNELS_FIRST, CHANNELS_LAST, CONVOLUTIONS, kind, options
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.target.delegates import Delegate

_KEPT_FROM_TEFLON = ("ADD_N", "EXPAND_DIMS", "GATHER_ND", "PADV2", "SQUEEZE")


def _declined_by_teflon(node: Node, delegate: Delegate) -> str | None:
    assert delegate.limits is not None
    name = kind(node)
    if name in CONVOLUTIONS and node.args[1].format and node.args[1].format.axis is not None:
        return "its weights have a scale for each channel"
    if name in CONVOLUTIONS and max(options(node)["dilationHFactor"], options(node)["dilationWFactor"]) > 1:
        return "it is dilated"
    if name in ("ADD", "SUB") and any(arg.is_const for arg in node.args):
        return "an operand is constant"
    if name == "CONCATENATION" and options(node)["axis"] != 3:
        return "it joins along another axis than an image's channels"
    if name == "PAD" and (node.args[1].value.max() > delegate.limits.most_padding or node.args[1].value[0].any()):
        return f"it pads the batch, or by more than {delegate.limits.most_padding}"
    if name == "TRANSPOSE" and tuple(node.args[1].value[:4]) not in (CHANNELS_FIRST, CHANNELS_LAST):
        return "it is no change between the two layouts of an image"
    return None


def why_declined(node: Node, delegate: Delegate) -> str | None:
    """None for an operator that the delegate takes."""
    if delegate.limits and kind(node) in _KEPT_FROM_TEFLON:
        return f"{delegate.title} would take it in its plain form, and get it wrong"
    if kind(node) not in delegate.operators:
        return f"{delegate.title} has no {kind(node)}"
    if types := [x.dtype for x in (node, *node.args) if x.dtype in delegate.declined_types]:
        return f"it works on {types[0]}, which {delegate.title} leaves to the CPU"
    if delegate.most_axes and delegate.longest_axis:
        is_too_long = any(extent > delegate.longest_axis for x in node.args for extent in x.shape[1:])
        if is_too_long or max(x.rank for x in node.args) > delegate.most_axes or not node.rank:
            return f"{delegate.title} takes 1 to {delegate.most_axes} axes of at most {delegate.longest_axis:,}"
    if kind(node) == "SELECT_V2" and node.dtype != "float32":
        return f"{delegate.title} selects only between real numbers"
    return _declined_by_teflon(node, delegate) if delegate.limits else None


@dataclass(frozen=True)
class Partition:
    is_delegated: bool
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]


def _grouped(graph: Graph, delegate: Delegate) -> list[tuple[bool, list[Node]]]:
    """As LiteRT does: the first operator that is ready decides the side, and all that then get ready on it follow."""
    waiting = {node: why_declined(node, delegate) is None for node in graph.nodes if kind(node)}
    groups = []
    while waiting:
        is_taken, members = next(iter(waiting.values())), []
        for node, side in list(waiting.items()):
            made_by = (arg.args[0] if arg.is_a(ops.Item) else arg for arg in node.args)
            if side == is_taken and not any(each in waiting for each in made_by):
                members.append(node)
                del waiting[node]
        groups.append((is_taken, members))
    return groups


def partitions(graph: Graph, delegate: Delegate) -> list[Partition]:
    """In the order in which they run, with those of the CPU between them."""
    found = []
    for is_taken, operators in _grouped(graph, delegate):
        nodes = [x for node in operators for x in (node, *(graph.users[node] if node.dtype == "tuple" else ()))]
        inside = set(nodes)
        inputs = dict.fromkeys(arg for node in nodes for arg in node.args if arg not in inside and not arg.is_const)
        outputs = [x for x in nodes if graph.is_output(x) or not inside.issuperset(graph.users[x])]
        found.append(Partition(is_taken, nodes, list(inputs), outputs))
    return found
