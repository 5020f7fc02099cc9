"""Plans of versions 1 and 2, which hold their inputs' means and do not say what model they are for."""

from collections import defaultdict
from dataclasses import replace

from tvm_vx.errors import InputError
from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.quantization.plan import FULL_LEVELS, NARROWER_LEVELS, LayerPlan, Plan, names
from tvm_vx.quantization.rounding.offsets import with_offsets
from tvm_vx.quantization.rounding.weights import corrected, is_integer, weight_format


def _was_learned_for(layer: Node, plan: LayerPlan) -> bool:
    """The user may have edited the precision and the levels since."""
    _, weights, bias = layer.args
    x = Format.uint8(plan.input.low, plan.input.high)
    tried = dict.fromkeys((min(plan.levels, FULL_LEVELS), FULL_LEVELS, *NARROWER_LEVELS))
    formats = (weight_format(weights.value, bias.value, x, levels) for levels in tried)
    return any(with_offsets(stored.encode(weights.value), plan.rounding_offsets) is not None for stored in formats)


def upgraded(plan: Plan, graph: Graph) -> Plan:
    """With a correction of each bias in place of the means."""
    steps: dict[str, list[Node]] = defaultdict(list)
    for node, name in names(graph).items():
        steps[name] += [node] * node.is_a(ops.Weighted)
    layers = dict(plan.layers)
    for name, layer in plan.layers.items():
        if (
            plan.made_for is None
            and layer.rounding_offsets
            and steps[name]
            and not _was_learned_for(steps[name][0], layer)
        ):
            raise InputError(
                f"the rounding of '{name}' was learned for other weights. Calibrate this model with --calibration, or "
                "if it is the same, delete that line of [rounding]"
            )
        if (means := plan.retired.input_means.get(name)) and steps[name] and is_integer(layer.input.format):
            if len(means) != (channels := steps[name][0].args[0].shape[1]):
                raise InputError(f"'{name}' has {channels} input channels but {len(means)} input means")
            layers[name] = corrected(layer, steps[name], means)
    return replace(plan, layers=layers)
