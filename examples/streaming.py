"""Detect speech frame by frame with Silero VAD, whose LSTM state stays in the runner.

    python examples/streaming.py [--device sim] [--audio speech.wav]

The model comes from its makers' package, silero-vad (MIT), which pip downloads and nothing installs. The audio
is 16-bit mono at 16 kHz; without it, a synthetic vowel stands in. Calibrate on real recordings for real use.
"""

import argparse
import subprocess
import sys
import tempfile
import wave
import zipfile
from pathlib import Path

import numpy as np

import tvm_vx

RATE, FRAME, CONTEXT = 16_000, 512, 64


def fetch_model(folder: str) -> Path:
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "download",
            "--quiet",
            "--no-deps",
            "--only-binary=:all:",
            "--dest",
            folder,
            "silero-vad==6.0.0",
        ],
        check=True,
    )
    with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
        return Path(wheel.extract("silero_vad/data/silero_vad.onnx", folder))


def synthetic_audio() -> np.ndarray:
    """Bursts of a voiced sound with gliding formants, between pauses."""
    time = np.arange(4 * RATE) / RATE
    pitch = 120 + 25 * np.sin(2 * np.pi * 1.3 * time)
    formants = (600 + 250 * np.sin(2 * np.pi * 3 * time), 1500 + 500 * np.sin(2 * np.pi * 2.2 * time), 2600)
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    voice = sum(
        np.sin(n * phase) / n * sum(1 / (1 + ((n * pitch - peak) / 90) ** 2) for peak in formants) for n in range(1, 30)
    )
    return 0.6 * voice * (time % 2 > 0.7) * np.sin(np.pi * 4 * time) ** 2 + np.random.default_rng(0).normal(
        0, 0.003, len(time)
    )


def read_audio(path: str) -> np.ndarray:
    with wave.open(path) as stream:
        if stream.getparams()[:3] != (1, 2, RATE):
            sys.exit(f"'{path}' has to be 16-bit mono at {RATE} Hz.")
        return np.frombuffer(stream.readframes(stream.getnframes()), np.int16) / 32768


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--audio")
arguments = parser.parse_args()
audio = np.pad(read_audio(arguments.audio) if arguments.audio else synthetic_audio(), (CONTEXT, 0)).astype(np.float32)
frames = np.lib.stride_tricks.sliding_window_view(audio, CONTEXT + FRAME)[::FRAME, None]

with tempfile.TemporaryDirectory() as scratch:
    shapes = {"input": (1, CONTEXT + FRAME), "state": (2, 1, 128)}
    model = tvm_vx.load(fetch_model(scratch), input_shapes=shapes, freeze={"sr": RATE}, state={"stateN": "state"})
    # The state is left out of the data, so calibration streams the frames in order.
    package = tvm_vx.compile(model, "imx8mp", calibration={"input": frames})
    with tvm_vx.Runner(package, arguments.device) as runner:
        print("".join("#" if runner.run({"input": frame})["output"].item() > 0.5 else "." for frame in frames))
    result = tvm_vx.verify(model, package, {"input": frames}, device=arguments.device)
print(f"{result.sqnr_db:.1f} dB against onnxruntime over {result.samples} frames")
raise SystemExit(not result.passed)
