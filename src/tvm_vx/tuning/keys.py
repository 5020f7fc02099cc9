"""The keys by which NPU tuning records find their model and plan again.

Users keep records, so the text that is hashed here is part of their format. It is spelled out, and borrows no
repr and no file writer: a field added to a goal, a plan or a format changes no key until it is added here.
"""

import json
from collections.abc import Iterator

from tvm_vx.files import digest
from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.choices import describe
from tvm_vx.ir.graph import Node
from tvm_vx.quantization.plan import Plan, TensorPlan, names
from tvm_vx.quantization.search.planner import Goal
from tvm_vx.stages import Compilation

_PLAN_START = """\
# A tvm-vx quantization plan. Compile with --quantization FILE to use it; no calibration data is needed.
# A precision is uint8, int16, fp16 or fp32. A layer's precision is that of its input and its weights.
format_version = 1
"""


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False).replace("\x7f", "\\u007f")


def _tensor_text(entry: TensorPlan) -> str:
    return f'precision = "{entry.precision}", range = [{entry.low:.9g}, {entry.high:.9g}]'


def _plan_lines(plan: Plan) -> Iterator[str]:
    yield _PLAN_START
    yield "[tensors]"
    yield from (f"{_quoted(name)} = {{ {_tensor_text(entry)} }}" for name, entry in plan.tensors.items())
    yield "\n[layers]"
    for name, layer in plan.layers.items():
        smooth = f", input_correlation = {list(layer.correlation)}" if any(layer.correlation) else ""
        yield f"{_quoted(name)} = {{ {_tensor_text(layer.input)}, weight_levels = {layer.levels}{smooth} }}"
    yield "\n[per_channel]"
    yield from (f'{_quoted(name)} = "{form}"' for name, form in plan.per_channel.items())
    yield "\n[input_means]"
    means = plan.retired.input_means
    for name, layer in plan.layers.items():
        if name in means:
            yield f"{_quoted(name)} = {list(means[name])}"
        else:
            yield from (f"correction {_quoted(name)} {each.hex()}" for each in layer.corrections)
    # A plan of the first version has none of these, and keeps its key.
    yield from (
        f"nudges {_quoted(name)} {layer.rounding_offsets.hex()}"
        for name, layer in plan.layers.items()
        if layer.rounding_offsets
    )
    yield from (f"factors {_quoted(name)} {list(each)}" for name, each in plan.arrangement.factors.items())
    yield from (f"groups {_quoted(name)} {list(each)}" for name, each in plan.arrangement.groups.items())
    yield from (f"unreached {_quoted(name)}" for name in plan.retired.unreached_clips)


def _plan_text(plan: Plan) -> str:
    return "\n".join(_plan_lines(plan)) + "\n"


def _goal_text(goal: Goal) -> str:
    return (
        f"Goal(precision={goal.precision!r}, min_sqnr={goal.min_sqnr!r}, method={goal.method!r}, "
        f"narrow_weights={goal.narrow_weights}, requantize={goal.requantize}, rounds={goal.rounds}, "
        f"widening_weight={goal.widening_weight!r})"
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
    return digest(_plan_text(plan))


def graph_key(compilation: Compilation) -> str:
    """Of the graph that a plan names, with its names, its attributes and its edges."""
    graph = compilation.real_graph
    named = names(graph)
    shapes = (
        f"{named[node]} {'' if node.is_a(ops.Several) else describe(node)} {[*map(graph.position, node.args)]}"
        for node in named
    )
    return digest(*shapes, *map(_node_content, graph.nodes))


def model_key(compilation: Compilation) -> str:
    """Equal for the same model, data and options."""
    options = compilation.options
    settings = f"{_goal_text(compilation.goal)} {options.opt_level} {sorted(options.disabled_pass)}"
    return digest(settings, _plan_text(compilation.plan), *map(_node_content, compilation.real_graph.nodes))
