"""The code generator that TVM's `RunCodegen` calls as `relax.ext.vx`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm

from tvm_vx.codegen import printer, templates
from tvm_vx.codegen.lower import lower_region
from tvm_vx.codegen.npu_graph import NpuGraph
from tvm_vx.codegen.printer import c_string
from tvm_vx.files import cached_folder, digest
from tvm_vx.ir.relax.reader import read_function
from tvm_vx.runtime import sdk
from tvm_vx.runtime.regions import library_sources
from tvm_vx.target import Chip, find_chip


def _for_the_simulator(installed: sdk.Sdk, regions: dict[str, NpuGraph], chip: Chip) -> dict[str, Any]:
    # An old-style rpath also serves the libraries that TIM-VX itself loads.
    rpath = ["-Wl,--disable-new-dtags", "-Xlinker", "-rpath", "-Xlinker", str(installed.lib)]
    library = installed.library(library_sources(printer.source_files(regions)), *rpath)
    memory = sum(graph.memory_needed for graph in regions.values())
    variables = installed.environment(chip.simulator_id, memory)
    return {
        "library": c_string(c_string(str(library))),
        "region_header": templates.source_file("vx_region.h"),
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


def generate(functions: Sequence[Any], options: Any, _constant_names: Any) -> list[tvm.runtime.Module]:
    """With the option `simulator` off, or with no SDK, the module's C++ needs TIM-VX's headers and library."""
    chip = find_chip(str(functions[0].attrs["vx_chip"]))
    regions = {
        str(function.attrs["global_symbol"]): lower_region(read_function(function), chip) for function in functions
    }
    installed = sdk.find() if not options or options.get("simulator", True) else None
    values = _for_the_simulator(installed, regions, chip) if installed else _for_a_board(regions)
    source = templates.render(
        "tvm_module.cc", regions=regions, symbol=next(iter(regions)), simulator_id=chip.simulator_id, **values
    )
    return [tvm.get_global_func("runtime.CSourceModuleCreate")(source, "cc", list(regions), [])]
