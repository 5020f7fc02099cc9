"""Describing a lowered model in a manifest."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib import metadata
from typing import Any

from tvm_vx.codegen.cost import by_source, cpu_work, region_runs
from tvm_vx.codegen.npu.graph import NpuGraph, Tensor
from tvm_vx.codegen.partition.placement import working_nodes
from tvm_vx.export.range_graph import calibrated_limits, has_ranges
from tvm_vx.formats import precision_name
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.indices import index_limits
from tvm_vx.ir.graph import Node
from tvm_vx.package.input_limits import limits_of
from tvm_vx.package.manifest import (
    FORMAT_VERSION,
    Calibration,
    CompileOptions,
    Fallback,
    FrozenInput,
    KeptState,
    Layer,
    Manifest,
    Region,
    RegionTensor,
    SourceModel,
)
from tvm_vx.package.program import Program
from tvm_vx.quantization.plan import names
from tvm_vx.quantization.statistics.format_groups import HEADROOM
from tvm_vx.stages import Lowered, Planned


def _layer(source: str, nodes: list[Node], on_cpu: list[Node], sqnr_db: float | None) -> Layer:
    devices = ["npu"] * (len(on_cpu) < len(nodes)) + ["cpu"] * bool(on_cpu)
    tensors = [*nodes, *(node.args[1] for node in nodes if node.products)]
    formats = {precision_name(each.format, each.dtype) for each in tensors if each.dtype != "tuple"}
    reads = dict.fromkeys(arg.origin.source for node in nodes for arg in node.args if not arg.is_const)
    work = cpu_work(on_cpu)
    return Layer(
        name=source,
        op=nodes[0].origin.op_type,
        device="+".join(devices),
        format="+".join(sorted(formats, reverse=True)),
        macs=sum(node.products for node in nodes),
        cpu_macs=int(work["cpu_mac"]),
        cpu_elements=int(work["cpu_element"]),
        steps=len({node.origin.step for node in nodes} - {None}) or None,
        inputs=[name for name in reads if name != source],
        sqnr_db=sqnr_db,
    )


def _layers(lowered: Lowered, accuracy: Mapping[str, float]) -> list[Layer]:
    parts = lowered.partitioned
    sources = by_source(working_nodes(parts.whole))
    on_cpu = by_source(parts.fallbacks) if lowered.planned.imported.target.chip else sources
    return [_layer(name, nodes, on_cpu.get(name, []), accuracy.get(name)) for name, nodes in sources.items()]


def fallbacks_of(lowered: Lowered) -> list[Fallback]:
    found: dict[str, Fallback] = {}
    # The node's own obstacle comes before what it only inherits from its neighbours.
    for node, refusal in lowered.partitioned.fallbacks.items():
        source = node.origin.source
        found.setdefault(source, Fallback(source, node.origin.op_type, str(refusal), refusal.remedy))
    return list(found.values())


def region_of(name: str, graph: NpuGraph, runs: int) -> Region:
    def described(tensors: list[Tensor]) -> list[RegionTensor]:
        return [RegionTensor(tensor.shape, tensor.dtype, tensor.format) for tensor in tensors]

    return Region(name, runs, graph.memory_needed, described(graph.inputs), described(graph.outputs))


def _calibration(planned: Planned) -> Calibration | None:
    if (outcome := planned.outcome) is None:
        return None
    return Calibration(
        method=outcome.method,
        min_sqnr=planned.imported.options.min_sqnr,
        sqnr_db=round(outcome.accuracy.sqnr_db, 2),
        reached=outcome.shortfall is None,
        worst_part=str(outcome.accuracy.worst),
        set_aside=outcome.accuracy.set_aside,
        doubt=outcome.accuracy.doubt,
        detections=asdict(outcome.detections) if outcome.detections else None,
        task_score=outcome.scores[0].score if outcome.scores else None,
        task=outcome.plan.task,
        scores=[asdict(score) for score in outcome.scores],
    )


def _input_ranges(planned: Planned) -> dict[str, tuple[float, ...]]:
    """What calibration saw of each input that is stored in 16 bits. The tensors after it may hold no more."""
    if not planned.imported.is_planned:
        return {}
    named = names(planned.graph)
    entries = {node.name: planned.plan.tensors.get(named[node]) for node in planned.graph.inputs}
    return {
        name: (entry.low / HEADROOM, entry.high / HEADROOM)
        for name, entry in entries.items()
        if entry and entry.precision in ("fp16", "int16") and entry.low < entry.high
    }


def _input_limits(lowered: Lowered) -> dict[str, list[Any]]:
    """The CPU alone treats a NaN as the source does, and so does a model that looks for it."""
    planned, imported = lowered.planned, lowered.planned.imported
    source, visible = imported.model.graph, {port.name for port in lowered.inputs if not port.internal}
    integers = (node for node in source.inputs if node.dtype.startswith(("int", "uint")) and node.name in visible)
    indices = {node.name: list(ends) for node in integers if (ends := index_limits(source, node))}
    if imported.target.chip is None and not has_ranges(planned.plan):
        return indices
    looks_for_nan = any(node.name == "relax.isnan" for node in planned.graph.nodes)
    checked = [port for port in lowered.inputs if port.stored or not looks_for_nan]
    return indices | limits_of(checked, calibrated_limits(planned.graph, planned.plan, set(imported.model.feeds)))


def _kept_state(lowered: Lowered, runs: Mapping[str, int]) -> Iterator[KeptState]:
    main, positions = lowered.partitioned.main, {port.name: at for at, port in enumerate(lowered.inputs)}
    for name, output in lowered.planned.imported.model.feeds.items():
        given, made = main.inputs[positions[name]], main.outputs[output]
        if not made.is_a(ops.Item) or not (call := made.args[0]).is_a(ops.RegionCall) or runs[call.name] > 1:
            continue
        is_private = (
            main.used_once(given) and call.args.count(given) == 1 == main.outputs.count(made) and not main.users[made]
        )
        if is_private and lowered.inputs[positions[name]].stores_like(lowered.outputs[output]):
            yield KeptState(output, call.name, call.args.index(given), len(call.args) + made.as_(ops.Item).index)


def manifest_of(lowered: Lowered, program: Program, accuracy: Mapping[str, float]) -> Manifest:
    """`accuracy` has the decibels after each source layer."""
    imported, runs = lowered.planned.imported, region_runs(lowered.partitioned.main)
    model, chip, options = imported.model, imported.target.chip, imported.options
    return Manifest(
        format_version=FORMAT_VERSION,
        producer=f"tvm-vx {metadata.version('tvm-vx')}",
        model=SourceModel(model.path.name, model.model_format),
        target=imported.target.name,
        simulator_id=chip.simulator_id if chip else None,
        inputs=lowered.inputs,
        outputs=lowered.outputs,
        state=dict(model.state),
        program=program,
        regions=[region_of(name, graph, runs[name]) for name, graph in lowered.npu_graphs.items()],
        kept_state=[*_kept_state(lowered, runs)],
        nbgs_suit_a_board=True,
        simulates_its_nbgs=bool(chip and chip.simulates_its_nbgs),
        options=CompileOptions(
            options.precision,
            options.opt_level,
            tuple(options.disabled_pass),
            options.task,
            imported.data.known.anchors,
        ),
        frozen={name: FrozenInput(value.dtype.name, value.tolist()) for name, value in model.frozen.items()},
        signature=model.signature,
        cut_before=tuple(model.cuts.before),
        cut_after=tuple(model.cuts.after),
        choices=[
            (*decision, choice.chosen) for decision, choice in {**lowered.planned.choices, **lowered.choices}.items()
        ],
        layers=_layers(lowered, accuracy),
        fallbacks=fallbacks_of(lowered),
        calibration=_calibration(lowered.planned),
        input_ranges=_input_ranges(lowered.planned),
        input_limits=_input_limits(lowered),
        preprocessing=lowered.preprocessing,
        sound=imported.data.sound,
    )
