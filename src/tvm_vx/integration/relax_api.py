"""Offloading parts of a TVM user's own Relax module."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import tvm
from tvm import relax

from tvm_vx import plugin, stages
from tvm_vx.byoc import ON_THE_SHADER, has_real_layers
from tvm_vx.codegen.cpu.build import relax_lowering, with_kernels_compiled
from tvm_vx.codegen.cpu.functions import KernelModule
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.partition.regions import CODEGEN, Partitioned, add_regions, partition
from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.frontend.model import Model
from tvm_vx.frontend.relax_module import model_of
from tvm_vx.integration.tvm_context import ThroughTvm, is_simulated, pass_options, target_of
from tvm_vx.ir.relax.passes import readable_functions, rewritten, with_attrs_of
from tvm_vx.notes import Notes, explained
from tvm_vx.options import OptionKeywords, Options
from tvm_vx.stages import Fixed, Planned
from tvm_vx.target import Target
from tvm_vx.tuning.candidates import tuned
from tvm_vx.tuning.records import Records
from tvm_vx.tuning.tasks import tuned_schedules

log = logging.getLogger(__name__)

_DATA = ("calibration", "quantization")


def _weights_among_inputs(function: Any) -> Sequence[Any]:
    """TVM's importers list the weights after `num_input` real inputs."""
    return list(function.params)[int(function.attrs["num_input"]) :] if "num_input" in function.attrs else []


def _bound(module: tvm.IRModule, params: Mapping[str, Any]) -> tvm.IRModule:
    """`params` gives tensors by their names in `main`, or a list for each function, as `detach_params` does."""
    functions = {variable.name_hint: each for variable, each in module.functions_items()}
    wanted: dict[str, dict[Any, Any]] = {}
    for name, value in params.items():
        if name in functions and isinstance(value, list | tuple):
            if len(weights := _weights_among_inputs(functions[name])) != len(value):
                raise InputError(f"params gives '{name}' {len(value)} tensors, and it takes {len(weights)} weights.")
            wanted[name] = dict(zip(weights, value))
        elif "main" in functions and name in [each.name for each in functions["main"].params]:
            wanted.setdefault("main", {})[name] = value
        else:
            raise InputError(f"params names '{name}', which is neither a function nor a parameter of main.")
    for name, values in wanted.items():
        module = relax.transform.BindParams(name, values)(module)
    return module


