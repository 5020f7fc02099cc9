"""PyTorch's exported programs. PyTorch itself is an optional extra, and is loaded only here."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tvm_vx.errors import InputError, first_line
from tvm_vx.frontend.model import InputOptions, Model


def read_program(source: Any) -> Any:
    """From a path, or as it is. PyTorch may unpickle parts of an archive, which can run code."""
    if not isinstance(source, str | Path):
        return source
    if find_spec("torch") is None:
        raise InputError(
            "a .pt2 archive needs PyTorch, which the extra [torch] of tvm-vx holds. Run: pip install torch"
        )
    import torch

    try:
        with Path(source).open("rb") as stream:
            return torch.export.load(stream)
    except Exception as error:  # PyTorch's errors share no narrower base.
        raise InputError(
            f"PyTorch {torch.__version__} cannot load it ({first_line(error)}). Write it with torch.export.save"
        ) from error


def import_pytorch(source: Any, options: InputOptions) -> Model:
    program = read_program(source)
    from tvm_vx.frontend.pytorch.importer import import_program

    return import_program(source if isinstance(source, Path) else Path("exported program"), program, options)
