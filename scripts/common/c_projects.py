"""Building an exported project, and running samples through its demo on the simulator."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tvm_vx import Package
from tvm_vx.formats import Array
from tvm_vx.runtime.driver import sdk

STRICT = "-std=c99 -Wall -Wextra -Werror"
SANITIZED = f"{STRICT} -g -fsanitize=address,undefined -fno-sanitize-recover=all"
_FAST_BUILD = "-DCMAKE_BUILD_TYPE=Debug"


def build(
    project: Path, *options: str, flags: str = STRICT, optimized: bool = True, name: str = "build", target: str = "all"
) -> Path:
    """The demo."""
    settings = [
        f"-DCMAKE_C_FLAGS={flags}",
        *(f"-D{name}={sdk.require().root}" for name in ("NPU_SDK", "TIM_VX_ROOT")),
        *[_FAST_BUILD] * (not optimized),
    ]
    for command in (
        ["-S", project, "-B", project / name, *settings, *options],
        ["--build", project / name, "--target", target],
    ):
        result = subprocess.run(["cmake", *command], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{project} did not build:\n{result.stdout}{result.stderr}")
    return project / name / "main"


def shares_its_buffers(project: Path, package: Package, *options: str) -> bool:
    """Whether a run through the graph's own buffers gives what a plain one does. It replaces the project's demo."""
    shutil.copy(Path(__file__).parents[1] / "boards" / "shared_buffers.c", project / "main.c")
    return simulated(build(project, *options, optimized=False, name="sharing"), package).returncode == 0


def simulated(
    main: Path,
    package: Package,
    *arguments: str,
    others: Sequence[Package] = (),
    given: str | None = None,
    **variables: str,
) -> subprocess.CompletedProcess[str]:
    """`others` are in the same program, and `given` is its input. A variable that is given as empty text is unset."""
    memory = sum(region.memory for each in (package, *others) for region in each.manifest.regions)
    environment = os.environ | sdk.require().environment(package.manifest.simulator_id, memory) | variables
    environment = {name: value for name, value in environment.items() if value}
    return subprocess.run(
        [main, *arguments], cwd=main.parent, env=environment, input=given, capture_output=True, text=True
    )


def outputs_of(main: Path, package: Package, samples: Mapping[str, Array], **variables: str) -> dict[str, Array]:
    """State that `samples` leaves out is carried. An output whose length depends on the data is followed by that."""
    inputs = [f"in{at}" if port.name in samples else "-" for at, port in enumerate(package.inputs)]
    for name, port in zip(inputs, package.inputs):
        if name != "-":
            np.asarray(samples[port.name], port.dtype).tofile(main.parent / name)
    ports = package.all_outputs[: len(package.outputs) + sum(bool(port.length) for port in package.outputs)]
    result = simulated(main, package, *inputs, *(f"out{at}" for at in range(len(ports))), **variables)
    if result.returncode:
        raise RuntimeError(f"{main} failed:\n{result.stdout}{result.stderr}")
    return {
        port.name: np.fromfile(main.parent / f"out{at}", port.dtype).reshape(-1, *port.shape)
        for at, port in enumerate(ports)
    }
