"""A chat with SmolLM2-135M. `prepare` needs torch and transformers, and the rest only tokenizers.

python chat.py prepare some-text.txt
python chat.py run "What is a capacitor?"
python chat.py prompt "What is a capacitor?" | build/chat | python chat.py text
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from common import main
from tokenizers import Tokenizer

import tvm_vx

NAME, CACHE, END = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 2


def tokenizer() -> Tokenizer:
    return Tokenizer.from_file("chat-tokenizer.json")


def tokens_of(question: str) -> list[int]:
    return list(tokenizer().encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids)


def prepare(sample: str, target: str = "a733") -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
    from transformers.integrations.executorch import convert_and_export_with_cache

    AutoTokenizer.from_pretrained(NAME).backend_tokenizer.save("chat-tokenizer.json")
    cache = {"batch_size": 1, "max_cache_len": CACHE}
    settings = GenerationConfig(use_cache=True, cache_implementation="static", max_length=CACHE, cache_config=cache)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, generation_config=settings).eval()
    torch.export.save(convert_and_export_with_cache(model, torch.tensor([[1]]), torch.tensor([0])), "smollm.pt2")
    del model
    tokens = np.array(tokens_of(Path(sample).read_text())[:CACHE])
    np.savez("steps.npz", input_ids=tokens[:, None, None], cache_position=np.arange(len(tokens))[:, None])
    # Each compile takes gigabytes, which a process of its own gives back.
    for flags in (
        "--calibration steps.npz --save-quantization smollm.toml -o smollm.tar",
        "--quantization smollm.toml --output-format c --name smollm -o smollm",
    ):
        command = [sys.executable, "-m", "tvm_vx", "compile", "smollm.pt2", "--target", target, *flags.split()]
        subprocess.run(command, check=True)


def run(question: str, device: str = "cpu") -> None:
    tokens = tokens_of(question)
    if (asked := len(tokens)) > CACHE:
        sys.exit(f"The question has {asked} tokens, and the cache holds {CACHE}. Ask a shorter one.")
    with tvm_vx.Runner("smollm.tar", device) as model:
        for position in range(CACHE):
            best = model.next_token({"input_ids": [[tokens[position]]], "cache_position": [position]})
            if position >= asked - 1:
                if best == END:
                    break
                tokens.append(best)
    print(tokenizer().decode(tokens[asked:]))


def prompt(question: str) -> None:
    print(*tokens_of(question))


def text() -> None:
    print(tokenizer().decode([*map(int, sys.stdin.read().split())]))


main(__doc__, prepare, run, prompt, text)
