"""What the checks share. Each runs in a folder of its own, which is the working directory."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

import tvm_vx
from scripts.common import c_projects
from scripts.common.doc_sections import ROOT
from tvm_vx.formats import Array

EXAMPLES, RATE = ROOT / "examples" / "speech", 16_000
_RECORDINGS = Path("/usr/share/pocketsphinx/test/data")


@dataclass(frozen=True)
class Finding:
    what: str
    result: str
    passed: bool = True


def recordings() -> dict[str, Array]:
    """Real English speech, by its file's name."""
    if not _RECORDINGS.is_dir():
        sys.exit("This needs recordings of speech: apt install pocketsphinx-testdata")
    sounds = {path.stem: soundfile.read(path)[0] for path in sorted(_RECORDINGS.glob("*/*.wav"))}
    return sounds | {path.stem: np.fromfile(path, "<i2") / 32768 for path in sorted(_RECORDINGS.glob("*.raw"))}


def saved(sounds: dict[str, Array], folder: str) -> list[Path]:
    Path(folder).mkdir(exist_ok=True)
    paths = [Path(folder, f"{name}.wav").absolute() for name in sounds]
    for path, sound in zip(paths, sounds.values()):
        soundfile.write(path, sound, RATE, "FLOAT")
    return paths


def _python(*arguments: object) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def example(name: str, *arguments: object) -> str:
    return _python(EXAMPLES / f"{name}.py", *arguments)


def vxc(*arguments: object) -> str:
    return _python("-m", "tvm_vx", *arguments)


def prepare(name: str, last_project: str, *arguments: object) -> None:
    """A second run keeps what the first compiled."""
    if not Path(last_project, "CMakeLists.txt").exists():
        example(name, "prepare", *arguments)


def built(name: str) -> Path:
    """The example's C program."""
    return c_projects.build(EXAMPLES, name=str(Path("build").absolute())).with_name(name)


def simulated(program: Path, packages: Sequence[str], *arguments: object, given: str | None = None) -> str:
    opened = [tvm_vx.Package.open(path) for path in packages]
    done = c_projects.simulated(program, opened[0], *map(str, arguments), others=opened[1:], given=given)
    if done.returncode:
        raise RuntimeError(f"{program} failed:\n{done.stderr}")
    return done.stdout


def milliseconds(*packages: str) -> float:
    return float(sum(tvm_vx.inspect(path).latency_ms["likely"] for path in packages))


def estimate(of: str, *packages: str) -> Finding:
    products = sum(tvm_vx.inspect(path).macs for path in packages)
    return Finding(
        f"Estimated ms for {of}", f"{milliseconds(*packages):.3g}, for {products / 1e6:,.1f} million products"
    )


def megabytes(path: str) -> float:
    """Of a package, or of what a board needs from a project."""
    files = [Path(path)] if Path(path).is_file() else filter(Path.is_file, Path(path).iterdir())
    return sum(each.stat().st_size for each in files) / 1e6
