"""The twin as a stored graph. LLVM compiles it when it is first run, since a package may never run it."""

import gzip
import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path

import tvm

from tvm_vx.codegen.cpu.build import build_functions
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.cpu.schedules import Schedule
from tvm_vx.codegen.cpu.store import WeightStore
from tvm_vx.codegen.host.library import objects_of
from tvm_vx.errors import InputError, first_line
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


@collecting_rarely()
def build_twin(files: Mapping[str, bytes], part: str, folder: Path) -> None:
    """Writes the library for this machine into `folder`, with the files that say where its weights are."""
    blocks = {name: content for name, content in files.items() if name.endswith(".weights")}
    (graphs, schedules), store = _read(files), WeightStore(blocks, own_block=f"{part}.weights")
    with waiting("Compiling the twin, which is done once"), tvm.transform.PassContext():
        objects = objects_of(build_functions(graphs, machine_for(Host()), schedules, store))
    for name, content in objects.items():
        (folder / name).write_bytes(content)
    link_library(folder, LIBRARY)
    for name in objects:
        (folder / name).unlink()
    for name, content in store.files(part).items():
        (folder / name).write_bytes(content)
