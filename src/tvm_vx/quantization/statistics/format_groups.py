"""Which tensors share a format, how much of their range matters, and which must stay out of uint8."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from tvm_vx.formats import FP16_PEAKS, FP16_SMALLEST
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import clip_limits
from tvm_vx.ir.builders.cells import CELL_ROLE
from tvm_vx.ir.graph import Graph, Node, in_order
from tvm_vx.quantization.plan import TensorPlan, names
from tvm_vx.quantization.statistics.distribution import Distribution, Reader

Range = tuple[float, float]
_EVERYTHING = (-math.inf, math.inf)
# Past these, the result is within half a uint8 step of its limit.
SATURATION: dict[type[ops.Operator], Range] = {
    ops.Sigmoid: (-6.25, 6.25),
    ops.Tanh: (-3.15, 3.15),
    ops.Erf: (-2.25, 2.25),
}
# Below these, the result is within 0.003 of zero.
_FADED: dict[type[ops.Operator], float] = {ops.Silu: -8.0, ops.Mish: -8.0, ops.Gelu: -3.1}
_CURVES = (ops.Elu, ops.Gelu, ops.HardSwish, ops.LeakyRelu, ops.Mish, ops.Silu)
_BOUNDED: dict[type[ops.Operator], Range] = {
    ops.Sigmoid: (0.0, 1.0),
    ops.HardSigmoid: (0.0, 1.0),
    ops.Softmax: (0.0, 1.0),
    ops.Tanh: (-1.0, 1.0),
    ops.GatedOutput: (-1.0, 1.0),
}
# int16 has bits to spare for data that goes past what calibration saw.
HEADROOM = 2.0
_PACKED_RATIO = 8.0
_LARGEST_END = 1e29


def _epsilon(node: Node) -> float:
    """The constant that a node adds, or the least that it lets through."""
    return float(
        node.as_(ops.Linear).offset if node.is_a(ops.Linear) else node.as_(ops.Clip).low if node.is_a(ops.Clip) else 0
    )


def _is_a_cell_state(node: Node, gating: Node) -> bool:
    return gating.is_a(ops.GatedSum) and CELL_ROLE in gating.origin.role and node in (gating, gating.args[0])


def _hull(ranges: Collection[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def finite(limits: Range) -> list[float]:
    """As a plan can hold them."""
    return [0.0 if math.isnan(end) else min(max(float(end), -_LARGEST_END), _LARGEST_END) for end in limits]


def _peak(limits: Range) -> float:
    return max(-limits[0], limits[1], 0.0)


def wanted_ranges(graph: Graph, saturating: bool, whole_ports: bool = True) -> dict[Node, Range]:
    """For each node, the range outside which its users cannot tell one value from another.

    With `whole_ports`, all of an input or output is wanted.
    """
    wanted: dict[Node, Range] = {}

    def by(user: Node) -> Range:
        if user.copies_values:
            return wanted[user]
        if isinstance(ramp := user.operator, ops.HardSigmoid) and ramp.alpha > 0:
            return -ramp.beta / ramp.alpha, (1 - ramp.beta) / ramp.alpha
        if user.is_a(ops.HardSwish):
            return -3.0, math.inf
        if saturating and user.is_a(*_FADED):
            return _FADED[type(user.operator)], math.inf
        return clip_limits(user) or (SATURATION.get(type(user.operator)) if saturating else None) or _EVERYTHING

    for node in reversed(graph.nodes):
        needs = [by(user) for user in graph.users[node]]
        is_a_port = whole_ports and (node.is_a(ops.Input) or graph.is_output(node))
        wanted[node] = _EVERYTHING if is_a_port or not needs else _hull(needs)
    return wanted


def _compared_with_themselves(graph: Graph) -> set[Node]:
    """The last layers before a comparison such as x == maxpool(x)."""

    def layers_before(x: Node) -> set[Node]:
        walked = in_order([x], stop=lambda node: node.is_a(ops.Weighted))
        return {node for node in walked if node.is_a(ops.Weighted)}

    pairs = (node.args for node in graph.nodes if node.is_a(ops.Comparison))
    return {layer for a, b in pairs if not (a.is_const or b.is_const) for layer in layers_before(a) & layers_before(b)}


@dataclass(eq=False)
class FormatGroup:
    """Tensors with one format."""

    names: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    narrow: Range = (0.0, 0.0)
    """The range in uint8."""
    full: Range = (0.0, 0.0)
    pinned: bool = False
    """It stays out of 8 bits whatever the precision."""
    exact: bool = False
    """In floating point it needs fp32: its values are whole numbers, or its smallest ones matter."""
    unbounded: bool = False
    """No range of codes holds its values."""
    offset: bool = False
    """Its values lie close together far from zero, or must not tie. int16 then has finer steps than fp16."""

    @property
    def floating(self) -> str:
        peak = _peak(self.full)
        return "fp16" if not self.exact and (peak == 0 or FP16_PEAKS[0] < peak < FP16_PEAKS[1] / 4) else "fp32"

    @property
    def widest(self) -> str:
        """The precision of a pinned group."""
        return "int16" if self.offset and not self.exact and self.floating == "fp16" else self.floating

    def plan(self, precision: str) -> TensorPlan:
        limits = self.narrow if precision == "uint8" else self.full
        return TensorPlan(precision, *(float(np.float32(end)) for end in finite(limits)))


class FormatGroups:
    def __init__(
        self,
        graph: Graph,
        distributions: Mapping[str, Distribution],
        method: str,
        carried: Mapping[Node, Node],
        exact: Collection[Node] = (),
        wide: Collection[Node] = (),
        roomy: bool = False,
    ) -> None:
        """`carried` gives the output that feeds each state input. `exact` stays in fp32, and `wide` out of 8 bits.

        `roomy` leaves headroom where few values set a range.
        """
        self.graph, self.names, self._roomy = graph, names(graph), roomy
        self._nodes = [node for node in graph.nodes if node.is_real and not node.is_const and node.format is None]
        self._by_name: dict[str, list[Node]] = defaultdict(list)
        for node in self._nodes:
            self._by_name[self.names[node]].append(node)
        self._wanted, saturated = wanted_ranges(graph, False), wanted_ranges(graph, True)
        self.own: dict[str, FormatGroup] = {}
        """Each name's ranges, before it shares them."""
        for name, nodes in self._by_name.items():
            needs = [_hull([ranges[node] for node in nodes]) for ranges in (saturated, self._wanted)]
            self.own[name] = self._single(name, distributions[name], method, *needs)
        for own in filter(None, map(self._own, _compared_with_themselves(graph))):
            own.offset = True
        heeded = wanted_ranges(graph, True, whole_ports=False)
        for node in self._nodes:
            self._pin(node, node in carried or node in carried.values())
            own = self.own[self.names[node]]
            # A port keeps its whole range, of which a clip or a sigmoid after it may heed only a few steps.
            own.pinned |= bool(np.ptp(own.narrow) > _PACKED_RATIO * np.ptp(heeded[node]))
            own.pinned, own.exact = own.pinned or node in exact or node in wide, own.exact or node in exact
        self._leaders = {name: name for name in self.own}
        self._group_copies()
        self.of = self._merged()
        for pair in carried.items():
            ends = [self.of[self.names[node]] for node in pair if self._own(node)]
            in_fp32 = any(group.floating == "fp32" for group in ends)
            for group in ends:
                group.exact, group.offset = in_fp32, False

    def _reader(self, node: Node) -> Reader:
        """The activation that alone reads a tensor, whole or in slices."""
        users = [
            x for user in self.graph.users[node] for x in (self.graph.users[user] if user.is_a(ops.Slice) else [user])
        ]
        operators = {user.operator for user in users}
        if len(operators) > 1 or not users or not users[0].is_a(*_CURVES) or self.graph.is_output(node):
            return np.asarray
        return lambda values: users[0].operator.evaluate([values])

    def _single(self, name: str, seen: Distribution, method: str, saturated: Range, wanted: Range) -> FormatGroup:
        nodes = self._by_name[name]
        if not seen.is_finite or HEADROOM * _peak((seen.low, seen.high)) > _LARGEST_END:
            return FormatGroup([name], nodes, pinned=True, exact=True, unbounded=True)
        source = nodes[0]
        while source.copies_values and not source.is_a(ops.Concat):
            source = source.args[0]
        bounds = _BOUNDED.get(type(source.operator)) or clip_limits(source) or _EVERYTHING
        limits = max(saturated[0], bounds[0]), min(saturated[1], bounds[1])
        # Cutting an input off is an error when the model runs.
        narrow = seen.range(
            "minmax" if nodes[0].is_a(ops.Input) else method, limits, self._roomy, self._reader(nodes[0])
        )
        roomy = seen.times(HEADROOM)
        low, high = np.clip(np.clip(roomy, min(bounds[0], 0), max(bounds[1], 0)), min(wanted[0], 0), max(wanted[1], 0))
        full = (float(low), float(high))
        offset = _peak((seen.low, seen.high)) > _PACKED_RATIO * (seen.high - seen.low) > 0
        return FormatGroup(
            [name],
            nodes,
            full if source.is_a(*_BOUNDED) and not source.is_a(ops.Gating) else narrow,
            full,
            offset=offset,
        )

    def at(self, node: Node) -> FormatGroup | None:
        """None for a node that gets no format from a plan."""
        return self.of.get(self.names.get(node, ""))

    def _own(self, node: Node) -> FormatGroup | None:
        return self.own.get(self.names.get(node, ""))

    def _pieces(self, node: Node) -> list[Node]:
        """The parts that a port is cut into, or is joined from."""
        pieces, pending = [], [node]
        while pending:
            each = pending.pop()
            further = self.graph.users[each] if node.is_a(ops.Input) else each.data_args
            if node.is_a(ops.Input):
                pending += [user for user in further if user.is_a(ops.Movement) and not user.is_a(ops.Concat)]
            elif each.is_a(ops.Movement):
                pending += further
            pieces.append(each)
        return pieces

    def _is_divisor(self, node: Node) -> bool:
        return any(user.is_a(ops.Divide) and user.args[1] is node for user in self.graph.users[node])

    def _pin(self, node: Node, carried: bool) -> None:
        own = self.own[self.names[node]]
        if node.is_a(ops.Input) or self.graph.is_output(node):
            peaks = [
                peak for piece in self._pieces(node) if (group := self._own(piece)) and (peak := _peak(group.narrow))
            ]
            own.pinned |= carried or (bool(peaks) and max(peaks) > _PACKED_RATIO * min(peaks))
        stepped = [user for user in self.graph.users[node] if user.operator.stepped]
        own.exact |= (node.is_a(ops.Cast) and node.args[0].dtype != "bool") or any(
            not user.is_a(ops.ArgExtreme) for user in stepped
        )
        # A variance plus its epsilon would vanish in fp16 on a silent input, and a divisor in uint8.
        own.exact |= any(
            user.is_a(ops.Log, ops.Rsqrt) or (user.is_a(ops.Sqrt) and self._is_divisor(user))
            for user in self.graph.users[node]
        )
        own.exact |= node.is_a(ops.Sqrt) and self._is_divisor(node) and 0 < _epsilon(node.args[0]) < FP16_SMALLEST**2
        own.pinned |= self._is_divisor(node) or own.exact or bool(stepped) or CELL_ROLE in node.origin.role
        # A gating call takes all its sums in one type, and the shader truncates a cell state that it writes in fp16.
        own.pinned |= node.is_a(ops.GatedSum) or any(user.is_a(ops.Gating) for user in self.graph.users[node])
        own.exact |= any(_is_a_cell_state(node, user) for user in (node, *self.graph.users[node]))
        # Squaring doubles the range in bits, and the shader flushes fp16's smallest numbers to zero.
        own.exact |= node.is_a(ops.Square) or any(user.is_a(ops.Sqrt) for user in self.graph.users[node])

    def _leader(self, name: str) -> str:
        while self._leaders[name] != name:
            name = self._leaders[name]
        return name

    def _join(self, a: Node, b: Node) -> None:
        if self._own(a) and self._own(b):
            self._leaders[self._leader(self.names[a])] = self._leader(self.names[b])

    def _group_copies(self) -> None:
        for node in self._nodes:
            limits = clip_limits(node)
            saturates_alike = (
                limits and limits[0] <= self._wanted[node.args[0]][0] and self._wanted[node.args[0]][1] <= limits[1]
            )
            if saturates_alike or (node.copies_values and not node.is_a(ops.Concat)):
                self._join(node.args[0], node)
        groups = self._merged()
        for node in self._nodes:
            for part in {self.names.get(arg): arg for arg in node.args if node.is_a(ops.Concat)}.values():
                if not self._own(part):
                    continue
                whole, piece = groups[self.names[node]], groups[self.names[part]]
                members = set(piece.nodes)
                private = all(
                    user in members or user is node for each in piece.nodes for user in self.graph.users[each]
                )
                private = private and not any(map(self.graph.is_output, piece.nodes))
                alike = not whole.pinned and 2 * _peak(piece.narrow) >= _peak(whole.narrow)
                if (private or alike) and (whole.pinned or not piece.pinned):
                    self._join(part, node)

    def _merged(self) -> dict[str, FormatGroup]:
        members: dict[str, list[FormatGroup]] = defaultdict(list)
        for name, group in self.own.items():
            members[self._leader(name)].append(group)
        merged: dict[str, FormatGroup] = {}
        for groups in members.values():
            group = FormatGroup(
                [name for each in groups for name in each.names],
                [node for each in groups for node in each.nodes],
                _hull([each.narrow for each in groups]),
                _hull([each.full for each in groups]),
                pinned=any(each.pinned for each in groups),
                exact=any(each.exact for each in groups),
                offset=all(each.offset for each in groups),
            )
            merged |= dict.fromkeys(group.names, group)
        return merged
