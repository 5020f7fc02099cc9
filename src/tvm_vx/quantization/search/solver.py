"""Finding the cheapest mix of precisions that reaches an accuracy target.

Each tensor and layer has a few options, each with a measured noise and an estimated cost in cycles. For a
price of noise in cycles, each takes its cheapest option by itself. The price is then bisected, and every
plan that is tried is run on the samples.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tvm_vx.quantization.plan import FULL_LEVELS, NARROWER_LEVELS
from tvm_vx.quantization.statistics.format_groups import FormatGroup

WIDE, EXACT, REQUANTIZED = "wide", "exact", "requantize"
_TRADED_UNITS, _TRADES_FOR_A_UNIT = 5, 5
_AUDIBLE_SHARE = 0.002


@dataclass(eq=False)
class PrecisionVariable:
    """What takes one decision: a tie of tensors, a layer, or a layer with the tie that only it reads."""

    label: str
    tie: FormatGroup | None = None
    layer: str | None = None
    options: dict[str | int, tuple[float, float]] = field(default_factory=dict)
    """The noise and cycles of each: WIDE (16 bits), EXACT (fp32), REQUANTIZED, or that many levels of uint8 weights."""

    def choice(self, price: float, narrowing: bool) -> str | int:
        allowed = [key for key in self.options if narrowing or key not in NARROWER_LEVELS]
        return min(allowed, key=lambda key: self.options[key][0] * price + self.options[key][1])


Decisions = Mapping[PrecisionVariable, str | int]


def cycles_of(decisions: Decisions) -> float:
    return sum(unit.options[choice][1] for unit, choice in decisions.items())


def cheapest(
    units: Sequence[PrecisionVariable], narrowing: bool, passes: Callable[[Decisions], bool], rounds: int, budget: float
) -> Decisions | None:
    """The cheapest decisions along the price of noise that pass, or None if not even the most accurate do.

    `budget` is the noise that the target allows.
    """
    prices = {0.0}
    for unit in units:
        ordered = sorted(value for key, value in unit.options.items() if narrowing or key not in NARROWER_LEVELS)
        for at, (noise, cycles) in enumerate(ordered):
            steps = ordered[at + 1 :] if at == 0 else ordered[at + 1 : at + 2]
            prices |= {
                1.001 * (cycles - other) / (more - noise) for more, other in steps if more > noise and cycles > other
            }
    ladder: list[Decisions] = []
    for price in sorted(prices):
        if (decisions := {unit: unit.choice(price, narrowing) for unit in units}) not in ladder[-1:]:
            ladder.append(decisions)
    ladder.append({unit: min(unit.options, key=lambda key: (unit.options[key][0], key != WIDE)) for unit in units})
    failing, passing, undoings = -1, len(ladder), rounds // 2
    while passing - failing > 1 and (rounds > 0 or passing == len(ladder)):
        middle, rounds = (failing + passing) // 2, rounds - 1
        failing, passing = (failing, middle) if passes(ladder[middle]) else (middle, passing)
    if passing == len(ladder):
        return None
    # The last step may have bought more than was needed, so see whether an earlier, dearer one can go.
    best = ladder[passing]
    widened = [unit for unit in units if best[unit] == WIDE and FULL_LEVELS in unit.options]
    noise = max(budget / 2, sum(unit.options[choice][0] for unit, choice in best.items()))
    affordable = [unit for unit in widened if unit.options[FULL_LEVELS][0] < noise]
    for unit in sorted(affordable, key=lambda unit: -unit.options[WIDE][1])[:undoings]:
        if passes(trimmed := {**best, unit: FULL_LEVELS}):
            best = trimmed
    return best


def with_cheap_accuracy(
    best: Decisions,
    together: Sequence[PrecisionVariable],
    is_cheap: Callable[[Decisions], bool],
    cycles: float,
    rounds: int,
) -> Decisions:
    """`best` with more units in 16 bits, those that buy the most for their cost first, for as long as that is cheap.

    `cycles` is about what may be spent. The units in `together` are tried as one, since they share conversions.
    """

    def noise(unit: PrecisionVariable) -> float:
        return unit.options[best[unit]][0]

    def cost(unit: PrecisionVariable) -> float:
        return max(unit.options[WIDE][1] - unit.options[best[unit]][1], 1)

    def widened(units: Sequence[PrecisionVariable]) -> Decisions:
        return {**best, **dict.fromkeys(units, WIDE)}

    narrow = [unit for unit in best if best[unit] in (FULL_LEVELS, REQUANTIZED) and WIDE in unit.options]
    audible = _AUDIBLE_SHARE * sum(map(noise, narrow))
    group = [unit for unit in together if unit in narrow]
    group = group if sum(map(noise, group)) > audible and is_cheap(widened(group)) else []
    # The formulas overstate what a unit costs beside wide neighbours, so they only rule out the hopeless.
    rest = [unit for unit in narrow if unit not in group and noise(unit) > audible and cost(unit) < 2 * cycles]
    rest.sort(key=lambda unit: -noise(unit) / cost(unit))
    cheap, dear = 0, len(rest) + 1
    for _ in range(rounds):
        if dear - cheap > 1:
            middle = (cheap + dear) // 2
            cheap, dear = (middle, dear) if is_cheap(widened([*group, *rest[:middle]])) else (cheap, middle)
    return widened([*group, *rest[:cheap]])


class Repricing:
    """A closer search, for a model that is small enough to have the whole of each plan priced.

    What widening a unit costs depends on its neighbours, which may share its conversions or its calls.
    """

    def __init__(self, first: Decisions, cost: Callable[[Decisions], float], passes: Callable[[Decisions], bool]):
        self.best, self._passes = first, passes
        self._units = [unit for unit in first if {WIDE, FULL_LEVELS} <= unit.options.keys()]
        self._known = functools.cache(lambda choices: cost(dict(zip(first, choices))))

    def _cost(self, decisions: Decisions) -> float:
        return self._known(tuple(decisions[unit] for unit in self.best))

    def _reprice(self, around: Decisions) -> None:
        for unit in self._units:
            more = self._cost({**around, unit: WIDE}) - self._cost({**around, unit: FULL_LEVELS})
            unit.options[WIDE] = (0, more or 1)

    def _trades(self, given_up: PrecisionVariable) -> Iterator[Decisions]:
        """The best plan with one unit narrow, and with more and more of those that buy most for less."""
        yield (traded := {**self.best, given_up: FULL_LEVELS})
        left = given_up.options[WIDE][1]
        narrow = [unit for unit in self._units if self.best[unit] != WIDE]
        for unit in sorted(narrow, key=lambda unit: -unit.options[FULL_LEVELS][0] / max(unit.options[WIDE][1], 1)):
            if unit.options[WIDE][1] < left:
                left -= unit.options[WIDE][1]
                yield (traded := {**traded, unit: WIDE})

    def improve(self, search: Callable[[], Decisions | None]) -> Decisions:
        """`search` goes by the units' costs, which are taken around plain uint8 and then around the best plan."""
        if not any(self.best[unit] == WIDE for unit in self._units):
            return self.best
        for at in range(2):
            self._reprice(self.best if at else {**self.best, **dict.fromkeys(self._units, FULL_LEVELS)})
            self.best = min(self.best, search() or self.best, key=self._cost)
        dear = [unit for unit in self._units if self.best[unit] == WIDE and unit.options[WIDE][1] > 0]
        for unit in sorted(dear, key=lambda unit: -unit.options[WIDE][1])[:_TRADED_UNITS]:
            trades = itertools.islice(self._trades(unit), _TRADES_FOR_A_UNIT)
            cheaper = (each for each in trades if self._cost(each) < self._cost(self.best) and self._passes(each))
            self.best = next(cheaper, self.best)
        return self.best
