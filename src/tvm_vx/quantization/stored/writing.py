"""Writing a quantization plan as a TOML file that users can edit."""

from base64 import b64encode
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import tomlkit
from tomlkit.items import Array, InlineTable, Item, Trivia, Whitespace

from tvm_vx.destinations import SEAL, sealed
from tvm_vx.quantization.plan import (
    LayerPlan,
    Plan,
    Provenance,
    Structure,
    TensorPlan,
)

FORMAT_VERSION = 7
_HEADER = """\
# A tvm-vx quantization plan. Compile with --quantization FILE to use it; no calibration data is needed.
# A precision is uint8, int16, fp16 or fp32. A layer's precision is that of its input and its weights.
"""


def _array(values: Iterable[float], kind: type = float) -> Array:
    # In one go: tomlkit indexes an array anew for each value that is appended.
    parts: list[Item] = [part for value in values for part in (Whitespace(", "), tomlkit.item(kind(value)))]
    return Array(parts[1:], Trivia())


def _entry(tensor: TensorPlan, **more: int | Array) -> InlineTable:
    # Nine digits give a float32 back exactly.
    ends = (float(f"{end:.9g}") for end in (tensor.low, tensor.high))
    entry = tomlkit.inline_table()
    entry.update(precision=tensor.precision, range=_array(ends), **more)
    return entry


def _layer_entry(layer: LayerPlan) -> InlineTable:
    smooth = {"input_correlation": _array(layer.correlation)} if any(layer.correlation) else {}
    return _entry(layer.input, weight_levels=layer.levels, **smooth)


def _base64(content: bytes) -> str:
    return b64encode(content).decode()


def _inline(table: Mapping[str, Any]) -> InlineTable:
    (entry := tomlkit.inline_table()).update(
        {name: _inline(value) if isinstance(value, dict) else value for name, value in table.items()}
    )
    return entry


def _provenance_sections(made_for: Provenance) -> dict[str, Mapping[str, Any]]:
    model = {"name": made_for.model.encode(errors="replace").decode(), "checksums": list(made_for.checksums)}
    ports = {"inputs": _inline(made_for.inputs), "state": _inline(made_for.state)}
    given = {"names": list(made_for.names), "anchors": made_for.anchors and _array(made_for.anchors)}
    return {
        "model": model | ports | {key: value for key, value in given.items() if value},
        "preprocessing": made_for.preprocessing,
    }


def _structure_section(structure: Structure) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(structure).items() if value != {}}
    return {name: _inline(value) if isinstance(value, dict) else value for name, value in fields.items()}


def plan_text(plan: Plan) -> str:
    layers, arrangement = plan.layers.items(), plan.arrangement
    sections: dict[str, Mapping[str, Any]] = {
        **(_provenance_sections(plan.made_for) if plan.made_for else {}),
        "graph": _structure_section(plan.structure),
        "tensors": {name: _entry(tensor) for name, tensor in plan.tensors.items()},
        "layers": {name: _layer_entry(layer) for name, layer in layers},
        "per_channel": plan.per_channel,
        "input_levels": {name: _array(ends) for name, ends in plan.input_levels.items()},
        "bias_corrections": {name: [*map(_base64, layer.corrections)] for name, layer in layers if layer.corrections},
        "channel_factors": {name: _array(values) for name, values in arrangement.factors.items()},
        "channel_groups": {name: "".join(map(str, labels)) for name, labels in arrangement.groups.items()},
        "channel_orders": {name: _array(order, int) for name, order in arrangement.orders.items()},
        "channel_runs": {name: _array(lengths, int) for name, lengths in arrangement.runs.items()},
        "rounding": {name: _base64(layer.rounding_offsets) for name, layer in layers if layer.rounding_offsets},
    }
    settings = {
        "format_version": FORMAT_VERSION,
        "task": plan.task,
        "detector": plan.detector,
        "whole_layers": list(arrangement.whole_layers),
    }
    parts = [_HEADER, f"# {SEAL}\n", tomlkit.dumps({key: value for key, value in settings.items() if value})]
    for title, entries in sections.items():
        if entries or title in ("tensors", "layers", "per_channel"):
            # An entry at a time, because filling one tomlkit table takes the square of its length.
            parts += [f"\n[{title}]\n", *(tomlkit.dumps({name: entry}) for name, entry in entries.items())]
    return sealed("".join(parts).encode()).decode()
