"""Reading a plan's file, which a user may have edited, and checking it against its model."""

import contextlib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from tvm_vx.errors import InputError, choices_hint, first_line
from tvm_vx.files import PathLike, read_text
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph
from tvm_vx.options import TASKS
from tvm_vx.quantization.plan import (
    FULL_LEVELS,
    PRECISIONS,
    WIDE_LEVELS,
    Arrangement,
    LayerPlan,
    Plan,
    Provenance,
    Structure,
    TensorPlan,
    names,
)
from tvm_vx.quantization.rounding.weights import keeps_its_numbers
from tvm_vx.quantization.stored import schema, upgrade
from tvm_vx.quantization.stored.identity import identity_of
from tvm_vx.quantization.stored.writing import FORMAT_VERSION
from tvm_vx.relay_passes.delegates.part_by_scale import can_be_parted, movable_sets
from tvm_vx.relay_passes.quantize.balance import scalable_sets
from tvm_vx.relay_passes.quantize.group_channels import chains
from tvm_vx.relay_passes.quantize.lower_per_channel import FORMS, is_per_channel
from tvm_vx.tasks.detect.heads import KINDS


@dataclass(frozen=True)
class SavedPlan:
    """A plan as its file has it. Part of it means something only beside its graph."""

    plan: Plan
    input_means: Mapping[str, Sequence[float]]
    path: PathLike | None = None
    """None for the plan inside a package or a tuning record, which no user edits."""

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        with _naming(self.path) if self.path else contextlib.nullcontext():
            yield

    def arrangement_for(self, prepared: Graph) -> Arrangement:
        with self.named_in_errors():
            _check_channels(self.plan.arrangement, prepared)
            _check_parts(self.plan.arrangement, prepared)
        return self.plan.arrangement

    def for_graph(self, graph: Graph) -> Plan:
        with self.named_in_errors():
            if self.path:
                _check_names(self.plan, graph)
            return upgrade.with_corrections(self.plan, self.input_means, graph)


def _entries(file: schema.File, section: str, kind: Any) -> dict[str, Any]:
    found = {}
    for name, entry in getattr(file, section).items():
        try:
            found[name] = msgspec.convert(entry, kind)
        except msgspec.ValidationError as error:
            raise InputError(f"'{name}' in [{section}] is wrong: {error}. Correct it, or save the plan again") from None
    return found


def _tensor(name: str, entry: schema.Tensor) -> TensorPlan:
    if entry.precision not in PRECISIONS:
        raise InputError(f"'{name}' has the precision '{entry.precision}'. {choices_hint(entry.precision, PRECISIONS)}")
    limits = entry.range or ((0, 0) if entry.precision.startswith("fp") else None)
    if limits is None or limits[0] > limits[1]:
        raise InputError(f"the range of '{name}' must be [low, high]")
    return TensorPlan(entry.precision, *(float(np.float32(end)) for end in limits))


def _levels(name: str, entry: schema.Layer) -> int:
    if entry.weight_levels in WIDE_LEVELS:  # It stays valid when the precision is edited.
        return entry.weight_levels if entry.precision == "int16" else FULL_LEVELS
    if not 2 <= entry.weight_levels <= FULL_LEVELS:
        raise InputError(f"the weight_levels of '{name}' must be a whole number from 2 to {FULL_LEVELS}")
    return entry.weight_levels


def _layers(file: schema.File) -> dict[str, LayerPlan]:
    corrections, offsets = _entries(file, "bias_corrections", tuple[bytes, ...]), _entries(file, "rounding", bytes)
    return {
        name: LayerPlan(
            _tensor(name, entry),
            _levels(name, entry),
            corrections.get(name, ()),
            entry.input_correlation,
            offsets.get(name, b""),
        )
        for name, entry in _entries(file, "layers", schema.Layer).items()
    }


def _arrangement(file: schema.File) -> Arrangement:
    digits = _entries(file, "channel_groups", schema.Digits)
    groups = {name: tuple(map(int, each)) for name, each in digits.items()}
    factors = _entries(file, "channel_factors", tuple[schema.Positive, ...])
    parts = (_entries(file, section, tuple[schema.Count, ...]) for section in ("channel_orders", "channel_runs"))
    return Arrangement(factors, groups, file.whole_layers, *parts)


def _provenance(file: schema.File) -> Provenance | None:
    if (model := file.model) is None:
        return None
    photos = msgspec.to_builtins(file.preprocessing or {})
    return Provenance(model.name, model.checksums, model.inputs, model.state, photos, model.names, model.anchors)


def _structure(file: schema.File) -> Structure:
    if file.graph:
        return Structure(**msgspec.structs.asdict(file.graph))
    return upgrade.structure_of(file.tensors, file.graph_version)


