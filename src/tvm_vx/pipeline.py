"""The one ordered list of passes. Calibration happens between its two halves."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from tvm_vx import relay_passes as passes
from tvm_vx.errors import InputError, choices_hint
from tvm_vx.ir import ops
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.quantization.plan import Arrangement, Plan
from tvm_vx.quantization.rounding.weights import is_integer
from tvm_vx.relay_passes.canonical.recognise_composites import is_one_call
from tvm_vx.target import Chip, cost, find_chip

DEFAULT_OPT_LEVEL = 2
# Without these, the result would not be the kind of package that was asked for.
_REQUIRED = ("Quantize", "UnrollRNN")


def _stays_whole(calibrated: bool, node: Node) -> bool:
    """Without samples, only where the source model has given it formats."""
    if node.is_a(ops.Attention):
        return calibrated
    return is_one_call(node) and (calibrated or (is_integer(node.format) and is_integer(node.args[0].format)))


def _channel_passes(plan: Arrangement) -> list[GraphPass]:
    return [passes.Balance(plan.factors), passes.GroupChannels(plan.groups)]


def _format_passes(plan: Plan, fallback: str, chip: Chip | None, optimize: bool = True) -> list[GraphPass]:
    return [
        passes.Quantize(plan, fallback),
        passes.MoveToUint8(),
        passes.MoveToFixedPoint(),
        # Before anything comes between a layer and its ReLU.
        passes.DropClips(),
        passes.LowerPerChannel(plan.per_channel, chip, optimize),
        passes.SeparateOffsets(),
    ]


@dataclass
class Pipeline:
    chip: Chip | None
    opt_level: int = DEFAULT_OPT_LEVEL
    disabled: Sequence[str] = ()
    seconds: dict[str, float] = field(default_factory=dict)
    """The time that each pass has taken so far."""
    structure: Choices = field(default_factory=Choices)
    """The choices that shape the graph which a plan names."""

    def __post_init__(self) -> None:
        if self.opt_level not in range(4):
            raise InputError(f"-O is {self.opt_level}. Give 0, 1, 2 or 3.")
        optional = self.optional_passes()
        for name in self.disabled:
            if name not in optional:
                raise InputError(
                    f"--disabled-pass: '{name}' is not a pass that can be left out. {choices_hint(name, optional)}"
                )

    def optional_passes(self) -> list[str]:
        every = [
            *self._real_passes(True, True, True, True),
            *_channel_passes(Arrangement()),
            *_format_passes(Plan(), "fp16", None),
            *self._form_passes(find_chip("imx8mp"), Choices()),
        ]
        return sorted({str(each.info.name) for each in every} - set(_REQUIRED))

    def _real_passes(self, for_npu: bool, calibrated: bool, fuse_cells: bool, latest: bool) -> list[GraphPass]:
        recognising = [passes.RecogniseComposites(), passes.RecogniseAttention(), passes.SeparateHeads()]
        return [
            passes.Simplify(),
            passes.UnrollRNN(self.structure if for_npu and self.opt_level > 1 else None, fuse_cells),
            *(recognising if latest and calibrated else []),
            # Here, so that calibration sees each part.
            passes.Decompose(stays=partial(_stays_whole, calibrated) if latest else None),
            # Zero initial states and unused outputs fold away here.
            passes.Simplify(),
            passes.FuseActivations(),
            # Before folding, which looks for per-channel terms next to a layer.
            passes.ConvertLayout(),
            passes.FoldAffine(),
            passes.FoldColours(),
            # These need each bias inside its layer.
            passes.LayOutAttention(),
            passes.RecogniseCells(),
            passes.MergeFC(),
            *([passes.ContiguousCopies()] if for_npu else []),
            # Last, because calibration has to see the weights that will be rounded.
            *([passes.Equalize()] if calibrated else []),
        ]

    def _form_passes(self, chip: Chip, choices: Choices) -> list[GraphPass]:
        """These change no number, so tuning tries their choices on one quantized graph."""
        native = cost.prefers_native_deconv(chip)
        return [
            passes.LowerDeconv(choices, "subpixel" if self.opt_level and not native else "native"),
            passes.TrimKernels(),
            passes.LowerStrides(chip, choices, optimize=self.opt_level > 1),
            passes.LowerDilation(chip),
            # After the strides, whose removal can shrink a kernel enough.
            passes.SplitKernels(chip),
            passes.FCToConv(choices, opt_level=1, pointwise=chip.pointwise_dense),
        ]

    def _run(self, graph: Graph, steps: Sequence[GraphPass]) -> Graph:
        for step in steps:
            started, name = time.perf_counter(), str(step.info.name)
            if step.info.opt_level <= self.opt_level and name not in self.disabled:
                graph = step.on_graph(graph)
            self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - started
        return graph

    def prepare(self, graph: Graph, calibrated: bool = False, fuse_cells: bool = False, latest: bool = False) -> Graph:
        """Rewrites that keep the real-valued result. Without `latest`, the graph is that of a version 1 plan."""
        return self._run(graph, self._real_passes(self.chip is not None, calibrated, fuse_cells, latest))

    def arrange(self, graph: Graph, plan: Arrangement) -> Graph:
        """Rewrites that keep the result too, and that calibration chooses."""
        return self._run(graph, _channel_passes(plan))

    def quantize(self, graph: Graph, plan: Plan, fallback: str) -> Graph:
        """With no chip, only the formats are applied."""
        return self._run(
            graph, _format_passes(plan, fallback, self.chip, self.opt_level > 1)[: None if self.chip else 1]
        )

    def lower(self, graph: Graph, choices: Choices) -> Graph:
        """Give each layer of a quantized graph the form in which the chip runs it best."""
        return self._run(graph, self._form_passes(self.chip, choices)) if self.chip else graph
