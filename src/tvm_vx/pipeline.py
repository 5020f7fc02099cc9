"""The one ordered list of passes. Calibration happens between its two halves."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm

from tvm_vx import relay_passes as passes
from tvm_vx.errors import InputError, choices_hint
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.plan import Plan
from tvm_vx.target import Chip, costs, find_chip

DEFAULT_OPT_LEVEL = 2
# Without these, the result would not be the kind of package that was asked for.
_REQUIRED = ("Quantize", "UnrollRNN")


def _format_passes(plan: Plan, fallback: str, chip: Chip | None) -> list[Any]:
    return [
        passes.Quantize(plan, fallback),
        passes.MoveToUint8(),
        # Before anything comes between a layer and its ReLU.
        passes.DropClips(),
        passes.LowerPerChannel(plan.per_channel, chip),
    ]


@dataclass
class Pipeline:
    chip: Chip | None
    opt_level: int = DEFAULT_OPT_LEVEL
    disabled: Sequence[str] = ()
    seconds: dict[str, float] = field(default_factory=dict)
    """The time that each pass has taken so far."""

    def __post_init__(self) -> None:
        if self.opt_level not in range(4):
            raise InputError(f"-O is {self.opt_level}. Give 0, 1, 2 or 3.")
        every = [
            *self._real_passes(True, True),
            *_format_passes(Plan(), "fp16", None),
            *self._form_passes(find_chip("imx8mp"), Choices()),
        ]
        optional = sorted({str(each.info.name) for each in every} - set(_REQUIRED))
        for name in self.disabled:
            if name not in optional:
                raise InputError(
                    f"--disabled-pass: '{name}' is not a pass that can be left out. {choices_hint(name, optional)}"
                )

    def _real_passes(self, for_npu: bool, calibrated: bool) -> list[Any]:
        return [
            passes.Simplify(),
            passes.UnrollRNN(Choices() if for_npu and self.opt_level > 1 else None),
            # Zero initial states and unused outputs fold away here.
            passes.Simplify(),
            passes.FuseActivations(),
            # Before folding, which looks for per-channel terms next to a layer.
            passes.ConvertLayout(),
            passes.FoldAffine(),
            # Both need each bias inside its layer.
            passes.RecogniseCells(),
            passes.MergeFC(),
            *([passes.ContiguousCopies()] if for_npu else []),
            # Last, because calibration has to see the weights that will be rounded.
            *([passes.Equalize()] if calibrated else []),
        ]

    def _form_passes(self, chip: Chip, choices: Choices) -> list[Any]:
        """These change no number, so tuning tries their choices on one quantized module."""
        direct = costs.prefers_direct_layers(chip)
        return [
            passes.LowerDeconv(choices, "subpixel" if self.opt_level and not direct else "native"),
            passes.LowerStrides(chip, choices, optimize=self.opt_level > 1),
            # After the strides, whose removal can shrink a kernel enough.
            passes.SplitKernels(chip),
            passes.FCToConv(choices, opt_level=1, pointwise=direct),
        ]

    def _run(self, module: tvm.IRModule, steps: Sequence[Any]) -> tvm.IRModule:
        with tvm.transform.PassContext(opt_level=self.opt_level, disabled_pass=list(self.disabled)):
            for step in steps:
                started, name = time.perf_counter(), str(step.info.name)
                module = tvm.transform.Sequential([step])(module)
                self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - started
        return module

    def prepare(self, module: tvm.IRModule, calibrated: bool = False) -> tvm.IRModule:
        """Rewrites that keep the real-valued result."""
        return self._run(module, self._real_passes(self.chip is not None, calibrated))

    def quantize(self, module: tvm.IRModule, plan: Plan, fallback: str) -> tvm.IRModule:
        """With no chip, only the formats are applied."""
        return self._run(module, _format_passes(plan, fallback, self.chip)[: None if self.chip else 1])

    def lower(self, module: tvm.IRModule, choices: Choices) -> tvm.IRModule:
        """Give each layer of a quantized module the form in which the chip runs it best."""
        return self._run(module, self._form_passes(self.chip, choices)) if self.chip else module
