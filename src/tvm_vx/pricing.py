"""Pricing the candidate forms of a layer, by taking each through the passes that are still to come."""

from collections.abc import Callable, Hashable, Sequence

from tvm_vx.codegen.cost import Branches, piece_cycles
from tvm_vx.ir.builders.builder import Builder, parameter
from tvm_vx.ir.choices import Cycles, describe
from tvm_vx.ir.graph import Graph, Node, substitute
from tvm_vx.target import Chip


def _kind(piece: Graph) -> Hashable:
    """Equal for pieces that cost the same."""
    own = (node for node in piece.nodes if not node.is_const)
    return tuple((describe(x), x.shape, x.format and x.format.dtype, *map(piece.position, x.args)) for x in own)


class FormPrices:
    def __init__(self, chip: Chip, finish: Callable[[Graph], Graph], branches: Branches) -> None:
        self._chip, self._finish, self._branches = chip, finish, branches
        self._known: dict[Hashable, Cycles] = {}

    def __call__(self, results: Sequence[Node], operands: Sequence[Node]) -> Cycles:
        inputs = {x: parameter(f"operand {at}", x.shape, x.dtype) for at, x in enumerate(operands)}
        standing_in = {x: Builder(given.origin).rounded(given, x.format) for x, given in inputs.items()}
        piece = Graph(tuple(inputs.values()), substitute(results, standing_in))
        if (key := _kind(piece)) not in self._known:
            self._known[key] = piece_cycles(self._finish(piece), self._chip, self._branches)
        return self._known[key]
