"""A quantization plan as a TOML file that users can edit."""

import contextlib
import tomllib
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tomlkit
from tomlkit.items import Array, InlineTable, Item, Trivia, Whitespace

from tvm_vx.destinations import SEAL, sealed
from tvm_vx.errors import InputError, choices_hint, first_line
from tvm_vx.files import PathLike, read_text
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph
from tvm_vx.quantization.plan import (
    FULL_LEVELS,
    PRECISIONS,
    WIDE_LEVELS,
    Arrangement,
    LayerPlan,
    Plan,
    Provenance,
    Retired,
    TensorPlan,
    names,
)
from tvm_vx.quantization.rounding.weights import keeps_its_numbers
from tvm_vx.relay_passes.quantize.balance import scalable_sets
from tvm_vx.relay_passes.quantize.group_channels import chains
from tvm_vx.relay_passes.quantize.lower_per_channel import FORMS, is_per_channel
from tvm_vx.tasks.detect.heads import KINDS

FORMAT_VERSION = 3
_SECTIONS = (
    *("tensors", "layers", "per_channel", "channel_factors", "channel_groups", "rounding"),
    *("model", "preprocessing", "input_levels", "bias_corrections", "input_means"),
)
_SETTINGS = ("format_version", "graph_version", "detector", "unreached_clips")
_PHOTO_SETTINGS = ("mean", "std", "channel_order", "fit", "pad_value", "camera")
_HEADER = """\
# A tvm-vx quantization plan. Compile with --quantization FILE to use it; no calibration data is needed.
# A precision is uint8, int16, fp16 or fp32. A layer's precision is that of its input and its weights.
"""
_LARGEST_RANGE = 1e30


def _array(values: Iterable[float]) -> Array:
    # In one go: tomlkit indexes an array anew for each value that is appended.
    parts: list[Item] = [part for value in values for part in (Whitespace(", "), tomlkit.item(float(value)))]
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
    (entry := tomlkit.inline_table()).update(table)
    return entry


def _provenance_sections(made_for: Provenance) -> dict[str, Mapping[str, Any]]:
    model = {"name": made_for.model.encode(errors="replace").decode(), "checksums": list(made_for.checksums)}
    ports = {"inputs": _inline(made_for.inputs), "state": _inline(made_for.state)}
    return {"model": model | ports, "preprocessing": made_for.preprocessing}


def plan_text(plan: Plan) -> str:
    layers, arrangement = plan.layers.items(), plan.arrangement
    sections: dict[str, Mapping[str, Any]] = {
        **(_provenance_sections(plan.made_for) if plan.made_for else {}),
        "tensors": {name: _entry(tensor) for name, tensor in plan.tensors.items()},
        "layers": {name: _layer_entry(layer) for name, layer in layers},
        "per_channel": plan.per_channel,
        "input_levels": {name: _array(ends) for name, ends in plan.input_levels.items()},
        "bias_corrections": {name: [*map(_base64, layer.corrections)] for name, layer in layers if layer.corrections},
        "channel_factors": {name: _array(values) for name, values in arrangement.factors.items()},
        "channel_groups": {name: "".join(map(str, labels)) for name, labels in arrangement.groups.items()},
        "rounding": {name: _base64(layer.rounding_offsets) for name, layer in layers if layer.rounding_offsets},
    }
    settings = {"format_version": FORMAT_VERSION, "graph_version": arrangement.graph_version, "detector": plan.detector}
    parts = [_HEADER, f"# {SEAL}\n", tomlkit.dumps({key: value for key, value in settings.items() if value})]
    for title, entries in sections.items():
        if entries or title in ("tensors", "layers", "per_channel"):
            # An entry at a time, because filling one tomlkit table takes the square of its length.
            parts += [f"\n[{title}]\n", *(tomlkit.dumps({name: entry}) for name, entry in entries.items())]
    return sealed("".join(parts).encode()).decode()


def _numbers(values: Any, what: str) -> list[float]:
    if not isinstance(values, list) or not all(
        type(each) in (int, float) and abs(each) < _LARGEST_RANGE for each in values
    ):
        raise InputError(f"{what} must be a list of finite numbers")
    return [float(each) for each in values]


