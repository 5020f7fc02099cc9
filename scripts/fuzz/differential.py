"""Differential testing: seeded random graphs against onnxruntime, within a bound that their formats give.

    python -m scripts.fuzz.differential --graphs 2000 --large 10
    python -m scripts.fuzz.differential --graphs 700 --large 3 --simulator

A wrong graph is shrunk, printed as its list of steps, and saved. Exits with 1 if any was wrong.
"""

import argparse
import functools
import multiprocessing
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from scripts.common.trial import stop_drivers
from scripts.fuzz.blocks import Network
from scripts.fuzz.modes import MODES
from scripts.fuzz.outcomes import Outcome, Verdict
from scripts.fuzz.recipe import Recipe, shrink
from scripts.fuzz.uses import MODES as USES
from scripts.fuzz.uses import Use
from scripts.fuzz.verdict import verdict
from tvm_vx.target import chips

_ALL_MODES = [*MODES, *dict.fromkeys(USES)]
Finding = tuple[Recipe, Verdict]


def recipes(seeds: Sequence[int], chip_names: Sequence[str], large_every: int = 0) -> list[Recipe]:
    """The seeds take the chips in turn."""
    return [
        Recipe.random(seed, bool(large_every) and seed % large_every == 0, chip_names[seed % len(chip_names)])
        for seed in seeds
    ]


def varied(drawn: Sequence[Recipe], with_uses: bool = True) -> list[Recipe]:
    """One in five of the small graphs becomes an image network. Two become such as users have, and are judged so."""
    kinds = {2: Network.drawn, **({3: Use.drawn, 4: Use.drawn} if with_uses else {})}
    return [kinds[x.seed % 5](x.seed, x.chip) if x.seed % 5 in kinds and not x.large else x for x in drawn]


def _tried(recipe: Recipe, arguments: argparse.Namespace) -> Finding:
    judged = functools.partial(
        verdict, simulator=arguments.simulator or arguments.exported, exported=arguments.exported
    )
    found = judged(recipe)
    if found.outcome != Outcome.WRONG or arguments.no_shrink:
        return recipe, found
    smallest = shrink(recipe, lambda each: judged(each).outcome == Outcome.WRONG)
    again = judged(smallest)
    return (smallest, again) if again.outcome == Outcome.WRONG else (recipe, found)


def _report(batch: Sequence[Recipe], arguments: argparse.Namespace) -> list[Verdict]:
    verdicts = []
    for each in batch:
        recipe, found = _tried(each, arguments)
        verdicts.append(found)
        if found.outcome == Outcome.WRONG:
            net, outputs = recipe.net()
            arguments.keep.mkdir(parents=True, exist_ok=True)
            net.save([*dict.fromkeys([*outputs, *net.state])], arguments.keep / f"{recipe.seed}.onnx")
        if found.outcome == Outcome.WRONG or (arguments.verbose and found.reason):
            print(f"{found.outcome}: {recipe}: {found.reason}", flush=True)
    stop_drivers()
    return verdicts


def _verdicts(chosen: Sequence[Recipe], arguments: argparse.Namespace) -> list[Verdict]:
    """A chip's graphs stay in one process, where they share the driver's compiled shaders."""
    batches = [[each for each in chosen if each.chip == chip] for chip in arguments.chips]
    report = functools.partial(_report, arguments=arguments)
    if arguments.jobs == 1:
        return [each for batch in batches for each in report(batch)]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        return [each for verdicts in pool.map(report, batches) for each in verdicts]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graphs", type=int, default=200, help="over all chips")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--chips", nargs="+", choices=[*chips()], default=[*chips()], metavar="CHIP")
    parser.add_argument(
        "--modes", nargs="+", choices=_ALL_MODES, default=_ALL_MODES, help="skip the graphs of the others"
    )
    parser.add_argument("--simulator", action="store_true", help="instead of the twin")
    parser.add_argument("--exported", action="store_true", help="the simulator, on the NBG that a board would get")
    parser.add_argument(
        "--large", type=int, nargs="?", const=1, default=0, metavar="N", help="long axes in every graph, or every Nth"
    )
    parser.add_argument("--jobs", type=int, default=1, help="processes, each with one chip at a time")
    parser.add_argument("--keep", type=Path, default=Path("build/differential"), help="where wrong models go")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("-v", "--verbose", action="store_true", help="also say why each graph is refused")
    return parser.parse_args()


def main() -> int:
    arguments = _arguments()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.graphs)
    drawn = recipes(seeds, arguments.chips, arguments.large)
    chosen = [each for each in varied(drawn, not arguments.exported) if each.mode in arguments.modes]
    verdicts = _verdicts(chosen, arguments)
    counts = Counter(each.outcome for each in verdicts)
    print(
        f"{len(verdicts)} graphs: {', '.join(f'{counts[outcome]} {outcome}' for outcome in Outcome)}; "
        f"the bound was loose on {sum(each.loose for each in verdicts)}"
    )
    return int(counts[Outcome.WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
