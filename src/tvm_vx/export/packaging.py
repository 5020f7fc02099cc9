"""Putting a lowered model into a package."""

import json
import shlex
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from tvm_vx.codegen.cost import cpu_elements
from tvm_vx.codegen.cpu.build import build
from tvm_vx.codegen.cpu.machine import Machine, machine_for
from tvm_vx.codegen.cpu.schedules import Schedule
from tvm_vx.codegen.cpu.store import WeightStore
from tvm_vx.codegen.npu import printer
from tvm_vx.codegen.npu.graph import NpuGraph, Tensor
from tvm_vx.codegen.partition.placement import working_nodes
from tvm_vx.errors import InputError, SdkError
from tvm_vx.export.range_graph import calibrated_limits, has_ranges, range_graph
from tvm_vx.formats import precision_name
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.options import Options
from tvm_vx.package.archive import FORMAT_VERSION, RANGE_GRAPH, Package, limits_of
from tvm_vx.quantization.plan import Plan, names
from tvm_vx.quantization.search.planner import Outcome
from tvm_vx.quantization.statistics.format_groups import HEADROOM
from tvm_vx.quantization.stored.plan_file import plan_text
from tvm_vx.runtime.driver.regions import library_sources
from tvm_vx.runtime.driver.sdk import Sdk
from tvm_vx.runtime.driver.toolchain import default_compiler, link_library
from tvm_vx.stages import Compilation, Lowered
from tvm_vx.target import Host

PLAN_FILE = "quantization.toml"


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


def _linked(files: Mapping[str, bytes], flags: list[str], compiler: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="vxc-") as scratch:
        for name, content in files.items():
            (Path(scratch) / name).write_bytes(content)
        try:
            return link_library(Path(scratch), "library.so", flags, compiler).read_bytes()
        except SdkError as error:
            raise InputError(f"{error}\nCheck --cross-compiler, its options and --sysroot.") from error


def _objects(executable: Any) -> dict[str, bytes]:
    objects: dict[str, bytes] = {}

    def collect(_: str, paths: list[str], **__: Any) -> None:
        objects.update({Path(path).name: Path(path).read_bytes() for path in paths})

    collect.object_format = "o"  # type: ignore[attr-defined]
    with tempfile.TemporaryDirectory(prefix="vxc-") as scratch:
        executable.export_library(str(Path(scratch) / "library.so"), fcompile=collect, workspace_dir=scratch)
    return objects


def program_of(main: Graph) -> dict[str, Any] | None:
    """The calls of a graph that only passes tensors between regions. Values are numbered as they are made."""
    numbers: dict[Any, int] = {node: at for at, node in enumerate(main.inputs)}
    calls, count = [], len(numbers)
    for node in main.nodes:
        if node.is_a(ops.RegionCall):
            calls.append({"region": node.name, "inputs": [numbers[arg] for arg in node.args]})
            numbers[node], count = count, count + len(node.results)
        elif node.is_a(ops.Item):
            numbers[node] = numbers[node.args[0]] + node.as_(ops.Item).index
        elif not node.is_a(ops.Input):
            return None
    return {"calls": calls, "outputs": [numbers[node] for node in main.outputs]}


def _layers(lowered: Lowered, on_npu: bool) -> list[dict[str, Any]]:
    by_source: dict[str, list[Node]] = defaultdict(list)
    for node in working_nodes(lowered.partitioned.whole):
        by_source[node.origin.source].append(node)
    rows = []
    for source, nodes in by_source.items():
        on_cpu = {node for node in nodes if not on_npu or node in lowered.partitioned.fallbacks}
        devices = {"cpu" if node in on_cpu else "npu" for node in nodes}
        tensors = [each for node in nodes for each in (node, *node.args[1:2] * bool(node.products))]
        formats = {precision_name(each.format, each.dtype) for each in tensors if each.dtype != "tuple"}
        steps = {node.origin.step for node in nodes} - {None}
        reads = dict.fromkeys(arg.origin.source for node in nodes for arg in node.args if not arg.is_const)
        rows.append(
            {
                "name": source,
                "op": nodes[0].origin.op_type,
                "device": "+".join(sorted(devices, reverse=True)),
                "format": "+".join(sorted(formats, reverse=True)),
                "macs": sum(node.products for node in nodes),
                "cpu_elements": cpu_elements(on_cpu),
                "steps": len(steps) or None,
                "inputs": [name for name in reads if name != source],
            }
        )
    return rows


