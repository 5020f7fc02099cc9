"""A model as passes see it: immutable nodes, with each quantize/dequantize pair as a format."""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from tvm_vx.formats import Array, Format, Shape
from tvm_vx.ir import ops


@dataclass(frozen=True)
class Origin:
    """Where a node came from, which is how reports and quantization files name it."""

    source: str = ""
    op_type: str = ""
    role: str = ""
    """The node's part in a layer that became several nodes."""
    step: int | None = None
    """The position in the order of execution, inside an unrolled layer."""


Kind = TypeVar("Kind", bound=ops.Operator)


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Node:
    operator: ops.Operator
    args: tuple["Node", ...]
    shape: Shape
    dtype: str
    origin: Origin = Origin()
    format: Format | None = None
    """The result is rounded to this. Values stay real numbers; only `Quantize` gives codes."""
    data: Array | None = field(default=None)

    def is_a(self, *kinds: type[ops.Operator]) -> bool:
        return isinstance(self.operator, kinds)

    def as_(self, kind: type[Kind]) -> Kind:
        """The operator, for a caller that knows its kind."""
        assert isinstance(self.operator, kind), f"{self} is no {kind.__name__}"
        return self.operator

    @property
    def op(self) -> str:
        return self.operator.op

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)} of '{self.origin.source}'"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_const(self) -> bool:
        return self.data is not None

    @property
    def is_real(self) -> bool:
        return self.dtype == "float32"

    @property
    def is_time_slice(self) -> bool:
        """Whether this is one step's part of a tensor that holds all steps."""
        return self.is_a(ops.Slice) and self.origin.step is not None and self.args[0].origin.step is None

    @property
    def name(self) -> str:
        """Of an input, a called region or an opaque Relax operator. Any other node gives its operator's."""
        named = self.operator
        return named.name if isinstance(named, ops.Input | ops.RegionCall | ops.Opaque) else named.op

    @property
    def results(self) -> Sequence[ops.Result]:
        return self.as_(ops.Several).results

    @property
    def copies_values(self) -> bool:
        return self.operator.copies_values

    @property
    def data_args(self) -> tuple["Node", ...]:
        """The operands whose values a movement operator copies."""
        return self.args[:1] if self.is_a(ops.Take) else self.args

    @property
    def products(self) -> int:
        return self.operator.products([arg.shape for arg in self.args], self.shape)

    @property
    def value(self) -> Array:
        assert self.data is not None
        return self.data

    def with_args(self, *args: "Node") -> "Node":
        """The same operation on other operands of the same shapes."""
        if args == self.args:
            return self
        return Node(self.operator, args, self.shape, self.dtype, self.origin, self.format, self.data)

    def with_format(self, number_format: Format | None) -> "Node":
        if number_format == self.format:
            return self
        rounded = number_format.round(self.value) if number_format and self.is_const else self.data
        return Node(self.operator, self.args, self.shape, self.dtype, self.origin, number_format, rounded)


_DIGESTS: WeakKeyDictionary[Node, bytes] = WeakKeyDictionary()


def weights_key(layer: Node) -> tuple[Any, ...]:
    """Equal for layers that can share what is made from their operands after the first.

    The steps of an unrolled layer can each have a copy of the same constants, so there the content counts.
    """
    if layer.origin.step is None or not layer.is_a(ops.Weighted):
        return layer.args[1:]
    for each in layer.args[1:]:
        if each not in _DIGESTS:
            _DIGESTS[each] = hashlib.sha256(np.ascontiguousarray(each.value).data).digest()
    return tuple((each.shape, each.format, _DIGESTS[each]) for each in layer.args[1:])


def tuple_node(operator: ops.Several, args: Sequence[Node], origin: Origin) -> Node:
    return Node(operator, tuple(args), (), "tuple", origin)


def items(node: Node) -> list[Node]:
    """Each result of a node."""
    if node.dtype != "tuple":
        return [node]
    return [Node(ops.Item(at), (node,), *result, node.origin) for at, result in enumerate(node.results)]


def in_order(outputs: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Operands before their users. It does not recurse, since unrolled graphs are thousands deep."""
    done: dict[Node, None] = {}
    entered: list[Node] = []
    pending = [iter(outputs)]
    while pending:
        for node in pending[-1]:
            if node in done:
                continue
            if stop is not None and stop(node):
                done[node] = None
                continue
            entered.append(node)
            pending.append(iter(node.args))
            break
        else:
            pending.pop()
            if entered:
                done[entered.pop()] = None
    return list(done)


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return in_order((*self.inputs, *self.outputs))

    @functools.cached_property
    def users(self) -> Mapping[Node, list[Node]]:
        found: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for arg in dict.fromkeys(node.args):
                found[arg].append(node)
        return found

    @functools.cached_property
    def _output_set(self) -> frozenset[Node]:
        return frozenset(self.outputs)

    @functools.cached_property
    def position(self) -> Callable[[Node], int]:
        return {node: at for at, node in enumerate(self.nodes)}.__getitem__

    def is_output(self, node: Node) -> bool:
        return node in self._output_set

    def used_once(self, node: Node) -> bool:
        return len(self.users[node]) + self.is_output(node) == 1

    def carried(self, feeds: Mapping[str, int]) -> dict[Node, Node]:
        """Each state input with the output that feeds it. `feeds` gives that output's position by the input's name."""
        return {node: self.outputs[feeds[node.name]] for node in self.inputs if node.name in feeds}

    def onwards(self, starts: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
        """`starts`, and what is computed from them through nodes that pass."""
        reached = set(starts)
        for node in self.nodes if reached else ():
            if not reached.isdisjoint(node.args) and passes(node):
                reached.add(node)
        return reached

    def rewrite(self, rule: "Rule") -> "Graph":
        """Rebuild from the inputs on. `rule` gets each node on its new operands, and the node as it was."""
        new: dict[Node, Node] = {}
        for old in self.nodes:
            node = old.with_args(*map(new.get, old.args, old.args)) if new else old
            result = rule(node, old) or node
            if result is not old:
                assert result.shape == old.shape or old.is_a(ops.Input), f"{old} became {result}"
                new[old] = result
        outputs = tuple(new.get(node, node) for node in self.outputs)
        return self if outputs == self.outputs else Graph(self.inputs, outputs)

    def until_stable(self, step: Callable[["Graph"], "Graph"]) -> "Graph":
        graph = self
        while (changed := step(graph)) is not graph:
            graph = changed
        return graph


Rule = Callable[[Node, Node], Node | None]


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> tuple[Node, ...]:
    """A copy of what computes `outputs`, cut off at the replaced nodes."""
    new = dict(replacements)
    for node in in_order(outputs, stop=replacements.__contains__):
        if node not in new:
            new[node] = node.with_args(*(new[arg] for arg in node.args))
    return tuple(new[node] for node in outputs)


def redirect(graph: Graph, replacements: Mapping[Node, Node]) -> Graph:
    """`graph` with each user of a replaced node using its replacement, which may itself use replaced nodes."""
    if not replacements:
        return graph
    new: dict[Node, Node] = {}
    pending = list(graph.outputs)
    while pending:
        node = pending[-1]
        needed = [replacements[node]] if node in replacements else node.args
        if missing := [each for each in needed if each not in new]:
            pending.extend(missing)
        elif pending.pop() not in new:
            made = [new[each] for each in needed]
            new[node] = made[0] if node in replacements else node.with_args(*made)
    return Graph(graph.inputs, tuple(new[node] for node in graph.outputs))
