"""A Piper voice, from phonemes to a WAV file. Its vocoder, which is most of the work, runs on the NPU.

The part before it has lengths that depend on the data, so onnxruntime runs that, and `latent` saves its result for C.

python piper.py prepare en_US-ljspeech-medium.onnx "ðə kˈɪtʃən lˈaɪt ɪz ˈɑːn. ðə hˈiːɾɪŋ wɪl stˈɑːɹt æt sˈɛvən."
python piper.py run "həlˈoʊ." hello.wav
python piper.py latent "həlˈoʊ." hello.bin && build/piper hello.bin hello.wav
"""  # noqa: RUF002  These are phonetic symbols.

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import soundfile
from common import build, main
from numpy.lib.stride_tricks import sliding_window_view

import tvm_vx

LATENT, RATE = "/Mul_7_output_0", 22_050
FRAMES, MARGIN, SAMPLES_A_FRAME = 48, 8, 256  # A window's margins only give its middle a context.
MIDDLE = FRAMES - 2 * MARGIN


@functools.cache
def front() -> onnxruntime.InferenceSession:
    onnxruntime.set_seed(0)
    return onnxruntime.InferenceSession("front.onnx")


def windows_of(phonemes: str) -> tuple[np.ndarray, int]:
    """And how many samples they make."""
    numbers = json.loads(Path("voice.json").read_text(encoding="utf-8"))["phoneme_id_map"]
    said = [number for each in f"^{phonemes}" for number in numbers[each] + numbers["_"]] + numbers["$"]
    given = {"input": [said], "input_lengths": [len(said)], "scales": np.float32([0.667, 1, 0.8])}
    (frames,) = front().run(None, given)
    padded = np.pad(frames, [(0, 0), (0, 0), (MARGIN, MARGIN + -frames.shape[2] % MIDDLE)])
    return np.moveaxis(sliding_window_view(padded, FRAMES, 2)[:, :, ::MIDDLE], 2, 0), frames.shape[2] * SAMPLES_A_FRAME


def prepare(voice: str, phonemes: str, target: str = "imx8mp") -> None:
    shutil.copyfile(f"{voice}.json", "voice.json")
    model = onnx.load(voice)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(LATENT, onnx.TensorProto.FLOAT, None))
    onnx.save(onnx.utils.Extractor(model).extract_model([x.name for x in model.graph.input], [LATENT]), "front.onnx")
    # A voice says a sentence differently each time, and its start and end are unlike its middle.
    windows = np.concatenate([windows_of(f"{each.strip()}.")[0] for each in 3 * phonemes.rstrip(".").split(".")])
    shapes = {LATENT: windows.shape[1:]}
    build("vocoder", voice, target, windows, cut_before=[LATENT], input_shapes=shapes, sample_rate=RATE)


def run(phonemes: str, sound: str, device: str = "cpu") -> None:
    windows, count = windows_of(phonemes)
    made = tvm_vx.run("vocoder.tar", windows, device=device)["output"].reshape(len(windows), FRAMES, -1)
    soundfile.write(sound, made[:, MARGIN:-MARGIN].ravel()[:count], RATE)


def latent(phonemes: str, file: str) -> None:
    windows_of(phonemes)[0].tofile(file)


main(__doc__, prepare, run, latent)
