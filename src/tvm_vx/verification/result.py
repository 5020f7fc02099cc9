"""What `verify` finds."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tvm_vx.tasks.detect.average_precision import FLOOR, METRIC
from tvm_vx.tasks.detect.detections import DetectionCount
from tvm_vx.verification.labels.scores import LabelledScore


@dataclass(frozen=True)
class PartVerdict:
    name: str
    sqnr_db: float
    passed: bool
    decisions: int | None = None
    flipped: int | None = None
    source_db: float | None = None
    """For a quantized model, how far its own runtime's kernel sets agree with each other."""


@dataclass(frozen=True)
class OutputAccuracy:
    name: str
    sqnr_db: float
    """Of its worst part."""
    largest_error: float
    overall_db: float = 0.0
    """Of all its values as one, with their offset as signal. Other tools report this figure."""
    parts: Sequence[PartVerdict] = ()


@dataclass(frozen=True)
class LayerCheck:
    """A quantized model's layers, each run on the source runtime's own operands."""

    checked: int
    complaint: str | None
    unrounded: bool = False
    """The model is dynamically quantized, and was compared whole instead, without its rounding of activations."""


@dataclass(frozen=True)
class FreeRunning:
    """A language model on the tokens that it chose itself."""

    steps: int
    same: int
    """How many steps pass before the source would first choose another."""
    agreement: float
    passed: bool


@dataclass(frozen=True)
class LayerAccuracy:
    name: str
    op: str
    own_db: float
    """With exact inputs, so only this layer's formats count."""
    accumulated_db: float


@dataclass(frozen=True)
class Mismatch:
    """A node whose result on the simulator is not what the twin makes of the same inputs."""

    name: str
    op: str
    format: str
    steps: float
    """The largest difference, in steps of the node's format."""


@dataclass(frozen=True)
class DetectionVerdict(DetectionCount):
    score: float = 1.0
    """AP50-95, with the source's detections as the labels."""
    passed: bool = True
    source_score: float | None = None
    """For a quantized model, the least that its own runtime's other kernel sets score."""
    source_misses: int | None = None
    """For a quantized model, how many its own runtime's other kernel sets lose and invent."""


@dataclass(frozen=True)
class ScoreVerdict:
    """A task's score, other than that of the detections."""

    metric: str
    score: float
    floor: float
    passed: bool
    source_score: float | None = None
    """For a quantized model, the least that its own runtime's other kernel sets score."""


@dataclass
class Verification:
    runtime: str
    device: str
    samples: int
    min_sqnr: float
    outputs: list[OutputAccuracy]
    top1: dict[str, int] | None = None
    """How many samples the "package" and the "source" each get right."""
    layers: list[LayerAccuracy] = field(default_factory=list)
    """Worst first."""
    first_departure: Mismatch | None = None
    layer_check: LayerCheck | None = None
    """Made where a part is only as close as the source runtime is to itself."""
    detections: DetectionVerdict | None = None
    agreement: dict[str, int] | None = None
    """For a classifier, how often the source's best class is the package's best ("top1") or among its five ("top5")."""
    saturation: str | None = None
    """Where it fails: what `run` says of a sample that leaves the calibrated ranges."""
    free_running: FreeRunning | None = None
    task_name: str = "values"
    scores: Sequence[ScoreVerdict] = ()
    labelled_scores: Sequence[LabelledScore] = ()
    """Against the user's own labels. The first one leads."""

    @property
    def labelled(self) -> dict[str, float] | None:
        return next(({"source": each.source, "package": each.package} for each in self.labelled_scores), None)

    @property
    def all_scores(self) -> list[ScoreVerdict]:
        """The first one leads."""
        found = self.detections
        return [
            *([ScoreVerdict(METRIC, found.score, FLOOR, found.passed, found.source_score)] if found else []),
            *self.scores,
        ]

    @property
    def task(self) -> dict[str, Any]:
        for first in self.all_scores[:1]:
            return {"name": self.task_name, "metric": first.metric, "score": first.score, "floor": first.floor}
        worst = min(output.sqnr_db for output in self.outputs)
        return {"name": self.task_name, "metric": "SQNR dB", "score": worst, "floor": self.min_sqnr}

    @property
    def sqnr_db(self) -> float:
        """Of the first output."""
        return self.outputs[0].sqnr_db

    @property
    def passed(self) -> bool:
        scores_enough = all(each.passed for each in self.all_scores) and (
            not self.free_running or self.free_running.passed
        )
        return scores_enough and all(part.passed for output in self.outputs for part in output.parts)

    def to_json(self) -> dict[str, Any]:
        labelled = {"labelled": self.labelled} if self.labelled else {}
        return {
            "passed": self.passed,
            "sqnr_db": self.sqnr_db,
            "task": self.task | labelled,
            **labelled,
            **asdict(self),
        }
