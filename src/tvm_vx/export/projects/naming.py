"""The prefix of an exported project's symbols, header and CMake targets."""

import re

from tvm_vx.errors import InputError
from tvm_vx.files import digest
from tvm_vx.frontend.checksum import graph_checksum
from tvm_vx.frontend.model import Model

_NAME = re.compile(r"[A-Za-z]\w{0,63}", re.ASCII)
_LONGEST_STEM = 32


def _is_reserved(name: str) -> bool:
    return f"{name.lower()}_".startswith("vx_")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or _is_reserved(name):
        raise InputError(
            f"--name '{name}' cannot start a C name. Give up to 64 letters, digits and underscores, with a letter "
            "first, and not 'vx' as the first word."
        )


def default_name(model: Model) -> str:
    """The file's name and a checksum of its graph and weights, since many models are called model.onnx."""
    stem = "_".join(re.findall("[a-z0-9]+", model.path.stem.lower()))[:_LONGEST_STEM].rstrip("_") or "model"
    start = stem if stem[0].isalpha() and not _is_reserved(stem) else f"model_{stem}"
    return f"{start}_{digest(repr(sorted(model.state.items())), graph_checksum(model))[:8]}"
