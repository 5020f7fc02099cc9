"""`--cut-before` and `--cut-after`: checking the given names, and finding those that would avoid a refusal."""

import difflib
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from tvm_vx.errors import InputError

_MOST_SUGGESTED = 12


@dataclass(frozen=True)
class Cuts:
    """The tensors that become a model's inputs, and those that become its outputs."""

    before: Sequence[str] = ()
    after: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.before or self.after)

    def check(self, tensors: Collection[str]) -> None:
        _check("--cut-before", self.before, tensors)
        _check("--cut-after", self.after, tensors)

    def check_use(self, read: Collection[object], inputs: Sequence[object]) -> None:
        """`inputs` are those of `before`, as `read` has them."""
        if idle := [name for name, each in zip(self.before, inputs) if each not in read]:
            raise InputError(f"--cut-before names '{idle[0]}', which nothing before the outputs reads. Leave it out")


WHOLE = Cuts()


def _check(flag: str, cuts: Sequence[str], tensors: Collection[str]) -> None:
    for at, name in enumerate(cuts):
        if name in cuts[:at]:
            raise InputError(f"{flag} names '{name}' twice. Give each tensor once")
        if name not in tensors:
            nearest = difflib.get_close_matches(name, tensors, n=4, cutoff=0.3) or list(tensors)[-4:]
            listed = ", ".join(f"'{each}'" for each in nearest)
            raise InputError(f"{flag} names '{name}', which no node of it makes. The nearest are {listed}")


def cut_flags(tensors: Iterable[str]) -> str:
    """Empty if there are none, or too many to be of use."""
    names = list(dict.fromkeys(tensors))
    flags = (f"--cut-after{'=' if name.startswith('-') else ' '}{shlex.quote(name)}" for name in names)
    return " ".join(flags) if len(names) <= _MOST_SUGGESTED else ""
