"""A precompiled package as a C99 library around its NBGs, for a board's OpenVX or VIPLite."""

import zlib
from collections.abc import Mapping
from typing import Any

from tvm_vx.codegen import templates
from tvm_vx.codegen.host.c_program import CONSTANTS, Program
from tvm_vx.errors import UnsupportedError
from tvm_vx.export.projects import sources
from tvm_vx.export.projects.cuts import cuts_before
from tvm_vx.formats import Format
from tvm_vx.frontend.cutting import cut_flags
from tvm_vx.frontend.model import Model
from tvm_vx.ir.graph import Graph
from tvm_vx.package.archive import Package
from tvm_vx.runtime.driver import precompiled
from tvm_vx.runtime.driver.nbg import Header

BOARD_APIS = ("openvx", "viplite")
_TOOLCHAINS = ("aarch64-linux-gnu", "arm-linux-gnueabihf", "arm-openwrt-linux-muslgnueabi")
# VIPLite 2, the first to take this version, has another name, and its SDKs may hold the earlier library too.
_FIRST_FOR_NBGLINKER = 0x10020
_PRIVATE = (
    *(f"board_{function}" for function in ("load", "unload", "write", "run", "read", "swap")),
    *("the_program", "program_run"),
)


def program_for(package: Package, main: Graph, model: Model) -> Program:
    """`main` is the model's graph between its regions."""
    inputs, outputs = package.all_inputs, package.all_outputs
    state = {
        (made, given): (outputs[made].stored, outputs[made].format) == (inputs[given].stored, inputs[given].format)
        for made, given in sources.state_positions(package)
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
        "encoding": sources.encoding(entry["dtype"], entry["npu_format"] and Format.from_json(entry["npu_format"])),
        "bytes": sources.byte_count(entry["shape"], entry["dtype"]),
    }


def _nbg(path: str, symbol: str, content: bytes) -> dict[str, Any]:
    version = Header.of(content).version
    return {"path": path, "symbol": symbol, "content": content, "crc": zlib.crc32(content), "version": version}


def _region(package: Package, entry: Mapping[str, Any], name: str) -> dict[str, Any]:
    region = entry["name"]
    stand_in = package.files.get(precompiled.simulator_member(region))
    return {
        "name": region,
        "nbg": _nbg(f"{region}.nb", f"{name}_{region}", package.files[precompiled.member(region)]),
        "stand_in": stand_in and _nbg(f"simulator/{region}.nb", f"{name}_{region}_simulator", stand_in),
        "inputs": len(entry["inputs"]),
        "tensors": [_tensor(each) for each in (*entry["inputs"], *entry["outputs"])],
    }


def _board_files(board_api: str) -> dict[str, bytes]:
    openvx = sources.shipped("openvx", "vx_board_openvx.c", "vx_driver_openvx.c")
    if board_api == "openvx":
        return openvx
    for_the_simulator = {f"simulator/{file}": content for file, content in openvx.items()}
    return sources.shipped("viplite", "vx_board_viplite.c") | for_the_simulator


def files_of(package: Package, program: Program, board_api: str, name: str) -> dict[str, bytes]:
    entries = package.manifest["regions"]
    regions = [_region(package, entry, name) for entry in entries]
    nbgs = [nbg for region in regions for nbg in (region["nbg"], region["stand_in"]) if nbg]
    included = {nbg["path"]: nbg["content"] for nbg in nbgs}
    included |= {f"{CONSTANTS}.bin": bytes(program.constants)} if program.constants else {}
    files = included | sources.shipped("runtime", "vx_board.h", "vx_model.c", "vx_program.h")
    files |= _board_files(board_api)
    generated = ["vx_program.c", *(["vx_kernels.c", "vx_kernels.h"] if program.functions else [])]
    needed = sum(len(region["nbg"]["content"]) for region in regions) + sum(entry["memory"] for entry in entries)
    values = sources.template_values(package, name) | {
        "program": program,
        "regions": regions,
        "included": list(included),
        "board_api": board_api,
        "sources": [file for file in ("vx_convert.c", "vx_driver.c", "vx_model.c", *generated) if file.endswith(".c")],
        "has_linker": any(nbg["version"] >= _FIRST_FOR_NBGLINKER for nbg in nbgs),
        "memory": (needed + package.manifest["estimate"]["memory_bytes"] + (2 << 20)) >> 20 << 20,
    }
    for file in ("CMakeLists.txt", *generated):
        files[file] = templates.render(f"runtime/{file}", **values).encode()
    for triple in _TOOLCHAINS:
        files[f"toolchains/{triple}.cmake"] = templates.render("runtime/toolchain.cmake", triple=triple).encode()
    kernels = [f"kernel_{number}" for number in range(len(program.functions))]
    return sources.completed(package, name, files, [*_PRIVATE, *kernels])
