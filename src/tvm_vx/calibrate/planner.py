"""From calibration samples to a quantization plan."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tvm_vx.calibrate.interpreter import Interpreter, Kernels
from tvm_vx.calibrate.search import WIDE, Decisions, Space, cheapest, cycles_of
from tvm_vx.calibrate.sensitivity import Change, Errors, Judge
from tvm_vx.calibrate.statistics import observe
from tvm_vx.calibrate.ties import SATURATION, Ties
from tvm_vx.formats import decibels
from tvm_vx.ir import ops
from tvm_vx.ir.builder import Builder
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.plan import FULL_LEVELS, Plan
from tvm_vx.relay_passes.lower_per_channel import lower_per_channel
from tvm_vx.relay_passes.quantize import quantize
from tvm_vx.runtime.ports import Port
from tvm_vx.runtime.samples import Sample
from tvm_vx.target import Chip

# Accuracy is only given away if the target holds on every run of this many samples, and on a classifier's logits.
_BLOCK = 8
_NAMED_LAYERS = 5
# Errors add up in carried state. A stream may fall this far below the target.
_DRIFT_DB = 6.0
# Bounds each bisection on a very large graph, where trying one plan takes seconds.
_NODES_TRIED = 40_000
# A sigmoid with more results than this is a mask, whose many values show noise by themselves.
_CLASSES = 32


@dataclass(frozen=True)
class Goal:
    precision: str = "auto"
    min_sqnr: float = 30.0
    method: str = "auto"
    narrow_weights: bool = True
    requantize: bool = True
    rounds: int = 7
    """How many plans each bisection may try."""
    widening_weight: float = 1.0
    """Scales the estimated cost of int16 and fp16, which only the cycle model knows well."""


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    sqnr_db: float
    """Of the worst output, on the samples set aside, or on all if there are too few to set any aside."""
    method: str
    shortfall: str | None = None


def _with_logits(graph: Graph) -> Graph:
    """A confident classifier hides any noise behind its softmax or sigmoid, so what goes into that is watched too."""
    logits: list[Node] = []
    for node in graph.outputs:
        while node.is_a(ops.Convert, ops.Quantize, ops.Reshape, ops.Transpose):
            node = node.args[0]
        if node.is_a(ops.Softmax):
            logits.append(node.args[0])
        elif node.is_a(ops.Sigmoid) and node.size <= _CLASSES:
            logits.append(Builder(node.origin).role("logits").clip(node.args[0], *SATURATION[ops.Sigmoid]))
    return Graph(graph.inputs, (*graph.outputs, *logits))


class Planner:
    """Observes the samples once, and can then plan for several goals."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        feeds: Mapping[str, int],
        samples: Iterable[Sample],
        chip: Chip,
    ) -> None:
        self._graph, self._chip, self.kernels = graph, chip, Kernels()
        self._judged, self._real_outputs = _with_logits(graph), len(outputs)
        reference = Interpreter(self._judged, self.kernels)
        ports = [*outputs, *(Port("logits", node.shape, node.dtype) for node in self._judged.outputs[len(outputs) :])]
        self._observed = observe(reference, samples, inputs, feeds)
        self._carried = {node: graph.outputs[feeds[node.name]] for node in graph.inputs if node.name in feeds}
        self._spaces: dict[tuple[str, str, bool], tuple[Space, str, Errors]] = {}
        carried = {port.name: feeds[port.name] for port in inputs if port.name in feeds and not port.internal}
        self._judge = Judge(reference, self.kernels, ports, self._observed.fitted, self._observed.set_aside, carried)

    @property
    def samples(self) -> list[Sample]:
        return self._judge.samples

    def _errors(self, plan: Plan) -> Errors:
        return self._judge.errors(lower_per_channel(quantize(self._judged, plan), plan.per_channel, self._chip))

    def _sqnr(self, errors: Errors, strict: bool = False) -> float:
        """The figure that has to reach the target."""
        squared = errors.squared if strict else errors.squared[:, : self._real_outputs]
        count, aside = len(squared), self._judge.set_aside
        parts = [slice(aside or count), slice(None)]
        parts += [slice(first, first + _BLOCK) for first in range(0, count - _BLOCK + 1, _BLOCK)] if strict else []
        alone = decibels(1, max(self._judge.noise(squared, part) for part in parts))
        return min(alone, decibels(1, errors.streamed) + _DRIFT_DB)

    def _on_set_aside(self, errors: Errors) -> float:
        aside = slice(self._judge.set_aside or None)
        return decibels(1, self._judge.noise(errors.squared[:, : self._real_outputs], aside))

    def sqnr_db(self, plan: Plan) -> float:
        return self._on_set_aside(self._errors(plan))

    def _space(self, goal: Goal) -> tuple[Space, str, Errors]:
        """The space with the ranges that suit uint8 best, their method, and the errors in uint8."""
        found, writes_fp16 = [], "float16" in self._chip.convolutions["uint8"]
        chip = self._chip if goal.precision == "auto" and writes_fp16 else None
        for method in ("minmax", "mse") if goal.method == "auto" else (goal.method,):
            ties = Ties(self._graph, self._observed.distributions, method, self._carried, chip)
            space = Space(ties, self._observed, self._chip, goal.requantize and goal.precision == "auto")
            found.append((space, method, self._errors(space.plan(space.uniform(FULL_LEVELS)))))
        # Cutting ranges has to earn its risk on data that calibration has not seen.
        return max(found, key=lambda each: self._sqnr(each[2]) - (0.5 if each[1] == "mse" else 0))

    def _search(self, space: Space, goal: Goal, errors: Errors) -> Decisions | None:
        plain, exact = space.uniform(FULL_LEVELS), space.uniform(WIDE)
        enough = self._sqnr(errors) >= goal.min_sqnr
        narrowing = goal.narrow_weights and space.can_narrow()
        if enough and not narrowing and plain != exact:
            return plain
        space.measure(self._judge, goal.widening_weight)

        def search(strict: bool) -> Decisions | None:
            def passes(decisions: Decisions) -> bool:
                return self._sqnr(self._errors(space.plan(decisions)), strict) >= goal.min_sqnr

            return cheapest(
                space.units, strict, passes, min(goal.rounds, max(_NODES_TRIED // len(self._graph.nodes), 2))
            )

        requantizing = any(choice == WIDE for choice in plain.values())
        best = plain if enough and not requantizing else search(strict=requantizing)
        if best is None or not narrowing:
            return best
        most_saved = -sum(min(0, *(cycles for _, cycles in unit.options.values())) for unit in space.units)
        if most_saved < 0.05 * cycles_of(best):
            return best
        return min(best, search(strict=True) or best, key=cycles_of)

    def _noisiest(self, plan: Plan) -> list[str]:
        """The source nodes whose formats in `plan` do the most harm."""
        ties = Ties(self._graph, self._observed.distributions, "minmax", self._carried)
        planned = {tie: stored for name, tie in ties.of.items() if (stored := plan.tensors[name].format)}
        noises = self._judge.sensitivities(
            [Change(dict.fromkeys(tie.nodes, stored)) for tie, stored in planned.items()]
        )
        worst = sorted(zip(noises, planned), key=lambda pair: -pair[0])
        return list(dict.fromkeys(tie.nodes[0].origin.source for _, tie in worst))[:_NAMED_LAYERS]

    def plan(self, goal: Goal) -> Outcome:
        if (key := (goal.method, goal.precision, goal.requantize)) not in self._spaces:
            self._spaces[key] = self._space(goal)
        space, method, errors = self._spaces[key]
        if goal.precision == "auto":
            plan = space.plan(self._search(space, goal, errors) or space.uniform(WIDE))
        else:
            plan = space.plan(
                space.uniform(FULL_LEVELS if goal.precision == "uint8" else WIDE),
                goal.precision.replace("uint8", "") or None,
            )
        errors = self._errors(plan)
        shortfall = None
        if self._sqnr(errors) < goal.min_sqnr and math.isfinite(goal.min_sqnr):
            nodes = ", ".join(f"'{name}'" for name in self._noisiest(plan))
            remedy = (
                "Lower --min-sqnr, or calibrate on more samples" if goal.precision == "auto" else "Try --precision auto"
            )
            reached = f"{self._sqnr(replace(errors, streamed=0.0)):.1f} dB"
            reached += f", and {decibels(1, errors.streamed):.1f} dB as a stream" if errors.streamed else ""
            shortfall = (
                f"The target of {goal.min_sqnr:g} dB is not reached: the calibration samples give "
                f"{reached}. The most noise comes from the layers "
                f"{nodes or 'that the model quantized'}. {remedy}."
            )
        return Outcome(plan, self._on_set_aside(errors), method, shortfall)
