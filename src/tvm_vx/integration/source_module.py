"""NPU graphs as an external module of TVM's."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm

from tvm_vx.codegen import templates
from tvm_vx.codegen.npu import printer
from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.codegen.npu.printer import c_string
from tvm_vx.errors import InputError
from tvm_vx.files import cached_folder, digest
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.regions import library_sources
from tvm_vx.target import Chip


def _for_the_simulator(installed: sdk.Sdk, regions: dict[str, NpuGraph], chip: Chip) -> dict[str, Any]:
    # An old-style rpath also serves the libraries that TIM-VX itself loads.
    rpath = ["-Wl,--disable-new-dtags", "-Xlinker", "-rpath", "-Xlinker", str(installed.lib)]
    library = installed.library(library_sources(printer.source_files(regions)), *rpath)
    memory = sum(graph.memory_needed for graph in regions.values())
    variables = installed.environment(chip.simulator_id, memory)
    return {
        "library": c_string(c_string(str(library))),
        "region_header": templates.source_file("region/vx_region.h"),
        "environment": {
            c_string(name): c_string(value) for name, value in variables.items() if name != "LD_LIBRARY_PATH"
        },
    }


def _for_a_board(regions: dict[str, NpuGraph]) -> dict[str, Any]:
    files = printer.source_files(regions)

    def fill(draft: Path) -> None:
        final = draft.with_suffix("")
        for name, content in printer.source_files(regions, weights_folder=final).items():
            (draft / name).write_bytes(content)

    folder = cached_folder("sources", digest(*files, *files.values()), fill)
    return {"library": None, "sources": [f'"{folder / name}.cc"' for name in regions]}


def source_module(functions: Mapping[str, NpuGraph], chip: Chip, simulated: bool) -> tvm.runtime.Module:
    """Unless it is `simulated` and there is an SDK, the module's C++ needs TIM-VX's headers and library."""
    for symbol in functions:
        if not re.fullmatch(r"\w+", symbol, re.ASCII):
            raise InputError(f"The offloaded function {symbol!r} needs a name of letters, digits and underscores.")
    # TVM names a merged function after all of its operators, which can be too long for a file.
    names = {symbol: f"vx_{digest(symbol)[:16]}" for symbol in functions}
    regions = {names[symbol]: graph for symbol, graph in functions.items()}
    installed = sdk.find() if simulated else None
    values = _for_the_simulator(installed, regions, chip) if installed else _for_a_board(regions)
    source = templates.render(
        "plugin/tvm_module.cc", regions=regions, symbol=next(iter(regions)), simulator_id=chip.simulator_id, **values
    )
    source += "\n" + templates.render("plugin/tvm_names.cc", names=names)
    return tvm.get_global_func("runtime.CSourceModuleCreate")(source, "cc", list(functions), [])
