"""Fetch the manual's transformer and PyTorch models from the Hugging Face Hub, with samples for each.

Needs torch, transformers, safetensors and huggingface_hub. Each model gets a folder with its file, calibration.npz and
test.npz, which `benchmark_hub.py` reads. Sentences are made from a few word lists.
"""

import argparse
import itertools
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn

TOKENS = 64
_SUBJECTS = (
    "The engineer|My neighbour's dog|A tired nurse|Our new printer|The city council|Nobody|Two old friends|The bank"
)
_DEEDS = "repaired|complained about|quietly ignored|paid too much for|photographed|could not find|dreamt of|sold"
_THINGS = (
    "a broken camera|the last train to Lyon|three kilos of apples|its quarterly report|a violin|the weather forecast"
)
_ENDINGS = (
    ".| yesterday.| after a long and rather pointless meeting.|, didn't they?| in 1987, which surprised everyone!"
)
_IMAGENET = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def _save(folder: Path, calibration: dict[str, np.ndarray], test: dict[str, np.ndarray]) -> None:
    for name, arrays in (("calibration", calibration), ("test", test)):
        np.savez(folder / f"{name}.npz", **{key: values[:, None] for key, values in arrays.items()})  # type: ignore[arg-type]


def _export(module: nn.Module, folder: Path, calibration: np.ndarray, test: np.ndarray) -> None:
    torch.export.save(torch.export.export(module.eval(), (torch.from_numpy(test[:1].copy()),)), folder / "model.pt2")
    _save(folder, {"x": calibration}, {"x": test})


class Features(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.encoder(x).last_hidden_state


def _export_first_layer(module: nn.Module, layer: nn.Module, folder: Path, samples: np.ndarray) -> None:
    """On some of the tokens that it really gets, so that the simulator finishes. The last sample is the test."""
    seen = []
    hook = layer.register_forward_pre_hook(lambda _, given: seen.append(given))
    with torch.no_grad():
        module(torch.from_numpy(samples))
    hook.remove()
    ((states, *others),) = seen
    tokens = states[:, :TOKENS].numpy()
    (folder := folder.with_name(f"{folder.name}-layer")).mkdir(exist_ok=True)
    _export(Layer(layer, others), folder, tokens[:-1], tokens[-1:])


class Layer(nn.Module):
    def __init__(self, layer: nn.Module, others: list[object]) -> None:
        super().__init__()
        self.layer, self.others = layer, others

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x, *self.others)


def minilm(folder: Path, _: Path) -> None:
    name = "Xenova/all-MiniLM-L6-v2"
    shutil.copy(hf_hub_download(name, "onnx/model.onnx"), folder / "model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    parts = itertools.product(*(each.split("|") for each in (_SUBJECTS, _DEEDS, _THINGS, _ENDINGS)))
    random = np.random.default_rng(0)
    sentences = iter(random.permutation([f"{who} {did} {what}{end}" for who, did, what, end in parts]))
    # Seven sentences in a row leave no padding.
    texts = [" ".join(itertools.islice(sentences, count)) for count in random.choice([1, 1, 2, 3, 7], 114)]
    options = {"padding": "max_length", "max_length": TOKENS, "truncation": True, "return_tensors": "np"}
    _save(folder, *(dict(tokenizer(each, **options)) for each in (texts[:64], texts[64:])))


def _photos(folder: Path, share: float = 1.0) -> np.ndarray:
    """The centre of each, whose side is this share of the shorter one."""
    photos = (Image.open(path).convert("RGB") for path in sorted(folder.iterdir()))
    fitted = (ImageOps.fit(each, (224, 224), bleed=(1 - share) / 2) for each in photos)
    return np.stack([((np.float32(each) - _IMAGENET[0]) / _IMAGENET[1]).transpose(2, 0, 1) for each in fitted])


class Block(nn.Module):
    def __init__(self, given: int, made: int) -> None:
        super().__init__()
        stride = made // given
        self.conv1, self.bn1 = nn.Conv2d(given, made, 3, stride, 1, bias=False), nn.BatchNorm2d(made)
        self.conv2, self.bn2 = nn.Conv2d(made, made, 3, 1, 1, bias=False), nn.BatchNorm2d(made)
        shortcut = [nn.Conv2d(given, made, 1, stride, bias=False), nn.BatchNorm2d(made)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """With timm's names for the weights. timm itself would bring torchvision, and a CUDA build of torch."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1, self.fc = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.Linear(512, 1000)
        for at, (given, made) in enumerate(itertools.pairwise((64, 64, 128, 256, 512)), 1):
            self.add_module(f"layer{at}", nn.Sequential(Block(given, made), Block(made, made)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        for at in range(1, 5):
            x = self.get_submodule(f"layer{at}")(x)
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def resnet18(folder: Path, photos: Path) -> None:
    name = "timm/resnet18.a1_in1k"
    (module := ResNet18()).load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    share = json.loads(Path(hf_hub_download(name, "config.json")).read_bytes())["pretrained_cfg"]["crop_pct"]
    _export(module, folder, _photos(photos / "calibration", share), _photos(photos / "test", share))


def dinov2(folder: Path, photos: Path) -> None:
    module = Features(transformers.AutoModel.from_pretrained("facebook/dinov2-small"))
    _export(module, folder, samples := _photos(photos / "calibration")[:16], _photos(photos / "test")[:8])
    _export_first_layer(module, module.encoder.encoder.layer[0], folder, samples)


MODELS: dict[str, Callable[[Path, Path], None]] = {each.__name__: each for each in (minilm, resnet18, dinov2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=Path, required=True, help="a folder with calibration/ and test/ in it")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    for name in arguments.models:
        (folder := arguments.folder / name).mkdir(parents=True, exist_ok=True)
        MODELS[name](folder, arguments.photos)


if __name__ == "__main__":
    main()
