"""Sound files as samples. Each file is one stream, which starts from the first state."""

from __future__ import annotations

import importlib
import io
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vx import limits
from tvm_vx.destinations import SEAL, sealed
from tvm_vx.errors import InputError, first_line
from tvm_vx.formats import Array
from tvm_vx.package.ports import Port
from tvm_vx.package.sound import Analysis, Sound
from tvm_vx.runtime.inputs.samples import Batch, Sample, visible_files

SUFFIXES = (".wav", ".flac")
QUIETER_DB = 30
"""Speech from across a room is about so much quieter, and a model has to serve both."""


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"Sound files need {name}. Run: pip install {name}") from error


def is_a_sound(path: object) -> bool:
    return isinstance(path, (str, Path)) and Path(path).suffix.lower() in SUFFIXES


def sound_paths(data: object) -> list[Path]:
    """Of a file, a folder or a list of files. Empty if `data` is anything else."""
    if isinstance(data, (str, Path)) and Path(data).is_dir():
        return [path for path in visible_files(Path(data)) if is_a_sound(path)]
    parts = data if isinstance(data, (list, tuple)) else [data]
    return [Path(str(each)) for each in parts] if all(map(is_a_sound, parts)) else []


def _resampled(samples: Array, rate: int, wanted: int) -> Array:
    return samples if rate == wanted else np.asarray(_library("soxr").resample(samples, rate, wanted))


@dataclass(frozen=True)
class Recording:
    path: Path
    rate: int
    length: int
    subtype: str = "PCM_16"
    quieter_db: int = 0

    @staticmethod
    def at(path: Path) -> Recording:
        try:
            with path.open("rb") as stream:
                found = _library("soundfile").info(stream)
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or getattr(error, "error_string", None) or first_line(error)
            raise InputError(f"Cannot read the sound '{path}': {cause.rstrip('.')}. Replace or remove it.") from error
        if not found.frames:
            raise InputError(f"The sound '{path}' is empty. Replace or remove it.")
        if 4 * found.frames * found.channels > limits.DATA_BYTES:
            raise InputError(f"The sound '{path}' unpacks to more than {limits.DATA_BYTES >> 30} GiB. Cut it in parts.")
        return Recording(path, found.samplerate, found.frames, found.subtype)

    def length_at(self, rate: int) -> int:
        return -(-self.length * rate // self.rate)

    def read(self, rate: int) -> Array:
        """The mean of its channels."""
        try:
            with self.path.open("rb") as stream:
                channels, _ = _library("soundfile").read(stream, dtype="float32", always_2d=True)
        except RuntimeError as error:
            raise InputError(
                f"The sound '{self.path}' is damaged: {first_line(error)} Replace or remove it."
            ) from error
        if not np.isfinite(channels).all():
            raise InputError(f"The sound '{self.path}' holds NaN or infinity. Replace or remove it.")
        return np.asarray(_resampled(channels.mean(1), self.rate, rate) * 10 ** (-self.quieter_db / 20))

    def content_of(self, samples: Array, rate: int, suffix: str = ".wav") -> bytes:
        """A file of these samples with its own rate, length and depth. One that is too loud for that gets floats."""
        soundfile, kind = _library("soundfile"), suffix[1:].upper()
        samples = _fitted(_resampled(samples, rate, self.rate), self.length)
        is_too_loud = np.abs(samples).max(initial=0) > 1
        if is_too_loud and kind != "WAV":
            raise InputError(f"The result is too loud for a {suffix} file, which would clip it. Write a .wav file.")
        keeps_its_depth = soundfile.check_format(kind, self.subtype) and self.subtype.startswith(("PCM_", "FLOAT"))
        subtype = "FLOAT" if is_too_loud else self.subtype if keeps_its_depth else "PCM_24"
        with soundfile.SoundFile(content := io.BytesIO(), "w", self.rate, 1, subtype, format=kind) as file:
            file.comment = SEAL
            file.write(samples)
        return sealed(content.getvalue())


def _fitted(samples: Array, length: int) -> Array:
    return np.pad(samples[:length], (0, max(length - len(samples), 0)))


class Sounds(Batch):
    def __init__(
        self, recordings: Sequence[Recording], sound: Sound, ports: Sequence[Port], optional: Collection[str]
    ) -> None:
        assert sound.input is not None
        if others := [port.name for port in ports if port.name not in (*optional, sound.input.port.name)]:
            raise InputError(f"A sound file leaves the input '{others[0]}' without data. Use --state or --freeze.")
        self.recordings, self.sound, self.stacked, self._model = recordings, sound, True, (ports, optional)
        # A result is late, and needs a little silence to come out whole.
        lengths = [each.length_at(sound.rate) + sound.delay * bool(sound.output) for each in recordings]
        self.steps = [-(-length // sound.step) for length in lengths]
        *self._firsts, self.count = np.cumsum([0, *self.steps]).tolist()
        self.stream_starts = set(self._firsts)

    @staticmethod
    def of(data: object, sound: Sound | None, ports: Sequence[Port], optional: Collection[str]) -> Sounds | None:
        """None if `data` is no sound."""
        if not (paths := sound_paths(data)):
            return None
        if sound and sound.input:
            return Sounds([*map(Recording.at, paths)], sound, ports, optional)
        if isinstance(data, (str, Path)) and any(x.suffix.lower() not in SUFFIXES for x in visible_files(Path(data))):
            return None
        if sound:
            raise InputError(
                f"'{paths[0]}' is sound, and this model takes none. Give arrays, or if it takes spectra, --stft."
            )
        raise InputError(
            f"'{paths[0]}' is sound. Compile with --sample-rate HZ, and --stft SIZE,HOP if the model takes spectra."
        )

    def at_two_levels(self) -> Sounds:
        quieter = [replace(each, quieter_db=QUIETER_DB) for each in self.recordings]
        return Sounds([*self.recordings, *quieter], self.sound, *self._model)

    def name_of(self, at: int) -> str:
        number = int(np.searchsorted(self._firsts, at, "right")) - 1
        seconds = (at - self._firsts[number]) * self.sound.step / self.sound.rate
        return f"The sound '{self.recordings[number].path}' at {seconds:.2f} s"

    def with_spectra(self) -> Iterator[tuple[Sample, Array]]:
        assert self.sound.input is not None
        for recording, steps in zip(self.recordings, self.steps):
            analysis, samples = Analysis(self.sound), _fitted(recording.read(self.sound.rate), steps * self.sound.step)
            for step in samples.reshape(steps, -1):
                yield {self.sound.input.port.name: analysis.of(analysis.frames_of(step))}, analysis.spectra

    def __iter__(self) -> Iterator[Sample]:
        return (sample for sample, _ in self.with_spectra())
