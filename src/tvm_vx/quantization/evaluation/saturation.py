"""Telling when a sample leaves a package's ranges so far that its result is wrong.

The model runs twice without rounding: once with each tensor cut to its range, and once without. What differs is
due to saturation alone. A sample that is far quieter or louder than any that calibration saw is rounded too,
and so is one whose result is faint.
"""

import gzip
import json
import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from tvm_vx.errors import InputError, first_line
from tvm_vx.formats import FLOOR_DB, Array, Format, decibels
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.postprocessing import candidates, postprocessing
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.storage import graph_from_json
from tvm_vx.package.archive import RANGE_GRAPH, Package
from tvm_vx.package.decoders.boxes import Boxes
from tvm_vx.package.ports import Port
from tvm_vx.package.state import State
from tvm_vx.package.weights import constant_at
from tvm_vx.quantization.evaluation.observed_outputs import logits_of
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.quantization.interpreter.storage import Step
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.tasks.detect.average_precision import LEAST_SCORE, SUPPRESSION, average_precision
from tvm_vx.tasks.detect.candidates import Candidates
from tvm_vx.tasks.detect.detections import DetectionNoise
from tvm_vx.tasks.detect.extras import NAME as EXTRAS
from tvm_vx.tasks.detect.heads import recognise
from tvm_vx.tasks.detect.ssd_heads import boxes_and_scores
from tvm_vx.tasks.mask import mask_in
from tvm_vx.verification.measure.levels import level_of
from tvm_vx.verification.measure.parts import PartAccuracy
from tvm_vx.verification.measure.readings import Ranking, readings
from tvm_vx.verification.measure.values import Values

FORMAT_VERSION = 1
_UNLIKE_CALIBRATION = 2.0
_FAINT_SHARE = 1 / 16
# Near a tie, a softmax magnifies a small change of its logits. If those are right, its scores may fall to this.
_LEAST_AT_A_TIE_DB = 10.0
# A photo has a few objects, so its own AP50-95 scatters far round the floor that holds for many photos.
_LEAST_IOU_OF_ONE_MASK, _SMALL_MASK = 0.9, 0.02
_LEAST_ON_ONE_PHOTO = 0.6
_EVERYTHING = (-math.inf, math.inf)


def cut_key(node: Node, stored: Format) -> str:
    """What identifies a tensor before and after the last passes. Many int16 tensors have the same scale."""
    return (
        f"{stored.scale!r} {node.origin.source} {node.origin.role}" if stored.dtype == "int16" else repr(stored.scale)
    )


def _judged(output: Node) -> Node:
    """The real values that an output is made from."""
    if ranking := Ranking.of(output):
        return ranking.values
    return output.args[0] if output.is_a(ops.Quantize) else output


def _least(parts: Sequence[PartAccuracy]) -> float:
    return min((part.sqnr_db for part in parts), default=math.inf)


def _keeps_its_mask(at: int, expected: Sequence[Array], got: Sequence[Array]) -> bool:
    """On one sample, which may hold next to nothing."""
    if (mask := mask_in(at, expected[at][None])) is None:
        return False
    theirs = mask.result(expected)
    wrong, union = mask.counts(theirs, mask.result(got))
    return wrong <= (1 - _LEAST_IOU_OF_ONE_MASK) * max(union, _SMALL_MASK * theirs.size)


def _cutting(source: Array, result: Array, low: float, high: float) -> list[Step]:
    steps: list[Step] = []
    for cut, end in ((np.maximum, low), (np.minimum, high)):
        if math.isfinite(end):
            steps.append((partial(cut, out=result), (result if steps else source, np.float32(end))))
    return steps or ([] if source is result else [(np.copyto, (result, source))])


