"""Adding each region's NBG to a package, so that a board needs no compiler."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_vx.errors import SdkError, UnsupportedError, first_line
from tvm_vx.export.nbg_versions import in_version, may_lose_rings, rebindable, refusal
from tvm_vx.runtime import precompiled, sdk
from tvm_vx.runtime.driver import Driver
from tvm_vx.runtime.package import Package
from tvm_vx.runtime.regions import Regions


def _for_viplite(region: str) -> str:
    return precompiled.member(f"{region}.viplite")


def shipped_graph(package: Package, region: str) -> bytes:
    """The NBG for the board, which the simulator's can differ from in a few words."""
    return package.files.get(_for_viplite(region)) or package.files[precompiled.member(region)]


def _result_on_noise(package: Package, region: Mapping[str, Any], binary: bytes) -> list[bytes]:
    random = np.random.default_rng(0)
    ranges = {"uint8": (0, 256), "int16": (-9999, 9999)}
    inputs = [
        random.uniform(*ranges.get(each["dtype"], (0, 1)), each["shape"]).astype(each["dtype"])
        for each in region["inputs"]
    ]
    with Driver(sdk.require(), package.manifest["simulator_id"], memory=region["memory"]) as driver:
        graph = precompiled.open_binary(driver, region["name"], binary, region)
        results = driver.run(graph, inputs, [(each["shape"], each["dtype"]) for each in region["outputs"]])
    return [each.tobytes() for each in results]


def _graphs(package: Package, region: Mapping[str, Any], version: int | None, board_api: str) -> dict[str, bytes]:
    # A failure ends the driver, so each region has its own.
    with closing(Regions(package, sdk.require(), simulated=True)) as regions:
        made = regions.binary(region["name"])
    made = rebindable(made) if package.manifest["state"] else made
    written = in_version(made, version)
    if may_lose_rings(made, version) and len({(*_result_on_noise(package, region, x),) for x in (made, written)}) > 1:
        raise refusal(version, "its tiles go round buffers in main memory")
    files = {precompiled.member(region["name"]): written}
    return files | (
        {_for_viplite(region["name"]): in_version(made, version, board_api)} if board_api == "viplite" else {}
    )


def with_graphs(
    package: Package, version: int | None, board_api: str, excuse: Callable[[str], None] | None = None
) -> Package:
    """`excuse` is told of a region that cannot be precompiled. Without it, that is an error."""
    files = dict(package.files)
    for region in package.manifest["regions"]:
        try:
            files |= _graphs(package, region, version, board_api)
        except (SdkError, UnsupportedError) as error:
            if excuse is None:
                raise
            excuse(f"{region['name']} is not precompiled, so a board builds it with TIM-VX. {first_line(error)}")
    return replace(package, files=files)
