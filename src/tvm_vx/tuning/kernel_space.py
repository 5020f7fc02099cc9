"""A layer as a MetaSchedule workload, and our tilings as its design space.

A trace tiles the workload as the kernel is tiled, and notes its decisions on the root block. What is timed and shipped
is our kernel for those decisions, which also packs the weights, pads the input and, in bands, mixes its rows.
"""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tvm_vx.codegen.cpu import schedules
from tvm_vx.codegen.cpu.machine import Machine
from tvm_vx.codegen.cpu.schedules import Schedule
from tvm_vx.ir import ops
from tvm_vx.tuning.meta import annotations
from tvm_vx.tuning.tasks import Task

_COUNTS = ("rows", "vectors", "unroll", "planes", "strip", "band")
# The mixed rows of a strip of bands should stay in the second cache.
_FLOATS_IN_A_STRIP = 32_000


def workload(task: Task) -> tvm.IRModule:
    """The layer's sums and bias. An integer layer's operands are steps from zero."""
    layer, (given, total) = task.layer, ("int16", "int32") if task.integers else ("float32", "float32")
    x, weights = (te.placeholder(arg.shape, given, name) for arg, name in zip(layer.args, ("x", "weights")))
    bias = te.placeholder(layer.args[2].shape, total, "bias")
    window, taps = layer.as_(ops.Windowed), [te.reduce_axis((0, extent), "k") for extent in layer.args[1].shape[1:]]

    top, left, bottom, right = window.padding

    def shifted(batch: Any, channel: Any, row: Any, column: Any) -> Any:
        inside = te.all(row >= top, row < height + top, column >= left, column < width + left)
        return te.if_then_else(inside, x[batch, channel, row - top, column - left], te.const(0, given))

    image = x
    if any(window.padding):
        *outer, height, width = layer.args[0].shape
        image = te.compute((*outer, height + top + bottom, width + left + right), shifted, "padded")

    def summed(*index: Any) -> Any:
        batch, channel, *pixel = index
        first = channel // (layer.shape[1] // window.groups) * layer.args[1].shape[1] if window.groups > 1 else 0
        steps = zip(pixel, taps[1:], window.strides, window.dilation)
        value = image[(batch, first + taps[0], *(at * stride + tap * dilation for at, tap, stride, dilation in steps))]
        return te.sum(value.astype(total) * weights[(channel, *taps)].astype(total), taps)

    sums = te.compute(layer.shape, summed, "sums")
    result = te.compute(layer.shape, lambda *index: sums[index] + bias[index[1]], "result")
    return tvm.IRModule({"main": te.create_prim_func([x, weights, bias, result]).with_attr("tvm_vx.layer", task.name)})


def schedule_of(module: Any) -> Schedule:
    noted = annotations(module)
    rows, vectors, unroll, *rest = (int(noted[f"vx.{name}"]) for name in _COUNTS)
    outside, parallel = (bool(int(noted[f"vx.{name}"])) for name in ("channels_outside", "parallel"))
    return Schedule(str(noted["vx.lanes"]), rows, vectors, unroll, outside, parallel, *rest)


