"""Mutation fuzzing of what tvm-vx parses. Each input has to end in success or in a clear refusal.

python -m scripts.fuzz.mutations --inputs 10000
"""

import argparse
import io
import logging
import shutil
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tvm_vx
from scripts.common.tflite_graphs import Flat
from scripts.fuzz.operator_cases import case_net
from tvm_vx import stages
from tvm_vx.cli.values import input_shapes
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.runtime.inputs.samples import batch_of
from tvm_vx.target import parse_target
from tvm_vx.tuning.records import Record, Records

_WORDS = [
    b"-1",
    b"0",
    b"nan",
    b"inf",
    b"1e999",
    b"9" * 30,
    b'"',
    b"[",
    b"]",
    b",",
    b":",
    b"\n",
    b"\xff\xff\xff\x7f",
    b"\0\0\0\0",
]


def mutated(content: bytes, random: np.random.Generator) -> bytes:
    data = bytearray(content)
    for _ in range(random.integers(1, 4)):
        at, length = int(random.integers(len(data) + 1)), int(random.integers(1, 9))
        match random.choice(["byte", "byte", "small", "small", "word", "word", "insert", "drop", "cut"]):
            case "byte":
                data[at : at + 1] = random.bytes(1)
            case "small":
                data[at : at + 1] = [int(random.integers(8))]
            case "word":
                word = _WORDS[random.integers(len(_WORDS))]
                data[at : at + len(word)] = word
            case "insert":
                data[at:at] = _WORDS[random.integers(len(_WORDS))]
            case "drop":
                del data[at : at + length]
            case "cut":
                del data[at:]
    return bytes(data)


@dataclass(frozen=True)
class Subject:
    name: str
    original: bytes
    use: Callable[[bytes], object]


def _small_tflite() -> bytes:
    flat = Flat()
    x, weights = flat.input((1, 4, 3, 2), "int8", 0.03, 5), flat.codes((2, 2, 1, 2), [0.01, 0.02])
    y = flat.op(
        "CONV_2D",
        [x, weights, None],
        flat.tensor((1, 3, 3, 2), "int8", 0.05),
        "Conv2D",
        strideH=1,
        strideW=1,
        padding=1,
    )
    y = flat.op("RESHAPE", [y, flat.ints([1, 18])], flat.tensor((1, 18), "int8", 0.05))
    return flat.content(flat.op("SOFTMAX", [y], flat.tensor((1, 18), "int8", 1 / 256, -128), "Softmax", beta=1.0))


def subjects(folder: Path) -> Iterator[Subject]:
    def as_file(name: str, use: Callable[[Path], object]) -> Callable[[bytes], object]:
        return lambda content: ((folder / name).write_bytes(content), use(folder / name))

    def lower(path: Path, plan: Path | None = None) -> object:
        return stages.by_default(stages.import_model(path, "imx8mp", tvm_vx.Options(quantization=plan)))

    for op in ("AveragePool", "Resize", "Slice", "Pad", "QLinearMatMul", "RNN", "ScatterND", "ConvTranspose"):
        net, outputs = case_net(op)
        yield Subject("ONNX", net.model(outputs).SerializeToString(), as_file("mutant.onnx", lower))
    yield from [Subject("TFLite", _small_tflite(), as_file("mutant.tflite", lower))] * 4
    model, samples = net.save(outputs, folder / "model.onnx"), net.samples(2)
    package = tvm_vx.compile(model, "imx8mp", calibration=samples, save_quantization=folder / "plan.toml")
    yield from [Subject("package", package.to_bytes(), as_file("mutant.tar", tvm_vx.Package.open))] * 2
    use_plan = as_file("mutant.toml", lambda path: lower(model, path))
    yield from [Subject("quantization file", (folder / "plan.toml").read_bytes(), use_plan)] * 2
    np.savez(stream := io.BytesIO(), **samples)
    yield Subject("inputs", stream.getvalue(), as_file("mutant.npz", lambda path: list(batch_of(path, package.inputs))))
    Records(folder / "records", create=True).add(
        Record("kernel", "cpu", "layer", {"unroll": 2}, 1e-5), {"unroll": [1, 2]}
    )
    for path in sorted((folder / "records").iterdir()):
        shutil.copytree(folder / "records", copy := folder / path.stem)
        yield Subject(
            "records", path.read_bytes(), as_file(f"{path.stem}/{path.name}", lambda _, copy=copy: Records(copy))
        )

    def text(use: Callable[[str], object]) -> Callable[[bytes], object]:
        return lambda content: use(content.decode(errors="surrogateescape").replace("\0", ""))

    yield Subject(
        "--input-shapes",
        b"x:[1,4,5,6] a/b:0:[2, 3]",
        text(lambda value: tvm_vx.load(model, input_shapes=input_shapes(value))),
    )
    yield Subject(
        "--target",
        b"imx8mp, llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53",
        text(lambda value: machine_for(parse_target(value).host)),
    )


def fuzz(count: int, seed: int = 0) -> tuple[Counter[tuple[str, str]], list[str]]:
    """How often each kind of input was accepted and refused, and the crashes."""
    counts, crashes = Counter[tuple[str, str]](), []
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        known = list(subjects(Path(scratch)))
        for number in range(seed, seed + count):
            subject = known[number % len(known)]
            try:
                subject.use(mutated(subject.original, np.random.default_rng(number)))
                counts[subject.name, "accepted"] += 1
            except tvm_vx.InputError:
                counts[subject.name, "refused"] += 1
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                crashes.append(
                    f"seed {number} ({subject.name}): {error!r:.150} at {Path(place.filename).name}:{place.lineno}"
                )
    return counts, crashes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--inputs", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    counts, crashes = fuzz(arguments.inputs, arguments.first_seed)
    print(*crashes, *(f"{name}: {count} {verdict}" for (name, verdict), count in sorted(counts.items())), sep="\n")
    print(f"{arguments.inputs} inputs, {len(crashes)} crashed")
    return int(bool(crashes))


if __name__ == "__main__":
    sys.exit(main())
