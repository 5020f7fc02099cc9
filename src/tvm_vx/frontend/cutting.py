"""`--cut-after`: checking the names that were given, and finding those that would avoid a refusal."""

import difflib
import shlex
from collections.abc import Collection, Iterable, Sequence

from tvm_vx.errors import InputError

_MOST_SUGGESTED = 12


def check_cuts(cuts: Sequence[str], tensors: Collection[str]) -> None:
    for at, name in enumerate(cuts):
        if name in cuts[:at]:
            raise InputError(f"--cut-after names '{name}' twice. Give each tensor once")
        if name not in tensors:
            nearest = difflib.get_close_matches(name, tensors, n=4, cutoff=0.3) or list(tensors)[-4:]
            listed = ", ".join(f"'{each}'" for each in nearest)
            raise InputError(f"--cut-after names '{name}', which no node of it makes. The nearest are {listed}")


def cut_flags(tensors: Iterable[str]) -> str:
    """Empty if there are none, or too many to be of use."""
    names = list(dict.fromkeys(tensors))
    flags = (f"--cut-after{'=' if name.startswith('-') else ' '}{shlex.quote(name)}" for name in names)
    return " ".join(flags) if len(names) <= _MOST_SUGGESTED else ""
