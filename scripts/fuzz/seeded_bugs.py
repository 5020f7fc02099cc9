"""Show that the fuzzer can fail: patch one bug at a time into the compiler, and look for a graph that it makes wrong.

    python -m scripts.fuzz.seeded_bugs [BUG ...]

A bug is caught by a wrong value, not a crash, in a graph that is right without it. Exits with 1 if one is missed.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np

from scripts.fuzz.recipe import Recipe
from scripts.fuzz.verdict import Outcome, verdict
from tvm_vx.codegen.npu import lower_region
from tvm_vx.codegen.npu.graph_builder import Lowering
from tvm_vx.codegen.npu.ops import convolution
from tvm_vx.formats import Array, Format
from tvm_vx.ir.builders.builder import const
from tvm_vx.ir.graph import Node
from tvm_vx.quantization.rounding import weights as formats
from tvm_vx.quantization.statistics.format_groups import FormatGroup
from tvm_vx.relay_passes.quantize import drop_clips, equalize, quantize

_MOST_GRAPHS = 150
_LAYERS = ("convolution", "dense", "dilated")
_CALIBRATED = ("calibrated", "demanding", "uint8", "int16")
_CODED = (*_CALIBRATED, "mixed")


@dataclass(frozen=True)
class Bug:
    owner: Any
    attribute: str
    broken: Callable[..., Any]
    """Stands in for the attribute, and gets the original first."""
    steps: tuple[str, ...] = _LAYERS
    modes: tuple[str, ...] = _CODED
    """To save time, the fuzzer's graphs that have none of these steps and modes are skipped."""
    simulator: bool = False

    @contextmanager
    def seeded(self) -> Iterator[None]:
        original = getattr(self.owner, self.attribute)
        with mock.patch.object(self.owner, self.attribute, lambda *args, **more: self.broken(original, *args, **more)):
            yield


def _in_weights(change: Callable[[Array, Format], Array]) -> Bug:
    def broken(original: Callable[..., tuple[Node, Node]], *args: Any) -> tuple[Node, Node]:
        weights, bias = original(*args)
        return (
            const(change(weights.value, weights.format), weights.format, "float32") if weights.format else weights
        ), bias

    return Bug(quantize, "rounded_weights", broken)


def _bias_dropped(original: Callable[..., tuple[Node, Node]], *args: Any) -> tuple[Node, Node]:
    weights, bias = original(*args)
    return weights, const(0 * bias.value)


def _in_ranges(factor: float) -> Bug:
    def broken(original: Callable[..., Any], tie: FormatGroup, precision: str) -> Any:
        plan = original(tie, precision)
        return replace(plan, low=plan.low * factor, high=plan.high * factor)

    return Bug(FormatGroup, "plan", broken, modes=("uint8",))


def _second_layer_not_rescaled(original: Callable[..., Array], values: Array, layer: Node) -> Array:
    return original(np.ones_like(values), layer)


def _in_calls(call: str, steps: tuple[str, ...], change: Callable[[dict[str, Any]], dict[str, Any]]) -> Bug:
    def broken(original: Callable[..., Any], lowering: Lowering, name: str, *tensors: Any, **parameters: Any) -> Any:
        return original(lowering, name, *tensors, **parameters | (change(parameters) if name == call else {}))

    return Bug(Lowering, "emit", broken, steps, simulator=True)


def _operands_swapped(
    original: Callable[..., Any], lowering: Lowering, name: str, inputs: Any, *rest: Any, **more: Any
) -> Any:
    return original(lowering, name, inputs[::-1] if name == "Sub" else inputs, *rest, **more)


def _zero_point_off_by_one(original: Callable[..., Any], *args: Any) -> Any:
    x, weights, bias = original(*args)
    if weights.dtype == "uint8":
        weights = replace(weights, data=np.maximum(weights.data, 1) - 1)
    return [x, weights, bias]


BUGS = {
    "weights-zeroed": _in_weights(lambda values, _: 0 * values),
    "weights-a-tenth-too-large": _in_weights(lambda values, _: values * 1.1),
    "weights-two-steps-low": _in_weights(lambda values, stored: values - 2 * stored.scale),
    "kernel-mirrored": _in_weights(lambda values, _: values[..., ::-1] if values.ndim == 4 else values),
    "weights-in-four-bits": Bug(formats, "weight_format", lambda made, weights, bias, x, _: made(weights, bias, x, 15)),
    "bias-dropped": Bug(quantize, "rounded_weights", _bias_dropped),
    "ranges-a-fifth-short": _in_ranges(0.8),
    "ranges-far-too-wide": _in_ranges(32),
    "every-clip-dropped": Bug(
        drop_clips,
        "clip_limits",
        lambda limits, node: limits(node) and (-np.inf, np.inf),
        ("clip",),
        ("int16", "mixed"),
    ),
    "equalized-on-one-side": Bug(equalize, "along_inputs", _second_layer_not_rescaled),
    "weight-codes-one-low": Bug(convolution, "_operands", _zero_point_off_by_one, modes=("uint8",), simulator=True),
    "sums-unscaled-in-fp16": Bug(
        convolution, "_form", lambda form, *args: replace(form(*args), gain=1), modes=("mixed",), simulator=True
    ),
    "padding-on-the-wrong-side": _in_calls("Conv2d", _LAYERS, lambda given: {"padding": np.roll(given["padding"], 2)}),
    "padding-counted-in-averages": _in_calls(
        "Pool2d", ("pool",), lambda given: {"type": given["type"].replace("_ANDROID", "")}
    ),
    "half-pixel-ignored": _in_calls("Resize", ("resize",), lambda _: {"half_pixel": False}),
    "softmax-too-sharp": _in_calls("Softmax", ("softmax",), lambda _: {"beta": 1.1}),
    "subtraction-reversed": Bug(Lowering, "emit", _operands_swapped, ("combine", "chain"), simulator=True),
    "no-detours-through-fp32": Bug(
        lower_region, "goes_through_fp32", lambda *_: False, ("activation", "clip"), simulator=True
    ),
}


def catching_graph(bug: Bug) -> tuple[int, Recipe, str] | None:
    """How many graphs it took, the one that caught the bug, and what was wrong."""
    recipes = (
        each
        for each in map(Recipe.random, itertools.count())
        if each.mode in bug.modes and any(kind in bug.steps for kind, _ in each.steps)
    )
    judge = functools.partial(verdict, simulator=bug.simulator)
    for count, recipe in enumerate(itertools.islice(recipes, _MOST_GRAPHS), 1):
        with bug.seeded():
            found = judge(recipe)
        if found.outcome == Outcome.WRONG and not found.crashed and judge(recipe).outcome != Outcome.WRONG:
            return count, recipe, found.reason
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bugs", nargs="*", metavar="BUG", help=f"by default all: {', '.join(BUGS)}")
    names, missed = parser.parse_args().bugs or [*BUGS], 0
    if unknown := set(names) - set(BUGS):
        parser.error(f"no such bug: {', '.join(sorted(unknown))}")
    for name in names:
        caught = catching_graph(BUGS[name])
        missed += caught is None
        print(
            f"{name}: graph {caught[0]}, seed {caught[1].seed}: {caught[2]}" if caught else f"{name}: MISSED",
            flush=True,
        )
    print(f"{len(names)} seeded bugs, {len(names) - missed} caught")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
