"""The model corpus: a folder of models with a manifest, test samples and the vendor tool's results.

It is not part of the project. Point TVM_VX_MODELS at it, or put it at ../shared/models.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vx.formats import Array

FOLDER = Path(os.environ.get("TVM_VX_MODELS") or Path(__file__).resolve().parents[3] / "shared" / "models")


@dataclass(frozen=True)
class Entry:
    name: str
    facts: dict[str, Any]

    @property
    def path(self) -> Path:
        return FOLDER / self.name / self.facts["file"]

    @property
    def load_options(self) -> dict[str, Any]:
        state = {output: given for given, output in self.facts.get("state", {}).items()}
        return {"input_shapes": self.facts["input_shapes"], "freeze": self.facts.get("freeze"), "state": state}

    @property
    def calibration(self) -> Path | None:
        return self.path.with_name("calibration.npz") if self.facts["needs_calibration"] else None

    @property
    def in_order(self) -> bool:
        """Whether the samples are consecutive frames; otherwise internal state is reset for each."""
        return bool(self.facts.get("run_in_order"))

    @property
    def labels(self) -> Array | None:
        path = self.path.with_name("labels.npy")
        return np.load(path) if path.exists() else None

    @property
    def vendor(self) -> dict[str, Any]:
        return dict(json.loads((FOLDER / "vendor-baseline.json").read_text())[self.name])

    def samples(self, count: int | None = 8, file: str = "inputs.npz") -> dict[str, Array]:
        with np.load(self.path.with_name(file)) as arrays:
            return {name: arrays[name][: None if self.in_order else count] for name in arrays}


def entries(names: list[str] | None = None) -> list[Entry]:
    if not FOLDER.is_dir():
        return []
    listed = json.loads((FOLDER / "manifest.json").read_text())
    found = {facts["name"]: facts for facts in (listed.values() if isinstance(listed, dict) else listed)}
    return [Entry(name, found[name]) for name in names or found]
