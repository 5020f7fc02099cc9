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
    from tvm_vx.package.cameras import Frame
    from tvm_vx.package.decoders.results import Mask, Object
    from tvm_vx.runtime.runner import Runner, find, run
    from tvm_vx.runtime.self_test import selftest
    from tvm_vx.tuning.session import tune

_HOMES = {
    "api": ("compile", "inspect", "verify"),
    "integration.relax_api": ("partition_for_vx", "relax_pipeline"),
    "errors": ("AccuracyError", "InputError", "SdkError", "UnsupportedError", "VxError"),
    "frontend": ("load",),
    "options": ("Options",),
    "package.archive": ("Package",),
    "package.cameras": ("Frame",),
    "package.decoders.results": ("Mask", "Object"),
    "runtime.runner": ("Runner", "find", "run"),
    "runtime.self_test": ("selftest",),
    "tuning.session": ("tune",),
}
__all__ = [
    "AccuracyError",
    "Frame",
    "InputError",
    "Mask",
    "Object",
    "Options",
    "Package",
    "Runner",
    "SdkError",
    "UnsupportedError",
    "VxError",
    "compile",
    "find",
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
