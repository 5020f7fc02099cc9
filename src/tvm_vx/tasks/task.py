"""What a model is for, which decides how its outputs are decoded, and scored against the source's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm_vx.formats import FLOOR_DB, Array
from tvm_vx.package.decoders.task import Decoder


@dataclass(frozen=True)
class Score:
    metric: str
    score: float
    """From 0 to 1."""
    floor: float
    room_db: ClassVar[float] = 0.0
    """What a search aims at, past its usual margin, for a score that other samples lower by much."""

    @property
    def passed(self) -> bool:
        return self.score >= self.floor

    @property
    def decibels(self) -> float:
        """For a search that goes by decibels. What is lost grows like an error's size, and the two floors meet."""
        return FLOOR_DB + 20 * math.log10((1 - self.floor) / max(1 - self.score, 1e-9))

    def __str__(self) -> str:
        return f"{self.metric} of {self.score:.3f}"


class Task:
    name: str
    replaces: Sequence[int] = ()
    """The outputs that only its scores judge. Any other is judged by its values."""

    def result(self, outputs: Sequence[Array]) -> Any:
        """What a user takes from one sample's real outputs. It is small, so that all samples' can be kept."""
        raise NotImplementedError

    def decoder(self, samples: Sequence[Sequence[Array]]) -> Decoder | None:
        """The host's steps from the outputs to objects, if they suit these real outputs of the source."""
        raise NotImplementedError

    def scores(self, pairs: Sequence[tuple[Any, Any]]) -> list[Score]:
        """From the source's result and ours for each sample. The first one leads."""
        raise NotImplementedError
