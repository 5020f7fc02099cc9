"""Judging sound as sound: the waveforms of the source and of the package, at each level."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvm_vx.formats import Array, sqnr_db
from tvm_vx.package.archive import Package
from tvm_vx.runtime.inputs.samples import Batch
from tvm_vx.runtime.inputs.sounds import Recording
from tvm_vx.runtime.waveforms import Waveforms
from tvm_vx.verification.outputs import SampleResults
from tvm_vx.verification.result import OutputAccuracy, PartVerdict

_MOST_CLIPS, _LONGEST_CLIP_SECONDS = 4, 15


@dataclass(frozen=True)
class Clip:
    """For a page on which the user listens."""

    name: str
    sqnr_db: float
    base64_wavs: dict[str, str]


def _level(recording: Recording) -> str:
    return f" {recording.quieter_db} dB quieter" if recording.quieter_db else ""


class SoundComparison:
    def __init__(self, package: Package, batch: Batch) -> None:
        assert package.manifest.sound is not None
        self._sound, self._ports = package.manifest.sound, package.outputs
        self._sides = Waveforms(self._sound, batch), Waveforms(self._sound, batch)

    def add(self, results: Sequence[SampleResults]) -> None:
        for each in results:
            for side, outputs in zip(self._sides, each.by_name(self._ports)):
                side.add(each.number, outputs)

    def _streams(self) -> list[tuple[Recording, Array, Array]]:
        return [(given, theirs, ours) for (given, theirs), (_, ours) in zip(*(side.aligned() for side in self._sides))]

    def judged(self, outputs: Sequence[OutputAccuracy], state: Sequence[str], floor: float) -> list[OutputAccuracy]:
        """What is heard takes the place of the parts of the sound's output, and of the state that feeds it."""
        assert self._sound.output is not None
        worst: dict[str, float] = {}
        for given, theirs, ours in self._streams():
            name = f"sound{_level(given)}"
            worst[name] = min(worst.get(name, np.inf), sqnr_db(theirs, ours))
        heard = [PartVerdict(name, db, db >= floor) for name, db in worst.items()]
        own = next(each for each in outputs if each.name == self._sound.output.port.name)
        others = [each for each in outputs if each is not own and each.name not in state]
        return [replace(own, sqnr_db=min(worst.values()), parts=heard), *others]

    def clips(self) -> list[Clip]:
        """The worst first. Quieter ones are turned up again."""
        rate, clips = self._sound.rate, []
        for given, *sides in sorted(self._streams(), key=lambda each: sqnr_db(each[1], each[2]))[:_MOST_CLIPS]:
            cut = [each[: _LONGEST_CLIP_SECONDS * rate] * 10 ** (given.quieter_db / 20) for each in sides]
            files = (Recording(given.path, rate, len(each)).content_of(each, rate) for each in cut)
            wavs = {who: base64.b64encode(file).decode() for who, file in zip(("source", "package"), files)}
            clips.append(Clip(f"{given.path.name or 'The samples'}{_level(given)}", sqnr_db(*sides), wavs))
        return clips
