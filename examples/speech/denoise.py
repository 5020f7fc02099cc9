"""DTLN, a noise suppressor of two models, from a WAV file to a WAV file. The zoo's recipes say where they come from.

python denoise.py prepare model_1.onnx model_2.onnx noisy-speech/
python denoise.py run noisy.wav clean.wav
"""

from pathlib import Path

import numpy as np
import soundfile
from common import RATE, build, in_steps, main, read_sound

import tvm_vx

SIZE, HOP = 512, 128
DELAY = SIZE - HOP


def prepare(first: str, second: str, sounds: str, target: str = "imx8mp") -> None:
    sound = {"sample_rate": RATE, "stft": (SIZE, HOP, "none")}
    build("dtln_1", first, target, sounds, state={"tf_op_layer_stack_2": "input_3"}, **sound)
    frames = []
    with tvm_vx.Runner("dtln_1.tar") as stage:
        for path in sorted(Path(sounds).glob("*.wav")):
            for gain in (1, 10 ** (-30 / 20)):
                stage.reset()
                frames += [stage.process(step)["frames"] for step in in_steps(gain * read_sound(path), HOP)]
    build("dtln_2", second, target, np.array(frames), state={"tf_op_layer_stack_5": "input_5"}, **sound)


def run(noisy: str, clean: str, device: str = "cpu") -> None:
    samples = read_sound(noisy)
    with tvm_vx.Runner("dtln_1.tar", device) as first, tvm_vx.Runner("dtln_2.tar", device) as second:
        output = second.package.outputs[0].name
        made = [second.process(first.process(step)["frames"])[output] for step in in_steps(samples, HOP, DELAY)]
    soundfile.write(clean, np.concatenate(made)[DELAY:][: len(samples)], RATE, "FLOAT")


main(__doc__, prepare, run)
