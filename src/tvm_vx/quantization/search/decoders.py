"""Planning a large decoder, whose time goes into reading its weights.

There is nothing to search: weights get 8 bits, each dense layer takes its input in digits, and the rest stays in fp32.
So the samples are run twice, and no trial holds a copy of the weights.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.frontend.model import Model
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.package.state import State
from tvm_vx.pipeline import Pipeline
from tvm_vx.progress import progress
from tvm_vx.quantization.evaluation.accuracy import AccuracyResult
from tvm_vx.quantization.interpreter import Interpreter, Watchers
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.quantization.plan import LayerPlan, Plan, Structure, TensorPlan, names
from tvm_vx.quantization.search import outcome
from tvm_vx.quantization.search.outcome import Goal, Outcome
from tvm_vx.quantization.statistics.samples import Given, Samples
from tvm_vx.quantization.statistics.stream import checked
from tvm_vx.tasks import best_class
from tvm_vx.verification.measure.parts import WELL_ABOVE_THE_FLOOR_DB, Measure
from tvm_vx.verification.measure.readings import readings

_LEAST_WEIGHTS, _MOST_ROWS, _LEAST_SHARE = 12_000_000, 16, 0.8
# Three digits have 24 bits, so room for what no sample showed costs nothing.
_HEADROOM = 16
_MEASURED_SAMPLES = 128


def is_a_large_decoder(graph: Graph) -> bool:
    """Whether most of many weights are in dense layers that each see a few rows."""
    layers = [node for node in graph.nodes if node.is_a(ops.Weighted)]
    few_rows = {x.args[1] for x in layers if x.is_a(ops.Dense) and x.shape[0] <= _MOST_ROWS and not x.args[1].format}
    count, whole = (sum(each.size for each in weights) for weights in (few_rows, {x.args[1] for x in layers}))
    are_all_dense = all(node.is_a(ops.Dense) for node in layers) and not any(x.is_a(ops.Recurrent) for x in graph.nodes)
    return are_all_dense and count >= max(_LEAST_WEIGHTS, _LEAST_SHARE * whole)


def _outputs(
    interpreter: Interpreter, model: Model, samples: Iterable[Given], watchers: Watchers
) -> Iterator[list[Array]]:
    """Those that users read, for each sample."""
    program, state = interpreter.watched(watchers), State.of(model.inputs, model.feeds)
    for each in samples:
        state.advance(made := interpreter.run(state.completed(checked(each.sample, each.position)), program))
        yield [made[at].copy() for at in _read(model)]


def _read(model: Model) -> list[int]:
    return [at for at, port in enumerate(model.outputs) if not port.internal]


def _with_peaks(graph: Graph, model: Model, samples: Samples) -> tuple[dict[Node, float], list[list[Array]]]:
    reference = Interpreter(graph, Kernels(), read_only=True, reuse_buffers=True)
    peaks = {node: 0.0 for node in graph.nodes if node.is_a(ops.Dense)}

    def take_in(layer: Node) -> None:
        peaks[layer] = max(peaks[layer], float(np.abs(reference[layer.args[0]]).max()))

    made = _outputs(
        reference, model, progress(samples, "Calibrating"), {layer: partial(take_in, layer) for layer in peaks}
    )
    return peaks, [each for at, each in enumerate(made) if at < _MEASURED_SAMPLES]


def _accuracy(model: Model, expected: Sequence[list[Array]], got: Sequence[list[Array]], task: str) -> AccuracyResult:
    how_read = readings(model.graph, model.feeds.values())
    measure = Measure([model.outputs[at] for at in _read(model)], [how_read[at] for at in _read(model)], expected)
    worst = min(measure.judge(got), key=lambda part: part.sqnr_db)
    chooser = (
        best_class.best_class_in(task, 0, np.stack([x[0] for x in expected])) if task in best_class.NAMES else None
    )
    scores = chooser.scores([(chooser.result(a), chooser.result(b)) for a, b in zip(expected, got)]) if chooser else []
    return AccuracyResult(worst, False, 0, None, worst, scores)


def plan_decoder(
    graph: Graph, structure: Structure, model: Model, samples: Samples, pipeline: Pipeline, goal: Goal
) -> Outcome:
    (peaks, expected), named, task = (
        _with_peaks(graph, model, samples),
        names(graph),
        goal.task.task if goal.task else "",
    )
    plan = Plan(
        tensors={name: TensorPlan("fp32") for node, name in named.items() if node.is_real},
        layers={
            named[x]: LayerPlan(TensorPlan("fp32", -_HEADROOM * peak, _HEADROOM * peak)) for x, peak in peaks.items()
        },
        structure=structure,
        task=task if task in best_class.NAMES else goal.stated_task,
    )
    twin = Interpreter(pipeline.quantize(graph, plan, "fp32"), Kernels(), read_only=True, reuse_buffers=True)
    first = progress(itertools.islice(samples, len(expected)), "Measuring", len(expected))
    accuracy = _accuracy(model, expected, list(_outputs(twin, model, first, {})), task)
    is_wrong = outcome.is_wrong(graph, plan, accuracy, goal)
    shortfall = outcome.missed(accuracy, goal, bool(accuracy.scores) and accuracy.sqnr_db >= WELL_ABOVE_THE_FLOOR_DB)
    remedy = " The weights have 8 bits. --precision int16 gives them 16, and takes about twice the time."
    return Outcome(
        plan, accuracy, "minmax", shortfall and shortfall + remedy, scores=accuracy.scores, is_wrong=is_wrong
    )
