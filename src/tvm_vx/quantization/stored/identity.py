"""The text by which tuning records know a plan.

Users keep records, so this text is part of their format. It is spelled out, and borrows no repr and no file writer:
a field that is added to a plan changes no key until it is added here.
"""

import json
from collections.abc import Iterator, Mapping, Sequence

from tvm_vx.quantization.plan import Plan, TensorPlan

_START = """\
# A tvm-vx quantization plan. Compile with --quantization FILE to use it; no calibration data is needed.
# A precision is uint8, int16, fp16 or fp32. A layer's precision is that of its input and its weights.
format_version = 1
"""


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False).replace("\x7f", "\\u007f")


def _tensor_text(entry: TensorPlan) -> str:
    return f'precision = "{entry.precision}", range = [{entry.low:.9g}, {entry.high:.9g}]'


def _lines(plan: Plan, means: Mapping[str, Sequence[float]], clips: Sequence[str]) -> Iterator[str]:
    yield _START
    yield "[tensors]"
    yield from (f"{_quoted(name)} = {{ {_tensor_text(entry)} }}" for name, entry in plan.tensors.items())
    yield "\n[layers]"
    for name, layer in plan.layers.items():
        smooth = f", input_correlation = {list(layer.correlation)}" if any(layer.correlation) else ""
        yield f"{_quoted(name)} = {{ {_tensor_text(layer.input)}, weight_levels = {layer.levels}{smooth} }}"
    yield "\n[per_channel]"
    yield from (f'{_quoted(name)} = "{form}"' for name, form in plan.per_channel.items())
    yield "\n[input_means]"
    for name, layer in plan.layers.items():
        if name in means:
            yield f"{_quoted(name)} = {list(means[name])}"
        else:
            yield from (f"correction {_quoted(name)} {each.hex()}" for each in layer.corrections)
    for name, layer in plan.layers.items():
        if layer.rounding_offsets:
            yield f"nudges {_quoted(name)} {layer.rounding_offsets.hex()}"
    yield from (f"factors {_quoted(name)} {list(each)}" for name, each in plan.arrangement.factors.items())
    yield from (f"groups {_quoted(name)} {list(each)}" for name, each in plan.arrangement.groups.items())
    yield from (f"whole {_quoted(name)}" for name in plan.arrangement.whole_layers)
    yield from (f"order {_quoted(name)} {list(each)}" for name, each in plan.arrangement.orders.items())
    yield from (f"runs {_quoted(name)} {list(each)}" for name, each in plan.arrangement.runs.items())
    yield from (f"unreached {_quoted(name)}" for name in clips)


def identity_of(plan: Plan, means: Mapping[str, Sequence[float]] | None = None, clips: Sequence[str] = ()) -> str:
    """`means` and `clips` are what a plan's file held beside the fields of `plan`."""
    return plan.known_as or "\n".join(_lines(plan, means or {}, clips)) + "\n"
