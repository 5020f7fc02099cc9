"""Writing a package in each of the output formats, and the code dumps beside it."""

import json
from collections.abc import Sequence
from pathlib import Path

from tvm_vx import cpp_project
from tvm_vx.codegen.partition import as_module
from tvm_vx.compiler import Lowered
from tvm_vx.errors import InputError, choices_hint
from tvm_vx.files import PathLike, replacing, write_bytes, write_text
from tvm_vx.ir.relax.passes import module_of
from tvm_vx.packaging import Packager
from tvm_vx.runtime import sdk
from tvm_vx.runtime.package import Package
from tvm_vx.runtime.regions import Regions
from tvm_vx.target import Target

OUTPUT_FORMATS = ("tar", "cpp", "nbg")
DUMPS = ("relax", "cpp", "ll")
NBG_DESCRIPTION_VERSION = 1


def check_request(output: PathLike | None, output_format: str, dumps: Sequence[str]) -> None:
    """What can be refused before any time is spent."""
    for flag, given, known in (("--output-format", [output_format], OUTPUT_FORMATS), ("--dump-code", dumps, DUMPS)):
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"{flag} '{unknown[0]}' is unknown. {choices_hint(unknown[0], known)}")
    if output is None:
        if dumps or output_format != "tar":
            raise InputError("Code dumps and the cpp and nbg formats are written to files. Give an output path.")
    elif output_format == "cpp":
        cpp_project.check_destination(Path(output))
    elif Path(output).is_dir():
        raise InputError(f"-o '{output}' is a folder. Name a file.")
    if output_format == "nbg":
        sdk.require()


def _write_nbg(package: Package, output: Path) -> None:
    manifest = package.manifest
    if manifest["fallbacks"]:
        reasons = "".join(f"\n  '{each['node']}' ({each['op']}): {each['reason']}" for each in manifest["fallbacks"])
        raise InputError(
            f"An NBG holds only NPU work, and these nodes run on the CPU:{reasons}\nUse --output-format tar or cpp."
        )
    program, count = manifest["program"], len(package.all_inputs)
    if not program or len(program["calls"]) != 1 or min(program["outputs"]) < count:
        raise InputError(
            "An NBG is one graph that makes every output, and this model is not: it loops over a long sequence, or "
            "has an output that needs no NPU work. Use --output-format tar or cpp."
        )
    (call,), (region,) = program["calls"], manifest["regions"]
    regions = Regions(package, sdk.require(), simulated=True)
    try:
        binary = regions.binary(region["name"])
    finally:
        regions.close()
    inputs = [package.all_inputs[at] for at in call["inputs"]]
    outputs = [package.all_outputs[program["outputs"].index(count + at)] for at in range(len(region["outputs"]))]
    description = {
        "format_version": NBG_DESCRIPTION_VERSION,
        **{key: manifest[key] for key in ("target", "simulator_id", "state")},
    }
    for key, ports in (("inputs", inputs), ("outputs", outputs)):
        description[key] = [
            {
                "name": port.name,
                **tensor,
                "shape": list(port.shape),
                "model_dtype": port.dtype,
                "model_quantization": port.format and port.format.to_json(),
            }
            for port, tensor in zip(ports, region[key])
        ]
    beside = output.with_suffix(".json") if output.suffix.lower() != ".json" else Path(f"{output}.json")
    with replacing(output) as draft:
        draft.write_bytes(binary)
        write_text(beside, json.dumps(description, indent=1) + "\n")


def write(packager: Packager, package: Package, output: PathLike, output_format: str) -> None:
    if output_format == "tar":
        package.save(output)
    elif package.target == "llvm":
        raise InputError(f"--output-format {output_format} is for an NPU. Name a chip in --target.")
    elif output_format == "cpp":
        cpp_project.write(package, packager.objects.get("host", {}), Path(output))
    else:
        _write_nbg(package, Path(output))


def dump(packager: Packager, lowered: Lowered, target: Target, output: PathLike, kinds: Sequence[str]) -> None:
    """Each dump goes beside the output, as `<output>.<kind>`."""
    if "relax" in kinds:
        partitioned = lowered.partitioned
        module = as_module(partitioned, target.chip) if target.chip else module_of(partitioned.main)
        write_text(f"{output}.relax", module.script())
    if "cpp" in kinds:
        write_bytes(
            f"{output}.cpp", b"\n".join(text for name, text in packager.sources.items() if name.endswith(".cc"))
        )
    if "ll" in kinds:
        modules = packager.executables["twin"].mod.imports
        write_text(f"{output}.ll", "\n".join(each.inspect_source("ll") for each in modules if each.kind == "llvm"))
