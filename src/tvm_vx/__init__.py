"""Compile ONNX, TFLite and PyTorch models for VeriSilicon NPUs.

Each name is imported when it is first used, so that a board, and TVM's plugin hook, load none of the compiler.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tvm_vx.api import compile, inspect, verify
    from tvm_vx.errors import AccuracyError, InputError, SdkError, UnsupportedError, VxError
    from tvm_vx.frontend import load
    from tvm_vx.integration.relax_api import partition_for_vx, relax_pipeline
    from tvm_vx.options import Options
    from tvm_vx.package.archive import Package
    from tvm_vx.runtime.runner import Runner, run
    from tvm_vx.runtime.self_test import selftest
    from tvm_vx.tuning.session import tune

_HOMES = {
    "api": ("compile", "inspect", "verify"),
    "integration.relax_api": ("partition_for_vx", "relax_pipeline"),
    "errors": ("AccuracyError", "InputError", "SdkError", "UnsupportedError", "VxError"),
    "frontend": ("load",),
    "options": ("Options",),
    "package.archive": ("Package",),
    "runtime.runner": ("Runner", "run"),
    "runtime.self_test": ("selftest",),
    "tuning.session": ("tune",),
}
__all__ = [
    "AccuracyError",
    "InputError",
    "Options",
    "Package",
    "Runner",
    "SdkError",
    "UnsupportedError",
    "VxError",
    "compile",
    "inspect",
    "load",
    "partition_for_vx",
    "relax_pipeline",
    "run",
    "selftest",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    for home, offered in _HOMES.items():
        if name in offered:
            return getattr(importlib.import_module(f"tvm_vx.{home}"), name)
    raise AttributeError(f"module 'tvm_vx' has no attribute '{name}'")
