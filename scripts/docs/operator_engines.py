"""Find where each source operator runs, for the manual's table.

    python -m scripts.docs.operator_engines > engines.toml && mv engines.toml src/tvm_vx/inspection/

A small model of each is compiled in uint8 by the vendor's driver, which logs where it puts each operation. It is
compiled again for each constant operand, with that operand as an input.
"""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import tomlkit

from scripts.common.trial import Trial
from scripts.docs.operator_models import Subject, subjects
from tvm_vx.errors import InputError
from tvm_vx.formats import Array
from tvm_vx.inspection.operators import MEASURED_ON, imported_operators
from tvm_vx.target.cost import rules

_NAMES = {"NN": "NN", "TP": "TP", "SH": "shader", "SW": "CPU"}
_SAMPLES = 4


def _varied(value: Array) -> Array:
    """An input that never varies would be kept in fp32."""
    gains = np.linspace(0.9, 1, _SAMPLES) if value.dtype.kind == "f" else np.ones(_SAMPLES)
    return np.stack([(value * gain).astype(value.dtype) for gain in gains])


def place(subject: Subject, computed: int | None = None) -> str:
    # The models are tiny, so they are lowered by the rule for tensors of a real size.
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(rules, "sooner_on_the_shader", lambda *_: False):
        path, samples, given = subject.save(Path(scratch), _SAMPLES, computed)
        samples |= {name: _varied(value) for name, value in given.items()}
        try:
            trial = Trial(path, samples, MEASURED_ON, {"precision": "uint8", "calibration": samples})
        except InputError:
            if computed is None:
                raise
            return "refused"
        trial.backend(simulator=True).close()

    def is_its(op_type: str) -> bool:
        return op_type.rpartition(".")[2] == subject.op.rpartition(".")[2]

    sources = {node.origin.source for node in trial.quantized.graph.nodes if is_its(node.origin.op_type)}
    used = {block.engine for block in trial.blocks if block.source in sources}
    used |= {"SW" for each in trial.fallbacks if is_its(each.op)}
    return " ".join(name for engine, name in _NAMES.items() if engine in used)


def rows(source: str) -> Iterator[tuple[str, dict[str, str]]]:
    """An operand is listed only if computing it changes the place."""
    known = subjects(source)
    for op in sorted({*imported_operators()[source], *known}):
        find = functools.partial(place, known[op])
        usual = find()
        computed = {name: find(at) for at, name in known[op].constants.items()}
        yield op, {"": usual} | {name: found for name, found in computed.items() if found != usual}


if __name__ == "__main__":
    print("# Written by scripts/docs/operator_engines.py.")
    for source in imported_operators():
        print(f"\n[{source}]")
        for op, places in rows(source):
            print(
                tomlkit.dumps({f"{op} ({name})" if name else op: found for name, found in places.items()}),
                end="",
                flush=True,
            )
