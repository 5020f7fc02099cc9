"""A package as a CMake project that builds its graphs with TIM-VX, behind a C API."""

from collections.abc import Mapping

from tvm_vx.codegen import templates
from tvm_vx.export import projects
from tvm_vx.runtime.package import Package


def files_of(package: Package, host_objects: Mapping[str, bytes], name: str) -> dict[str, bytes]:
    manifest = package.manifest
    regions = {
        entry["name"]: entry
        | {"bytes": [projects.byte_count(each["shape"], each["dtype"]) for each in entry["outputs"]]}
        for entry in manifest["regions"]
    }
    values = projects.template_values(package, name) | {
        "state": projects.state_positions(package),
        "regions": regions,
        "program": manifest["program"],
        "host": list(host_objects),
    }
    files = {
        file: b'#include "vx_names.h"\n' + content if file.endswith(".cc") else content
        for file, content in package.folder("regions").items()
        if file != "vx_loader.h" and not file.endswith(".json")
    }
    files |= {"vx_region.h": templates.source_file("vx_region.h").encode()}
    files |= {f"host/{file}": content for file, content in host_objects.items()}
    for_the_host = () if manifest["program"] else ("vx_host.h", "vx_host_address.c")
    files |= projects.shipped("project", "vx_ports.h", "vx_driver_openvx.c", *for_the_host)
    for file in ("CMakeLists.txt", "vx_model.cc"):
        files[file] = templates.render(f"project/{file}", **values).encode()
    private = ["host_address", *(f"{region.removeprefix('vx_')}_create" for region in regions)]
    return projects.completed(package, name, files, private)