def fallbacks_of(lowered: Lowered) -> list[dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    # The node's own obstacle comes before what it only inherits from its neighbours.
    for node, refusal in lowered.partitioned.fallbacks.items():
        entry = {
            "node": node.origin.source,
            "op": node.origin.op_type,
            "reason": str(refusal),
            "remedy": refusal.remedy,
        }
        found.setdefault(node.origin.source, entry)
    return list(found.values())


def region_entry(name: str, graph: NpuGraph, runs: int) -> dict[str, Any]:
    def entry(tensor: Tensor) -> dict[str, Any]:
        return {
            "shape": list(tensor.shape),
            "dtype": tensor.dtype,
            "npu_format": tensor.format and tensor.format.to_json(),
        }

    tensors = {"inputs": [*map(entry, graph.inputs)], "outputs": [*map(entry, graph.outputs)]}
    return {"name": name, "runs": runs, "memory": graph.memory_needed, **tensors}


def _calibration(outcome: Outcome, min_sqnr: float) -> dict[str, Any]:
    figure = outcome.figure
    return {
        "method": outcome.method,
        "min_sqnr": min_sqnr,
        "sqnr_db": round(figure.sqnr_db, 2),
        "reached": outcome.shortfall is None,
        "worst_part": str(figure.worst),
        "set_aside": figure.set_aside,
        "doubt": figure.doubt,
        "detections": outcome.detections and asdict(outcome.detections),
        "task_score": outcome.task_score,
    }


def _input_ranges(graph: Graph, plan: Plan) -> dict[str, list[float]]:
    """What calibration saw of each input that is stored in 16 bits. The tensors after it may hold no more."""
    named = names(graph)
    entries = {node.name: plan.tensors.get(named[node]) for node in graph.inputs}
    return {
        name: [entry.low / HEADROOM, entry.high / HEADROOM]
        for name, entry in entries.items()
        if entry and entry.precision in ("fp16", "int16") and entry.low < entry.high
    }


class Packager:
    def __init__(self, compilation: Compilation, lowered: Lowered, schedules: Mapping[str, Schedule]) -> None:
        self._compilation, self._lowered, self._schedules = compilation, lowered, schedules
        self._wanted = machine_for(compilation.target.host)
        self._program = program_of(lowered.partitioned.main) if compilation.target.chip else None
        self.sources = printer.source_files(lowered.npu_graphs) if lowered.npu_graphs else {}
        self._weights = WeightStore(self.sources)
        self.executables: dict[str, Any] = {}
        """The target machine's, by their part: "twin" or "host"."""

    def host_objects(self) -> dict[str, bytes]:
        """The host's part with its weights inside, for a program that opens no package."""
        main = self._lowered.partitioned.main
        return {} if self._program else _objects(build(main, self._wanted, self._schedules, offloaded=True))

    def _build(self, folder: str, machine: Machine, compiler: str | None, flags: list[str]) -> dict[str, bytes]:
        """With no compiler the objects are stored, and the machine that runs them links them."""
        needs_host = self._compilation.target.chip is not None and self._program is None
        files: dict[str, bytes] = {}
        for part in ("twin", "host")[: 1 + needs_host]:
            self.executables[part] = build(
                self._lowered.partitioned.main, machine, self._schedules, offloaded=part == "host", store=self._weights
            )
            objects = _objects(self.executables[part])
            files |= self._weights.files(f"{folder}/{part}")
            linked = {"library.so": _linked(objects, flags, compiler)} if compiler else objects
            files |= {f"{folder}/{part}/{name}": content for name, content in linked.items()}
        roots = [flag.removeprefix("--sysroot=") for flag in flags if flag.startswith("--sysroot=")]
        root = (self._compilation.options.sysroot or next(iter(roots), None)) if machine is self._wanted else None
        if compiler and self.sources and root and (board := Sdk.at(root)):
            board_flags = [*flags, *board.compile_flags, *board.link_flags]
            files[f"{folder}/regions.so"] = _linked(library_sources(self.sources), board_flags, compiler)
        return files

    def _builds(self) -> tuple[list[dict[str, Any]], dict[str, bytes]]:
        options, wanted, here = self._compilation.options, self._wanted, machine_for(Host())
        native = default_compiler() if shutil.which(shlex.split(default_compiler())[0]) else None
        foreign = wanted.family != here.family
        # A package for a board also gets a build for this machine, so that it can be verified here.
        plans: list[tuple[Machine, str | None, list[str]]] = [(here, native, [])] if foreign else []
        plans.append((wanted, options.cross_compiler or (None if foreign else native), cross_flags(options)))
        entries, files = [], dict[str, bytes]()
        for machine, compiler, flags in plans:
            folder = f"cpu/{machine.family}"
            entries.append(
                {"folder": folder, "triple": machine.triple, "cpu": machine.cpu, "features": list(machine.features)}
            )
            files |= self._build(folder, machine, compiler, flags)
        return entries[::-1], files

    def _input_limits(self, plan: Plan) -> dict[str, list[Any]]:
        """The CPU alone treats a NaN as the source does, and so does a model that looks for it."""
        compilation, graph = self._compilation, self._compilation.real_graph
        looks_for_nan = any(node.name == "relax.isnan" for node in graph.nodes)
        checked = [port for port in self._lowered.inputs if port.stored or not looks_for_nan]
        if compilation.target.chip is None and not has_ranges(plan):
            return {}
        return limits_of(checked, calibrated_limits(graph, plan, set(compilation.model.feeds)))

    def package(self, plan: Plan) -> Package:
        compilation, lowered = self._compilation, self._lowered
        chip, options, outcome = compilation.target.chip, compilation.options, compilation.outcome
        files = {}
        if has_ranges(plan) or (chip and options.precision == "fp16"):
            files[RANGE_GRAPH] = range_graph(lowered.graph, compilation.real_graph, plan, self._weights)
        builds, built = self._builds()
        files |= built
        files |= {f"regions/{name}": content for name, content in self.sources.items()}
        files |= {
            f"regions/{name}.json": json.dumps(graph.to_json()).encode() for name, graph in lowered.npu_graphs.items()
        }
        if compilation.is_planned:
            files[PLAN_FILE] = plan_text(compilation.stamped(plan)).encode()
        runs = Counter(node.name for node in lowered.partitioned.main.nodes if node.is_a(ops.RegionCall))
        manifest = {
            "format_version": FORMAT_VERSION,
            "producer": f"tvm-vx {metadata.version('tvm-vx')}",
            "model": {"name": compilation.model.path.name, "format": compilation.model.model_format},
            "target": compilation.target.name,
            "simulator_id": chip and chip.simulator_id,
            "nbgs_suit_a_board": True,
            "simulates_its_nbgs": bool(chip and chip.simulates_its_nbgs),
            "options": {
                "precision": options.precision,
                "opt_level": options.opt_level,
                "disabled_pass": list(options.disabled_pass),
            },
            "inputs": [port.to_json() for port in lowered.inputs],
            "outputs": [port.to_json() for port in lowered.outputs],
            "state": dict(compilation.model.state),
            "frozen": {
                name: {"dtype": value.dtype.name, "value": value.tolist()}
                for name, value in compilation.model.frozen.items()
            },
            "choices": [[*decision, offer.chosen] for decision, offer in lowered.choices.offers.items()],
            "builds": builds,
            "regions": [region_entry(name, graph, runs[name]) for name, graph in lowered.npu_graphs.items()],
            "program": self._program,
            "layers": _layers(lowered, chip is not None),
            "fallbacks": fallbacks_of(lowered),
            "calibration": outcome and _calibration(outcome, options.min_sqnr),
            "input_ranges": _input_ranges(compilation.real_graph, plan) if compilation.is_planned else {},
            "input_limits": self._input_limits(plan),
            "preprocessing": compilation.preprocessing and compilation.preprocessing.to_json(),
            "signature": compilation.model.signature,
            "cut_after": list(compilation.model.cut_after),
            "notes": compilation.notes,
        }
        return Package(manifest, files)
