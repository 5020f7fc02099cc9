"""The sound that a model's outputs add up to, for each file that went in."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

import numpy as np

from tvm_vx.destinations import Destinations
from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.formats import Array
from tvm_vx.package.sound import MAGNITUDES, MASK, SAMPLES, Sound, Synthesis
from tvm_vx.runtime.inputs.samples import Batch, Sample
from tvm_vx.runtime.inputs.sounds import Recording, Sounds, is_a_sound

FRAMES = "frames"
"""In a file of outputs, what a model of spectra gave as samples, before the overlap-add."""


class Waveforms:
    """Takes the outputs of a batch's samples in order. Arrays are one stream, and give the model's own rate."""

    def __init__(self, sound: Sound, batch: Batch) -> None:
        self._sound, self._batch = sound, batch
        self._spectra = (
            (x for _, x in batch.with_spectra()) if isinstance(batch, Sounds) else itertools.repeat(np.zeros(0))
        )
        self._streams: list[list[Array]] = []
        self.synthesis = Synthesis(sound)

    @staticmethod
    def of(sound: Sound | None, batch: Batch) -> Waveforms | None:
        """None if no sound comes out."""
        needs_the_input = (
            sound and sound.output and sound.output.form in (MASK, MAGNITUDES) and not isinstance(batch, Sounds)
        )
        return Waveforms(sound, batch) if sound and sound.output and not needs_the_input else None

    def add(self, at: int, outputs: Sample) -> None:
        if not at or at in self._batch.stream_starts:
            self.synthesis = Synthesis(self._sound)
            self._streams.append([])
        self._streams[-1].append(self.synthesis.of(outputs, next(self._spectra)))

    @property
    def has_frames_of_its_own(self) -> bool:
        return self._sound.output is not None and self._sound.output.form != SAMPLES

    def aligned(self) -> list[tuple[Recording, Array]]:
        """For each stream, what went in and what came out, at the model's rate."""
        rate, made = self._sound.rate, [np.concatenate(each)[self._sound.delay :] for each in self._streams]
        given = self._batch.recordings if isinstance(self._batch, Sounds) else [Recording(Path(), rate, len(made[0]))]
        return [(recording, samples[: recording.length_at(rate)]) for recording, samples in zip(given, made)]


def sound_files(output: PathLike, sound: Sound | None, batch: Batch, destinations: Destinations) -> list[Path]:
    """The claimed file of each stream, or none if `output` is for arrays. Several go into a folder."""
    path, given = Path(output), [each.path for each in batch.recordings] if isinstance(batch, Sounds) else []
    if not is_a_sound(path) and not (given and (path.is_dir() or not path.suffix)):
        return []
    if Waveforms.of(sound, batch) is None:
        remedy = (
            "Give a sound file with -i"
            if sound and sound.output
            else "Write an .npz file, or compile with --sample-rate"
        )
        raise InputError(f"'{output}' would hold sound, and none comes out here. {remedy}.")
    if is_a_sound(path) and len(given) > 1:
        raise InputError(f"{len(given)} sounds go in, and '{output}' can hold one. Name a folder.")
    shared = Path(os.path.commonpath([each.absolute().parent for each in given])) if given else Path()
    files = [path] if is_a_sound(path) else [path / each.absolute().relative_to(shared) for each in given]
    for file in files:
        destinations.claim(file)
    return files
