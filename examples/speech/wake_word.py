"""openWakeWord's three models: a mel spectrogram, a speech embedding, and the word's own classifier.

Its wheel 0.4.0 holds them. The sounds should include the word.

python wake_word.py prepare melspectrogram.onnx embedding_model.onnx alexa_v0.1.onnx speech/
python wake_word.py run heard.wav
"""

from pathlib import Path

import numpy as np
from common import RATE, build, in_steps, main, read_sound
from numpy.lib.stride_tricks import sliding_window_view

import tvm_vx

SIZE, STEP = 1760, 1280
MELS_A_STEP, MELS_SEEN, EMBEDDINGS_SEEN = 8, 76, 16
FULL_SCALE = 32768  # The first model takes 16-bit numbers.
THRESHOLD = 0.5


def first_output(outputs: dict[str, np.ndarray]) -> np.ndarray:
    return next(iter(outputs.values()))


def latest(rows: np.ndarray, count: int, new_each_step: int, start: float) -> np.ndarray:
    """For each step, the last `count` rows."""
    padded = np.pad(rows, [(count - new_each_step, 0), (0, 0)], constant_values=start)
    return sliding_window_view(padded, count, 0)[::new_each_step].swapaxes(1, 2)


def spectrograms(samples: np.ndarray, device: str) -> np.ndarray:
    with tvm_vx.Runner("mel.tar", device) as model:
        mels = [first_output(model.process(step)).reshape(-1, 32) for step in in_steps(FULL_SCALE * samples, STEP)]
    return latest(np.concatenate(mels) / 10 + 2, MELS_SEEN, MELS_A_STEP, 1)[:, None, ..., None]


def embeddings(seen: np.ndarray, device: str) -> np.ndarray:
    made = first_output(tvm_vx.run("embedding.tar", seen, device=device)).reshape(len(seen), -1)
    return latest(made, EMBEDDINGS_SEEN, 1, 0)[:, None]


def prepare(mel: str, embedding: str, word: str, sounds: str, target: str = "imx8mp") -> None:
    samples = np.concatenate([*map(read_sound, sorted(Path(sounds).glob("*.wav")))])
    framed = {"sample_rate": RATE, "stft": (SIZE, STEP, "none"), "input_shapes": {"input": [1, SIZE]}}
    # A logarithm needs every level down to silence, so this small model stays in floating point.
    tvm_vx.compile(mel, target, "mel.tar", precision="fp32", **framed)
    tvm_vx.compile(mel, target, "mel", output_format="c", name="mel", precision="fp32", **framed)
    seen = spectrograms(samples, "cpu")
    build("embedding", embedding, target, seen, input_shapes={"input_1": seen.shape[1:]})
    build("word", word, target, embeddings(seen, "cpu"))


def run(sound: str, device: str = "cpu") -> None:
    seen = embeddings(spectrograms(read_sound(sound), device), device)
    for step, score in enumerate(first_output(tvm_vx.run("word.tar", seen, device=device)).ravel(), 1):
        if score > THRESHOLD and step >= EMBEDDINGS_SEEN:
            print(f"{step * STEP / RATE:.2f} s: {score:.2f}")


main(__doc__, prepare, run)
