"""Whisper-tiny, from 30 s of English speech to text. `prepare` needs torch and transformers, and `run` tokenizers.

python whisper.py prepare speech/
python whisper.py run heard.wav
build/whisper heard.wav | python whisper.py text
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from common import RATE, build, main, read_sound
from tokenizers import Tokenizer

import tvm_vx

SIZE, HOP, SAMPLES, LONGEST_TEXT = 400, 160, 30 * RATE, 128
PROMPT, END = [50258, 50259, 50359, 50363], 50257  # English, with no times.


def tokens_by(next_token: Callable[[int, int], int]) -> list[int]:
    """`next_token` takes a token and its position."""
    tokens = [*PROMPT]
    for position in range(LONGEST_TEXT):
        best = next_token(tokens[position], position)
        if position >= len(PROMPT) - 1:
            if best == END:
                break
            tokens.append(best)
    return tokens


def padded(sound: str | Path) -> np.ndarray:
    if len(samples := read_sound(sound)) > SAMPLES:
        sys.exit(f"'{sound}' is longer than 30 s. Cut it in parts.")
    return np.pad(samples, (0, SAMPLES - len(samples)))


def prepare(sounds: str, target: str = "a733") -> None:
    import torch
    import whisper_export
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(whisper_export.NAME).backend_tokenizer.save("tokenizer.json")
    _, decoder = whisper_export.export()
    build("encoder", "encoder.pt2", target, sounds, sample_rate=RATE, stft=(SIZE, HOP))

    @torch.no_grad()
    def steps() -> Iterator[dict[str, np.ndarray]]:
        with tvm_vx.Runner("encoder.tar") as encoder:
            for path in sorted(Path(sounds).glob("*.wav")):
                heard = encoder.process(padded(path))
                given = {name: torch.tensor(each) for name, each in heard.items()}
                tokens = tokens_by(
                    lambda x, at, given=given: int(decoder(torch.tensor([[x]]), torch.tensor([at]), **given).argmax())
                )
                yield {"token": np.array(tokens)[:, None, None], "position": np.arange(len(tokens))[:, None], **heard}

    build("decoder", "decoder.pt2", target, steps())


def run(sound: str, device: str = "cpu") -> None:
    with tvm_vx.Runner("encoder.tar", device) as encoder, tvm_vx.Runner("decoder.tar", device) as decoder:
        decoder.set(encoder.process(padded(sound)))
        tokens = tokens_by(lambda token, at: decoder.next_token({"token": [[token]], "position": [at]}))
    print(Tokenizer.from_file("tokenizer.json").decode(tokens).strip())


def text() -> None:
    print(Tokenizer.from_file("tokenizer.json").decode([*map(int, sys.stdin.read().split())]).strip())


main(__doc__, prepare, run, text)
