"""A package as a CMake project that builds its graphs with TIM-VX, behind a C API."""

from collections.abc import Mapping
from pathlib import Path

from tvm_vx.codegen import templates
from tvm_vx.export import projects
from tvm_vx.runtime.package import Package


def write(package: Package, host_objects: Mapping[str, bytes], folder: Path) -> None:
    manifest = package.manifest
    regions = {
        entry["name"]: entry
        | {"bytes": [projects.byte_count(each["shape"], each["dtype"]) for each in entry["outputs"]]}
        for entry in manifest["regions"]
    }
    values = projects.template_values(package) | {
        "state": projects.state_positions(package),
        "regions": regions,
        "program": manifest["program"],
        "host": list(host_objects),
    }
    files = {
        name: content
        for name, content in package.folder("regions").items()
        if name != "vx_loader.h" and not name.endswith(".json")
    }
    files |= {"vx_region.h": templates.source_file("vx_region.h").encode()}
    files |= {f"host/{name}": content for name, content in host_objects.items()}
    files |= projects.shipped("project", "vx_ports.h", "vx_driver_openvx.c", *["vx_host.h"] * (not manifest["program"]))
    for name in ("CMakeLists.txt", "vx_model.cc"):
        files[name] = templates.render(f"project/{name}", **values).encode()
    projects.write(package, files, folder)
