"""The two fixed price lists that comparisons and tuning use. Unlike the estimator's prices, they are never refitted."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tvm_vx.target.cost.schedule import Block

Tally = Mapping[str, Sequence[int]]
"""For each "ENGINE:OPERATION", how many blocks the driver printed, and their cycles. ONE_CORE counts elements."""
ONE_CORE = "TP:ONE_CORE"

_GRAPH_RUN = 60_000
_CYCLES_A_MILLISECOND = 1e6


@dataclass(frozen=True)
class PriceList:
    nn: float
    tp_transpose: float
    tp_dense: float
    tp_other: float
    on_one_core: float
    shader_start: int

    def _cycles(self, kind: str, count: int, cycles: int) -> float:
        if kind.startswith("SH:"):
            return cycles + self.shader_start * count
        if kind == ONE_CORE:
            return cycles * self.on_one_core
        on_tp = {"TP:TENSOR_TRANS": self.tp_transpose, "TP:FULLYCONNECTED": self.tp_dense}.get(kind, self.tp_other)
        return cycles * (self.nn if kind.startswith("NN:") else on_tp)

    def milliseconds(self, tally: Tally) -> float:
        """Of one graph, run once."""
        return (_GRAPH_RUN + sum(self._cycles(kind, *sums) for kind, sums in tally.items())) / _CYCLES_A_MILLISECOND


LISTS = {"likely": PriceList(0.9, 1.5, 0.5, 0.25, 0.25, 1_200), "harsh": PriceList(0.65, 2.0, 0.25, 0.22, 0.9, 5_000)}


def tally_of(blocks: Iterable[Block]) -> Tally:
    tally: dict[str, tuple[int, int]] = {}
    for block in blocks:
        kind = f"{block.engine}:{block.operation.removeprefix('VXNNE_OPERATOR_')}"
        for each, amount in [(kind, block.cycles), *[(ONE_CORE, block.elements)] * block.on_one_core]:
            count, before = tally.get(each, (0, 0))
            tally[each] = count + 1, before + amount
    return tally
