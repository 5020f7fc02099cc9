"""The one ordered list of passes. `stages.py` runs its four parts."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from tvm_vx import relay_passes as passes
from tvm_vx.codegen.cost import Branches
from tvm_vx.errors import InputError, choices_hint
from tvm_vx.ir import ops
from tvm_vx.ir.choices import Choices, Decision, Price
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.pricing import FormPrices
from tvm_vx.quantization.nominal import nominal_plan
from tvm_vx.quantization.plan import Arrangement, Plan, Structure
from tvm_vx.quantization.rounding.weights import is_integer
from tvm_vx.relay_passes.canonical.recognise_composites import is_one_call
from tvm_vx.target import Chip, find_chip
from tvm_vx.target.cost import rules
from tvm_vx.target.delegates import Delegate

Made = TypeVar("Made")
DEFAULT_OPT_LEVEL = 2
_SLOW_NODES = 3_000
# Without these, the result would not be the kind of package that was asked for.
_REQUIRED = ("PartByScale", "Quantize", "UnrollRNN")


def _stays_whole(calibrated: bool, node: Node) -> bool:
    """Without samples, only where the source model has given it formats."""
    if node.is_a(ops.Attention):
        return calibrated
    return is_one_call(node) and (calibrated or (is_integer(node.format) and is_integer(node.args[0].format)))


def _channel_passes(plan: Arrangement) -> list[GraphPass]:
    return [
        passes.Balance(plan.factors),
        passes.GroupChannels(plan.groups, plan.whole_layers),
        passes.PartByScale(plan.orders, plan.runs),
    ]


def _format_passes(plan: Plan, fallback: str, chip: Chip | None, optimize: bool = True) -> list[GraphPass]:
    if chip and chip.delegate:
        return [
            passes.Quantize(plan.without_16_bits(), "fp32"),
            passes.MoveToUint8(),
            passes.DropClips(),
            passes.FitBuiltins(),
        ]
    return [
        passes.Quantize(plan, fallback),
        passes.MoveToUint8(),
        passes.MoveToFixedPoint(),
        # Before anything comes between a layer and its ReLU.
        passes.DropClips(),
        passes.LowerPerChannel(plan.per_channel, chip, optimize),
        passes.SeparateOffsets(),
    ]


def _folding_passes(choices: Choices) -> list[GraphPass]:
    return [
        passes.FoldFocus(choices),
        passes.FoldShuffles(choices),
        passes.FoldGates(choices),
        passes.MovePointwise(choices),
        passes.FoldDepthwise(choices),
        passes.FoldSums(choices),
        passes.MergeConvolutions(choices),
    ]


def _real_passes(structure: Structure, calibrated: bool, for_npu: bool, choices: Choices | None) -> list[GraphPass]:
    if structure.is_a_decoder:
        # Nothing is folded into a weight, so that a tied one stays the embedding's.
        plain = [passes.Simplify(), passes.Decompose(), passes.Simplify()]
        return [
            *plain,
            passes.LeaveCachesInPlace(),
            passes.SumByProducts(),
            passes.MergeFC(by_row=True),
            passes.ContiguousCopies(),
        ]
    recognising = [passes.RecogniseComposites(), passes.RecogniseAttention(), passes.SeparateHeads()]
    is_current = structure.import_version > 1
    return [
        *([passes.LowerWindows()] if is_current else []),
        *([passes.SpreadChannelScales()] if is_current and calibrated and for_npu else []),
        passes.Simplify(),
        passes.UnrollRNN(choices, structure.fuses_cells, structure.parts_directions_once),
        *(recognising if structure.keeps_composites and calibrated else []),
        # Here, so that calibration sees each part.
        passes.Decompose(stays=partial(_stays_whole, calibrated) if structure.keeps_composites else None),
        # Zero initial states and unused outputs fold away here.
        passes.Simplify(),
        passes.FuseActivations(),
        *([passes.RecogniseTables(choices)] if choices else []),
        # Before folding, which looks for per-channel terms next to a layer.
        passes.ConvertLayout(),
        passes.FoldAffine(),
        passes.FoldColours(),
        # These need each bias inside its layer.
        passes.LayOutAttention(),
        passes.RecogniseCells(),
        passes.MergeFC(),
        # They pay on the NN engine, which only a calibrated layer reaches.
        *(_folding_passes(choices) if choices and calibrated else []),
        *([passes.ContiguousCopies()] if for_npu else []),
        # Last, because calibration has to see the weights that will be rounded.
        *([passes.Equalize()] if calibrated else []),
    ]


def optional_passes() -> list[str]:
    every = [
        *_real_passes(Structure(keeps_composites=True), calibrated=True, for_npu=True, choices=Choices()),
        passes.LeaveCachesInPlace(),
        passes.SumByProducts(),
        *_channel_passes(Arrangement()),
        *_format_passes(Plan(), "fp16", chip=None),
        *_form_passes(find_chip("imx8mp"), Choices(), DEFAULT_OPT_LEVEL),
    ]
    return sorted({str(each.info.name) for each in every} - set(_REQUIRED))


def _delegates_layer_passes(chip: Chip, delegate: Delegate, choices: Choices) -> list[GraphPass]:
    """A file has no partial sums for a split kernel, and its writer makes a dense layer a convolution."""
    first = [passes.LowerDeconv(choices, None), passes.TrimKernels(), passes.UngroupConvolutions(delegate)]
    if delegate.limits:
        return [*first, passes.ConvolveForTeflon(delegate.limits), passes.LimitConvolutions(delegate.limits)]
    return [*first, passes.LowerStrides(chip, choices), passes.LowerDilation(chip)]


def _layer_passes(chip: Chip, choices: Choices, opt_level: int) -> list[GraphPass]:
    if chip.delegate:
        return _delegates_layer_passes(chip, chip.delegate, choices)
    native = rules.prefers_native_deconv(chip)
    return [
        passes.LowerDeconv(choices, "subpixel" if opt_level and not native else "native"),
        passes.TrimKernels(),
        passes.LowerStrides(chip, choices),
        passes.LowerDilation(chip),
        # After the strides, whose removal can shrink a kernel enough.
        passes.SplitKernels(chip),
        passes.FCToConv(choices, opt_level=1, pointwise=chip.pointwise_dense),
    ]


def _form_passes(chip: Chip, choices: Choices, opt_level: int) -> list[GraphPass]:
    """These change no number, so tuning tries their choices on one quantized graph."""
    if chip.delegate and chip.delegate.limits:
        # Teflon keeps nothing in SRAM, and has no shader for the forms to weigh against.
        return [
            passes.ConvolveElementwise(Choices(usual={"clamp": "convolution"})),
            *_layer_passes(chip, choices, opt_level),
        ]
    return [
        # A file's inputs keep the source's formats.
        *([] if chip.delegate else [passes.KeepCodes(), passes.RankOnTheNpu(), passes.GatherInRange()]),
        passes.ConvolveElementwise(choices),
        passes.WriteInPlace(choices),
        passes.TileChannels(chip, choices),
        *_layer_passes(chip, choices, opt_level),
    ]


def run_pass(step: GraphPass, graph: Graph) -> Graph:
    return step.on_graph(graph)


@dataclass(frozen=True)
class Pipeline:
    chip: Chip | None
    opt_level: int = DEFAULT_OPT_LEVEL
    disabled: Sequence[str] = ()
    run_pass: Callable[[GraphPass, Graph], Graph] = run_pass
    """Whoever times or watches the passes puts a function of their own here."""
    _latest: dict[str, tuple[Graph, object, Any]] = field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        if self.opt_level not in range(4):
            raise InputError(f"-O is {self.opt_level}. Give 0, 1, 2 or 3.")
        optional = optional_passes()
        for name in self.disabled:
            if name not in optional:
                raise InputError(
                    f"--disabled-pass: '{name}' is not a pass that can be left out. {choices_hint(name, optional)}"
                )

    def _run(
        self, graph: Graph, steps: Sequence[GraphPass], run: Callable[[GraphPass, Graph], Graph] | None = None
    ) -> Graph:
        for step in steps:
            if step.info.opt_level <= self.opt_level and str(step.info.name) not in self.disabled:
                graph = (run or self.run_pass)(step, graph)
        return graph

    def _with_layer_forms(self, piece: Graph, price: Price | None) -> Graph:
        assert self.chip is not None
        steps = [passes.Simplify(), *_layer_passes(self.chip, Choices(price=price), self.opt_level)]
        return self._run(piece, steps, run_pass)

    def _in_uint8(self, piece: Graph) -> Graph:
        assert self.chip is not None
        quantized = self._run(piece, _format_passes(nominal_plan(piece), "fp16", self.chip), run_pass)
        in_place = self._run(quantized, [passes.WriteInPlace(Choices(price=self._form_prices))], run_pass)
        return self._with_layer_forms(in_place, self._form_prices)

    def _prices(self, finish: Callable[[Graph], Graph], branches: Branches) -> Price | None:
        return FormPrices(self.chip, finish, branches) if self.chip and self.opt_level > 1 else None

    @cached_property
    def _form_prices(self) -> Price | None:
        return self._prices(partial(self._with_layer_forms, price=None), Branches())

    @cached_property
    def fold_prices(self) -> Price | None:
        """For layers that have no formats yet, in uint8."""
        return self._prices(self._in_uint8, Branches(before=True, after=True))

    def prepare(self, graph: Graph, structure: Structure, calibrated: bool, choices: Choices) -> Graph:
        """Rewrites that keep the real-valued result."""
        for_npu = self.chip is not None
        may_choose = for_npu and self.opt_level > 1
        return self._run(graph, _real_passes(structure, calibrated, for_npu, choices if may_choose else None))

    def arrange(self, graph: Graph, plan: Arrangement) -> Graph:
        """Rewrites that keep the result too, and that calibration chooses."""
        return self._run(graph, _channel_passes(plan))

    def _remembered(self, kind: str, graph: Graph, settings: object, make: Callable[[], Made]) -> Made:
        """Calibration's last trial is what is then compiled, and on a large graph each takes seconds."""
        if (latest := self._latest.pop(kind, None)) and latest[0] is graph and latest[1] == settings:
            made: Made = latest[2]
        else:
            made = make()
        if len(graph.nodes) > _SLOW_NODES:
            self._latest[kind] = graph, settings, made
        return made

    def quantize(self, graph: Graph, plan: Plan, fallback: str) -> Graph:
        """With no chip, only the formats are applied."""
        steps = _format_passes(plan, fallback, self.chip, optimize=self.opt_level > 1)
        run = partial(self._run, graph, steps if self.chip else steps[:1])
        return self._remembered("quantize", graph, (plan, fallback), run)

    def lower(self, graph: Graph, fixed: Mapping[Decision, str], by_cost: bool = True) -> tuple[Graph, Choices]:
        """Give each layer of a quantized graph the form in which the chip runs it best. The choices were open."""

        def run() -> tuple[Graph, Choices]:
            choices = Choices(fixed, price=self._form_prices if by_cost else None)
            return self._run(graph, _form_passes(self.chip, choices, self.opt_level) if self.chip else []), choices

        formed, choices = self._remembered("lower", graph, (fixed, by_cost), run)
        return formed, Choices(fixed, offers=dict(choices.offers))

    def finished(self, graph: Graph, plan: Plan, fallback: str, fixed: Mapping[Decision, str] | None = None) -> Graph:
        """A graph of real numbers after every remaining pass."""
        return self.lower(self.quantize(graph, plan, fallback), fixed or {})[0]

    def unwatched(self) -> "Pipeline":
        return replace(self, run_pass=run_pass)


class PassTimer:
    """For a pipeline's `run_pass`."""

    def __init__(self, seconds: dict[str, float]) -> None:
        self._seconds = seconds

    def __call__(self, step: GraphPass, graph: Graph) -> Graph:
        started, name = time.perf_counter(), str(step.info.name)
        result = step.on_graph(graph)
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - started
        return result
