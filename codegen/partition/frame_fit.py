"""Fitting a camera's frames to the model on the NPU, where that is sooner done than on the host."""

from tvm_vx.codegen.cost import estimate_of
from tvm_vx.codegen.partition.regions import partition
from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, parameter
from tvm_vx.ir.builders.frames import chroma_axis, luma_and_chroma
from tvm_vx.ir.graph import Graph, Node, Origin, redirect
from tvm_vx.package import cameras, fitting
from tvm_vx.package.preprocessing import Preprocessing
from tvm_vx.target import Chip
from tvm_vx.target.cost.estimate import frame_conversions

_ORIGIN = Origin("camera fit", "Resize")


class _Fitter:
    """Every tensor holds the frame's codes."""

    def __init__(self, photos: Preprocessing, codes: Format) -> None:
        assert photos.camera is not None
        self._photos, self._camera, self._codes, self._build = photos, photos.camera, codes, Builder(_ORIGIN)
        blank = cameras.to_frame(self._camera, fitting.padding(photos.camera_placement, photos.pad_value))
        self._fills = [float(codes.decode(each[0, :1])[0]) for each in cameras.planes_of(self._camera, blank)]

    def _fitted(self, planes: Node, spacing: tuple[int, int], fill: float) -> Node:
        """Of [1, planes, rows, columns], which have a sample for each `spacing` pixels."""
        spans = [*zip(self._photos.camera_placement, spacing)][::-1]
        starts, sizes = ([round(getattr(span, part) / step) for span, step in spans] for part in ("at", "placed"))
        sizes, extents = [max(size, 1) for size in sizes], [span.canvas // step for span, step in spans]
        x = self._build.op(ops.Resize2d(tuple(sizes), "half_pixel"), planes).with_format(self._codes)
        for axis, (start, extent) in enumerate(zip(starts, extents), 2):
            x = self._build.slice(x, axis, max(-start, 0), extent - start)
        before = [max(start, 0) for start in starts]
        after = [extent - start - size for extent, start, size in zip(extents, before, x.shape[2:])]
        if not any([*before, *after]):
            return x
        return self._build.op(ops.Pad((0, 0, *before), (0, 0, *after), fill), x).with_format(self._codes)

    def __call__(self, frame: Node) -> Node:
        assert self._photos.camera_size is not None
        build, camera, columns = self._build, self._camera, self._photos.size[0]
        if camera not in cameras.CHROMA_SPACING:
            planes = self._fitted(build.transpose(frame, (0, 3, 1, 2)), (1, 1), self._fills[0])
            return build.transpose(planes, (0, 2, 3, 1))
        luma, chroma = luma_and_chroma(build, frame, camera, self._photos.camera_size)
        luma = self._fitted(luma, (1, 1), self._fills[0])
        pairs = build.transpose(self._fitted(chroma, cameras.CHROMA_SPACING[camera], self._fills[1]), (0, 2, 3, 1))
        shape = (1, -1, columns) if camera == "nv12" else (1, -1, columns, 1)
        return build.concat([build.reshape(each, shape) for each in (luma, pairs)], chroma_axis(camera))


def _fit(photos: Preprocessing, codes: Format) -> tuple[Node, Node]:
    """An input for the camera's frames, and their real values at the model's size."""
    frame = parameter(photos.port.name, photos.frame_port.shape, "uint8")
    return frame, _Fitter(photos, codes)(Builder(_ORIGIN).op(ops.Dequantize(codes), frame))


def with_fit(graph: Graph, photos: Preprocessing) -> Graph:
    """For a quantized graph that takes frames of the model's size."""
    (at,) = (at for at, node in enumerate(graph.inputs) if node.name == photos.port.name)
    (real,) = graph.users[graph.inputs[at]]
    frame, fitted = _fit(photos, real.as_(ops.Dequantize).format)
    return redirect(Graph((*graph.inputs[:at], frame, *graph.inputs[at + 1 :]), graph.outputs), {real: fitted})


def is_sooner_on_the_npu(photos: Preprocessing, chip: Chip) -> bool:
    frame, fitted = _fit(photos, codes := Format.of("uint8", 1, 0))
    parts = partition(Graph((frame,), (Builder(_ORIGIN).op(ops.Quantize(codes), fitted),)), chip)
    if parts.fallbacks:
        return False
    estimate = estimate_of(parts, chip, converted=frame_conversions(photos, on_the_npu=True))
    on_the_host = estimate.board.cautious_cycles({"converted_element": frame_conversions(photos, on_the_npu=False)})
    return estimate.board.cautious_cycles(estimate.work | {"graph_run": 0}) < on_the_host
