"""Whisper and SmolLM2, against transformers."""

import resource
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from rapidfuzz.distance import Levenshtein

import tvm_vx
from scripts.speech.common import (
    RATE,
    Finding,
    built,
    estimate,
    example,
    megabytes,
    milliseconds,
    prepare,
    recordings,
    saved,
    simulated,
)
from tvm_vx.formats import Array

_WHISPER, _SMOLLM = "openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"
_LICENCES, _POSITIONS = Path("/usr/share/common-licenses"), 256


def _agreement(what: str, expected: list[int], got: list[int]) -> Finding:
    return Finding(what, f"{sum(a == b for a, b in zip(expected, got))} of {len(expected)}", expected == got)


def _words(text: str) -> list[str]:
    return "".join(each for each in text.lower() if each.isalnum() or each == " ").split()


@torch.no_grad()
def whisper(_: list[Path], target: str) -> Iterator[Finding]:
    sounds = recordings()
    saved({name: sounds.pop(name) for name in list(sounds) if name.endswith(("002", "0870"))}, "calibration")
    prepare("whisper", "decoder", "calibration", "--target", target)
    built("whisper")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(_WHISPER)
    processor = transformers.WhisperProcessor.from_pretrained(_WHISPER)
    prompt = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    count = errors = alike = 0
    for path, sound in zip(saved(sounds, "test"), sounds.values()):
        features = processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        said = model.generate(features, language="en", task="transcribe")[0].tolist()
        expected = _words(processor.decode(said, skip_special_tokens=True))
        wrong = Levenshtein.distance(expected, _words(example("whisper", "run", path)))
        count, errors, alike = count + len(expected), errors + wrong, alike + (not wrong)
    result = f"{count - errors} of {count}; {alike} of {len(sounds)} recordings whole"
    yield Finding("The source's words, Python on the twin", result, errors <= 0.05 * count)

    tokens = [*prompt, *said][:8]
    expected = model(features, decoder_input_ids=torch.tensor([tokens])).logits[0].argmax(1).tolist()
    with tvm_vx.Runner("encoder.tar") as encoder, tvm_vx.Runner("decoder.tar", "sim") as decoder:
        decoder.set(encoder.process(np.pad(sound, (0, 30 * RATE - len(sound)))))
        got = [decoder.next_token({"token": [[token]], "position": [at]}) for at, token in enumerate(tokens)]
    yield _agreement("The source's tokens, decoder on the simulator", expected, got)
    yield estimate("the encoder, on 30 s", "encoder.tar")
    yield estimate("a token", "decoder.tar")


def _perplexity(logits: Array, tokens: Array) -> float:
    return float(torch.nn.functional.cross_entropy(torch.tensor(logits[:-1]), torch.tensor(tokens[1:])).exp())


@torch.no_grad()
def chat(_: list[Path], target: str) -> Iterator[Finding]:
    calibration, test = (" ".join((_LICENCES / name).read_text().split()[100:]) for name in ("Apache-2.0", "GPL-3"))
    Path("calibration.txt").write_text(calibration)
    start, is_fresh = time.monotonic(), not Path("smollm").exists()
    prepare("chat", "smollm", "calibration.txt", "--target", target)
    if is_fresh:
        minutes, peak = (time.monotonic() - start) / 60, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        yield Finding(
            "Export, compile, and compile again as C",
            f"{minutes:.0f} min, and {peak:.1f} GB in one process",
            minutes < 30 and peak < 6,
        )
    sizes = megabytes("smollm.tar"), megabytes("smollm")
    yield Finding("Package and C project", "{:.0f} and {:.0f} MB".format(*sizes), max(sizes) < 200)

    model = transformers.AutoModelForCausalLM.from_pretrained(_SMOLLM, dtype=torch.float32)
    tokens = np.array(transformers.AutoTokenizer.from_pretrained(_SMOLLM).encode(test[:4000])[:_POSITIONS])
    expected = model(torch.tensor(tokens)[None]).logits[0].numpy()
    steps = {"input_ids": tokens[:, None, None], "cache_position": np.arange(_POSITIONS)[:, None]}
    (got,) = (each.reshape(expected.shape) for each in tvm_vx.run("smollm.tar", steps).values())
    alike = int((got.argmax(1) == expected.argmax(1)).sum())
    yield Finding("The source's best token, on the twin", f"{alike} of {_POSITIONS}", alike >= 0.9 * _POSITIONS)
    ours, theirs = _perplexity(got, tokens), _perplexity(expected, tokens)
    yield Finding("Perplexity", f"{ours:.2f} (source {theirs:.2f})", abs(ours / theirs - 1) <= 0.05)

    question = "What is the capital of France?"
    answer = example("chat", "run", question).strip().partition(".")[0]
    yield Finding(f'The first sentence for "{question}"', answer, "Paris" in answer)
    continued = model.generate(torch.tensor(tokens[None, :2]), max_new_tokens=3, do_sample=False)[0, 2:].tolist()
    printed = simulated(built("chat"), ["smollm.tar"], 3, given=" ".join(map(str, tokens[:2])))
    yield _agreement("The source's next tokens, C on the simulator", continued, [*map(int, printed.split())])
    yield estimate("a token", "smollm.tar")
    yield Finding("Estimated tokens a second", f"{(rate := 1000 / milliseconds('smollm.tar')):.1f}", rate >= 30)
