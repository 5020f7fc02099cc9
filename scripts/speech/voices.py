"""Piper, and a wake word that its source model speaks."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import soundfile
import soxr
from numpy.lib.stride_tricks import sliding_window_view

import tvm_vx
from scripts.speech.common import RATE, Finding, built, estimate, example, prepare, recordings, saved, simulated
from tvm_vx.formats import Array, sqnr_db

_SENTENCES = (
    "ðə kˈɪtʃən lˈaɪt ɪz ˈɑːn. ðə hˈiːɾɪŋ wɪl stˈɑːɹt æt sˈɛvən. "  # noqa: RUF001  These are phonetic symbols.
    "plˈiːz klˈoʊz ðə wˈɪndoʊ bᵻfˌoːɹ juː lˈiːv. ɪt mˈeɪ ɹˈeɪn tənˈaɪt."  # noqa: RUF001
)
_GREETING, _WORD = "ɡˈʊd mˈɔːɹnɪŋ.", "ɐlˈɛksə."  # noqa: RUF001
_LATENT, _VOICE_RATE, _MARGIN = "/Mul_7_output_0", 22_050, 8 * 256
_FLOOR_DB, _STEP = 20, 1280


def _voice(model: Path, description: Path) -> Path:
    """Piper keeps the two side by side."""
    shutil.copyfile(description, "source.onnx.json")
    return Path(shutil.copyfile(model, "source.onnx"))


def piper(files: list[Path], target: str) -> Iterator[Finding]:
    prepare("piper", "vocoder", voice := _voice(*files), _SENTENCES, "--target", target)
    example("piper", "run", _GREETING, "python.wav")
    example("piper", "latent", _GREETING, latent := Path("latent.bin").absolute())
    simulated(built("piper"), ["vocoder.tar"], latent, made := Path("c.wav").absolute())
    model = onnx.load(voice)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(_LATENT, onnx.TensorProto.FLOAT, None))
    source = onnxruntime.InferenceSession(
        onnx.utils.Extractor(model).extract_model([_LATENT], ["output"]).SerializeToString()
    )
    windows = np.fromfile(latent, np.float32).reshape(-1, *tvm_vx.Package.open("vocoder.tar").inputs[0].shape)
    expected = np.concatenate([source.run(None, {_LATENT: x})[0].ravel()[_MARGIN:-_MARGIN] for x in windows])
    on_the_twin = tvm_vx.run("vocoder.tar", windows)["output"].reshape(len(windows), -1)[:, _MARGIN:-_MARGIN]
    for way, got in (("on the twin", on_the_twin.ravel()), ("C on the simulator", soundfile.read(made)[0])):
        yield Finding(
            f"Waveform against the source's, {way}", f"{(db := sqnr_db(expected, got)):.1f} dB", db >= _FLOOR_DB
        )
    yield estimate("372 ms of sound", "vocoder.tar")


def _spoken(voice: Path, pace: float) -> Array:
    numbers = json.loads(Path(f"{voice}.json").read_text(encoding="utf-8"))["phoneme_id_map"]
    said = [number for each in f"^{_WORD}" for number in numbers[each] + numbers["_"]] + numbers["$"]
    given = {"input": [said], "input_lengths": [len(said)], "scales": np.float32([0, pace, 0])}
    return np.asarray(soxr.resample(onnxruntime.InferenceSession(voice).run(None, given)[0].ravel(), _VOICE_RATE, RATE))


def _source_scores(files: list[Path], sound: Array) -> Array:
    def run(path: Path, batch: Array) -> Array:
        session = onnxruntime.InferenceSession(path)
        return np.stack([session.run(None, {session.get_inputs()[0].name: np.float32(x[None])})[0] for x in batch])

    def latest(rows: Array, count: int, fresh: int, start: float) -> Array:
        padded = np.pad(rows, [(count - fresh, 0), (0, 0)], constant_values=start)
        return sliding_window_view(padded, count, 0)[::fresh].swapaxes(1, 2)

    mels = run(files[0], sliding_window_view(np.pad(32768 * sound, (480, 0)), 1760)[::_STEP]).reshape(-1, 32)
    embeddings = run(files[1], latest(mels / 10 + 2, 76, 8, 1)[..., None]).reshape(-1, 96)
    return run(files[2], latest(embeddings, 16, 1, 0)).ravel()


def wake_word(files: list[Path], target: str) -> Iterator[Finding]:
    voice, real = _voice(*files[3:]), list(recordings().values())
    pause = np.random.default_rng(0).normal(0, 0.002, RATE)

    def with_the_word(speech: Array, pace: float) -> Array:
        return np.concatenate([speech, pause[: RATE // 2], 0.5 * _spoken(voice, pace), pause])

    saved({str(at): with_the_word(real[at], 0.8 + at / 10) for at in range(7)}, "calibration")
    prepare("wake_word", "word", *files[:3], "calibration", "--target", target)
    (path,) = saved({"heard": (heard := with_the_word(real[-1][: 2 * RATE], 1.15))}, "test")
    scores = _source_scores(files, heard)
    expected = {step for step, score in enumerate(scores, 1) if score > 0.5 and step >= 16}
    packages = ["mel.tar", "embedding.tar", "word.tar"]
    for way, printed in (
        ("Python on the twin", example("wake_word", "run", path)),
        ("C on the simulator", simulated(built("wake_word"), packages, path)),
    ):
        got = {round(float(seconds) * RATE / _STEP) for seconds in re.findall(r"(\S+) s:", printed)}
        result = f"{len(got & expected)} of the source's {len(expected)}, and {len(got - expected)} others"
        yield Finding(f"Steps in which it wakes, {way}", result, bool(got & expected) and len(got ^ expected) <= 1)
    yield estimate("80 ms of sound", *packages)
