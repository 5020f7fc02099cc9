"""Find GELU and LayerNorm where an exporter spelled them out, and make each one node again.

    x * 0.5 * (1 + erf(x / sqrt(2)))                          becomes      gelu(x)
    d / sqrt(mean(d * d) + e) * g + b, with d = x - mean(x)   becomes      layer_norm(x, g, b)

Exporters order GELU's factors in many ways, so it is recognised by its values.
"""

import functools

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass

_PROBES = np.concatenate([np.linspace(-6, 6, 49), [-1e4, -30, 30, 1e4]])
_DEEPEST = 10


def _gelus(graph: Graph) -> Graph:
    forms = {form: form.evaluate([_PROBES]) for form in (ops.Gelu(False), ops.Gelu(True))}
    # For each node, the tensors that it is a smooth function of, with its values when such a one holds the probes.
    functions: dict[Node, dict[Node, Array]] = {}

    def rule(node: Node, _: Node) -> Node | None:
        varying = [arg for arg in node.args if not (arg.is_const and arg.size == 1)]
        smooth = (ops.Add, ops.Divide, ops.Erf, ops.Linear, ops.Multiply, ops.Power, ops.Square, ops.Tanh)
        if not node.is_a(*smooth) or not node.is_real or node.format or not varying:
            return None
        known = {arg: {**dict(list(functions.get(arg, {}).items())[-_DEEPEST:]), arg: _PROBES} for arg in varying}
        functions[node] = {
            x: node.operator.evaluate([known[arg][x] if arg in known else arg.value.ravel() for arg in node.args])
            for x in known[varying[0]]
            if all(x in each for each in known.values()) and x.shape == node.shape
        }
        for x, values in functions[node].items():
            for form, wanted in forms.items():
                if np.allclose(values, wanted, rtol=1e-5, atol=1e-5):
                    return Builder(node.origin).op(form, x)
        return None

    return graph.rewrite(rule) if any(node.is_a(ops.Erf, ops.Tanh) for node in graph.nodes) else graph


def _of_last_axis(node: Node) -> Node | None:
    """What `node` is the mean of."""
    return node.args[0] if node.operator == ops.ReduceMean([node.rank - 1]) and not node.format else None


def _moves(node: Node) -> tuple[Node, list[Node]]:
    """What `node` is a rearrangement of, and the steps from there."""
    steps: list[Node] = []
    while node.is_a(ops.Rearrangement) and not node.format:
        node, steps = node.args[0], [node, *steps]
    return node, steps


def _is_mean_of_rows(mean: Node, x: Node) -> bool:
    """onnxruntime's optimiser takes the mean before a transpose of `x`, so the two are compared on a probe."""
    (reduction, after), (source, to_x) = _moves(mean), _moves(x)
    if not reduction.is_a(ops.ReduceMean) or reduction.format or mean.shape != (*x.shape[:-1], 1):
        return False
    reduced, before = _moves(reduction.args[0])
    if reduced is not source:
        return False
    probe = np.random.default_rng(0).random(source.shape)
    found, rows = (
        functools.reduce(lambda values, step: step.operator.evaluate([values]), steps, probe)
        for steps in ([*before, reduction, *after], to_x)
    )
    return np.allclose(found, rows.mean(-1, keepdims=True), rtol=1e-9)


def _normalised(node: Node) -> Node | None:
    """The division by the spread, with a gain of one."""
    roots: dict[type[ops.Operator], type[ops.Operator]] = {ops.Divide: ops.Sqrt, ops.Multiply: ops.Rsqrt}
    if type(node.operator) not in roots or not node.args[1].is_a(roots[type(node.operator)]):
        return None
    centred, (guarded,) = node.args[0], node.args[1].args
    line = guarded.operator
    if not isinstance(line, ops.Linear) or line.gain != 1 or not (squares := _of_last_axis(guarded.args[0])):
        return None
    if not squares.is_a(ops.Square) or not (deviations := squares.args[0]).is_a(ops.Subtract):
        return None
    x, mean = deviations.args
    if centred is not deviations or any(each.format for each in (node, centred)) or not _is_mean_of_rows(mean, x):
        return None
    gain = const(np.ones(x.shape[-1], np.float32))
    return Builder(node.origin).op(ops.LayerNorm([x.rank - 1], line.offset), x, gain)


def _absorbed(node: Node, old: Node, graph: Graph) -> Node | None:
    """A LayerNorm with the constant gain or offset that follows it."""
    if not node.is_a(ops.Multiply, ops.Add) or node.format:
        return None
    at = int(node.args[0].is_const)
    norm, term = node.args[at], node.args[1 - at]
    if not norm.is_a(ops.LayerNorm) or not is_one_call(norm) or norm.format or not graph.used_once(old.args[at]):
        return None
    if not term.is_const or not term.size == term.shape[-1] == norm.shape[-1]:
        return None
    (x, gain, *offset), values = norm.args, term.value.ravel()
    gains, offsets = gain.value.ravel(), offset[0].value.ravel() if offset else np.zeros_like(values)
    gains, offsets = (gains * values, offsets * values) if node.is_a(ops.Multiply) else (gains, offsets + values)
    return Builder(norm.origin).op(norm.operator, x, gains, offsets)


def is_one_call(node: Node) -> bool:
    """Whether the NPU has a call for this form of a composite."""
    if not isinstance(norm := node.operator, ops.LayerNorm):
        return node.is_a(ops.Gelu)
    fixed = all(each.is_const and each.size == each.shape[-1] == node.shape[-1] for each in node.args[1:])
    return fixed and norm.centre and tuple(norm.axes) == (node.rank - 1,)


def recognise_composites(graph: Graph) -> Graph:
    graph = _gelus(graph)
    return graph.rewrite(lambda node, old: _normalised(node) or _absorbed(node, old, graph))


def RecogniseComposites() -> GraphPass:
    return GraphPass("RecogniseComposites", recognise_composites, opt_level=2)
