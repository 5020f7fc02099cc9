"""Finding where a model takes sound and gives it, from --sample-rate, --stft and the shapes of its tensors."""

import math
from collections.abc import Sequence

from tvm_vx.errors import InputError
from tvm_vx.frontend.model import Model
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.options import Options
from tvm_vx.package.ports import Port
from tvm_vx.package.sound import COMPLEX, MAGNITUDES, MASK, SAMPLES, Sound, SoundTensor

_FEWEST_SAMPLES = 32


def _long_axes(port: Port) -> list[tuple[int, int]]:
    """Each one's extent and step."""
    return [(extent, math.prod(port.shape[axis + 1 :])) for axis, extent in enumerate(port.shape) if extent > 1]


def _as_frames(port: Port, size: int) -> tuple[SoundTensor, int] | None:
    """With how many frames it holds. A last axis of two is a complex number's parts."""
    axes = _long_axes(port)
    own = next((each for each in axes[::-1] if each[0] == size // 2 + 1), None)
    own = own or next((each for each in axes[::-1] if each[0] == size), None)
    if own is None:
        return None
    axes.remove(own)
    parts = next((each for each in axes[::-1] if each[0] == 2 and own[0] != size), None)
    (frames, frame_step), *others = [each for each in axes if each is not parts] or [(1, 0)]
    form = SAMPLES if own[0] == size else COMPLEX if parts else MAGNITUDES
    return None if others else (SoundTensor(port, form, frame_step, own[1], parts[1] if parts else 0), frames)


def _is_a_gate(node: Node) -> bool:
    while node.is_a(ops.Convert, ops.Coding, ops.Rearrangement):
        node = node.args[0]
    return node.is_a(ops.Sigmoid, ops.HardSigmoid)


def _real(ports: Sequence[Port], state: Sequence[str]) -> list[Port]:
    return [
        port
        for port in ports
        if (port.format or "float" in port.dtype) and not port.internal and port.name not in state
    ]


def _result(model: Model, given: SoundTensor, size: int, frames: int) -> SoundTensor | None:
    for port in _real(model.outputs, [*model.state]):
        tensor, count = _as_frames(port, size) or (None, 0)
        if tensor and count == frames and (given.form != SAMPLES or tensor.form != MAGNITUDES):
            is_a_mask = tensor.form == MAGNITUDES and _is_a_gate(model.graph.outputs[model.outputs.index(port)])
            return SoundTensor(port, MASK, tensor.frame_step, tensor.bin_step) if is_a_mask else tensor
    return None


def _with_stft(model: Model, rate: int, size: int, hop: int, window: str = "hann") -> Sound:
    inputs = _real(model.inputs, model.optional_inputs)
    if (found := next(filter(None, (_as_frames(port, size) for port in inputs)), None)) is None:
        listed = ", ".join(f"'{port.name}' is {list(port.shape)}" for port in inputs) or "it has no real input"
        raise InputError(
            f"--stft {size},{hop} needs an input with an axis of {size // 2 + 1} bins or of {size} samples, and "
            f"{listed}. Check the size. Mel bands and cepstra have to be part of the model."
        )
    given, frames = found
    output = _result(model, given, size, frames)
    if output and output.form != SAMPLES and hop == size and window != "none":
        raise InputError(f"With --stft {size},{hop} the windows do not overlap, and sound is lost. Halve the hop.")
    return Sound(rate, size, hop, window, given, output, frames)


def _waveform(ports: Sequence[Port], size: int | None = None) -> SoundTensor | None:
    fitting = (port for port in ports if len(_long_axes(port)) == 1 and math.prod(port.shape) >= _FEWEST_SAMPLES)
    return next((SoundTensor(port, SAMPLES) for port in fitting if size in (None, math.prod(port.shape))), None)


def sound_of(model: Model, options: Options) -> Sound | None:
    if options.sample_rate is None:
        return None
    if options.stft:
        return _with_stft(model, options.sample_rate, *options.stft)
    given = _waveform(_real(model.inputs, model.optional_inputs))
    made = _waveform(_real(model.outputs, [*model.state]), math.prod(given.port.shape) if given else None)
    if (either := given or made) is None:
        raise InputError(
            "--sample-rate needs an input or an output that is one run of samples, and this model has none. If it "
            "takes spectra, add --stft SIZE,HOP."
        )
    return Sound(options.sample_rate, size := math.prod(either.port.shape), size, "none", given, made)
