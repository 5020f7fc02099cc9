"""Plans of earlier versions, brought up to the present one as they are loaded. Nothing else knows of them.

Versions 1 and 2 hold their inputs' means, and do not say what model they are for. Up to version 3, the form of the
graph shows only in the names of its tensors.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tvm_vx.errors import InputError
from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.quantization.plan import FULL_LEVELS, NARROWER_LEVELS, LayerPlan, Plan, Structure, names
from tvm_vx.quantization.rounding.offsets import with_offsets
from tvm_vx.quantization.rounding.weights import corrected, is_integer, weight_format


def _directions(tensors: Collection[str]) -> dict[str, str]:
    """Apart, for a layer that has a backward tensor."""
    found: dict[str, str] = {}
    for name in tensors:
        for bar in re.finditer(r"(?= \| )", name):
            layer, is_apart = name[: bar.start()], "backward" in name[bar.start() :]
            found[layer] = "apart" if is_apart else found.get(layer, "joined")
    return found


def _onnx_forms(tensors: Collection[str]) -> dict[str, str]:
    """The nodes of ONNX's definitions have capitals, and our own roles have none."""
    in_relax = {name.removesuffix(f" | {ops.Opaque.op}") for name in tensors} - set(tensors)
    defined = {name[: gap.start()] for name in tensors for gap in re.finditer(r" [ |]*(?=[A-Z])", name)}
    return dict.fromkeys(sorted(in_relax), "relax") | dict.fromkeys(sorted(defined), "definition")


def structure_of(tensors: Collection[str], graph_version: int) -> Structure:
    return Structure(
        keeps_composites=graph_version > 1,
        compresses_embeddings=graph_version > 1,
        fuses_cells=any(name.endswith(ops.GatedSum.op) for name in tensors),
        directions=_directions(tensors),
        onnx_forms=_onnx_forms(tensors),
        import_version=1,
    )


def _was_learned_for(layer: Node, plan: LayerPlan) -> bool:
    """The user may have edited the precision and the levels since."""
    _, weights, bias = layer.args
    x = Format.uint8(plan.input.low, plan.input.high)
    tried = dict.fromkeys((min(plan.levels, FULL_LEVELS), FULL_LEVELS, *NARROWER_LEVELS))
    formats = (weight_format(weights.value, bias.value, x, levels) for levels in tried)
    return any(with_offsets(stored.encode(weights.value), plan.rounding_offsets) is not None for stored in formats)


def with_corrections(plan: Plan, input_means: Mapping[str, Sequence[float]], graph: Graph) -> Plan:
    """With a correction of each bias in place of the means."""
    steps: dict[str, list[Node]] = defaultdict(list)
    for node, name in names(graph).items():
        if node.is_a(ops.Weighted):
            steps[name].append(node)
    layers = dict(plan.layers)
    for name, layer in plan.layers.items():
        if name not in steps:
            continue
        if plan.made_for is None and layer.rounding_offsets and not _was_learned_for(steps[name][0], layer):
            raise InputError(
                f"the rounding of '{name}' was learned for other weights. Calibrate this model with --calibration, or "
                "if it is the same, delete that line of [rounding]"
            )
        if (means := input_means.get(name)) and is_integer(layer.input.format):
            if len(means) != (channels := steps[name][0].args[0].shape[1]):
                raise InputError(f"'{name}' has {channels} input channels but {len(means)} input means")
            layers[name] = corrected(layer, steps[name], means)
    return replace(plan, layers=layers)
