"""A package as a network binary graph, with a JSON description of its inputs and outputs beside it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.package.archive import Package
from tvm_vx.package.manifest import Region
from tvm_vx.package.ports import Port
from tvm_vx.package.typed_json import as_json
from tvm_vx.runtime import exported_files
from tvm_vx.runtime.driver import precompiled
from tvm_vx.runtime.driver.nbg import MAGIC, Header

DESCRIPTION_VERSION = 1


@dataclass(frozen=True)
class OneGraph:
    """A model that is one call of one region."""

    region: Region
    inputs: list[Port]
    outputs: list[Port]
    """Both are in the graph's order."""

    @staticmethod
    def of(package: Package) -> "OneGraph":
        manifest = package.manifest
        if manifest.fallbacks:
            reasons = "".join(f"\n  '{each.node}' ({each.op}): {each.reason}" for each in manifest.fallbacks)
            raise InputError(
                f"An NBG holds only NPU work, and these nodes run on the CPU:{reasons}\n"
                "Use --output-format c, tar or cpp."
            )
        program, count = manifest.program, len(package.all_inputs)
        if program.functions or len(program.calls) != 1 or min(program.outputs) < count:
            raise InputError(
                "An NBG is one graph that makes every output, and this model is not: it loops over a long sequence, "
                "or has an output that needs no NPU work. Use --output-format c, tar or cpp."
            )
        (call,), (region,) = program.calls, manifest.regions
        inputs = [package.all_inputs[at] for at in call.inputs]
        outputs = [package.all_outputs[program.outputs.index(count + at)] for at in range(len(region.outputs))]
        return OneGraph(region, inputs, outputs)


def _for_users(package: Package, nbg_version: str) -> dict[str, Any]:
    graph = OneGraph.of(package)
    description = {
        "format_version": DESCRIPTION_VERSION,
        **{key: getattr(package.manifest, key) for key in ("target", "simulator_id", "state")},
        "nbg_version": nbg_version,
    }
    for key, ports in (("inputs", graph.inputs), ("outputs", graph.outputs)):
        description[key] = [
            {
                "name": port.name,
                **as_json(tensor),
                "shape": list(port.shape),
                "model_dtype": port.dtype,
                "model_quantization": port.format and port.format.to_json(),
            }
            for port, tensor in zip(ports, getattr(graph.region, key))
        ]
    return description


def described(package: Package) -> tuple[bytes, dict[str, Any]]:
    """The NBG of a precompiled package, and its description."""
    binary = package.files[precompiled.member(OneGraph.of(package).region.name)]
    description = _for_users(package, f"0x{Header.of(binary).version:X}")
    return binary, description | {exported_files.KEY: exported_files.entry_for(package, binary)}


def is_an_untouched_description(path: Path) -> bool:
    """What users read in it follows from its self-test, so an edit shows."""
    description = dict(json.loads(path.read_bytes()))
    manifest = exported_files.manifest_in(description.pop(exported_files.KEY))
    return description == _for_users(Package(manifest, {}), description["nbg_version"])


def is_described(output: Path, path: Path) -> bool:
    """Whether the export at `output` lists this NBG's checksum."""
    export = exported_files.beside(output) if output.read_bytes().startswith(MAGIC) else output
    return hashlib.sha256(path.read_bytes()).hexdigest().encode() in export.read_bytes()


def stand_in_files(package: Package, output: Path) -> dict[PathLike, bytes]:
    stand_in = exported_files.stand_in_of(package)
    return {exported_files.stand_in_beside(output): stand_in} if stand_in else {}


def files_of(package: Package, output: Path) -> dict[PathLike, bytes]:
    binary, description = described(package)
    text = json.dumps(description, indent=1) + "\n"
    return {output: binary, exported_files.beside(output): text.encode(), **stand_in_files(package, output)}
