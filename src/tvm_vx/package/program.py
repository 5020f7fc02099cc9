"""The host program: the order in which a model's NPU regions and CPU functions run. Python and C both follow it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Optional

from tvm_vx.formats import Array


@dataclass(frozen=True)
class Call:
    """Of a region or of a function. Its results take the next numbers."""

    inputs: list[int]
    region: Optional[str] = None
    function: Optional[str] = None

    @property
    def name(self) -> str:
        return str(self.region or self.function)


Callee = Callable[[str, Sequence[Array]], Sequence[Array]]
"""Runs a region or a function of this name."""


@dataclass(frozen=True)
class Program:
    """Values are numbered as they are made, the model's inputs first."""

    calls: list[Call]
    outputs: list[int]

    @staticmethod
    def of_one_function(name: str, inputs: int, outputs: int) -> "Program":
        return Program([Call([*range(inputs)], function=name)], [*range(inputs, inputs + outputs)])

    @property
    def functions(self) -> list[str]:
        return [call.function for call in self.calls if call.function]

    def run(self, inputs: Sequence[Array], run_region: Optional[Callee], run_function: Optional[Callee]) -> list[Array]:
        values = list(inputs)
        for call in self.calls:
            callee = run_region if call.region else run_function
            assert callee is not None
            values += callee(call.name, [values[at] for at in call.inputs])
        return [values[at] for at in self.outputs]
