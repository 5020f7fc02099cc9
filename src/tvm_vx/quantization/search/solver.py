"""Solving: for each budget of time, the choices with the least noise. Nothing here knows the accuracy target.

What a choice costs depends on its neighbours, which may share its conversions. So two greedy walks are made: up from
the cheapest choices, and down from the most accurate. Each budget takes the best of both, and spends what is left.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tvm_vx.quantization.search.noises import Options
from tvm_vx.quantization.search.space import Choice, Decisions, PrecisionVariable

# A choice has to take away this share of the noise to be worth any time.
_AUDIBLE_SHARE = 0.002
# A solution is kept if it leaves less than this share of the last one's noise.
_WORTH_A_TRIAL = 0.97


class Costs(Protocol):
    def total(self, decisions: Decisions) -> float: ...

    def around(self, variable: PrecisionVariable, decisions: Decisions) -> float: ...

    def neighbours(self, variable: PrecisionVariable) -> set[PrecisionVariable]: ...


@dataclass(frozen=True)
class Solution:
    decisions: Decisions
    cycles: float
    noise: float
    """As predicted."""


class _Move(NamedTuple):
    variable: PrecisionVariable
    choice: Choice
    cycles: float
    noise: float
    """Both are what it adds."""


class _Walk:
    """Decisions that change one at a time. It remembers what each change would cost, until a neighbour moves."""

    def __init__(self, options: Options, costs: Costs, start: Decisions) -> None:
        self._options, self._costs, self._decisions = options, costs, dict(start)
        self.cycles = costs.total(start)
        self._moves: dict[PrecisionVariable, list[_Move]] = {}

    @property
    def noise(self) -> float:
        return sum(self._options[variable][choice] for variable, choice in self._decisions.items())

    def solution(self) -> Solution:
        return Solution(dict(self._decisions), self.cycles, self.noise)

    def copy(self) -> "_Walk":
        other = object.__new__(_Walk)
        vars(other).update(vars(self), _decisions=dict(self._decisions), _moves=dict(self._moves))
        return other

    def _moves_of(self, variable: PrecisionVariable) -> Iterator[_Move]:
        decisions, noises = self._decisions, self._options[variable]
        present, before = decisions[variable], self._costs.around(variable, decisions)
        for choice in noises:
            if choice != present:
                decisions[variable] = choice
                added = self._costs.around(variable, decisions) - before
                decisions[variable] = present
                yield _Move(variable, choice, added, noises[choice] - noises[present])

    def moves(self) -> Iterator[_Move]:
        for variable in self._decisions:
            if variable not in self._moves:
                self._moves[variable] = list(self._moves_of(variable))
            yield from self._moves[variable]

    def make(self, move: _Move) -> None:
        self._decisions[move.variable] = move.choice
        self.cycles += move.cycles
        for variable in self._costs.neighbours(move.variable):
            self._moves.pop(variable, None)

    def best_purchase(self, budget: float = math.inf) -> _Move | None:
        """The move that takes away most noise for its time. One that saves time too goes first."""
        audible, room = -_AUDIBLE_SHARE * self.noise, budget - self.cycles
        moves = (
            move
            for move in self.moves()
            if (move.noise < audible and move.cycles <= room) or (move.noise <= 0 and move.cycles < -1)
        )
        return min(moves, key=lambda move: (move.cycles >= 0, move.noise / max(move.cycles, 1)), default=None)

    def best_sale(self) -> _Move | None:
        """The move that saves most time for the noise that it adds. Moves that save none come last, and may let
        others save."""
        moves = [move for move in self.moves() if move.noise > 0 or move.cycles < -1]
        saving = [move for move in moves if move.cycles < -1]
        if saving:
            return min(saving, key=lambda move: move.noise / -move.cycles)
        return min(moves, key=lambda move: move.noise, default=None)

    def just_within(self, budget: float) -> "_Walk | None":
        """After the least noisy move that alone meets the budget. The best sale may save far more than is needed."""
        enough = [move for move in self.moves() if self.cycles + move.cycles <= budget < self.cycles]
        if not enough:
            return None
        other = self.copy()
        other.make(min(enough, key=lambda move: move.noise))
        return other

    def spent(self, budget: float) -> "_Walk":
        other = self.copy()
        while move := other.best_purchase(budget):
            other.make(move)
        return other


def _going_up(walk: _Walk, budgets: list[float]) -> Iterator[_Walk]:
    for budget in budgets:
        while (move := walk.best_purchase()) and walk.cycles + move.cycles <= budget:
            walk.make(move)
        yield walk.spent(budget)


def _going_down(walk: _Walk, budgets: list[float], most_moves: int) -> Iterator[_Walk]:
    for budget in reversed(budgets):
        while walk.cycles > budget and (most_moves := most_moves - 1) >= 0 and (move := walk.best_sale()):
            if walk.cycles + move.cycles <= budget and (closer := walk.just_within(budget)):
                yield closer
            walk.make(move)
        if walk.cycles <= budget:
            yield walk.spent(budget)


def frontier(options: Options, costs: Costs, spacing: float, most_cycles: float = math.inf) -> list[Solution]:
    """Solutions in rising order of cost and of accuracy, each for a budget `spacing` above the one before."""
    cheapest = {variable: max(noises, key=noises.__getitem__) for variable, noises in options.items()}
    best = {variable: min(reversed(list(noises)), key=noises.__getitem__) for variable, noises in options.items()}
    low, high = _Walk(options, costs, cheapest), _Walk(options, costs, best)
    while (move := low.best_sale()) and move.cycles < -1:
        low.make(move)
    first, last = min(low.cycles, high.cycles), min(max(low.cycles, high.cycles), most_cycles)
    count = max(math.ceil(math.log(last / first, 1 + spacing)), 1)
    budgets = [first * (1 + spacing) ** step for step in range(1, count + 1)]
    walks = (*_going_up(low, budgets), *_going_down(high, budgets, 2 * sum(map(len, options.values()))))
    found = [each.solution() for each in walks]

    solutions: list[Solution] = []
    for budget in budgets:
        affordable = [each for each in found if each.cycles <= budget]
        choice = min(affordable, key=lambda each: (each.noise, each.cycles), default=None)
        if choice and (not solutions or choice.noise < _WORTH_A_TRIAL * solutions[-1].noise):
            solutions.append(choice)
    return solutions
