"""The NPU as a back end of TVM's three BYOC passes: the check of a pattern's match, and `relax.ext.vx`."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm

from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.codegen.npu.graph_builder import OPS, Refusal
from tvm_vx.codegen.npu.lower_region import lower_region
from tvm_vx.codegen.npu.statements import DATA_TYPES
from tvm_vx.codegen.partition.placement import place
from tvm_vx.errors import InputError, UnsupportedError, choices_hint
from tvm_vx.formats import FP32
from tvm_vx.integration.source_module import source_module
from tvm_vx.integration.tvm_context import current_target, is_simulated, pass_options
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.decomposition import decomposed
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph
from tvm_vx.ir.relax.calls import matched_function, without_composites
from tvm_vx.ir.relax.reader import read_function
from tvm_vx.pipeline import Pipeline
from tvm_vx.quantization.plan import Plan, Structure
from tvm_vx.target import Chip, find_chip

log = logging.getLogger(__name__)

_OPTIONS = ("chip", "simulator")
ON_THE_SHADER = (
    "With no calibration data, layers of real numbers stay in fp32, which runs on the NPU's slow shader. "
    "To use the NN engine, give `calibration=` to the pipeline or to partition_for_vx."
)


def has_real_layers(graph: Graph) -> bool:
    return any(node.is_a(ops.Weighted) and node.args[0].format is None for node in graph.nodes)


@np.errstate(all="ignore")
def _lowered(given: Graph, chip: Chip) -> NpuGraph:
    """One NPU graph that takes and gives exactly the tensors of `given`."""
    pipeline = Pipeline(chip, **pass_options())
    prepared = pipeline.prepare(given, Structure(), calibrated=False, choices=Choices())
    graph = pipeline.finished(prepared, Plan(), "fp32")
    graph = decomposed(graph, keep=OPS)
    for node, refusal in place(graph, chip, {})[1].items():
        raise UnsupportedError(f"{node.name}: {refusal}")
    outputs = (Builder(node.origin).op(ops.Quantize(FP32), node) if node.is_real else node for node in graph.outputs)
    try:
        lowered = lower_region(Graph(graph.inputs, tuple(outputs)), chip)
    except Refusal as refusal:
        raise UnsupportedError(str(refusal)) from refusal
    for node, tensor in zip((*given.inputs, *given.outputs), (*lowered.inputs, *lowered.outputs)):
        if node.dtype != tensor.dtype or node.dtype not in DATA_TYPES:
            raise UnsupportedError(f"it takes or gives {node.dtype}, which the NPU holds in another type")
    if not {tensor for call in lowered.operations for tensor in call.inputs}.issuperset(lowered.inputs):
        raise UnsupportedError("its result does not depend on one of its inputs")
    return lowered


def supports(match: Any) -> bool:
    """The support check is the lowering attempt. What is computed inside a match may not be read outside it."""
    inner = {variable for variable, value in match.matched_bindings.items() if not value.same_as(match.matched_expr)}
    if any(user not in match.matched_bindings for variable in inner for user in match.var_usages.get(variable, ())):
        return False
    try:
        graph = read_function(matched_function(match))
        return bool(graph.inputs) and bool(_lowered(graph, find_chip(current_target().name)).operations)
    except InputError:
        return False


def _region(function: Any, chip: Chip) -> NpuGraph:
    if "vx_chip" in function.attrs:  # The passes have run.
        return lower_region(read_function(function), chip)
    try:
        lowered = _lowered(graph := read_function(without_composites(function)), chip)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"The NPU cannot run the function '{str(function.attrs['global_symbol'])[:80]}': {error}. "
            "Give FuseOpsByPattern bind_constants=True, and a pattern of your own the check `tvm_vx.byoc.supports`."
        ) from error
    if has_real_layers(graph):
        log.warning("%s", ON_THE_SHADER)
    return lowered


def generate(functions: Sequence[Any], options: Any, _constant_names: Any) -> list[tvm.runtime.Module]:
    """The options are `chip` and `simulator`. Both default to what the current `Target` says."""
    given, target = {str(name): value for name, value in (options or {}).items()}, current_target()
    for name in given.keys() - _OPTIONS:
        raise InputError(f"RunCodegen: the back end vx has no option '{name}'. {choices_hint(name, _OPTIONS)}")
    chips = {
        find_chip(str(each.attrs.get("vx_chip", given.get("chip", target.name)))).simulator_id for each in functions
    }
    if len(chips) > 1:
        raise InputError(f"The module has regions for {' and '.join(sorted(chips))}. Partition it for one chip.")
    chip = find_chip(chips.pop())
    regions = {str(function.attrs["global_symbol"]): _region(function, chip) for function in functions}
    return [source_module(regions, chip, bool(given.get("simulator", is_simulated(target))))]
