"""Whether a package of a quantized model is right layer by layer.

A deep 8-bit network can amplify one step of rounding until its outputs say little. So each layer is run on the
source runtime's own operands, and the package has to be what those layers make.
"""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tvm
from numpy.lib.stride_tricks import sliding_window_view

from tvm_vx import stages
from tvm_vx.codegen.cpu.build import build
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.codegen.tflite.flatbuffer import PART_OF
from tvm_vx.export.stored_graphs import npu_graphs
from tvm_vx.files import write_bytes
from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.postprocessing import postprocessing
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.options import Options
from tvm_vx.package.archive import Package
from tvm_vx.package.manifest import Delegation
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.storage import execute
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.runtime.runner import Runner
from tvm_vx.target import Host
from tvm_vx.verification.rebuilt import Rebuilt
from tvm_vx.verification.result import LayerCheck
from tvm_vx.verification.sources.runtimes import SourceRuntime
from tvm_vx.verification.sources.source import for_the_source

# A layer is right within one step, or within this share of its spread where it rounds inside or has new codes.
_STEPS, _SHARE = 1.0, 0.05
_MOST_PERMUTED_AXES = 4
_IDLE = (ops.Input, ops.Constant, ops.Movement, ops.Coding, ops.Convert)


def _layouts(values: Array, shape: Sequence[int]) -> Iterator[Array]:
    """The ways in which passes may have laid out a source tensor."""
    yield values.reshape(shape)
    long, wanted = values.squeeze(), [extent for extent in shape if extent > 1]
    for axes in itertools.permutations(range(long.ndim)) if long.ndim <= _MOST_PERMUTED_AXES else ():
        if [long.shape[axis] for axis in axes] == wanted:
            yield long.transpose(axes).reshape(shape)


def _real(values: Array, node: Node) -> Array:
    if node.format is None or values.dtype.kind == "f":
        return node.format.round(values) if node.format else values
    moved = values.dtype == np.int8 and node.format.dtype == "uint8"
    return node.format.decode(values.astype(np.int32) + 128 * moved)


def _computing(graph: Graph) -> set[str]:
    computing = {node.origin.source for node in graph.nodes if node.is_a(ops.Concat) or not node.is_a(*_IDLE)}
    return computing - {node.origin.source for node in postprocessing(graph)}


def _source(node: Node) -> str:
    return node.origin.source.partition(PART_OF)[0]


@dataclass(frozen=True)
class _Result:
    """What the source runtime made of the layer that a node belongs to."""

    values: Array
    is_judged: bool
    """Otherwise the node is a part of it, or a fold may have reordered it. If it is wrong, the next layer shows it."""


