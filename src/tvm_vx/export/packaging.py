"""Putting a lowered model into a package."""

import json
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tvm_vx.codegen.cpu.build import build_functions
from tvm_vx.codegen.cpu.machine import Machine, machine_for
from tvm_vx.codegen.cpu.schedules import Schedule
from tvm_vx.codegen.cpu.store import WeightStore
from tvm_vx.codegen.host.library import linked, objects_of
from tvm_vx.codegen.host.program import host_code
from tvm_vx.codegen.host.twin import twin_graph
from tvm_vx.codegen.npu import printer
from tvm_vx.errors import InputError
from tvm_vx.export.manifests import manifest_of
from tvm_vx.export.range_graph import has_ranges, range_graph
from tvm_vx.ir.graph import Graph
from tvm_vx.options import Options
from tvm_vx.package.archive import PLAN_FILE, RANGE_GRAPH, TWIN_GRAPH, Package
from tvm_vx.package.decoders.task import StoredTask
from tvm_vx.package.manifest import MAIN, Build
from tvm_vx.package.program import Program
from tvm_vx.quantization.stored.writing import plan_text
from tvm_vx.runtime.cpu_code import LIBRARY
from tvm_vx.runtime.driver.regions import library_sources
from tvm_vx.runtime.driver.sdk import Sdk
from tvm_vx.runtime.driver.toolchain import default_compiler
from tvm_vx.stages import Imported, Lowered
from tvm_vx.target import Host
from tvm_vx.target.cost.schedule import Block


@dataclass(frozen=True)
class Findings:
    """What was learned of a model beside its stages."""

    notes: Sequence[str] = ()
    accuracy_by_layer: Mapping[str, float] = field(default_factory=dict)
    kernel_schedules: Mapping[str, Schedule] = field(default_factory=dict)
    driver_schedules: Mapping[str, list[Block]] | None = None
    task: StoredTask | None = None


@dataclass(frozen=True)
class _Toolchain:
    machine: Machine
    compiler: str | None
    """With none the objects are stored, and the machine that runs them links them."""
    flags: Sequence[str] = ()
    builds_the_twin: bool = False
    sysroot: str | None = None

    @property
    def build(self) -> Build:
        machine = self.machine
        return Build(f"cpu/{machine.family}", machine.triple, machine.cpu, machine.features)


def cross_flags(options: Options) -> list[str]:
    try:
        flags = shlex.split(options.cross_compiler_options)
    except ValueError as error:
        raise InputError(f"--cross-compiler-options cannot be split into words: {error}. Check its quotes.") from error
    if options.sysroot is not None and not Path(options.sysroot).is_dir():
        raise InputError(f"--sysroot '{options.sysroot}' is not a folder. Give the root of the board's file system.")
    # A folder with only the board's TIM-VX in it leaves the compiler its own C library.
    whole = options.sysroot is not None and (Path(options.sysroot) / "usr" / "include" / "stdio.h").exists()
    return [*flags, f"--sysroot={Path(options.sysroot or '').absolute()}"] if whole else flags


def _toolchains(imported: Imported) -> list[_Toolchain]:
    """The target's. A package for a board also gets one for this machine, so that it can be verified here."""
    options, wanted, here = imported.options, machine_for(imported.target.host), machine_for(Host())
    native = default_compiler() if shutil.which(shlex.split(default_compiler())[0]) else None
    flags, is_foreign = cross_flags(options), wanted.family != here.family
    roots = [flag.removeprefix("--sysroot=") for flag in flags if flag.startswith("--sysroot=")]
    own = _Toolchain(
        wanted,
        compiler=options.cross_compiler or (None if is_foreign else native),
        flags=flags,
        # With no NPU the twin is the product, and a board may have no compiler to build it with later.
        builds_the_twin=imported.target.chip is None or is_foreign or bool(options.cross_compiler),
        sysroot=str(options.sysroot or next(iter(roots), "")) or None,
    )
    return [own, _Toolchain(here, native)] if is_foreign else [own]


def _cpu_code(
    part: str, functions: Mapping[str, Graph], tools: _Toolchain, findings: Findings, store: WeightStore
) -> dict[str, bytes]:
    folder = f"{tools.build.folder}/{part}"
    objects = objects_of(build_functions(functions, tools.machine, findings.kernel_schedules, store))
    files = {LIBRARY: linked(objects, tools.flags, tools.compiler)} if tools.compiler else objects
    return store.files(folder) | {f"{folder}/{name}": content for name, content in files.items()}


def _linked_regions(sources: dict[str, bytes], tools: _Toolchain) -> dict[str, bytes]:
    if not (tools.compiler and sources and tools.sysroot and (board := Sdk.at(tools.sysroot))):
        return {}
    flags = [*tools.flags, *board.compile_flags, *board.link_flags]
    return {f"{tools.build.folder}/regions.so": linked(library_sources(sources), flags, tools.compiler)}


def package_of(lowered: Lowered, findings: Findings | None = None) -> Package:
    planned, imported, findings = lowered.planned, lowered.planned.imported, findings or Findings()
    main, chip, toolchains = lowered.partitioned.main, imported.target.chip, _toolchains(imported)
    sources = printer.source_files(lowered.npu_graphs) if lowered.npu_graphs else {}
    files = {f"regions/{name}": content for name, content in sources.items()}
    files |= {f"regions/{name}.json": json.dumps(each.to_json()).encode() for name, each in lowered.npu_graphs.items()}
    store, host = WeightStore(files), host_code(main) if chip else None
    if has_ranges(planned.plan) or (chip and imported.options.precision == "fp16"):
        files[RANGE_GRAPH] = range_graph(lowered.graph, planned.graph, planned.plan, store)
    if not toolchains[-1].builds_the_twin:
        files[TWIN_GRAPH] = twin_graph({MAIN: main}, findings.kernel_schedules, store)
    for tools in toolchains:
        if tools.builds_the_twin:
            files |= _cpu_code("twin", {MAIN: main}, tools, findings, store)
        if host and host.functions:
            files |= _cpu_code("host", host.functions, tools, findings, store)
        files |= _linked_regions(sources, tools)
    files |= store.own_block()
    if imported.is_planned:
        files[PLAN_FILE] = plan_text(planned.stored_plan).encode()
    program = host.program if host else Program.of_one_function(MAIN, len(main.inputs), len(main.outputs))
    manifest = replace(
        manifest_of(lowered, program, findings.accuracy_by_layer),
        builds=[tools.build for tools in toolchains],
        notes=list(findings.notes),
        task=findings.task,
        estimate=lowered.estimate(findings.driver_schedules, findings.task).stored() if chip else None,
    )
    return Package(manifest, files)
