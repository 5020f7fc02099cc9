"""What the examples share: a command line whose steps are functions, and reading a sound."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

import tvm_vx

RATE = 16_000


def read_sound(path: str | Path) -> np.ndarray:
    channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return np.asarray(soxr.resample(channels.mean(1), rate, RATE))


def in_steps(samples: np.ndarray, step: int, silence: int = 0) -> np.ndarray:
    return np.pad(samples, (0, silence + -(len(samples) + silence) % step)).reshape(-1, step)


def build(name: str, model: str, target: str, calibration: Any, **settings: Any) -> None:
    """NAME.tar, and with the same numbers the C project NAME/."""
    plan = f"{name}.toml"
    tvm_vx.compile(model, target, f"{name}.tar", calibration=calibration, save_quantization=plan, **settings)
    tvm_vx.compile(model, target, name, output_format="c", name=name, quantization=plan, **settings)


def main(description: str | None, *steps: Callable[..., None]) -> None:
    """A parameter with a default is a flag."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for step in steps:
        command = commands.add_parser(step.__name__)
        command.set_defaults(step=step)
        for name, each in inspect.signature(step).parameters.items():
            command.add_argument(name if each.default is each.empty else f"--{name}", default=each.default)
    given = vars(parser.parse_args())
    given.pop("step")(**given)