def _results(graph: Graph, computing: set[str], traced: Sample) -> dict[Node, _Result]:
    """For the last node of each source layer that computes or joins, and for a file's parts of convolutions.

    The parts of a concat are rounded once more, in a way of the runtime's own, and a wide layer adds that up.
    """
    last: dict[str, Node] = {}
    found: dict[Node, _Result] = {}
    for node in graph.nodes:
        values = traced.get(source := _source(node))
        if values is None or not node.is_real or not (node.format or values.dtype.kind == "f"):
            continue
        if source != node.origin.source:
            if node.is_a(ops.Conv2d) and values.size % (node.size // node.shape[1]) == 0 and values.size >= node.size:
                found[node] = _Result(_real(values, node), is_judged=False)
        elif values.size == node.size and source in computing and not node.is_a(ops.Constant, ops.Convert):
            last[source] = node if source not in last or not node.is_a(ops.Rearrangement) else last[source]
    for source, node in last.items():
        joins_others = node.is_a(ops.Concat) and any(_source(part) != source for part in node.args)
        found[node] = _Result(_real(traced[source], node), is_judged=not joins_others)
    return found


def _reordered(values: Array, order: Sequence[int] | None) -> Iterator[Array]:
    """Along each axis that may be its channels."""
    axes = [axis for axis, extent in enumerate(values.shape) if order and extent == len(order)]
    yield from (values.take(np.array(order), axis) for axis in axes) if axes else [values]


def _runs_of_channels(values: Array, part: Array) -> Iterator[Array]:
    """In each layout, the run whose means are nearest to those of the part's channels."""
    batch, count, *pixels = part.shape
    for whole in _layouts(values, (batch, values.size * count // part.size, *pixels)):
        means = sliding_window_view(whole.mean((0, 2, 3)), count)
        first = np.abs(means - part.mean((0, 2, 3))).sum(1).argmin()
        yield whole[:, first : first + count]


def _candidates(result: _Result, ours: Array, order: Sequence[int] | None, of_a_file: bool) -> Iterator[Array]:
    """What the node should hold is one of these."""
    for values in _reordered(result.values, order):
        yield from _layouts(values, ours.shape) if values.size == ours.size else _runs_of_channels(values, ours)
    if of_a_file and result.is_judged and sorted(result.values.squeeze().shape) != sorted(ours.squeeze().shape):
        # Its pixels are still to be put in their places, so ranks pair the values. The next layer shows a wrong place.
        yield np.sort(result.values, None)[ours.argsort(None, "stable").argsort()].reshape(ours.shape)


def _nearest(candidates: Iterator[Array], ours: Array) -> tuple[float, Array]:
    return min(((float(np.sqrt(np.mean((each - ours) ** 2))), each) for each in candidates), key=lambda pair: pair[0])


def _wrong_layer(
    twin: Interpreter, sample: Sample, results: dict[Node, _Result], file: Delegation | None, leniency: float
) -> str | None:
    twin.run(sample)
    for node, steps in twin.steps.items():
        execute(steps)
        if (result := results.get(node)) is None:
            continue
        ours, order = twin[node], file.channel_orders.get(_source(node)) if file else None
        error, expected = _nearest(_candidates(result, ours, order, file is not None), ours)
        step = node.format.scale if node.format and not node.format.is_float and node.format.axis is None else 0
        if error <= leniency * max(_STEPS * step, _SHARE * float(expected.std())):
            ours[...] = expected
        elif result.is_judged:
            return f"the layer '{node.origin.source}' is off by {error:.3g} on the source runtime's own operands"
    return None


def _calls(graph: NpuGraph) -> Iterator[tuple[str, object]]:
    for call in graph.operations:
        tensors = [
            (each.shape, each.format, each.data is not None and each.data.tobytes())
            for each in (*call.inputs, *call.outputs)
        ]
        yield call.source, (call.call, tensors)


def _first_difference(package: Package, rebuilt: Rebuilt) -> str | None:
    stored, made = (
        [call for graph in graphs.values() for call in _calls(graph)]
        for graphs in (npu_graphs(package), rebuilt.lowered.npu_graphs)
    )
    return next(((a or b)[0] for a, b in itertools.zip_longest(stored, made) if a != b), None)


def _has_the_same_twin(package: Package, rebuilt: Rebuilt, samples: Sequence[Sample]) -> bool:
    lowered = rebuilt.lowered
    main = tvm.relax.VirtualMachine(build(lowered.partitioned.main, machine_for(Host())), tvm.cpu())["main"]
    with Runner(package, checks=False) as runner:
        for sample in map(rebuilt.for_lowered, samples):
            given = (np.asarray(port.to_stored(sample[port.name]), order="C") for port in lowered.inputs)
            made, got = zip(lowered.outputs, main(*map(tvm.runtime.tensor, given))), runner.step(sample)
            if not all(
                np.array_equal(port.from_stored(each.numpy()), got[port.name])
                for port, each in made
                if not port.internal and not port.length
            ):
                return False
    return True


def _complaint(package: Package, rebuilt: Rebuilt, samples: Sequence[Sample], device: str) -> str | None:
    differing = _first_difference(package, rebuilt)
    on_the_cpu = package.target == "llvm" or bool(package.manifest.fallbacks)
    # Another release may spell the same numbers in other calls, which the twin then shows.
    if (differing and device != "cpu") or (
        (differing or on_the_cpu) and not _has_the_same_twin(package, rebuilt, samples)
    ):
        where = f", first at the layer '{differing}'" if differing else ""
        return f"the package is not what this model compiles to{where}; compile it again"
    if device == "sim" and (found := rebuilt.first_mismatch(samples[0])):
        return f"the simulator leaves the twin at '{found.name}', by {found.steps:g} steps of {found.format}"
    return None


def _check(
    package: Package,
    twin: Interpreter,
    computing: set[str],
    runtime: SourceRuntime,
    samples: Sequence[Sample],
    leniency: float = 1,
) -> LayerCheck:
    checked = 0
    for sample in samples:
        runtime.reset()
        first = sample | {port.name: port.start() for port in package.all_inputs if port.internal}
        results = _results(
            twin.graph,
            computing,
            runtime.trace(for_the_source(package, {port.name: sample[port.name] for port in package.inputs})),
        )
        if not (checked := sum(each.is_judged for each in results.values())):
            return LayerCheck(0, f"{runtime.name} shows none of its layers' results")
        if wrong := _wrong_layer(twin, first, results, package.manifest.delegate, leniency):
            return LayerCheck(checked, wrong)
    return LayerCheck(checked, None)


def check_layers(
    package: Package, rebuilt: Rebuilt, runtime: SourceRuntime, samples: Sequence[Sample], device: str
) -> LayerCheck:
    """`samples` hold every input, and `runtime` is traced."""
    graph = rebuilt.quantized.graph
    found = _check(package, Interpreter(graph, rebuilt.kernels), _computing(graph), runtime, samples)
    return found if found.complaint else replace(found, complaint=_complaint(package, rebuilt, samples, device))


def check_file(
    package: Package, rebuilt: Rebuilt, runtime: SourceRuntime, samples: Sequence[Sample], leniency: float
) -> LayerCheck:
    """A TFLite file is imported as any other would be. Its tensors have the names of the source's layers."""
    with tempfile.TemporaryDirectory() as folder:
        write_bytes(path := Path(folder, "model.tflite"), package.to_bytes())
        imported = stages.import_model(path, "llvm", Options(opt_level=0))
    graph = stages.quantize(stages.plan(stages.prepare(imported))).graph
    return _check(
        package,
        Interpreter(graph, rebuilt.kernels),
        _computing(graph) & _computing(rebuilt.imported.source.graph),
        runtime,
        samples,
        leniency,
    )
