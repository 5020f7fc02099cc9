"""Reading a package's NPU graphs back as data."""

import json

from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.errors import InputError, first_line
from tvm_vx.package.archive import Package


def npu_graphs(package: Package) -> dict[str, NpuGraph]:
    try:
        return {
            entry.name: NpuGraph.from_json(
                json.loads(package.files[f"regions/{entry.name}.json"]),
                package.files[f"regions/{entry.name}.weights"],
            )
            for entry in package.manifest.regions
        }
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"The package's NPU graphs are damaged ({first_line(error)}). Compile the model again."
        ) from error
