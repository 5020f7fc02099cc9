"""A package as a network binary graph, with a JSON description of its inputs and outputs beside it."""

import json
from pathlib import Path

from tvm_vx.errors import InputError
from tvm_vx.files import replacing, write_text
from tvm_vx.runtime import sdk
from tvm_vx.runtime.package import Package
from tvm_vx.runtime.regions import Regions

DESCRIPTION_VERSION = 1


def write(package: Package, output: Path) -> None:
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
        "format_version": DESCRIPTION_VERSION,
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
