"""The task that a package gets. Its decoder is found by running the source on made-up pictures.

So it needs no samples, and a saved plan gives the same one as calibration did.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from PIL import Image

from tvm_vx.errors import InputError
from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.postprocessing import candidates, postprocessing
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, redirect
from tvm_vx.package.decoders.boxes import Boxes
from tvm_vx.package.decoders.task import Decoder, StoredTask
from tvm_vx.pipeline import Pipeline
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.quantization.plan import Plan, Structure
from tvm_vx.stages import Imported
from tvm_vx.tasks.detect.candidates import Candidates, Samples
from tvm_vx.tasks.detect.heads import recognise
from tvm_vx.tasks.detect.listed_objects import listed_objects
from tvm_vx.tasks.landmarks import MOVENET
from tvm_vx.tasks.naming import names_for
from tvm_vx.tasks.recognition import OF_OBJECTS, Wanted, of_head, of_values, unsuited

_DECODED = ("auto", "classify", "mask", "text", *OF_OBJECTS)
_BLOBS = (4, 12)


def _pictures(size: tuple[int, int]) -> list[Array]:
    random = np.random.default_rng(0)
    coarse = (Image.fromarray(random.integers(64, 192, (count, count, 3), np.uint8)) for count in _BLOBS)
    return [np.asarray(each.resize(size, Image.Resampling.BICUBIC)) for each in coarse]


def _without_thresholds(graph: Graph) -> Graph:
    """Made-up pictures hold no objects, and a list shows its columns only if it has rows."""
    for at in reversed([at for at, node in enumerate(graph.nodes) if node.is_a(ops.Suppress)]):
        node = graph.nodes[at]
        graph = redirect(graph, {node: replace(node, operator=replace(node.as_(ops.Suppress), least_score=None))})
    return graph


class TaskFinder:
    def __init__(self, imported: Imported) -> None:
        self._imported, self._source, self._options = imported, imported.source, imported.options
        self._photos = imported.data.pictures
        self.doubt: str | None = None
        """What the user should know of the latest task, or of why there is none."""

    @cached_property
    def _probed(self) -> list[list[Array]]:
        """For each picture the real outputs, and after them whatever the model's own suppression chooses from."""
        assert self._photos is not None
        source, photos = self._source, self._photos
        graph = _without_thresholds(source.graph)
        graph = Graph(graph.inputs, (*graph.outputs, *candidates(graph, postprocessing(graph))))
        graph = Pipeline(None, 0, ()).prepare(graph, Structure(), False, Choices())
        interpreter, found = Interpreter(graph, Kernels(), reuse_buffers=True), []
        for picture in _pictures(photos.size):
            sample = {port.name: port.start() for port in source.inputs} | {photos.port.name: photos.for_model(picture)}
            outputs = [each.copy() for each in interpreter.run(sample)]
            found.append([*(port.real(x) for port, x in zip(source.outputs, outputs)), *outputs[len(source.outputs) :]])
        return found

    @property
    def _visible(self) -> Samples:
        count = sum(not port.internal for port in self._source.outputs)
        return [sample[:count] for sample in self._probed]

    def _of_head(self, head: Candidates, wanted: Wanted) -> tuple[str, Decoder] | None:
        if head.assumes_anchors:
            self.doubt = "A raw YOLOv5 head does not hold its anchors, so it gives no objects. Give --anchors."
            return None
        task = of_head(head, wanted, self._visible)
        return task.name, task.decoder(self._visible)

    def _decoder(self, wanted: Wanted) -> tuple[str, Decoder] | None:
        source, samples = self._source, self._visible
        assert wanted.size is not None
        if wanted.task in ("auto", *OF_OBJECTS) and wanted.detections != "none":
            if listed := listed_objects(source.graph, source.outputs, self._probed, wanted, source.model_format):
                return listed
            if postprocessing(source.graph):
                if wanted.task != "auto":
                    self.doubt = "The model lists its objects in an unknown form, so the package gives only tensors."
                return None
            head = recognise(wanted.detections, samples, wanted.size, wanted.known)
            if isinstance(head, Candidates):
                return self._of_head(head, wanted)
        if wanted.task == "auto" and [port.shape for port in source.outputs] == [MOVENET]:
            wanted = replace(wanted, task="pose")
        # A segmenter is sure of the first picture, which is nearly flat, and may see things in the other.
        judged = samples[:1] if wanted.task == "auto" else samples
        task = of_values(wanted, source.graph.outputs[: len(samples[0])], judged)
        decoder = task.decoder(samples) if task else None
        return (task.name, decoder) if task and decoder else None

    def _found(self, name: str, detector: str | None) -> tuple[str, Decoder] | None:
        assert self._photos is not None
        options = self._options
        kind = detector if detector and options.detections == "auto" else options.detections
        wanted = Wanted(name, kind, self._photos.size, self._imported.data.known)
        try:
            found = self._decoder(wanted)
        except InputError:
            if (options.task, options.detections, options.anchors) == ("auto", "auto", None):
                return None
            raise
        if found is None and options.task in ("mask", *OF_OBJECTS) and not self.doubt:
            raise unsuited(name, self._visible)
        return found

    def _names(self, decoder: Decoder) -> Sequence[str]:
        given = self._options.names
        try:
            return names_for(decoder, given or self._source.metadata.names)  # type: ignore[arg-type]
        except InputError:
            if given:
                raise
            return ()

    def task(self, plan: Plan | None = None) -> StoredTask | None:
        """A plan has the task and the kind of detector that real samples made plain."""
        calibrated_as, detector = (plan.task, plan.detector) if plan else (None, None)
        stated, said, self.doubt = self._options.task, self._source.metadata.task, None
        name = self._imported.data.task_name
        if name == "auto" and calibrated_as not in (None, "detect"):  # A head that has masks or key points gives them.
            name = str(calibrated_as)
        elif name == "auto" and said is not None and not self._source.cuts:
            name = "auto" if said == "detect" else said
        found = self._found(name, detector) if self._photos and name in _DECODED else None
        if found:
            return StoredTask(found[0], self._names(found[1]), found[1])
        if self._photos and said and stated == "auto" and not (self.doubt or self._source.cuts):
            self.doubt = f"The metadata's task, '{said}', cannot be decoded here, so the package gives only tensors."
        return None

    def checked(self, task: StoredTask | None) -> StoredTask | None:
        if self._options.names and task is None:
            remedy = (
                "Give --task" if self._photos else "It needs an image input, and --std to say what pixels that takes"
            )
            raise InputError(f"--names labels the results of a task, and this model has none. {remedy}.")
        if self._options.anchors and not (task and isinstance(task.decoder, Boxes)):
            raise InputError("--anchors is for a raw YOLOv5 or SSD head, and this model has none. Leave it out.")
        return task
