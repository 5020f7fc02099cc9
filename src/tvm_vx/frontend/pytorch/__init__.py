"""PyTorch's exported programs. PyTorch itself is an optional extra, and is loaded only here."""

import multiprocessing
import sys
import tempfile
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tvm_vx.errors import InputError, VxError, first_line
from tvm_vx.frontend.model import InputOptions, Model
from tvm_vx.ir.graph import Graph
from tvm_vx.terminal import quiet_stderr


def read_program(source: Any) -> Any:
    """From a path, or as it is."""
    if not isinstance(source, str | Path):
        return source
    if find_spec("torch") is None:
        raise InputError(
            "a .pt2 archive needs PyTorch, which the extra [torch] of tvm-vx holds. Run: pip install torch"
        )
    import torch
    import torch.ao.quantization.fx._decomposed  # It registers the operators of quantized programs.

    from tvm_vx.frontend.pytorch.archive import copy_without_code

    try:
        with tempfile.TemporaryDirectory(prefix="vxc-") as scratch, quiet_stderr():
            copy_without_code(Path(source), copy := Path(scratch, "model.pt2"))
            return torch.export.load(copy)
    except InputError:
        raise
    except Exception as error:  # PyTorch's errors share no narrower base.
        raise InputError(
            f"PyTorch {torch.__version__} cannot load it ({first_line(error.__cause__ or error)}). Export it again "
            "with this version, and with no operators of other libraries"
        ) from error


def _imported(source: Any, options: InputOptions) -> Model:
    program = read_program(source)
    from tvm_vx.frontend.pytorch.importer import import_program

    return import_program(source if isinstance(source, Path) else Path("exported program"), program, options)


def _in_parts(path: Path, options: InputOptions) -> tuple[Any, ...]:
    """With the nodes in order at the front, pickling them does not recurse."""
    try:
        model = _imported(path, options)
    except (VxError, MemoryError, OSError):
        raise
    except Exception as error:  # PyTorch's own may hold what cannot be sent back.
        raise RuntimeError(f"the importer failed: {error!r}") from None
    graph = model.graph
    return graph.nodes, graph.inputs, graph.outputs, model.inputs, model.outputs, model.state, model.frozen


def import_pytorch(source: Any, options: InputOptions) -> Model:
    """Where PyTorch is not loaded yet, a child process loads it, and takes its 300 MB away again."""
    if "torch" in sys.modules or not isinstance(source, Path):
        return _imported(source, options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        try:
            _, inputs, outputs, *rest = child.submit(_in_parts, source, options).result()
        except BrokenProcessPool:
            raise InputError("PyTorch crashed on it. Check the free memory, or export it again") from None
    return Model.of(source, "pytorch", Graph(inputs, outputs), *rest)
