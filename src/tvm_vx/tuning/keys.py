"""The keys by which NPU tuning records find their model and plan again.

Users keep records, so the text that is hashed here is part of their format. It is spelled out, and borrows no
repr and no file writer: a field added to a goal or a format changes no key until it is added here.
"""

from tvm_vx.files import digest
from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.choices import describe
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.quantization.plan import Plan, names
from tvm_vx.quantization.search.outcome import Goal
from tvm_vx.quantization.stored.identity import identity_of
from tvm_vx.stages import Planned


def _goal_text(goal: Goal) -> str:
    return (
        f"Goal(precision={goal.precision!r}, min_sqnr={goal.min_sqnr!r}, method={goal.method!r}, "
        f"narrow_weights={goal.narrow_weights}, requantize={goal.requantize}, rounds={12 if goal.is_thorough else 7}, "
        "widening_weight=1.0)"
    )


def _format_text(stored: Format) -> str:
    return (
        f"Format(dtype={stored.dtype!r}, scales={stored.scales}, zero_points={stored.zero_points}, axis={stored.axis})"
    )


def _node_content(node: Node) -> str | bytes:
    if node.is_const:
        return node.value.tobytes()
    return f"{node.op}{node.shape}{node.format and _format_text(node.format)}"


def plan_key(plan: Plan) -> str:
    return digest(identity_of(plan))


def graph_key(graph: Graph) -> str:
    """Of the graph that a plan names, with its names, its attributes and its edges."""
    named = names(graph)
    shapes = (
        f"{named[node]} {'' if node.is_a(ops.Several) else describe(node)} {[*map(graph.position, node.args)]}"
        for node in named
    )
    return digest(*shapes, *map(_node_content, graph.nodes))


def model_key(planned: Planned) -> str:
    """Equal for the same model, data and options."""
    options = planned.imported.options
    settings = f"{_goal_text(planned.imported.goal)} {options.opt_level} {sorted(options.disabled_pass)}"
    return digest(settings, identity_of(planned.plan), *map(_node_content, planned.graph.nodes))
