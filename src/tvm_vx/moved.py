"""Modules of version 0.1.0 that have moved. Each still imports by its old name."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MODULES = {
    "tvm_vx.frontend.rearranging": "tvm_vx.ir.rearranging",
    "tvm_vx.frontend.resizing": "tvm_vx.ir.resizing",
    "tvm_vx.packaging": "tvm_vx.export.packaging",
    "tvm_vx.relay_passes.activations": "tvm_vx.ir.activations",
    "tvm_vx.relay_passes.builder": "tvm_vx.ir.builder",
    "tvm_vx.relay_passes.choices": "tvm_vx.ir.choices",
    "tvm_vx.relay_passes.filter_layout": "tvm_vx.ir.filter_layout",
    "tvm_vx.relay_passes.graph": "tvm_vx.ir.graph",
    "tvm_vx.relay_passes.graph_pass": "tvm_vx.ir.relax.passes",
    "tvm_vx.relay_passes.plan": "tvm_vx.ir.plan",
    "tvm_vx.relay_passes.recurrent": "tvm_vx.ir.recurrent",
    "tvm_vx.relay_passes.relax_builders": "tvm_vx.ir.relax.builders",
    "tvm_vx.relay_passes.relax_reader": "tvm_vx.ir.relax.reader",
    "tvm_vx.relay_passes.relax_writer": "tvm_vx.ir.relax.writer",
}
_RENAMED = {"tvm_vx.relay_passes.graph_pass": {"graph_of": "read_function", "graph_pass": "GraphPass"}}


class _OldNames:
    """An import finder and loader. It loads nothing until an old name is asked for."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's usual empty module serves."""

    def exec_module(self, module: ModuleType) -> None:
        home = vars(importlib.import_module(MODULES[module.__name__]))
        vars(module).update({name: value for name, value in home.items() if not name.startswith("_")})
        vars(module).update({old: home[new] for old, new in _RENAMED.get(module.__name__, {}).items()})


def install() -> None:
    sys.meta_path.append(_OldNames())