class Space:
    def __init__(self, task: Task, machine: Machine, threaded: bool) -> None:
        self.task, self.module, self._machine = task, workload(task), machine
        self._offered = schedules.options(task.layer)
        # With one thread, nothing can be learnt about more.
        self._offered["parallel"] = self._offered["parallel"] if threaded else [task.default.parallel]
        self._offered["band"] = [1] if task.integers else self._offered["band"]
        self._random = random.Random(0)

    def decided(self, schedule: Schedule, sampled: bool = False) -> Any:
        """The decisions alone, which are all that evolution needs. With `sampled`, the counts are left open."""
        return self._noted(tvm.s_tir.Schedule(self.module, seed=1, debug_mask=0), schedule, sampled)

    def _noted(self, made: Any, schedule: Schedule, sampled: bool = False) -> Any:
        root = made.get_sblock("root")
        for name in _COUNTS:
            offered = self._offered[name]
            decision = None if sampled else offered.index(getattr(schedule, name))
            count = made.sample_categorical(offered, [1 / len(offered)] * len(offered), decision)
            made.annotate(root, f"vx.{name}", count)
        made.annotate(root, "vx.lanes", schedule.lanes)
        for name in ("channels_outside", "parallel"):
            made.annotate(root, f"vx.{name}", int(getattr(schedule, name)))
        return made

    def traced(self, schedule: Schedule) -> Any:
        made = tvm.s_tir.Schedule(self.module, seed=1, debug_mask=0)
        loops, rank = made.get_loops(made.get_sblock("sums")), self.task.layer.rank
        pixels, channels = loops[0 if rank == 2 else 3], loops[1]
        by_channels = schedule.lanes == "channels"

        def split(loop: Any, factor: int) -> Any:
            # TVM's simplifier fails on a factor that is larger than its loop.
            return made.split(loop, [None, min(factor, int(made.get(loop).extent))])

        across, rows = split(pixels if by_channels else channels, schedule.rows)
        whole, lanes = split(channels if by_channels else pixels, self._machine.lanes)
        along, vectors = split(whole, schedule.vectors)
        depth, unrolled = split(loops[rank], schedule.unroll)
        outer = (along, across) if by_channels == schedule.channels_outside else (across, along)
        made.reorder(
            outer[0], *loops[2 : rank - 1], outer[1], depth, *loops[rank + 1 :], unrolled, rows, vectors, lanes
        )
        if schedule.parallel:
            made.parallel(outer[0])
        for loop in (unrolled, rows, vectors):
            made.unroll(loop)
        made.vectorize(lanes)
        # Last: once the root is annotated, TVM changes loops in place, in the workload that all traces share.
        return self._noted(made, schedule)

    def offers(self, schedule: Schedule) -> bool:
        return all(value in self._offered[name] for name, value in vars(schedule).items())

    def fits(self, schedule: Schedule) -> bool:
        """Whether a tile's sums and the factors of its shorter side stay in registers."""
        tile = schedules.effective(self.task.layer, schedule, self._machine.lanes)
        return tile.rows * tile.vectors + min(tile.rows, tile.vectors) + 1 <= self._machine.registers

    def identity(self, schedule: Schedule) -> Schedule:
        """Equal for schedules that give the same kernel."""
        return schedules.effective(self.task.layer, schedule, self._machine.lanes)

    def mutated(self, schedule: Schedule) -> Schedule:
        knobs = [name for name, offered in self._offered.items() if len(offered) > 1]
        changes = {
            name: self._random.choice(self._offered[name])
            for name in self._random.sample(knobs, 1 + self._random.getrandbits(1))
        }
        return Schedule(**vars(schedule) | changes)

    def _rating(self, schedule: Schedule) -> float:
        is_last = self.task.group.layout(self.task.group.root).channels_last
        return schedules.cycles_per_product(self.task.layer, schedule, self._machine.lanes, is_last)

    def _banded(self, schedule: Schedule, band: int) -> Schedule:
        _, inputs, rows, _ = self.task.layer.args[1].shape
        room = _FLOATS_IN_A_STRIP // (inputs * (band + rows - 1) * self.task.layer.shape[3])
        return replace(schedule, band=band, strip=max(each for each in self._offered["strip"] if each <= max(room, 1)))

    def likeliest(self) -> list[Schedule]:
        """The default, the best tiles in bands, what our rules rate next, and the default with each knob turned."""
        default, tiles = self.task.default, itertools.product(*(self._offered[x] for x in ("lanes", "rows", "vectors")))
        others = [replace(default, lanes=lanes, rows=rows, vectors=vectors) for lanes, rows, vectors in tiles]
        rated = sorted(filter(self.fits, others), key=self._rating)
        banded = [self._banded(each, band) for each in (default, rated[0]) for band in self._offered["band"][1:]]
        promising = [each for each in sorted(banded, key=self._rating) if self._rating(each) < self._rating(default)]
        turned = [
            Schedule(**vars(default) | {name: value})
            for name in ("channels_outside", "parallel", "strip", "planes", "unroll")
            for value in self._offered[name][:: max(len(self._offered[name]) - 1, 1)]
        ]
        return [default, *promising[:4], *itertools.chain.from_iterable(zip(rated, turned)), *rated]

    def features(self, schedule: Schedule) -> list[float]:
        """For the cost model. Ratios to the default let it carry what it has learnt to other layers."""
        layer, default = self.task.layer, self.task.default
        tile, usual = self.identity(schedule), self.identity(default)
        rated = [self._rating(each) for each in (tile, usual)]
        sizes = [layer.shape[1], layer.size // layer.shape[1], layer.args[1].value[0].size, layer.args[1].shape[1]]
        return [
            *(rated[0] / rated[1], rated[0], tile.rows * tile.vectors, tile.lanes == "channels"),
            *(tile.rows, tile.vectors, tile.unroll, tile.planes, tile.strip, tile.band),
            *(tile.channels_outside, tile.parallel),
            *(mine == theirs for mine, theirs in zip(vars(tile).values(), vars(usual).values())),
            *(*map(math.log2, sizes), bool(self.task.integers)),
        ]

    def generator(self) -> Any:
        def sketches(_: Any) -> list[Any]:
            shapes = itertools.product(*(self._offered[name] for name in ("lanes", "channels_outside", "parallel")))
            return [
                self.decided(Schedule(lanes, channels_outside=outside, parallel=parallel), sampled=True)
                for lanes, outside, parallel in shapes
            ]

        return ms.space_generator.ScheduleFn(sketches, [], [_FitsRegisters(self)], {_TurnKnobs(self): 1.0})


@derived_object
class _FitsRegisters(ms.postproc.PyPostproc):
    def __init__(self, space: Space) -> None:
        self._space = space

    def _initialize_with_tune_context(self, context: Any) -> None: ...

    def apply(self, made: Any) -> bool:
        return self._space.fits(schedule_of(made.mod))

    def clone(self) -> Any:
        return _FitsRegisters(self._space)


@derived_object
class _TurnKnobs(ms.mutator.PyMutator):
    def __init__(self, space: Space) -> None:
        self._space = space

    def _initialize_with_tune_context(self, context: Any) -> None: ...

    def apply(self, trace: Any, *_: Any) -> Any:
        trace.apply_to_schedule(made := tvm.s_tir.Schedule(self._space.module, debug_mask=0), remove_postproc=True)
        return self._space.decided(self._space.mutated(schedule_of(made.mod))).trace

    def clone(self) -> Any:
        return _TurnKnobs(self._space)


@derived_object
class Features(ms.feature_extractor.PyFeatureExtractor):
    def __init__(self, spaces: Sequence[Space]) -> None:
        self._spaces = {space.task.name: space for space in spaces}

    def extract_from(self, context: Any, candidates: Sequence[Any]) -> list[Any]:
        space = self._spaces[str(context.task_name)]
        return [tvm.runtime.tensor(np.array([space.features(schedule_of(each.sch.mod))], float)) for each in candidates]
