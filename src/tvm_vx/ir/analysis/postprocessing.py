"""The end of a detector, where boxes are chosen and sorted.

A small error before it can change which boxes come out, and in which order. So it keeps its numbers exact, and
accuracy is judged on what goes into it.
"""

from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, in_order


def _gathers(node: Node) -> bool:
    return (node.is_a(ops.Take) and not node.args[1].is_const) or node.name.startswith("relax.gather")


def postprocessing(graph: Graph) -> set[Node]:
    """Non-maximum suppression, a TopK by which other tensors are gathered, and all that follows them."""
    choosers = [node for node in graph.nodes if node.is_a(ops.Suppress) or node.name == "relax.topk"]
    before_layers = set(in_order(node for node in graph.nodes if node.products)) if choosers else set()
    after = graph.onwards([node for node in choosers if node not in before_layers], lambda _: True)
    suppresses = any(node.is_a(ops.Suppress) and node.args[1:] for node in after)
    ranked = {node.args[0] for node in choosers}
    return after if suppresses or any(_gathers(node) and node.args[0] not in ranked for node in after) else set()


def candidates(graph: Graph, after: set[Node]) -> list[Node]:
    """The real tensors from which `after` chooses."""
    operands = (arg for node in graph.nodes if node in after for arg in node.args)
    return list(dict.fromkeys(arg for arg in operands if arg not in after and arg.is_real and not arg.is_const))


def inner_choices(graph: Graph) -> list[Node]:
    """Each TopK whose rows go through further layers, as in RT-DETR."""
    choosers = [node for node in graph.nodes if node.name == "relax.topk"]
    before_layers = set(in_order(node for node in graph.nodes if node.products)) if choosers else set()
    return [node for node in choosers if node in before_layers]


def picks_peaks(graph: Graph) -> bool:
    """Whether it compares values with the largest round them, which any rounding can turn at a near tie."""
    comparisons = (node for node in graph.nodes if node.dtype == "bool" and len(node.args) == 2)
    return any(a.is_a(ops.MaxPool2d) and a.args[0] is b for x in comparisons for a, b in (x.args, x.args[::-1]))