def _known_keys(table: Any, known: tuple[str, ...], where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table")
    if unknown := [key for key in table if key not in known]:
        raise InputError(f"{where} has the unknown key '{unknown[0]}'. {choices_hint(unknown[0], known)}")
    return table


def _tensor(name: str, entry: Any, *more_keys: str) -> TensorPlan:
    precision = str(_known_keys(entry, ("precision", "range", *more_keys), f"'{name}'").get("precision"))
    if precision not in PRECISIONS:
        raise InputError(f"'{name}' has the precision '{precision}'. {choices_hint(precision, PRECISIONS)}")
    limits = _numbers(entry.get("range", [0, 0] if precision.startswith("fp") else None), f"the range of '{name}'")
    if len(limits) != 2 or limits[0] > limits[1]:
        raise InputError(f"the range of '{name}' must be [low, high]")
    return TensorPlan(precision, *(float(np.float32(end)) for end in limits))


def _channels(factors: Mapping[str, Any], groups: Mapping[str, Any]) -> Arrangement:
    plan = Arrangement({name: tuple(_numbers(each, f"the factors of '{name}'")) for name, each in factors.items()})
    if wrong := [name for name, values in plan.factors.items() if not min(values, default=0) > 0]:
        raise InputError(f"the factors of '{wrong[0]}' must be above zero")
    for name, digits in groups.items():
        if not (isinstance(digits, str) and digits.isascii() and digits.isdigit()):
            raise InputError(f"the groups of '{name}' must be a text with one digit for each channel")
        plan.groups[name] = tuple(map(int, digits))
    return plan


def _bytes(text: Any, what: str) -> bytes:
    try:
        return b64decode(text, validate=True)
    except (TypeError, ValueError):
        raise InputError(f"the {what} is damaged. Delete that line, or save the plan again") from None


def _layer(name: str, entry: Any, corrections: Any, rounding: Any) -> LayerPlan:
    given = _tensor(name, entry, "weight_levels", "input_correlation")
    levels = entry.get("weight_levels", FULL_LEVELS)
    if type(levels) is int and levels in WIDE_LEVELS:  # It stays valid when the precision is edited.
        levels = levels if given.precision == "int16" else FULL_LEVELS
    elif type(levels) is not int or not 2 <= levels <= FULL_LEVELS:
        raise InputError(f"the weight_levels of '{name}' must be a whole number from 2 to {FULL_LEVELS}")
    smooth = _numbers(entry.get("input_correlation", [0, 0]), f"the input_correlation of '{name}'")
    if len(smooth) != 2 or not 0 <= min(smooth) <= max(smooth) < 1:
        raise InputError(f"the input_correlation of '{name}' must be two numbers from 0 to below 1")
    listed = corrections if isinstance(corrections, list) else [corrections]
    decoded = tuple(_bytes(each, f"bias correction of '{name}'") for each in listed)
    return LayerPlan(given, levels, decoded, (smooth[0], smooth[1]), _bytes(rounding, f"rounding of '{name}'"))


def _provenance(model: Any, photos: Any) -> Provenance:
    kinds = {"name": str, "checksums": list, "inputs": dict, "state": dict}
    _known_keys(model, tuple(kinds), "[model]")
    if wrong := [key for key, kind in kinds.items() if not isinstance(model.get(key), kind)]:
        raise InputError(f"the {wrong[0]} in [model] is missing or damaged. Save the plan again")
    for key, value in _known_keys(photos, _PHOTO_SETTINGS, "[preprocessing]").items():
        if key in ("mean", "std"):
            _numbers(value if isinstance(value, list) else [value], f"the {key} in [preprocessing]")
        elif not isinstance(value, int if key == "pad_value" else str):
            raise InputError(f"the {key} in [preprocessing] is damaged. Save the plan again")
    return Provenance(model["name"], tuple(map(str, model["checksums"])), model["inputs"], model["state"], photos)


def _levels(name: str, ends: Any) -> tuple[float, float]:
    found = _numbers(ends, f"the input levels of '{name}'")
    if len(found) != 2 or not 0 < found[0] <= found[1]:
        raise InputError(f"the input levels of '{name}' must be two rising numbers above zero")
    return found[0], found[1]


def _retired(means: Mapping[str, Any], clips: Any, layers: Collection[str]) -> Retired:
    if not isinstance(clips, list):
        raise InputError("unreached_clips must be a list of names")
    if stray := [name for name in means if name not in layers]:
        raise InputError(f"[input_means] names '{stray[0]}', which is not in [layers]")
    listed = {name: tuple(_numbers(each, f"the input means of '{name}'")) for name, each in means.items() if each != []}
    return Retired(listed, tuple(map(str, clips)))


def parse_plan(text: str) -> Plan:
    content = tomllib.loads(text)
    if (version := content.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"its format_version is {version!r}, and this tvm-vx reads up to {FORMAT_VERSION}. "
            "Upgrade tvm-vx if the file is newer"
        )
    _known_keys(content, (*_SETTINGS, *_SECTIONS), "the file")
    tables = {name: content.get(name, {}) for name in _SECTIONS}
    if wrong := [name for name, table in tables.items() if not isinstance(table, dict)]:
        raise InputError(f"'{wrong[0]}' must be a table")
    if (graph_version := content.get("graph_version", 1)) not in (1, 2):
        raise InputError(f"its graph_version is {graph_version!r}, and this tvm-vx knows 1 and 2. Upgrade tvm-vx")
    for name, form in tables["per_channel"].items():
        if form not in FORMS:
            raise InputError(f"'{name}' has the per-channel form '{form}'. {choices_hint(str(form), FORMS)}")
    if (detector := content.get("detector")) not in (None, *KINDS):
        raise InputError(f"its detector is {detector!r}. {choices_hint(str(detector), KINDS)}")
    return Plan(
        {name: _tensor(name, entry) for name, entry in tables["tensors"].items()},
        {
            name: _layer(name, entry, tables["bias_corrections"].get(name, []), tables["rounding"].get(name, ""))
            for name, entry in tables["layers"].items()
        },
        dict(tables["per_channel"]),
        replace(_channels(tables["channel_factors"], tables["channel_groups"]), graph_version=graph_version),
        {name: _levels(name, ends) for name, ends in tables["input_levels"].items()},
        detector,
        _provenance(tables["model"], tables["preprocessing"]) if "model" in content else None,
        _retired(tables["input_means"], content.get("unreached_clips", []), tables["layers"]),
    )


def _check_names(plan: Plan, graph: Graph) -> None:
    named = names(graph)
    layers = {name: node for node, name in named.items() if node.is_a(ops.Weighted) and not keeps_its_numbers(node)}
    tensors = {name for node, name in named.items() if node.is_real and node.format is None}
    per_channel = {name for node, name in named.items() if is_per_channel(node)}
    for section, given, known in (
        ("tensors", plan.tensors, tensors),
        ("layers", plan.layers, set(layers)),
        ("per_channel", plan.per_channel, per_channel),
    ):
        if unknown := [name for name in given if name not in known]:
            hint = choices_hint(unknown[0], sorted(known))
            raise InputError(f"[{section}] names '{unknown[0]}', which this model lacks at this -O level. {hint}")
        if section != "per_channel" and (missing := sorted(known - set(given))):
            raise InputError(f"[{section}] has no entry for '{missing[0]}'. Add one, or save the plan again")


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Errors in a plan name its file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"The quantization file '{path}' cannot be used: {str(error).rstrip('.')}.") from None
    except (RecursionError, ValueError) as error:
        raise InputError(
            f"The quantization file '{path}' is not valid TOML: {first_line(error)}. Correct it."
        ) from error


def read_plan(path: PathLike, graph: Graph | None = None) -> Plan:
    """With `graph`, the plan has to fit it."""
    text = read_text(path, "quantization file")
    with naming(path):
        plan = parse_plan(text)
    if graph is not None:
        check_plan(path, plan, graph)
    return plan


def check_plan(path: PathLike, plan: Plan, graph: Graph) -> None:
    with naming(path):
        _check_names(plan, graph)


def check_channels(path: PathLike, plan: Arrangement, prepared: Graph) -> None:
    scalable = {name: each.tensors[0] for name, each in scalable_sets(prepared).items()}
    divisible = {name: each.nodes[0] for name, each in chains(prepared).items()}
    with naming(path):
        for section, given, known in (("factors", plan.factors, scalable), ("groups", plan.groups, divisible)):
            for name, values in given.items():
                if name not in known or len(values) != known[name].shape[1]:
                    raise InputError(
                        f"[channel_{section}] names '{name}' with {len(values)} channels, which this model lacks at "
                        "this -O level. Save the plan again"
                    )
