"""The samples that a recipe is calibrated and verified on. The two sets have none in common."""

import functools
import shutil
import tomllib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.fft
import scipy.io.wavfile
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw, ImageFont

from scripts.zoo.recipes import FOLDER
from scripts.zoo.sources import Sources
from tvm_vx.formats import Array

_DATA = tomllib.loads((FOLDER / "data" / "sources.toml").read_text())
_RATE = 16_000
_WORDS = "EXIT|Platform 9|12.50|Fragile|No entry|Serial A7-0331|OPEN|best before|48 V|Gate B2|Total|lot 2291|STOP|kg"
_SETS = {"calibration": 32, "test": 8}

Maker = Callable[[Sources, Path], tuple[Path, Path]]


def _photos(sources: Sources, folder: Path) -> tuple[Path, Path]:
    photos = _DATA["photos"]
    for name in _SETS:
        (folder / name).mkdir(exist_ok=True)
        for number in photos[name]:
            shutil.copy(sources.get(f"{photos['source']}/{number:012}.jpg"), folder / name)
    return folder / "calibration", folder / "test"


def printed_text(size: tuple[int, int], folder: Path, tests: int = _SETS["test"]) -> tuple[Path, Path]:
    """Dark lines of print on paper, 32 pixels apart."""
    random = np.random.default_rng(0)
    for name, count in (_SETS | {"test": tests}).items():
        (folder / name).mkdir(exist_ok=True)
        for number in range(count):
            paper, ink = (tuple(random.integers(*shades, 3).tolist()) for shades in ((170, 256), (0, 90)))
            drawing = ImageDraw.Draw(image := Image.new("RGB", size, paper))
            for top in range(0, size[1], 32):
                words = " ".join(random.choice(_WORDS.split("|"), random.integers(1, 4)))
                font = ImageFont.load_default(int(random.integers(16, 25)))
                drawing.text((int(random.integers(2, size[0] // 6)), top + 2), words, ink, font)
            image.save(folder / name / f"{number:02}.png")
    return folder / "calibration", folder / "test"


def _frames(sound: Array, length: int, hop: int) -> Array:
    return sliding_window_view(sound, length, axis=-1)[..., ::hop, :]


def _complex_spectra(sound: Array) -> Array:
    spectra = np.fft.rfft(_frames(sound, 512, 256) * np.sqrt(np.hanning(513)[:-1]))
    return np.stack([spectra.real, spectra.imag], -1)[:, None, :, None]


def _cepstra(sound: Array) -> Array:
    """MLPerf Tiny's: for each second, 49 frames of 10 coefficients from 40 mel bands."""
    seconds = _frames(sound, _RATE, _RATE // 10)
    frames = _frames(seconds / seconds.max(1, keepdims=True), 480, 320)
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(481)[:-1], 512))
    mels, ends = (1127 * np.log1p(hertz / 700) for hertz in (np.fft.rfftfreq(512, 1 / _RATE), np.array([20, 4000])))
    centres, width = np.linspace(*ends, 42, retstep=True)
    bands = np.maximum(0, 1 - np.abs(mels[:, None] - centres[1:-1]) / width)
    cepstra = scipy.fft.dct(np.log(magnitudes @ bands + 1e-6)) / np.sqrt(2 * 40)
    return cepstra[:, None, :, :10, None]


def _speech(features: Callable[[Array], Array], sources: Sources, folder: Path) -> tuple[Path, Path]:
    """Consecutive frames: the clip's first two thirds calibrate, and the rest tests."""
    _, codes = scipy.io.wavfile.read(sources.get(**_DATA["speech"]))
    for name, part in zip(_SETS, np.split(codes / 32768, [2 * len(codes) // 3])):
        np.save(folder / f"{name}.npy", features(part).astype(np.float32))
    return folder / "calibration.npy", folder / "test.npy"


_FEATURES: dict[str, Callable[[Array], Array]] = {
    "speech-chunks": lambda sound: _frames(sound, 576, 512)[:, None],
    "speech-frames": lambda sound: _frames(sound, 512, 128)[:, None, None],
    "speech-magnitudes": lambda sound: np.abs(np.fft.rfft(_frames(sound, 512, 128)))[:, None, None],
    "speech-spectra": _complex_spectra,
    "speech-cepstra": _cepstra,
}
KINDS: dict[str, Maker] = {
    "photos": _photos,
    "text-pages": lambda _, folder: printed_text((320, 192), folder),
    "text-lines": lambda _, folder: printed_text((192, 32), folder),
    **{name: functools.partial(_speech, features) for name, features in _FEATURES.items()},
}


def made(kind: str, sources: Sources, work: Path) -> tuple[Path, Path]:
    """What to give --calibration, and what to give verify."""
    (folder := work / kind).mkdir(parents=True, exist_ok=True)
    return KINDS[kind](sources, folder)
