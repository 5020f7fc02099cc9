"""A package as a C99 library: around its NBGs for OpenVX or VIPLite, or around its graphs' C++ for TIM-VX."""

import zlib
from typing import Any

from tvm_vx.codegen import templates
from tvm_vx.codegen.host.c_functions import CONSTANTS, byte_count
from tvm_vx.codegen.host.c_program import CProgram
from tvm_vx.codegen.host.program import host_code
from tvm_vx.errors import UnsupportedError
from tvm_vx.export.projects import pictures, sound, sources
from tvm_vx.export.projects.cuts import cuts_before
from tvm_vx.frontend.cutting import cut_flags
from tvm_vx.package.archive import Package
from tvm_vx.package.manifest import Region, RegionTensor
from tvm_vx.runtime.driver import precompiled
from tvm_vx.runtime.driver.nbg import Header
from tvm_vx.runtime.driver.regions import LOADER
from tvm_vx.stages import Lowered

BOARD_APIS = ("openvx", "viplite")
"""Those that load NBGs."""
TIM_VX = "timvx"
_TOOLCHAINS = ("aarch64-linux-gnu", "arm-linux-gnueabihf", "arm-openwrt-linux-muslgnueabi")
# VIPLite 2, the first to take this version, has another name, and its SDKs may hold the earlier library too.
_FIRST_FOR_NBGLINKER = 0x10020
_LIBRARY = ("vx_convert.c", "vx_driver.c", "vx_model.c", "vx_buffers.c", "vx_decoding.c")
_PRIVATE = (
    *(
        f"board_{function}"
        for function in ("open_driver", "load", "unload", "write", "run", "read", "swap", "lend", "pass")
    ),
    "the_program",
)


def code_for(package: Package, lowered: Lowered) -> CProgram:
    code = CProgram(package.manifest, host_code(lowered.partitioned.main))
    if refused := {node.origin.source: (node.origin.op_type, need) for node, need in code.refusals.items()}:
        lines = "".join(f"\n  '{source}' ({op_type}): it needs {need}" for source, (op_type, need) in refused.items())
        flags = cut_flags(cuts_before(lowered.planned.imported.model, refused))
        remedy = f"To export what comes before them, add: {flags}\nOr use" if flags else "Use"
        raise UnsupportedError(
            f"These nodes on the CPU cannot be written as plain C:{lines}\n{remedy} --output-format tar."
        )
    return code


def _tensor(tensor: RegionTensor) -> dict[str, Any]:
    return {
        "fraction_bits": 0,
        **precompiled.described(tensor),
        "encoding": sources.encoding(tensor.dtype, tensor.npu_format),
        "bytes": byte_count(tensor.shape, tensor.dtype),
    }


def _nbg(path: str, symbol: str, content: bytes) -> dict[str, Any]:
    version = Header.of(content).version
    return {"path": path, "symbol": symbol, "content": content, "crc": zlib.crc32(content), "version": version}


def _region(package: Package, region: Region, name: str) -> dict[str, Any]:
    own, prefix = region.name, f"{name}_{region.name}"
    nbg, stand_in = (package.files.get(member(own)) for member in (precompiled.member, precompiled.simulator_member))
    return {
        "name": own,
        "nbg": nbg and _nbg(f"{own}.nb", prefix, nbg),
        "stand_in": stand_in and _nbg(f"simulator/{own}.nb", f"{prefix}_simulator", stand_in),
        "inputs": len(region.inputs),
        "tensors": [_tensor(each) for each in (*region.inputs, *region.outputs)],
    }


def _timvx_files(package: Package) -> dict[str, bytes]:
    graphs = {
        file: b'#include "vx_names.h"\n' + content if file.endswith(".cc") else content
        for file, content in package.folder("regions").items()
        if file != LOADER and not file.endswith(".json")
    }
    board = sources.shipped("timvx", "vx_board_timvx.cc") | sources.shipped("openvx", "vx_driver_openvx.c")
    return sources.shipped("region", "vx_region.h") | graphs | board


def _board_files(package: Package, board_api: str) -> dict[str, bytes]:
    if board_api == TIM_VX:
        return _timvx_files(package)
    openvx = sources.shipped("openvx", "vx_board_openvx.c", "vx_driver_openvx.c")
    if board_api == "openvx":
        return openvx
    for_the_simulator = {f"simulator/{file}": content for file, content in openvx.items()}
    return sources.shipped("viplite", "vx_board_viplite.c") | for_the_simulator


def _viplite_memory(package: Package, regions: list[dict[str, Any]]) -> int:
    """In whole mebibytes, with one or two to spare."""
    manifest = package.manifest
    graphs = sum(len(region["nbg"]["content"]) for region in regions if region["nbg"])
    tensors = manifest.estimate["memory_bytes"] if manifest.estimate else 0
    return (graphs + tensors + sum(region.memory for region in manifest.regions) + (2 << 20)) >> 20 << 20


def files_of(package: Package, code: CProgram, board_api: str, name: str) -> dict[str, bytes]:
    regions = [_region(package, region, name) for region in package.manifest.regions]
    nbgs = [nbg for region in regions for nbg in (region["nbg"], region["stand_in"]) if nbg]
    files = {nbg["path"]: nbg["content"] for nbg in nbgs}
    if code.constants:
        files[f"{CONSTANTS}.bin"] = bytes(code.constants)
    included = dict.fromkeys(files, "vx_program.c")
    included |= {f"{each['name']}.weights": f"{each['name']}.cc" for each in regions if board_api == TIM_VX}
    files |= sources.shipped("runtime", "vx_board.h", *_LIBRARY, "vx_instance.h", "vx_program.h")
    part = pictures.part_of(package) if package.takes_pictures else sound.part_of(package)
    files |= _board_files(package, board_api) | part.library | part.demo
    generated = ["vx_program.c", *(["vx_kernels.c", "vx_kernels.h"] if code.kernels else [])]
    values = sources.template_values(package, name) | {
        "code": code,
        "regions": regions,
        "included": included,
        "board_api": board_api,
        "sources": [file for file in (*_LIBRARY, *generated, *part.library) if file.endswith(".c")],
        "demo_sources": [file for file in part.demo if file.endswith(".c")],
        "demo_macros": part.demo_macros,
        "has_linker": any(nbg["version"] >= _FIRST_FOR_NBGLINKER for nbg in nbgs),
        "memory": _viplite_memory(package, regions),
    }
    for file in ("CMakeLists.txt", *generated):
        files[file] = templates.render(f"runtime/{file}", **values).encode()
    for triple in _TOOLCHAINS:
        toolchain = templates.render("runtime/toolchain.cmake", triple=triple, builds_cpp=board_api == TIM_VX)
        files[f"toolchains/{triple}.cmake"] = toolchain.encode()
    kernels = [f"kernel_{number}" for number in range(len(code.kernels))]
    builders = [f"{region['name'].removeprefix('vx_')}_create" for region in regions if board_api == TIM_VX]
    return sources.completed(package, name, files, [*_PRIVATE, *kernels, *builders, *part.private])
