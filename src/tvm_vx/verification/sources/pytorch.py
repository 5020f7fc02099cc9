"""Running an exported program in PyTorch, with the calls of the other source runtimes."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tvm_vx.formats import Array
from tvm_vx.frontend.pytorch import read_program
from tvm_vx.frontend.pytorch.importer import output_names
from tvm_vx.runtime.inputs.samples import Sample


class PyTorch:
    name = "PyTorch"
    KERNEL_SETS = ()

    def __init__(self, source: Any) -> None:
        self._program = program = read_program(source)
        with warnings.catch_warnings(action="ignore"):  # A copy, since running it may change the user's buffers.
            self._module = copy.deepcopy(program.module())
        self._buffers = {name: each.clone() for name, each in self._module.named_buffers()}
        given = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
        self._arguments = [(each.name, getattr(each, "value", None)) for each in given]
        self.inputs = [each.name for each in given if not hasattr(each, "value")]

    def reset(self) -> None:
        for name, buffer in self._module.named_buffers():
            buffer.copy_(self._buffers[name])

    def run(self, sample: Mapping[str, Array]) -> Sample:
        flat = [torch.from_numpy(np.array(sample[name])) if name in self.inputs else x for name, x in self._arguments]
        positional, named = pytree.tree_unflatten(flat, self._program.call_spec.in_spec)
        with torch.no_grad():
            results = zip(output_names(self._program), pytree.tree_leaves(self._module(*positional, **named)))
        return {name: each.detach().numpy().copy() for name, each in results if isinstance(each, torch.Tensor)}

    def trace(self, sample: Mapping[str, Array]) -> Sample:
        return {}
