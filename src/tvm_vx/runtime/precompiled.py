"""Running a precompiled graph (NBG) through plain OpenVX, as the board makers' runtimes do."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tvm_vx.formats import Format
from tvm_vx.runtime.driver import Driver, GraphHandle

CPP_FOLDER = Path(__file__).parent / "cpp"


def _words(tensor: Mapping[str, Any]) -> Iterator[object]:
    stored = Format.from_json(tensor["npu_format"]) if tensor.get("npu_format") else None
    shape = tensor["shape"] or [1]
    yield from (tensor["dtype"], len(shape), *reversed(shape))
    if stored is None or stored.is_float:
        yield "plain"
    else:
        yield from (
            ("fixed", stored.fraction_bits) if stored.dtype == "int16" else ("affine", stored.scale, stored.zero_point)
        )


def open_binary(driver: Driver, name: str, binary: bytes, region: Mapping[str, Any]) -> GraphHandle:
    """`region` lists the graph's "inputs" and "outputs" as the manifest does."""
    files = {file: (CPP_FOLDER / file).read_bytes() for file in ("vx_region.h", "vx_loader.h", "precompiled.cc")}
    library = driver.sdk.library(files)
    tensors = [word for tensor in (*region["inputs"], *region["outputs"]) for word in _words(tensor)]
    description = " ".join(map(str, [len(region["inputs"]), len(region["outputs"]), len(binary), *tensors]))
    return driver.open(name, library, "vx_load", description.encode(), binary)
