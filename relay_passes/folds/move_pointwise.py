"""Do linear work where the image is smallest.

conv1x1(resize(x))      becomes      resize(conv1x1(x))
mean(conv1x1(x))        becomes      conv1x1(mean(x))
mean(a + b)             becomes      mean(a) + mean(b)
"""

from functools import partial

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.channel_sets import is_float_layer, is_pointwise
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.choices import GIVEN, Choices, Form
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass


def _resizes(node: Node) -> bool:
    """Each result is a mean of pixels, with weights that sum to one. Nearest resizing is a gather on each axis."""
    gathers = node.is_a(ops.Take) and node.as_(ops.Take).axis > 1 and node.args[1].is_const
    return (gathers or node.is_a(ops.Resize2d)) and not node.format


def _before(layer: Node, steps: list[Node]) -> Node:
    x = Builder(layer.origin).op(layer.operator, steps[0].args[0], *layer.args[1:])
    for step in steps:
        x = Builder(step.origin).op(step.operator, x, *step.args[1:])
    return x


def _layer_first(graph: Graph, layer: Node, old: Node, choices: Choices) -> Node | None:
    steps, x, old_x = list[Node](), layer.args[0], old.args[0]
    while _resizes(x) and x.operator == old_x.operator and graph.used_once(old_x):
        steps.insert(0, x)
        x, old_x = x.args[0], old_x.args[0]
    return choices.either("pointwise", layer, "first", partial(_before, layer, steps), [x]) if steps else None


def _of_means(mean: Node) -> Node:
    build, (made,) = Builder(mean.origin), mean.args
    operands = [arg if arg.is_const else build.op(mean.operator, arg) for arg in made.args]
    return build.op(made.operator, *operands)


def _mean_first(graph: Graph, mean: Node, old: Node, choices: Choices) -> Node | None:
    (made,), is_shared = mean.args, not graph.used_once(old.args[0])
    is_a_sum = (
        made.is_a(ops.Add) and not made.format and all(x.shape == made.shape and not x.is_const for x in made.args)
    )
    if not (is_a_sum or (is_pointwise(made) and is_float_layer(made))):
        return None
    still_needed = [made] * is_shared
    forms: dict[str, Form] = {GIVEN: lambda: [mean, *still_needed], "last": lambda: [_of_means(mean), *still_needed]}
    return choices.cheapest("pointwise", mean, forms, [x for x in made.args if not x.is_const])[0]


def move_pointwise(graph: Graph, choices: Choices) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if is_pointwise(node) and is_float_layer(node):
            return _layer_first(graph, node, old, choices)
        is_pooling = node.rank == 4 and node.operator == ops.ReduceMean((2, 3)) and not node.format
        return _mean_first(graph, node, old, choices) if is_pooling else None

    return graph.rewrite(rule)


def MovePointwise(choices: Choices) -> GraphPass:
    return GraphPass("MovePointwise", lambda graph: move_pointwise(graph, choices), opt_level=2)
