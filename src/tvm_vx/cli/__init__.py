"""The `vxc` command."""

from __future__ import annotations

import importlib
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence

from tvm_vx.errors import VxError, first_line

_INTERNAL_ERROR = 70


def _say(kind: str, text: object) -> None:
    from tvm_vx.terminal import printable

    print(f"{kind}: {printable(text)}", file=sys.stderr)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say("note" if record.levelno < logging.WARNING else "warning", record.getMessage())


def _load_tvm_without_pytorch() -> None:
    """TVM imports PyTorch wherever that is installed, which takes two seconds and 200 MB."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("tvm.relax")
        finally:
            del sys.modules["torch"]


def _hide_the_libraries_logs() -> None:
    """TVM and LLVM write to the process's stderr, in terms that a user cannot act on. Ours goes to a copy of it."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    logging.root.addHandler(logging.NullHandler())
    warnings.simplefilter("ignore")


def main(argv: Sequence[str] | None = None) -> int:
    from tvm_vx.cli import commands
    from tvm_vx.cli.arguments import parser

    arguments = parser().parse_args(argv)
    is_the_program = argv is None and sys.stderr is not None
    if is_the_program and not getattr(arguments, "verbose", False):
        _hide_the_libraries_logs()
    logger, handler = logging.getLogger("tvm_vx"), _Stderr()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    # Leaving by an exception is what removes scratch files and stops the driver.
    terminate = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        # Only `verify` runs a PyTorch model; the other commands import it in a child process.
        endings = (".onnx", ".tflite") if arguments.command == "verify" else (".onnx", ".tflite", ".pt2")
        if getattr(arguments, "model", "").lower().endswith(endings):
            _load_tvm_without_pytorch()
        return int(getattr(commands, f"{arguments.command}_command")(arguments) or 0)
    except KeyboardInterrupt:
        _say("error", "Interrupted. Files that were being written keep their old content.")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if getattr(arguments, "verbose", False):
            traceback.print_exc()
        if isinstance(error, VxError):
            _say("error", error)
            return error.exit_code
        if isinstance(error, ModuleNotFoundError):
            _say(
                "error",
                f"This needs {error.name}, which is not installed. The light runtime has only `vxc run` and "
                "`vxc selftest`, on NumPy files; install all of tvm-vx for the rest, or Pillow for photos.",
            )
            return VxError.exit_code
        if isinstance(error, (OSError, MemoryError)):
            _say("error", f"{first_line(error)}. Check the free disk space and memory, and the permissions.")
            return VxError.exit_code
        _say(
            "error",
            f"tvm-vx has a fault here ({type(error).__name__}: {first_line(error)}). "
            "Please report it with the output of -v.",
        )
        return _INTERNAL_ERROR
    finally:
        signal.signal(signal.SIGTERM, terminate)
        logger.removeHandler(handler)
