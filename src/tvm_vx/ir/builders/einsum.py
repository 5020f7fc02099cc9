"""Einstein sums as matrix products, and as layers where an operand is constant."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.rearranging import positions, rearrange
from tvm_vx.ir.graph import Node

# The driver makes a convolution of each group, so past this one product on the shader is the smaller graph.
_MOST_GROUPS = 64


@dataclass(frozen=True)
class _Term:
    """A tensor with one letter for each axis."""

    value: Node
    letters: str

    def extents(self, letters: str) -> list[int]:
        return [self.value.shape[self.letters.index(letter)] for letter in letters]

    def grouped(self, build: Builder, *groups: str) -> Node:
        """With one axis for each group of letters."""
        moved = build.transpose(self.value, [self.letters.index(letter) for letter in "".join(groups)])
        return build.reshape(moved, [math.prod(self.extents(group)) for group in groups])


def _among(letters: str, others: str, present: bool = True) -> str:
    return "".join(letter for letter in letters if (letter in others) == present)


def _parse(equation: str, operands: Sequence[Node]) -> tuple[list[str], str]:
    """Each operand's letters and the result's, with digits and signs for the axes of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spare = [max(x.rank - len(term) + 3, 0) if "..." in term else 0 for term, x in zip(terms, operands)]
    dots = (string.digits + "+*")[: max(spare)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, spare)]
    result = result.replace("...", dots)
    fits = [*map(len, terms)] == [x.rank for x in operands] and len(terms) == left.count(",") + 1
    if not fits or len(set(result) & set("".join(terms))) < len(result):
        raise InputError(f"the equation '{equation}' does not fit operands of {[list(x.shape) for x in operands]}")
    return terms, result


def _plain(build: Builder, x: Node, letters: str) -> _Term:
    """With no repeated letter, and no axis of one element, which broadcasts."""
    distinct = "".join(dict.fromkeys(letters))
    if distinct != letters:
        numbers = [[distinct.index(letter) for letter in each] for each in (letters, distinct)]
        x = rearrange(build, [x], np.einsum(positions(x), *numbers))
    kept = {letter: extent for letter, extent in zip(distinct, x.shape) if extent != 1}
    return _Term(build.reshape(x, [*kept.values()]), "".join(kept))


def _summed(build: Builder, term: _Term, needed: str) -> _Term:
    axes = [axis for axis, letter in enumerate(term.letters) if letter not in needed]
    return _Term(build.reduce(ops.ReduceSum, term.value, axes, keep=False), _among(term.letters, needed))


def _product(build: Builder, a: _Term, b: _Term, needed: str) -> _Term:
    a, b = _summed(build.role("first"), a, needed + b.letters), _summed(build.role("second"), b, needed + a.letters)
    a, b = (b, a) if a.value.is_const else (a, b)
    shared = _among(a.letters, b.letters)
    if a.extents(shared) != b.extents(shared):
        raise InputError(f"the axes '{shared}' are {a.extents(shared)} in one operand, {b.extents(shared)} in another")
    # Every group keeps the order of the computed operand, so that it is moved as little as can be.
    batch, inner = _among(shared, needed), _among(shared, needed, present=False)
    rows, columns = _among(a.letters, shared, present=False), _among(b.letters, shared, present=False)
    groups = math.prod(a.extents(batch))
    if not inner:
        letters = a.letters + columns
        made = build.multiply(*(x.grouped(build, *(_among(each, x.letters) for each in letters)) for x in (a, b)))
    elif b.value.is_const and b.value.is_real and 1 < groups <= _MOST_GROUPS:
        image = a.grouped(build, "", batch + inner, "", rows)
        filters = b.grouped(build, batch + columns, inner, "", "")
        made = build.op(ops.Conv2d(groups=groups), image, filters, np.zeros(filters.shape[0], np.float32))
        letters = batch + columns + rows
    else:
        made = build.matmul(a.grouped(build, batch, rows, inner), b.grouped(build, batch, inner, columns))
        letters = batch + rows + columns
    shape = [(a if letter in a.letters else b).extents(letter)[0] for letter in letters]
    return _Term(build.reshape(made, shape), letters)


def einsum(build: Builder, equation: str, operands: Sequence[Node]) -> Node:
    spelled, result = _parse(equation, operands)
    total, *rest = terms = [_plain(build, x, letters) for x, letters in zip(operands, spelled)]
    for at, term in enumerate(rest, 2):
        total = _product(build, total, term, result + "".join(each.letters for each in terms[at:]))
    total = _summed(build, total, result)
    return total.grouped(build, *(_among(letter, total.letters) for letter in result))
