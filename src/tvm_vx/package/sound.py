"""The host's steps round a model of sound: frames and their spectra before it, and overlap-add after it.

`vx_sound.c` has the same steps for C.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Optional

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.ports import Port

WINDOWS = ("hann", "sqrt-hann", "none")
SAMPLES, COMPLEX, MAGNITUDES, MASK = "samples", "complex", "magnitudes", "mask"


@dataclass(frozen=True)
class SoundTensor:
    """An input or an output that holds frames of sound. The steps say where each value lies in it."""

    port: Port
    form: str
    frame_step: int = 0
    bin_step: int = 1
    part_step: int = 0


@dataclass(frozen=True)
class Sound:
    rate: int
    size: int
    hop: int
    window: str
    input: Optional[SoundTensor]
    output: Optional[SoundTensor]
    frames: int = 1
    """In one inference."""

    @property
    def step(self) -> int:
        """The samples that one inference takes and gives."""
        return self.hop * self.frames

    @property
    def delay(self) -> int:
        """By how many samples the result of a stream is late."""
        return self.size - self.hop

    @property
    def is_framed(self) -> bool:
        """Whether the host does more than cut a stream into steps."""
        return self.input is not None and (self.input.form, self.hop, self.window, self.frames) != (
            SAMPLES,
            self.size,
            "none",
            1,
        )

    @cached_property
    def weights(self) -> Array:
        hann = np.hanning(self.size + 1)[:-1]
        return {"hann": hann, "sqrt-hann": np.sqrt(hann)}.get(self.window, np.ones(self.size))

    @cached_property
    def synthesis_weights(self) -> Array:
        """With them, spectra that the model leaves alone add up to the sound that went in."""
        if self.output is None or self.output.form == SAMPLES:
            return np.ones(self.size)
        phases = np.arange(self.size) % self.hop
        return np.asarray(self.weights / np.bincount(phases, self.weights**2)[phases])

    def _places(self, tensor: SoundTensor | None) -> Array:
        """The flat position of each frame's each bin, and of its imaginary part."""
        assert tensor is not None
        count = self.size if tensor.form == SAMPLES else self.size // 2 + 1
        frames, bins, parts = np.indices((self.frames, count, 1 + (tensor.form == COMPLEX)), sparse=True)
        return np.asarray(frames * tensor.frame_step + bins * tensor.bin_step + parts * tensor.part_step)

    @cached_property
    def input_places(self) -> Array:
        return self._places(self.input).ravel()

    @cached_property
    def output_places(self) -> Array:
        return self._places(self.output)


class Analysis:
    """From one stream's samples to the model's input."""

    def __init__(self, sound: Sound) -> None:
        self._sound, self._heard = sound, np.zeros(sound.delay)
        self.spectra: Array = np.zeros(0)
        """Of the latest frames."""

    def frames_of(self, samples: Array) -> Array:
        heard = np.concatenate([self._heard, samples])
        self._heard = heard[self._sound.step :]
        return np.lib.stride_tricks.sliding_window_view(heard, self._sound.size)[:: self._sound.hop]

    def of(self, frames: Array) -> Array:
        sound, tensor = self._sound, self._sound.input
        assert tensor is not None
        values = frames * sound.weights
        if tensor.form != SAMPLES:
            self.spectra = np.fft.rfft(values)
            values = self.spectra.view(float) if tensor.form == COMPLEX else np.abs(self.spectra)
        flat, port = np.empty(values.size, np.float32), tensor.port
        flat[sound.input_places] = values.ravel()
        return np.asarray(port.format.encode(flat) if port.format else flat, port.dtype).reshape(port.shape)


class Synthesis:
    """From the model's output to one stream's samples."""

    def __init__(self, sound: Sound) -> None:
        self._sound, self._sums = sound, np.zeros(sound.delay)
        self.frames: Array = np.zeros(0)
        """The latest, before they were windowed and added. A next model may take them."""

    def of(self, outputs: Mapping[str, Array], spectra: Array) -> Array:
        """`spectra` are those that went in."""
        sound, tensor = self._sound, self._sound.output
        assert tensor is not None
        values = tensor.port.real(outputs[tensor.port.name]).ravel()[sound.output_places].astype(float)
        made = values[..., 0] + 1j * values[..., 1] if tensor.form == COMPLEX else values[..., 0]
        if tensor.form in (MASK, MAGNITUDES):
            made = made * (spectra if tensor.form == MASK else np.exp(1j * np.angle(spectra)))
        self.frames = made if tensor.form == SAMPLES else np.fft.irfft(made, sound.size)
        sums = np.concatenate([self._sums, np.zeros(sound.step)])
        for at, frame in enumerate(self.frames):
            sums[at * sound.hop :][: sound.size] += frame * sound.synthesis_weights
        self._sums = sums[sound.step :]
        return sums[: sound.step].astype(np.float32)