def _options_by_function(names: Sequence[str], options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Data is for every function, unless it is a dict whose keys are the functions' names."""
    found = {name: dict(options) for name in names}
    for key in (key for key in _DATA if options.get(key) is not None):
        if not names:
            raise InputError(
                f"`{key}=` was given, but no function can be offloaded; the warnings above say why. Fix open shapes "
                "with relax.transform.BindSymbolicVars."
            )
        if isinstance(given := options[key], Mapping) and given and set(given) <= set(names):
            for name in names:
                found[name][key] = given.get(name)
    return found


def _before_the_instruments(planned: Planned, fixed: Fixed, watch: ThroughTvm) -> Planned:
    """The same passes again, in sight of the current context's instruments, which do not see calibration's trials."""
    imported = replace(planned.imported, pipeline=replace(planned.imported.pipeline, run_pass=watch))
    prepared = stages.prepare(imported, fixed)
    graph = imported.pipeline.arrange(prepared.graph, planned.plan.arrangement) if not watch.refused else prepared.graph
    return replace(planned, imported=imported, graph=graph)


def _parts(model: Model, target: Target, options: Options, records: Records, prefix: str) -> Partitioned:
    assert target.chip is not None
    with tvm.transform.PassContext():  # The caller's settings are not meant for the kernels that calibration builds.
        best = tuned(records, stages.import_model(model, target, options))
    planned, watch = best.planned, ThroughTvm()
    if tvm.transform.PassContext.current().instruments:
        planned = _before_the_instruments(planned, best.choices, watch)
    final, choices = planned.imported.pipeline.lower(stages.quantize(planned).graph, best.choices)
    if watch.refused:
        # The plan was made for a graph that these passes had rewritten.
        fewer = replace(options, disabled_pass=[*options.disabled_pass, *watch.refused])
        with tvm.transform.PassContext():
            return _parts(model, target, fewer, records, prefix)
    notes = explained(planned) if planned.imported.is_planned or options.precision != "fp32" else Notes()
    # A function keeps its signature, so no conversion is left to a host program.
    parts = partition(final, target.chip, prefix=prefix, choices=choices)
    for node, refusal in {node.origin.source: refusal for node, refusal in parts.fallbacks.items()}.items():
        notes.add(f"'{node}' runs on the CPU: {refusal}.")
    return parts


@np.errstate(all="ignore")
def partition_for_vx(
    module: tvm.IRModule,
    target: Any = None,
    *,
    params: Mapping[str, Any] | None = None,
    tuning_records: PathLike | None = None,
    run_codegen: bool = True,
    **options: Unpack[OptionKeywords],
) -> tvm.IRModule:
    """Run the NPU's passes on each function and offload what the chip supports, ready for `tvm.compile`.

    `target` defaults to the current `Target`, or else to imx8mp. `options` are the fields of `Options`, and the
    current `PassContext` gives their level and further disabled passes. With `run_codegen` off, the regions stay Relax
    functions, for a later `relax.transform.RunCodegen()`.
    """
    wanted, records, context = target_of(target), Records(tuning_records), pass_options()
    assert wanted.chip is not None
    options.setdefault("opt_level", context["opt_level"])
    options["disabled_pass"] = sorted({*options.get("disabled_pass", ()), *context["disabled"]})
    module = _bound(module, params or {})
    builder, readable = relax.BlockBuilder(module.clone()), readable_functions(module, only_public=True)
    settings = _options_by_function([variable.name_hint for variable, *_ in readable], options)
    for number, (variable, function, graph) in enumerate(readable):
        name, given = variable.name_hint, settings[variable.name_hint]
        has_data = any(given.get(key) is not None for key in _DATA)
        if weights := _weights_among_inputs(function):
            complaint = (
                f"The function '{name}' takes weights as inputs, such as '{weights[0].name}', and the NPU needs them "
                "as constants. Give their values with `params=`."
            )
            if has_data:
                raise InputError(complaint)
            log.warning("%s", complaint)
        if not has_data and "precision" not in given:
            given["precision"] = "fp32"
            if has_real_layers(graph):
                log.warning("%s", ON_THE_SHADER)
        try:
            parts = _parts(model_of(name, graph), wanted, Options(**given), records, f"vx_function{number}_region_")
        except InputError as error:
            if len(readable) == 1 or not has_data:
                raise
            raise InputError(
                f"In the function '{name}': {error} To give each function its own data, write "
                f"calibration={{'{name}': samples, ...}}."
            ) from error
        builder.update_func(variable, rewritten(function, parts.main, callees=add_regions(builder, parts, wanted.chip)))
    if not run_codegen:
        return builder.get()
    plugin.register()
    generated = relax.transform.RunCodegen({CODEGEN: {"simulator": is_simulated(wanted)}})
    return generated(builder.get())


def _scheduled(module: tvm.IRModule, target: Target, records: Records) -> tvm.IRModule:
    """What stays on the CPU, as our fused kernels. TVM's default pipeline neither fuses nor tiles."""
    machine = machine_for(target.host)
    kernels = KernelModule(machine, {}, builder=relax.BlockBuilder(module.clone()))
    for variable, function, graph in readable_functions(module, only_public=True, quietly=True):
        kernels.schedules = tuned_schedules(records, graph, machine)
        made = kernels.function(graph, as_tuple=isinstance(function.ret_ty, relax.TupleType))
        kernels.builder.update_func(variable, with_attrs_of(function, made))
    return kernels.builder.get()


def relax_pipeline(
    target: Any = None,
    *,
    params: Mapping[str, Any] | None = None,
    tuning_records: PathLike | None = None,
    **options: Unpack[OptionKeywords],
) -> tvm.transform.Pass:
    """For `tvm.compile(module, target, relax_pipeline=...)`. It takes the arguments of `partition_for_vx`."""

    def offload(module: tvm.IRModule, _: Any) -> tvm.IRModule:
        return partition_for_vx(module, target, params=params, tuning_records=tuning_records, **options)

    def schedule(module: tvm.IRModule, _: Any) -> tvm.IRModule:
        return _scheduled(module, target_of(None), Records(tuning_records))

    def compile_kernels(module: tvm.IRModule, _: Any) -> tvm.IRModule:
        return with_kernels_compiled(module, machine_for(target_of(None).host))

    ours = (
        tvm.transform.module_pass(offload, 0, "PartitionForVX"),
        tvm.transform.module_pass(schedule, 1, "ScheduleKernels"),
    )
    last = tvm.transform.module_pass(compile_kernels, 0, "CompileKernels")
    return tvm.transform.Sequential([*ours, relax_lowering(), last], name="VXPipeline")
