"""The estimate of a package that was compiled earlier."""

from collections.abc import Mapping, Sequence

from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.package.archive import Package
from tvm_vx.target import find_chip
from tvm_vx.target.cost.estimate import Estimate, converted_elements
from tvm_vx.target.cost.schedule import Block


def package_estimate(
    package: Package, graphs: Mapping[str, NpuGraph], schedules: Mapping[str, Sequence[Block]] | None = None
) -> Estimate:
    manifest = package.manifest
    runs = {region.name: region.runs for region in manifest.regions}
    on_cpu = [layer for layer in manifest.layers if "cpu" in layer.device]
    cpu_layers = {layer.name: {"cpu_element": float(layer.cpu_elements), "cpu_mac": layer.cpu_macs} for layer in on_cpu}
    converted = converted_elements(
        manifest.inputs, manifest.outputs, manifest.state, manifest.preprocessing, manifest.task
    )
    return Estimate(find_chip(manifest.target), graphs, runs, cpu_layers, converted, schedules)