def _checked_file(text: str) -> schema.File:
    content = tomllib.loads(text)
    if (version := content.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"its format_version is {version!r}, and this tvm-vx reads up to {FORMAT_VERSION}. "
            "Upgrade tvm-vx if the file is newer"
        )
    try:
        file = msgspec.convert(content, schema.File)
    except msgspec.ValidationError as error:
        raise InputError(f"{error}. Correct it, or save the plan again") from None
    for name, form in file.per_channel.items():
        if form not in FORMS:
            raise InputError(f"'{name}' has the per-channel form '{form}'. {choices_hint(str(form), FORMS)}")
    if file.detector not in (None, *KINDS):
        raise InputError(f"its detector is {file.detector!r}. {choices_hint(str(file.detector), KINDS)}")
    if file.task not in (None, *TASKS):
        raise InputError(f"its task is {file.task!r}. {choices_hint(str(file.task), TASKS)}")
    if stray := [name for name in file.input_means if name not in file.layers]:
        raise InputError(f"[input_means] names '{stray[0]}', which is not in [layers]")
    return file


def parse_plan(text: str, path: PathLike | None = None) -> SavedPlan:
    file = _checked_file(text)
    plan = Plan(
        tensors={name: _tensor(name, entry) for name, entry in _entries(file, "tensors", schema.Tensor).items()},
        layers=_layers(file),
        per_channel=file.per_channel,
        structure=_structure(file),
        arrangement=_arrangement(file),
        input_levels=_entries(file, "input_levels", tuple[schema.Positive, schema.Positive]),
        task=file.task,
        detector=file.detector,
        made_for=_provenance(file),
    )
    means = {name: each for name, each in _entries(file, "input_means", tuple[schema.Number, ...]).items() if each}
    if means or file.unreached_clips:
        plan = replace(plan, known_as=identity_of(plan, means, file.unreached_clips))
    return SavedPlan(plan, means, path)


@contextlib.contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"The quantization file '{path}' cannot be used: {str(error).rstrip('.')}.") from None
    except (RecursionError, ValueError) as error:
        raise InputError(
            f"The quantization file '{path}' is not valid TOML: {first_line(error)}. Correct it."
        ) from error


def read_plan(path: PathLike) -> SavedPlan:
    text = read_text(path, "quantization file")
    with _naming(path):
        return parse_plan(text, path)


def _check_names(plan: Plan, graph: Graph) -> None:
    named = names(graph)
    layers = {name for node, name in named.items() if node.is_a(ops.Weighted) and not keeps_its_numbers(node)}
    tensors = {name for node, name in named.items() if node.is_real and node.format is None}
    per_channel = {name for node, name in named.items() if is_per_channel(node)}
    for section, given, known in (
        ("tensors", plan.tensors, tensors),
        ("layers", plan.layers, layers),
        ("per_channel", plan.per_channel, per_channel),
    ):
        if unknown := [name for name in given if name not in known]:
            hint = choices_hint(unknown[0], sorted(known))
            raise InputError(f"[{section}] names '{unknown[0]}', which this model lacks at this -O level. {hint}")
        if section != "per_channel" and (missing := sorted(known - set(given))):
            raise InputError(f"[{section}] has no entry for '{missing[0]}'. Add one, or save the plan again")


def _check_channels(plan: Arrangement, prepared: Graph) -> None:
    scalable = {name: each.tensors[0] for name, each in scalable_sets(prepared).items()} if plan.factors else {}
    divisible = {name: each.nodes[0] for name, each in chains(prepared).items()} if plan.groups else {}
    for name in plan.whole_layers:
        if name not in plan.groups or (name in divisible and len(chains(prepared)[name].nodes) == 1):
            raise InputError(f"whole_layers names '{name}', after which there are no groups. Save the plan again")
    for section, given, known in (("factors", plan.factors, scalable), ("groups", plan.groups, divisible)):
        for name, values in given.items():
            if name not in known or len(values) != known[name].shape[1]:
                raise InputError(
                    f"[channel_{section}] names '{name}' with {len(values)} channels, which this model lacks at "
                    "this -O level. Save the plan again"
                )


def _check_parts(plan: Arrangement, prepared: Graph) -> None:
    movable = movable_sets(prepared) if plan.orders else {}
    layers = {name: node for node, name in names(prepared).items() if is_per_channel(node)}
    wrong = [
        name
        for name, order in plan.orders.items()
        if name not in movable or sorted(order) != [*range(movable[name].makers[0].shape[1])]
    ]
    for name, lengths in plan.runs.items():
        fits = name in layers and all(lengths) and sum(lengths) == layers[name].shape[1]
        wrong += [] if fits and (len(lengths) == 1 or can_be_parted(layers[name])) else [name]
    if wrong:
        raise InputError(
            f"[channel_orders] or [channel_runs] does not fit this model's '{wrong[0]}'. Save the plan again"
        )
