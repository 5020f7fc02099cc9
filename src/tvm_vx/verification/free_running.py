"""Judging a language model as it is used: on the tokens that it chose itself."""

import itertools

import numpy as np

from tvm_vx.runtime.runner import Runner
from tvm_vx.tasks.best_class import best_class_in
from tvm_vx.verification.result import FreeRunning
from tvm_vx.verification.sources.source import Source, for_the_source

_MOST_STEPS = 32


def run_freely(source: Source, runner: Runner, token: str) -> FreeRunning | None:
    """The first samples are the prompt. In the rest the package's last choice replaces the token, for both sides."""
    package, count = source.package, min(source.batch.count, 2 * _MOST_STEPS)
    port, prompt = next(each for each in package.inputs if each.name == token), count - count // 2
    if not package.manifest.state or source.reset_state or max(port.shape, default=1) > 1 or count < 4:
        return None
    runtime, state, logits = source.runtime(), source.first_state(), package.outputs[0]
    runner.reset()
    pairs: list[tuple[np.ndarray, np.ndarray]] = []
    for at, sample in enumerate(itertools.islice(source.samples(), count)):
        if at >= prompt:
            sample = sample | {token: np.full(port.shape, pairs[-1][1].argmax(), port.dtype)}
        state.advance(theirs := runtime.run(state.completed(for_the_source(package, sample))))
        pairs.append((logits.real(theirs[logits.name]), logits.real(runner.step(sample)[logits.name])))
    task = best_class_in("tokens", 0, np.stack([theirs for theirs, _ in pairs]))
    assert task is not None
    (score,) = task.scores([(task.result([theirs]), task.result([ours])) for theirs, ours in pairs[prompt:]])
    same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0].argmax() == pair[1].argmax(), pairs[prompt:]))
    return FreeRunning(count - prompt, same, score.score, score.score >= score.floor)
