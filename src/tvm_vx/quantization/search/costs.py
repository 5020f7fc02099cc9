"""What a choice of precisions costs: the sum over the graph's pieces, each priced by lowering it in its formats.

A piece is one node, or several that are lowered as one: a layer with a transpose before it and a ReLU after it, or an
LSTM's cell state and hidden state. Pieces of one kind share their prices.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tvm_vx.codegen.cost import Branches, graph_run_cycles, piece_cycles
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import clip_limits
from tvm_vx.ir.builders.builder import Builder, parameter
from tvm_vx.ir.graph import Graph, Node, substitute
from tvm_vx.pipeline import Pipeline
from tvm_vx.quantization.plan import FULL_LEVELS, NARROWER_LEVELS, LayerPlan, Plan, names
from tvm_vx.quantization.search.space import REQUANTIZED, Choice, Decisions, PrecisionVariable, Space

_FEWEST_LEVELS = min(NARROWER_LEVELS)


@dataclass(frozen=True, eq=False)
class _Piece:
    nodes: tuple[Node, ...]
    operands: tuple[Node, ...]
    """Those that are computed."""
    count: int
    """An unrolled layer has the same piece in each time step."""
    kind: int
    tensors: tuple[str, ...]
    """The names of its nodes and operands that a plan gives formats."""
    layer: str
    branches: Branches


def _joins_its_operand(node: Node, graph: Graph) -> bool:
    x = node.args[0]
    if node.is_a(ops.GatedOutput):
        return x.is_a(ops.GatedSum)
    if node.is_a(ops.Weighted):
        return x.is_a(ops.Transpose) and graph.used_once(x)
    return clip_limits(node) is not None and x.is_a(ops.Weighted) and graph.used_once(x)


def _clusters(graph: Graph) -> list[tuple[Node, ...]]:
    by_last: dict[Node, tuple[Node, ...]] = {}
    for node in graph.nodes:
        if not (node.is_const or node.is_a(ops.Input, ops.Reshape, ops.Coding, ops.Item) or node.dtype == "tuple"):
            before = by_last.pop(node.args[0], ()) if node.args and _joins_its_operand(node, graph) else ()
            by_last[node] = (*before, node)
    return list(by_last.values())


def _layer_at(nodes: Sequence[Node]) -> int:
    return next((at for at, node in enumerate(nodes) if node.is_a(ops.Weighted)), 0)


def _kind(nodes: tuple[Node, ...]) -> Hashable:
    """Equal for pieces that cost the same in the same precisions."""

    def described(node: Node) -> Hashable:
        operands = ((arg.shape, arg.dtype, arg.is_const, arg.format and arg.format.dtype) for arg in node.args)
        has_numbers = node.is_a(ops.Linear, ops.Slice, ops.LeakyRelu) or clip_limits(node)
        return node.op if has_numbers else node.operator, node.shape, node.format and node.format.dtype, *operands

    return tuple(map(described, nodes))


def _branches(graph: Graph, operands: Sequence[Node], result: Node) -> Branches:
    def is_at_one(node: Node) -> bool:
        joins = any(each.is_a(ops.Concat, ops.Add) for each in graph.users[node]) or node.is_a(ops.Concat, ops.Input)
        return joins or graph.is_output(node) or not graph.used_once(node)

    return Branches(any(map(is_at_one, operands)), is_at_one(result))


class PlanCosts:
    def __init__(self, space: Space, pipeline: Pipeline, known: dict[Hashable, float]) -> None:
        """`known` keeps prices for other spaces of the same graph."""
        self._space, self._pipeline, self._known = space, pipeline, known
        self._pieces = self._all_pieces()
        self._deciding = {piece: space.deciding((*piece.nodes, *piece.operands)) for piece in self._pieces}
        self._touched: dict[PrecisionVariable, list[_Piece]] = defaultdict(list)
        for piece, variables in self._deciding.items():
            for variable in variables:
                self._touched[variable].append(piece)
        self._by_choices: dict[tuple[_Piece, tuple[Choice, ...]], float] = {}

    def _all_pieces(self) -> list[_Piece]:
        groups, kinds = self._space.groups, dict[Hashable, int]()
        examples, counts = dict[Hashable, tuple[Node, ...]](), Counter[Hashable]()
        for nodes in _clusters(groups.graph):
            key: Hashable = groups.names[nodes[-1]], *(groups.at(arg) for arg in nodes[0].args)
            examples.setdefault(key, nodes)
            counts[key] += 1
        pieces = []
        for key, nodes in examples.items():
            operands = tuple(dict.fromkeys(x for node in nodes for x in node.args if not x.is_const and x not in nodes))
            tensors = tuple(groups.names[node] for node in (*operands, *nodes) if groups.at(node))
            kind = kinds.setdefault(
                (_kind(nodes), branches := _branches(groups.graph, operands, nodes[-1])), len(kinds)
            )
            pieces.append(
                _Piece(nodes, operands, counts[key], kind, tensors, groups.names[nodes[_layer_at(nodes)]], branches)
            )
        return pieces

    def _alone(self, piece: _Piece, decisions: Decisions, choice: Choice | None) -> tuple[Graph, Plan]:
        """The piece as a graph of its own, with its part of the plan."""
        space = self._space
        inputs = [parameter(f"operand {at}", x.shape, x.dtype) for at, x in enumerate(piece.operands)]
        standing_in = {x: Builder(x.origin).rounded(given, x.format) for x, given in zip(piece.operands, inputs)}
        made = substitute(piece.nodes, standing_in)
        graph, plan = Graph(tuple(inputs), made[-1:]), Plan()
        own_names = names(graph)
        for node, original in zip((*inputs, *made), (*piece.operands, *piece.nodes)):
            if space.groups.at(original):
                plan.tensors[own_names[node]] = space.tensor_plan(space.groups.names[original], decisions)
        layer = own_names[made[_layer_at(made)]]
        if choice == REQUANTIZED:
            plan.per_channel[layer] = REQUANTIZED
        elif choice is not None and piece.layer in space.layers.steps:
            precision, levels = space.precision_and_levels(choice)
            plan.layers[layer] = LayerPlan(space.layers.input_plan(piece.layer, precision), levels)
        return graph, plan

    def _lowered_cycles(self, piece: _Piece, decisions: Decisions, choice: Choice | None) -> float:
        space = self._space
        precisions = tuple(space.tensor_plan(name, decisions).precision for name in piece.tensors)
        # Operands in one format need no conversion, and a quantized layer's weights decide its form.
        sharing = len({space.groups.of[name] for name in piece.tensors})
        key = piece.layer if piece.layer in space.per_channel else piece.kind, precisions, sharing, choice
        if key not in self._known:
            graph = self._pipeline.finished(*self._alone(piece, decisions, choice), fallback="fp16")
            self._known[key] = piece_cycles(graph, space.chip, piece.branches).cautious
        return self._known[key]

    def _new_cycles(self, piece: _Piece, decisions: Decisions) -> float:
        choice = self._space.layer_choice(piece.layer, decisions)
        if not isinstance(choice, int) or choice == FULL_LEVELS:
            return self._lowered_cycles(piece, decisions, choice)
        # The driver compresses weights to their entropy, so each bit that they lose saves the same.
        full, fewest = (self._lowered_cycles(piece, decisions, levels) for levels in (FULL_LEVELS, _FEWEST_LEVELS))
        return full + (fewest - full) * math.log(FULL_LEVELS / choice, FULL_LEVELS / _FEWEST_LEVELS)

    def _cycles(self, piece: _Piece, decisions: Decisions) -> float:
        key = piece, tuple(map(decisions.__getitem__, self._deciding[piece]))
        if key not in self._by_choices:
            self._by_choices[key] = piece.count * self._new_cycles(piece, decisions)
        return self._by_choices[key]

    def total(self, decisions: Decisions) -> float:
        return graph_run_cycles(self._space.chip) + sum(self._cycles(piece, decisions) for piece in self._pieces)

    def around(self, variable: PrecisionVariable, decisions: Decisions) -> float:
        """The part of the total that this variable has a say in."""
        return sum(self._cycles(piece, decisions) for piece in self._touched[variable])

    def neighbours(self, variable: PrecisionVariable) -> set[PrecisionVariable]:
        """Those whose choices change in cost when this one's changes, itself included."""
        return {variable}.union(*(self._deciding[piece] for piece in self._touched[variable]))
