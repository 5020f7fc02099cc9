"""A precompiled package as a C99 library around its NBGs, for a board's OpenVX or VIPLite."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tvm_vx.codegen import templates
from tvm_vx.codegen.c.program import CONSTANTS, Program
from tvm_vx.errors import UnsupportedError
from tvm_vx.export import projects
from tvm_vx.export.cuts import cuts_before
from tvm_vx.export.precompiling import shipped_graph
from tvm_vx.formats import Format
from tvm_vx.frontend.cutting import cut_flags
from tvm_vx.frontend.model import Model
from tvm_vx.ir.graph import Graph
from tvm_vx.runtime import precompiled
from tvm_vx.runtime.nbg import Header
from tvm_vx.runtime.package import Package

BOARD_APIS = ("openvx", "viplite")
_TOOLCHAINS = ("aarch64-linux-gnu", "arm-linux-gnueabihf", "arm-openwrt-linux-muslgnueabi")
# VIPLite 2, the first to take this version, has another name, and its SDKs may hold the earlier library too.
_FIRST_FOR_NBGLINKER = 0x10020


def program_for(package: Package, main: Graph, model: Model) -> Program:
    """`main` is the model's graph between its regions."""
    inputs, outputs = package.all_inputs, package.all_outputs
    state = {
        (made, given): (outputs[made].stored, outputs[made].format) == (inputs[given].stored, inputs[given].format)
        for made, given in projects.state_positions(package)
    }
    program = Program(main, [region["name"] for region in package.manifest["regions"]], state)
    if refused := {node.origin.source: (node.origin.op_type, need) for node, need in program.refusals.items()}:
        lines = "".join(f"\n  '{source}' ({op_type}): it needs {need}" for source, (op_type, need) in refused.items())
        flags = cut_flags(cuts_before(model, refused))
        remedy = f"To export what comes before them, add: {flags}\nOr use" if flags else "Use"
        raise UnsupportedError(
            f"These nodes on the CPU cannot be written as plain C:{lines}\n{remedy} --output-format tar or cpp."
        )
    return program


def _tensor(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "fraction_bits": 0,
        **precompiled.described(entry),
        "encoding": projects.encoding(entry["dtype"], entry["npu_format"] and Format.from_json(entry["npu_format"])),
        "bytes": projects.byte_count(entry["shape"], entry["dtype"]),
    }


def _region(entry: Mapping[str, Any], binary: bytes) -> dict[str, Any]:
    return {
        "name": entry["name"],
        "crc": zlib.crc32(binary),
        "version": Header.of(binary).version,
        "inputs": len(entry["inputs"]),
        "tensors": [_tensor(each) for each in (*entry["inputs"], *entry["outputs"])],
    }


def write(package: Package, program: Program, board_api: str, folder: Path) -> None:
    entries = package.manifest["regions"]
    binaries = {entry["name"]: shipped_graph(package, entry["name"]) for entry in entries}
    regions = [_region(entry, binaries[entry["name"]]) for entry in entries]
    files = {f"{name}.nb": binary for name, binary in binaries.items()}
    files |= {f"{CONSTANTS}.bin": bytes(program.constants)} if program.constants else {}
    included = {Path(name).stem: name for name in files}
    files |= projects.shipped("c_project", "vx_board.h", f"vx_board_{board_api}.c", "vx_model.c", "vx_program.h")
    files |= projects.shipped("project", "vx_driver_openvx.c") if board_api == "openvx" else {}
    generated = ["vx_program.c", *(["vx_kernels.c", "vx_kernels.h"] if program.functions else [])]
    needed = sum(map(len, binaries.values())) + sum(entry["memory"] for entry in entries)
    values = projects.template_values(package) | {
        "program": program,
        "regions": regions,
        "included": included,
        "board_api": board_api,
        "sources": sorted(name for name in (*files, *generated, "vx_convert.c", "vx_driver.c") if name.endswith(".c")),
        "has_linker": any(region["version"] >= _FIRST_FOR_NBGLINKER for region in regions),
        "memory": (needed + package.manifest["estimate"]["memory_bytes"] + (2 << 20)) >> 20 << 20,
    }
    for name in ("CMakeLists.txt", *generated):
        files[name] = templates.render(f"c_project/{name}", **values).encode()
    for triple in _TOOLCHAINS:
        files[f"toolchains/{triple}.cmake"] = templates.render("c_project/toolchain.cmake", triple=triple).encode()
    projects.write(package, files, folder)
