"""Noise suppressors, by STOI: a measure from 0 to 1 of how intelligible speech is."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import scipy.signal
import soundfile
from numpy.lib.stride_tricks import sliding_window_view
from pystoi import stoi

from scripts.common import c_projects
from scripts.speech.common import RATE, Finding, built, estimate, example, prepare, recordings, saved, simulated, vxc
from tvm_vx.formats import Array

_SIZE, _LEVELS_DB, _TOLERANCE = 512, (0, -30), 0.01
_GTCRN_FLAGS = [
    *("--sample-rate", RATE, "--stft", "512,256,sqrt-hann"),
    *(f"--state={name}_cache_out={name}_cache" for name in ("conv", "tra", "inter")),
]


def _noisy_speech() -> dict[str, tuple[Array, Array]]:
    """Sentences with coloured noise, from 0 to 10 dB below them. The folder `calibration` gets other speech."""
    random, noisy = np.random.default_rng(0), {}
    for name, clean in (sounds := recordings()).items():
        noise = scipy.signal.lfilter([1], [1, -random.uniform(0, 0.95)], random.normal(size=len(clean)))
        noisy[name] = clean + noise * clean.std() / noise.std() * 10 ** (-random.uniform(0, 10) / 20)
    tested = [name for name in sounds if name.endswith(("0880", "0930", "005"))]
    saved({name: sound for name, sound in noisy.items() if name not in tested}, "calibration")
    return {name: (sounds[name], noisy[name]) for name in tested}


def _streamed(path: Path) -> Callable[[Array], Array]:
    """A source model, whose other inputs and outputs are its state."""
    session = onnxruntime.InferenceSession(path)
    first, *others = session.get_inputs()
    state = {each.name: np.zeros(each.shape, np.float32) for each in others}

    def step(values: Array) -> Array:
        made, *following = session.run(None, {first.name: np.float32(values).reshape(first.shape), **state})
        state.update(zip(state, following))
        return np.squeeze(made)

    return step


def _overlap_added(sound: Array, hop: int, change: Callable[[Array], Array]) -> Array:
    padded = np.pad(sound, (_SIZE - hop, _SIZE))
    made = np.zeros_like(padded)
    for at, frame in enumerate(sliding_window_view(padded, _SIZE)[::hop]):
        made[at * hop :][:_SIZE] += change(frame)
    return made[_SIZE - hop :][: len(sound)]


def _source_gtcrn(files: list[Path], sound: Array) -> Array:
    model, window = _streamed(files[0]), np.sqrt(np.hanning(_SIZE + 1)[:-1])

    def change(frame: Array) -> Array:
        bins = np.fft.rfft(frame * window)
        return np.fft.irfft(model(np.stack([bins.real, bins.imag], -1)) @ [1, 1j]) * window

    return _overlap_added(sound, 256, change)


def _source_dtln(files: list[Path], sound: Array) -> Array:
    first, second = map(_streamed, files)
    return _overlap_added(sound, 128, lambda frame: second(np.fft.irfft((x := np.fft.rfft(frame)) * first(abs(x)))))


def _compared(
    speech: dict[str, tuple[Array, Array]],
    source: Callable[[Array], Array],
    ways: dict[str, Callable[[Path, Path], object]],
) -> Iterator[Finding]:
    """The simulator is slow, so it takes only the first sentence."""
    for level in _LEVELS_DB:
        gain, made = 10 ** (level / 20), Path("made.wav").absolute()
        paths = saved({name: gain * noisy for name, (_, noisy) in speech.items()}, "test")
        for way, run in ways.items():
            scores = []
            for path, (clean, noisy) in zip(paths[: 1 if "simulator" in way else None], speech.values()):
                made.unlink(missing_ok=True)
                run(path, made)
                scores.append([stoi(clean, x, RATE) for x in (soundfile.read(made)[0], source(gain * noisy), noisy)])
            ours, theirs, before = np.mean(scores, 0)
            passed = all(abs(each[0] - each[1]) <= _TOLERANCE for each in scores)
            yield Finding(f"STOI at {level} dB, {way}", f"{ours:.3f} (source {theirs:.3f}, noisy {before:.3f})", passed)


def gtcrn(files: list[Path], target: str) -> Iterator[Finding]:
    speech, compiling = _noisy_speech(), ("compile", files[0], "--target", target, *_GTCRN_FLAGS)
    vxc(*compiling, "--calibration", "calibration", "--save-quantization", "plan.toml", "-o", "gtcrn.tar")
    vxc(*compiling, "--quantization", "plan.toml", "--output-format", "c", "-o", "gtcrn")
    demo = c_projects.build(Path("gtcrn").absolute())
    ways: dict[str, Callable[[Path, Path], object]] = {
        "`vxc run` on the twin": lambda noisy, made: vxc("run", "gtcrn.tar", "-i", noisy, "-o", made),
        "C on the simulator": lambda *paths: simulated(demo, ["gtcrn.tar"], *paths),
    }
    yield from _compared(speech, lambda sound: _source_gtcrn(files, sound), ways)
    yield estimate("16 ms of sound", "gtcrn.tar")


def denoise(files: list[Path], target: str) -> Iterator[Finding]:
    speech, packages = _noisy_speech(), ["dtln_1.tar", "dtln_2.tar"]
    prepare("denoise", "dtln_2", *files, "calibration", "--target", target)
    program = built("denoise")
    ways: dict[str, Callable[[Path, Path], object]] = {
        "Python on the twin": lambda *paths: example("denoise", "run", *paths),
        "C on the simulator": lambda *paths: simulated(program, packages, *paths),
    }
    yield from _compared(speech, lambda sound: _source_dtln(files, sound), ways)
    yield estimate("8 ms of sound", *packages)
