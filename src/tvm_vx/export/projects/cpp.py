"""A package as a CMake project that builds its graphs with TIM-VX, behind a C API."""

from collections.abc import Mapping

from tvm_vx.codegen import templates
from tvm_vx.export.projects import sources
from tvm_vx.package.archive import Package


def files_of(package: Package, host_objects: Mapping[str, bytes], name: str) -> dict[str, bytes]:
    manifest = package.manifest
    regions = {
        entry["name"]: entry
        | {"bytes": [sources.byte_count(each["shape"], each["dtype"]) for each in entry["outputs"]]}
        for entry in manifest["regions"]
    }
    values = sources.template_values(package, name) | {
        "state": sources.state_positions(package),
        "regions": regions,
        "program": manifest["program"],
        "host": list(host_objects),
    }
    files = {
        file: b'#include "vx_names.h"\n' + content if file.endswith(".cc") else content
        for file, content in package.folder("regions").items()
        if file != "vx_loader.h" and not file.endswith(".json")
    }
    files |= {"vx_region.h": templates.source_file("region/vx_region.h").encode()}
    files |= {f"host/{file}": content for file, content in host_objects.items()}
    for_the_host = () if manifest["program"] else ("vx_host.h", "vx_host_address.c")
    files |= sources.shipped("timvx", "vx_ports.h", *for_the_host) | sources.shipped("openvx", "vx_driver_openvx.c")
    for file in ("CMakeLists.txt", "vx_model.cc"):
        files[file] = templates.render(f"timvx/{file}", **values).encode()
    private = ["host_address", *(f"{region.removeprefix('vx_')}_create" for region in regions)]
    return sources.completed(package, name, files, private)
