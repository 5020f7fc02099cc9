"""The twin as a stored graph. LLVM compiles it when it is first run, since a package may never run it."""

import functools
import gzip
import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path

import tvm

from tvm_vx.codegen import cpu
from tvm_vx.codegen.cpu.build import build_functions
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.cpu.schedules import Schedule
from tvm_vx.codegen.cpu.store import WeightStore
from tvm_vx.codegen.host.library import objects_of
from tvm_vx.errors import InputError, first_line
from tvm_vx.files import cached_folder, digest
from tvm_vx.ir import ops
from tvm_vx.ir.garbage import collecting_rarely
from tvm_vx.ir.graph import Graph
from tvm_vx.ir.storage import graph_from_json, graph_to_json
from tvm_vx.package.archive import TWIN_GRAPH
from tvm_vx.package.weights import constant_at
from tvm_vx.progress import waiting
from tvm_vx.runtime.cpu_code import LIBRARY
from tvm_vx.runtime.driver.toolchain import link_library
from tvm_vx.target import Host

FORMAT_VERSION = 1
_FOLDER = "twin"


def twin_graph(entry_points: Mapping[str, Graph], schedules: Mapping[str, Schedule], store: WeightStore) -> bytes:
    content = {
        "format_version": FORMAT_VERSION,
        "entry_points": {name: graph_to_json(main, store.place) for name, main in entry_points.items()},
        "schedules": {layer: asdict(schedule) for layer, schedule in schedules.items()},
    }
    return gzip.compress(json.dumps(content).encode(), 6, mtime=0)


def _read(files: Mapping[str, bytes]) -> tuple[dict[str, Graph], dict[str, Schedule]]:
    try:
        content = json.loads(gzip.decompress(files[TWIN_GRAPH]))
        if content["format_version"] != FORMAT_VERSION:
            raise ValueError(f"it has format version {content['format_version']!r}")
        loaded = partial(constant_at, files)
        graphs = {name: graph_from_json(graph, loaded) for name, graph in content["entry_points"].items()}
        return graphs, {layer: Schedule(**fields) for layer, fields in content["schedules"].items()}
    except (EOFError, LookupError, OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read the package's twin: {first_line(error)}. Compile it again.") from error


@functools.cache
def _compiler_digest() -> str:
    """Of the code that makes kernels, so that no other version's are taken from the cache."""
    sources = sorted(path for package in (cpu, ops) for path in Path(package.__path__[0]).glob("*.py"))
    return digest(tvm.__version__, *(path.read_bytes() for path in sources))


@collecting_rarely()
def built_twin(files: Mapping[str, bytes]) -> tuple[dict[str, bytes], str]:
    """A package's files with the twin for this machine among them, and its folder."""
    machine = machine_for(Host())
    blocks = {name: content for name, content in files.items() if name.endswith(".weights")}

    def fill(folder: Path) -> None:
        (graphs, schedules), store = _read(files), WeightStore(blocks, own_block=f"{_FOLDER}.weights")
        with waiting("Compiling the twin, which is done once"), tvm.transform.PassContext():
            objects = objects_of(build_functions(graphs, machine, schedules, store))
        for name, content in objects.items():
            (folder / name).write_bytes(content)
        link_library(folder, LIBRARY)
        for name in objects:
            (folder / name).unlink()
        for name, content in store.files(_FOLDER).items():
            (folder / name).write_bytes(content)

    key = digest(_compiler_digest(), machine.name, *machine.features, files[TWIN_GRAPH], *blocks, *blocks.values())
    folder = cached_folder("twins", key, fill)
    made = {path.name: path.read_bytes() for path in folder.iterdir()}
    return blocks | {f"{_FOLDER}/{LIBRARY}": made.pop(LIBRARY), **made}, _FOLDER