class SaturationCheck:
    def __init__(self, package: Package) -> None:
        try:
            content = json.loads(gzip.decompress(package.files[RANGE_GRAPH]))
            if content["format_version"] != FORMAT_VERSION:
                raise ValueError(f"they have format version {content['format_version']!r}")
            whole = graph_from_json(content["graph"], partial(constant_at, package.files))
        except (LookupError, OSError, TypeError, ValueError) as error:
            raise InputError(f"Cannot read the package's ranges: {first_line(error)}. Compile it again.") from error
        self._package, self._levels, self._kind = package, content["input_levels"], content["detector"]
        self._has_a_mask = content["task"] == "mask"
        self._meant = {key: (float(low), float(high)) for key, low, high in content["meant_cuts"]}
        after, pairs = postprocessing(whole), list(zip(package.all_outputs, whole.outputs))
        read = [(port.name, _judged(node)) for port, node in pairs if not port.internal and node not in after]
        self._chosen_from = range(len(read), len(read) + len(chosen := candidates(whole, after)))
        read += [(node.origin.source, node) for node in chosen]
        self._judged = len(read)
        logits = {at: found for at, (_, node) in enumerate(read) if (found := logits_of(node))}
        self._logits = {at: len(read) + number for number, at in enumerate(logits)}
        """For each of a classifier's outputs, the position of its logits."""
        read += [("logits", node) for node in logits.values()]
        self._ports = [Port(name, node.shape, "float32") for name, node in read]
        state = package.manifest.state
        self._carried = {state[port.name]: node for port, node in pairs if port.name in state}
        graph = Graph(whole.inputs, (*(node for _, node in read), *self._carried.values()))
        self._readings = readings(graph)
        self._interpreter = Interpreter(graph, Kernels(), reuse_buffers=True)
        self._signals: dict[tuple[int, str], tuple[float, int]] = {}
        self.reset()

    def reset(self) -> None:
        feeds = {name: at for at, name in enumerate(self._carried, len(self._ports))}
        self._states = {side: State.of(self._package.all_inputs, feeds) for side in ("free", "limited")}

    def continuing(self, other: "SaturationCheck") -> "SaturationCheck":
        """Goes on from the state of the same model in another shape."""
        for side, state in self._states.items():
            theirs, own = other._states[side].values, state.values
            state.values = own | {name: x for name, x in theirs.items() if name in own and x.shape == own[name].shape}
        return self

    def _meant_ends(self, node: Node) -> tuple[float, float]:
        stored = node.format
        if stored is None or stored.is_float or stored.axis is not None:
            return _EVERYTHING
        (low, high), (least, most) = stored.limits, self._meant.get(cut_key(node, stored), _EVERYTHING)
        return least if low <= least + stored.scale else -math.inf, most if high >= most - stored.scale else math.inf

    def _ends(self, node: Node) -> tuple[float, float]:
        if node.format is None or node.format.axis is not None:
            return _EVERYTHING
        (low, high), (least, most) = node.format.holds, self._meant_ends(node)
        return max(low, least), min(high, most)

    @cached_property
    def _free(self) -> list[Step]:
        return self._interpreter.rounding_by(lambda node, x, result: _cutting(x, result, *self._meant_ends(node)))

    @cached_property
    def _cut(self) -> list[Step]:
        return self._interpreter.rounding_by(lambda node, x, result: _cutting(x, result, *self._ends(node)))

    def _run(self, side: str, sample: Sample, program: Sequence[Step] | None) -> list[Array]:
        outputs = self._interpreter.run(self._states[side].completed(sample), program)
        self._states[side].advance(outputs)
        return [each.astype(np.float64) for each in outputs[: len(self._ports)]]

    def _head(self, expected: Sequence[Array]) -> Candidates | None:
        if self._chosen_from:
            return boxes_and_scores([expected], self._chosen_from)
        if (task := self._package.manifest.task) and isinstance(task.decoder, Boxes) and task.decoder.overlap:
            return Candidates.stored(task.decoder)
        has_photos = bool(self._package.manifest.preprocessing)
        size = self._package.preprocessing.size if has_photos else (1, 1)
        found = recognise(self._kind or "auto", [expected], size) if self._kind or has_photos else None
        return found if isinstance(found, Candidates) else None

    def _usual(self, key: tuple[int, str], signal: float) -> float:
        """One frame of a stream may be nearly silent, so there the frames so far count too."""
        total, count = self._signals.get(key, (0.0, 0))
        self._signals[key] = total + signal, count + 1
        return max(signal, total / count) if self._carried and count else signal

    def _parts(self, at: int, expected: Array, got: Array) -> list[PartAccuracy]:
        if not np.isfinite(expected).any():
            return []
        values = Values(expected[None], self._readings[at], alone=True)
        return [
            PartAccuracy(self._ports[at].name, name, decibels(self._usual((at, name), signal), noise))
            for name, signal, noise in zip(values.names, values.signals, values.noise(0, got))
        ]

    def _detection_parts(self, head: Candidates, expected: Sequence[Array], got: Sequence[Array]) -> list[PartAccuracy]:
        drift = DetectionNoise(head, self._ports, [expected])
        parts = drift.figures(drift.noise(0, got)[None])
        theirs, ours = (head.detections(side, LEAST_SCORE, SUPPRESSION) for side in (expected, got))
        finds_enough = average_precision([(theirs, ours)]) >= _LEAST_ON_ONE_PHOTO
        return [part for part in parts if not finds_enough or EXTRAS in part.part]

    def _worst(self, expected: Sequence[Array], got: Sequence[Array]) -> PartAccuracy | None:
        if not self._carried and all(np.array_equal(a, b, equal_nan=True) for a, b in zip(expected, got)):
            return None
        parts: list[PartAccuracy] = []
        if head := self._head(expected):
            parts += self._detection_parts(head, expected, got)
        for at in range(self._judged):
            if self._has_a_mask and _keeps_its_mask(at, expected, got):
                continue
            own = [] if head and at in head.outputs else self._parts(at, expected[at], got[at])
            if (logits := self._logits.get(at)) and _least(own) >= _LEAST_AT_A_TIE_DB:
                own = own if _least(self._parts(logits, expected[logits], got[logits])) < FLOOR_DB else []
            parts += own
        return min(parts, key=lambda part: part.sqnr_db, default=None)

    def _saturated(self, sample: Sample) -> str | None:
        """The layer that loses the most of its values to its range."""
        losses: list[tuple[float, Node, float]] = []

        def measure(node: Node, x: Array) -> None:
            meant = np.clip(x, *self._meant_ends(node), dtype=np.float64)
            if (lost := np.abs(meant - np.clip(meant, *self._ends(node)))).any():
                losses.append((float(np.sum(lost**2) / np.sum(meant**2)), node, float(meant.flat[lost.argmax()])))

        def steps(node: Node, x: Array, result: Array) -> list[Step]:
            return [(measure, (node, x)), *_cutting(x, result, *self._ends(node))]

        self._interpreter.run(sample, self._interpreter.rounding_by(steps))
        if not losses:
            return None
        _, node, value = max(losses, key=lambda each: each[0])
        assert node.format is not None
        low, high = node.format.limits
        return (
            f"The layer '{node.origin.source}' reaches {value:.4g} and saturates its range of {low:.4g} to {high:.4g}"
        )

    def _unlike_calibration(self, sample: Sample) -> str | None:
        for name, (quietest, loudest) in self._levels.items():
            level = level_of(sample[name]) if name in sample else 0
            if 0 < level < quietest / _UNLIKE_CALIBRATION:
                return f"The input '{name}' is {quietest / level:.3g} times quieter than any calibration sample"
            if level > loudest * _UNLIKE_CALIBRATION:
                return f"The input '{name}' is {level / loudest:.3g} times louder than any calibration sample"
        return None

    def _faint_output(self, expected: Sequence[Array]) -> str | None:
        """A power or a comparison can make an ordinary input's result much smaller than calibration's were."""
        outputs = zip(self._ports[: self._judged], self._interpreter.graph.outputs, expected)
        for port, node, values in outputs if self._levels else ():
            if node.format is None or node.format.is_float or node.format.axis is not None:
                continue
            if (share := np.abs(values).max(initial=0) / max(map(abs, node.format.limits))) < _FAINT_SHARE:
                return f"The output '{port.name}' uses only {share:.1%} of its range"
        return None

    @np.errstate(all="ignore")
    def complaint(self, sample: Sample) -> str | None:
        """Call it for every sample of a stream, in order."""
        complete, expected = self._states["limited"].completed(sample), self._run("free", sample, self._free)
        unlike = self._unlike_calibration(sample) or self._faint_output(expected)
        worst = self._worst(expected, self._run("limited", sample, None if unlike else self._cut))
        if worst is None or worst.sqnr_db >= FLOOR_DB:
            return None
        cause = self._saturated(complete) or unlike or "An earlier sample saturated the model's state"
        return (
            f"{cause}, which leaves {worst} with {worst.sqnr_db:.1f} dB, so the result is wrong. Calibrate on data "
            "like this."
        )
