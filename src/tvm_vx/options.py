"""The options of `compile` and `tune`, which the command line shares."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from tvm_vx.errors import InputError, choices_hint
from tvm_vx.files import PathLike
from tvm_vx.package.sound import WINDOWS
from tvm_vx.runtime.inputs.samples import Data

PRECISIONS = ("auto", "uint8", "int16", "fp16", "fp32")
TASKS = ("auto", "values", "classify", "detect", "segment", "pose", "mask", "text", "tokens", "sound")
CALIBRATION_METHODS = ("auto", "minmax", "percentile", "mse")

Shapes = Mapping[str, Sequence[int]]


class Unstated(float):
    """A default, where it matters whether the user gave the same number."""


def check_choice(flag: str, value: str, known: Sequence[str]) -> None:
    if value not in known:
        raise InputError(f"{flag} '{value}' is unknown. {choices_hint(str(value), known)}")


@dataclass(frozen=True)
class Options:
    input_shapes: Shapes | Sequence[Shapes] | None = None
    """Several make a package that takes each."""
    freeze: Mapping[str, Any] | None = None
    state: Mapping[str, str] | None = None
    """For each output that is an input's next value, that input's name."""
    model_format: str | None = None
    calibration: Data | None = None
    calibration_method: str = "auto"
    precision: str = "auto"
    min_sqnr: float = Unstated(30.0)
    keep_numbers: bool = False
    """Never give a quantized model's weights new codes."""
    quantization: PathLike | None = None
    """A saved plan, used instead of calibrating."""
    opt_level: int = 2
    disabled_pass: Sequence[str] = ()
    cross_compiler: str | None = None
    cross_compiler_options: str = ""
    sysroot: PathLike | None = None
    cut_before: Sequence[str] = ()
    cut_after: Sequence[str] = ()
    """Tensors that become the inputs, and the outputs."""
    signature: str | None = None
    """Which signature of a TFLite file that has several."""
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    """The model's input is (pixel - mean) / std, with pixels from 0 to 255."""
    channel_order: str | None = None
    fit: str | None = None
    pad_value: int | None = None
    camera: str | None = None
    """The package takes this kind of frame in place of the model's image input."""
    camera_size: Sequence[int] | None = None
    """The frames' own width and height. Fitting them to the model is then part of the package."""
    detections: str = "auto"
    """The kind of detector, whose precision is then chosen by what it finds. "auto" needs photos to calibrate on."""
    task: str = "auto"
    """What the model is for. Its precision is then chosen by that task's score, unless `min_sqnr` is given."""
    names: PathLike | Sequence[str] | None = None
    """Of the classes, or a file with one to a line."""
    anchors: PathLike | Sequence[float] | None = None
    """Of a raw YOLOv5 or SSD head, or an .npy file of them."""
    sample_rate: int | None = None
    """The model's. Sound files then serve wherever data goes in."""
    stft: Sequence[Any] | None = None
    """A frame's size, its hop, and perhaps its window. The host then makes the model's input from samples."""

    @property
    def each_shape(self) -> list[Options]:
        given = [self.input_shapes] if isinstance(self.input_shapes, Mapping) else self.input_shapes or [{}]
        distinct = {repr(sorted((name, [*shape]) for name, shape in each.items())): each for each in given}
        return [replace(self, input_shapes=each or None) for each in distinct.values()]

    @property
    def sound(self) -> dict[str, Any]:
        """Those of its settings for sound that were given."""
        given = {"sample_rate": self.sample_rate, "stft": self.stft and (*self.stft, WINDOWS[0])[:3]}
        return {name: value for name, value in given.items() if value is not None}

    def _check_sound(self) -> None:
        if self.sample_rate is not None and self.sample_rate not in range(1_000, 384_001):
            raise InputError(f"--sample-rate is {self.sample_rate}. Give hertz from 1000 to 384000, such as 16000.")
        if self.stft is None:
            return
        if self.sample_rate is None and self.quantization is None:
            raise InputError("--stft needs the model's --sample-rate. Give it, such as 16000.")
        if (
            len(self.stft) not in (2, 3)
            or self.stft[0] not in range(4, 16_385)
            or self.stft[1] not in range(1, self.stft[0] + 1)
        ):
            raise InputError(
                "--stft takes a size from 4 to 16384, a hop no larger, and perhaps a window, as in 512,256,hann."
            )
        check_choice("--stft's window", self.sound["stft"][2], WINDOWS)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """Those of its settings for photos that were given."""
        names = ("mean", "std", "channel_order", "fit", "pad_value", "camera", "camera_size")
        given = {name: getattr(self, name) for name in names}
        return {name: value for name, value in given.items() if value is not None}

    def __post_init__(self) -> None:
        for flag, value, known in (
            ("--precision", self.precision, PRECISIONS),
            ("--task", self.task, TASKS),
            ("--calibration-method", self.calibration_method, CALIBRATION_METHODS),
        ):
            check_choice(flag, value, known)
        self._check_sound()
        if not math.isfinite(self.min_sqnr):
            raise InputError(f"--min-sqnr is {self.min_sqnr}. Give a number of decibels, such as 30.")
        if self.quantization is not None and (self.calibration is not None or self.precision != "auto"):
            raise InputError("--quantization sets every precision and range. Leave out --calibration and --precision.")


class OptionKeywords(TypedDict, total=False):
    """The fields of `Options` as keywords, for editors and type checkers. A test keeps the two alike."""

    input_shapes: Shapes | Sequence[Shapes] | None
    freeze: Mapping[str, Any] | None
    state: Mapping[str, str] | None
    model_format: str | None
    calibration: Data | None
    calibration_method: str
    precision: str
    min_sqnr: float
    keep_numbers: bool
    quantization: PathLike | None
    opt_level: int
    disabled_pass: Sequence[str]
    cross_compiler: str | None
    cross_compiler_options: str
    sysroot: PathLike | None
    cut_before: Sequence[str]
    cut_after: Sequence[str]
    signature: str | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    channel_order: str | None
    fit: str | None
    pad_value: int | None
    camera: str | None
    camera_size: Sequence[int] | None
    detections: str
    task: str
    names: PathLike | Sequence[str] | None
    anchors: PathLike | Sequence[float] | None
    sample_rate: int | None
    stft: Sequence[Any] | None
