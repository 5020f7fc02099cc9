"""A recipe: a TOML file that says where a model comes from, what it is for, and how to compile it."""

import shlex
import tomllib
from dataclasses import dataclass
from pathlib import Path

from scripts.zoo.sources import Sources, Unavailable
from tvm_vx.files import read_text

FOLDER = Path(__file__).resolve().parents[2] / "examples" / "zoo"


@dataclass(frozen=True)
class Recipe:
    name: str
    title: str
    group: str
    task: str
    """As `--task` takes it."""
    licence: str
    samples: str
    """One of `samples.KINDS`."""
    source: str
    """Where the file is published; with `made_by`, only the file's name."""
    sha256: str | None = None
    made_by: str | None = None
    """The command that writes a file which is not published."""
    calibrate: bool = False
    flags: str = ""
    verify_flags: str = ""
    names: str | None = None
    """Where the file for `--names` is published."""

    def compile_flags(self, sources: Sources) -> list[str]:
        names = ["--names", str(sources.get(self.names).absolute())] if self.names else []
        return ["--task", self.task, *shlex.split(self.flags), *names]

    def model(self, sources: Sources) -> Path:
        if not self.made_by:
            return sources.get(self.source, self.sha256)
        if found := sources.local(self.source, None):
            return found
        raise Unavailable(f"Make {self.source} with `{self.made_by}`, and give its folder with --from.")


def read_all() -> dict[str, Recipe]:
    paths = sorted(FOLDER.glob("*.toml"))
    return {path.stem: Recipe(path.stem, **tomllib.loads(read_text(path, "recipe"))) for path in paths}
