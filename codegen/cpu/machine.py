"""The CPU that code is compiled for."""

import functools
from dataclasses import dataclass
from typing import Any

import tvm
from tvm.target import codegen

from tvm_vx.codegen.cpu.dots import Dot, dot_for
from tvm_vx.errors import InputError, choices_hint, first_line
from tvm_vx.runtime.cpu import CHECKED_FEATURES, present_features
from tvm_vx.target import Host


@dataclass(frozen=True)
class Machine:
    target: Any
    triple: str
    cpu: str
    features: tuple[str, ...]
    """The instruction sets that the code may use and that a machine may lack."""
    lanes: int

    @property
    def family(self) -> str:
        return self.triple.split("-")[0]

    @property
    def dot(self) -> Dot:
        return dot_for(self.family, self.features, self.lanes)

    @property
    def registers(self) -> int:
        """How many vectors they hold."""
        return 32 if self.family == "aarch64" or self.lanes == 16 else 16

    @property
    def name(self) -> str:
        return f"{self.family} {self.cpu}"


def _llvm(options: dict[str, Any], host: Host) -> Any:
    try:
        return tvm.target.Target({"kind": "llvm", **options})
    except (RuntimeError, ValueError) as error:
        raise InputError(f"--target '{host}' is refused by LLVM: {first_line(error)}") from error


@functools.cache
def machine_for(host: Host) -> Machine:
    native = str(codegen.llvm_get_system_triple())
    triple = host.triple or native
    architecture = triple.split("-")[0]
    known = ("x86_64", "aarch64", "arm", "armv7", "armv7a", "armv7l", "armv8l")
    if architecture not in known:
        raise InputError(
            f"--target: '{architecture}' is not a supported CPU family. {choices_hint(architecture, known)}"
        )
    detect = host.triple is None and host.cpu is None
    cpu = host.cpu or (str(codegen.llvm_get_system_cpu()) if detect else "generic")
    options: dict[str, Any] = {"mtriple": triple}
    processors = [str(name) for name in codegen.llvm_get_cpu_archlist(_llvm(options, host))]
    if cpu not in (*processors, "generic"):
        raise InputError(f"--target: LLVM knows no CPU '{cpu}' for {architecture}. {choices_hint(cpu, processors)}")
    options["mcpu"] = cpu
    attributes = host.attributes.split(",") if host.attributes else []
    if not all(attribute[:1] in ("+", "-") for attribute in attributes):
        raise InputError(f"--target: each entry of -mattr={host.attributes} needs a + or a - in front.")
    if architecture.startswith("arm"):
        options["mfloat-abi"] = host.float_abi or ("hard" if triple.endswith("hf") else "soft")
        attributes = attributes or ["+neon"]

    def features() -> set[str]:
        target = _llvm(options | ({"mattr": attributes} if attributes else {}), host)
        return {str(name) for name in codegen.llvm_get_cpu_features(target)} & set(CHECKED_FEATURES)

    if detect and (present := present_features()) is not None:
        # A virtual machine may hide what its CPU model has.
        attributes += [f"-{name}" for name in sorted(features() - present)]
    used = features()
    lanes = 16 if "avx512f" in used else 8 if "avx" in used else 4
    return Machine(
        _llvm(options | ({"mattr": attributes} if attributes else {}), host), triple, cpu, tuple(sorted(used)), lanes
    )
