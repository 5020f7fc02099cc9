"""A signature is one way to call a TFLite file: a subgraph, and names for its inputs and outputs."""

from dataclasses import dataclass, field
from typing import Any

from tvm_vx.errors import InputError, choices_hint
from tvm_vx.frontend.tflite.reading import subgraph_at, tensor_name, text

FIRST_SUBGRAPH = ""
"""In place of a key: the first subgraph, whatever signatures the file has."""


@dataclass(frozen=True)
class Signature:
    key: str | None = None
    subgraph: int = 0
    inputs: dict[str, str] = field(default_factory=dict)
    """For each of the signature's names, the tensor's own."""
    outputs: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.key}: ({', '.join(self.inputs)}) -> ({', '.join(self.outputs)})"


def _read(model: Any, table: Any) -> Signature:
    graph = subgraph_at(model, table.SubgraphIndex())
    sides = (map(table.Inputs, range(table.InputsLength())), map(table.Outputs, range(table.OutputsLength())))
    names = ({text(each.Name()): tensor_name(graph, each.TensorIndex()) for each in side} for side in sides)
    return Signature(text(table.SignatureKey()), table.SubgraphIndex(), *names)


def choose(model: Any, key: str | None) -> Signature:
    found = [_read(model, model.SignatureDefs(at)) for at in range(model.SignatureDefsLength())]
    if key == FIRST_SUBGRAPH or (key is None and len(found) < 2):
        return next((each for each in found if key is None or not each.subgraph), Signature())
    if key is None:
        listed = "".join(f"\n  {each}" for each in found)
        raise InputError(f"it has {len(found)} signatures:{listed}\nChoose one, as in --signature {found[0].key}")
    by_key = {str(each.key): each for each in found}
    if key not in by_key:
        raise InputError(f"--signature names '{key}', which it does not have. {choices_hint(key, by_key)}")
    return by_key[key]
