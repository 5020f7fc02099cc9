"""The loops of the operators that choose elements by their values."""

from tvm import tirx

from tvm_vx.codegen.cpu import formulas
from tvm_vx.codegen.cpu.formulas import number
from tvm_vx.codegen.cpu.loops import Code, Expr
from tvm_vx.codegen.cpu.values import Values
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node


class _Variable:
    def __init__(self, code: Code, first: Expr) -> None:
        self._code, self._cell = code, code.scratch([1], str(first.ty))
        self.set(first)

    def set(self, value: Expr) -> None:
        self._code.store(self._cell, [0], value)

    @property
    def now(self) -> Expr:
        return tirx.BufferLoad(self._cell, [0])


def _sides(values: Values, boxes: Node, image: Expr, at: Expr) -> list[tuple[Expr, Expr]]:
    corners = [values.read(boxes, [image, at, column]) for column in range(4)]
    return [(values.code.let(tirx.Min(a, b)), values.code.let(tirx.Max(a, b))) for a, b in zip(corners, corners[2:])]


def _overlap(code: Code, first: list[tuple[Expr, Expr]], second: list[tuple[Expr, Expr]]) -> Expr:
    height, width = (tirx.Max(tirx.Min(a[1], b[1]) - tirx.Max(a[0], b[0]), number(0)) for a, b in zip(first, second))
    shared = code.let(height * width)
    areas = [(down[1] - down[0]) * (across[1] - across[0]) for down, across in (first, second)]
    return code.let(tirx.Select(shared > number(0), shared / (areas[0] + areas[1] - shared), number(0)))


def suppress(values: Values, node: Node, _: bool) -> None:
    """The candidates stay in a list in their first order, which shrinks with each choice."""
    code, rule, (scores, *boxes) = values.code, node.as_(ops.Suppress), node.args
    places, weights = code.scratch([scores.shape[2]], "int32"), code.scratch([scores.shape[2]])

    def keep(length: _Variable, place: Expr, score: Expr, *conditions: Expr) -> None:
        high = [] if rule.least_score is None else [score > number(rule.least_score)]
        with code.when(*conditions, *high):
            code.store(places, [length.now], place)
            code.store(weights, [length.now], score)
            length.set(length.now + 1)

    with code.grid(node.shape[:2]) as row:
        length = _Variable(code, number(0, "int32"))
        with code.loop(scores.shape[2]) as at:
            keep(length, number(0, "int32") + at, values.read(scores, [*row, at]))
        with code.loop(rule.count) as rank:
            before = code.let(length.now)
            best, result = (
                _Variable(code, number(0, "int32")),
                _Variable(code, number(rule.gives_scores - 1, node.dtype)),
            )
            with (
                code.loop(before) as at,
                code.when(tirx.BufferLoad(weights, [at]) > tirx.BufferLoad(weights, [best.now])),
            ):
                best.set(at)
            with code.when(before > 0):
                chosen = code.let(tirx.BufferLoad(places, [best.now]))
                result.set(tirx.BufferLoad(weights, [best.now]) if rule.gives_scores else chosen)
                winner = [_sides(values, each, row[0], chosen) for each in boxes]
                length.set(number(0, "int32"))
                with code.loop(before) as at:
                    place, score = code.let(tirx.BufferLoad(places, [at])), code.let(tirx.BufferLoad(weights, [at]))
                    shares = [_overlap(code, winner[0], _sides(values, each, row[0], place)) for each in boxes]
                    if rule.softness:
                        score = code.let(score * formulas.exp(code, shares[0] * shares[0] * number(-rule.softness)))
                    apart = (tirx.Not(share > number(rule.most_overlap)) for share in shares)
                    keep(length, place, score, tirx.NE(place, chosen), *apart)
            values.write([*row, rank], result.now)


def true_places(values: Values, node: Node, _: bool) -> None:
    code, places = values.code, values.code.scratch([node.size], "int32")
    length = _Variable(code, number(0, "int32"))
    with code.loop(node.size) as at, code.when(values.read(node.args[0], [at])):
        code.store(places, [length.now], number(0, "int32") + at)
        length.set(length.now + 1)
    with code.loop(node.size) as at:
        values.write([at], tirx.Select(length.now > at, tirx.BufferLoad(places, [at]), number(0, "int32")))
