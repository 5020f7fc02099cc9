"""The `--target` text: a chip, `llvm`, or both, as in "imx8mp, llvm -mtriple=aarch64-linux-gnu"."""

import re
from dataclasses import dataclass

from tvm_vx.errors import InputError, choices_hint
from tvm_vx.target.chips import Chip, find_chip

TAG_PREFIX = "vx/"
"""A chip's tag among TVM's targets is this and its name."""
_OPTIONS = {"mtriple": "triple", "mcpu": "cpu", "mattr": "attributes", "mfloat-abi": "float_abi"}
_OPTION = re.compile(r"--?([\w-]+)=([\w.+,-]+)", re.ASCII)


@dataclass(frozen=True)
class Host:
    """The CPU to compile for. With nothing set it is this machine's."""

    triple: str | None = None
    cpu: str | None = None
    attributes: str | None = None
    float_abi: str | None = None

    def __str__(self) -> str:
        given = (f"-{option}={value}" for option, name in _OPTIONS.items() if (value := getattr(self, name)))
        return " ".join(["llvm", *given])


@dataclass(frozen=True)
class Target:
    chip: Chip | None
    host: Host = Host()

    @property
    def name(self) -> str:
        return self.chip.name if self.chip else "llvm"


def _host(options: list[str]) -> Host:
    values = {}
    for option in options:
        if not (match := _OPTION.fullmatch(option)):
            raise InputError(f"--target: '{option}' is not an option. Write it as in -mcpu=cortex-a53.")
        if match[1] not in _OPTIONS:
            raise InputError(f"--target: llvm has no option '{match[1]}'. {choices_hint(match[1], _OPTIONS)}")
        values[_OPTIONS[match[1]]] = match[2]
    return Host(**values)


def parse_target(text: "str | Target") -> Target:
    if isinstance(text, Target):
        return text
    # A comma before a sign belongs to a list of CPU attributes.
    entries = [entry.split() for entry in re.split(r",(?![+-])", text)]
    if not all(entries):
        raise InputError(f"--target '{text}' has an empty entry. Name a chip, such as imx8mp, or llvm.")
    hosts = [_host(options) for name, *options in entries if name.lower() == "llvm"]
    npus = [(find_chip(name), options) for name, *options in entries if name.lower() != "llvm"]
    if len(hosts) > 1 or len(npus) > 1 or any(options for _, options in npus):
        raise InputError(
            f"--target '{text}' should be one chip, one llvm entry, or both: \"imx8mp, "
            'llvm -mtriple=aarch64-linux-gnu".'
        )
    return Target(npus[0][0] if npus else None, *hosts)
