"""Do linear work where the image is smallest.

conv1x1(resize(x))      becomes      resize(conv1x1(x))
mean(conv1x1(x))        becomes      conv1x1(mean(x))
mean(resize(x))         becomes      mean(x)
mean(a + b)             becomes      mean(a) + mean(b)
"""

import functools
from collections.abc import Sequence
from functools import partial

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.channel_sets import is_float_layer, is_pointwise
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.choices import Choices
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


def _keeps_the_mean(node: Node) -> bool:
    """Whether it repeats or spreads every pixel alike."""
    if node.is_a(ops.Take) and _resizes(node):
        counts = np.bincount(node.args[1].value.ravel(), minlength=node.args[0].shape[node.as_(ops.Take).axis])
        return len(set(counts.tolist())) == 1
    is_centred = _resizes(node) and node.as_(ops.Resize2d).coordinates == "half_pixel"
    return is_centred and not np.mod(node.shape[2:], node.args[0].shape[2:]).any()


def _smallest_source(x: Node) -> list[Node]:
    """The linear steps back from `x` to the smallest image that has its mean."""
    steps = [x]
    while _keeps_the_mean(last := steps[-1]) or (is_pointwise(last) and is_float_layer(last)):
        steps.append(last.args[0])
    return steps[: 1 + min(range(len(steps)), key=lambda at: steps[at].size)]


def _of_means(mean: Node, terms: Sequence[Sequence[Node]]) -> Node:
    build, means = Builder(mean.origin), []
    for *steps, source in terms:
        means.append(build.op(mean.operator, source))
        for layer in filter(is_pointwise, reversed(steps)):
            means[-1] = build.op(layer.operator, means[-1], *layer.args[1:])
    return functools.reduce(build.add, means)


def _mean_first(graph: Graph, mean: Node, old: Node, choices: Choices) -> Node | None:
    (made,) = mean.args
    is_a_sum = made.is_a(ops.Add) and not made.format and graph.used_once(old.args[0])
    is_a_sum = is_a_sum and all(x.shape == made.shape and not x.is_const for x in made.args)
    terms = [_smallest_source(x) for x in (made.args if is_a_sum else [made])]
    if len(terms) == len(terms[0]) == 1:
        return None
    operands = list(dict.fromkeys(x for steps in terms for x in (steps[0], steps[-1])))
    return choices.either("pointwise", mean, "last", partial(_of_means, mean, terms), operands)


def move_pointwise(graph: Graph, choices: Choices) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if is_pointwise(node) and is_float_layer(node):
            return _layer_first(graph, node, old, choices)
        is_pooling = node.rank == 4 and node.operator == ops.ReduceMean((2, 3)) and not node.format
        return _mean_first(graph, node, old, choices) if is_pooling else None

    return graph.rewrite(rule)


def MovePointwise(choices: Choices) -> GraphPass:
    return GraphPass("MovePointwise", lambda graph: move_pointwise(graph, choices), opt_level=2)
