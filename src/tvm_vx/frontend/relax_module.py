"""A function of a TVM user's own module as a model."""

from pathlib import Path

import tvm

from tvm_vx.errors import InputError
from tvm_vx.frontend.model import Model
from tvm_vx.ir.graph import Graph
from tvm_vx.ir.relax.passes import readable_functions
from tvm_vx.package.ports import Port


def model_of(name: str, graph: Graph) -> Model:
    inputs = [Port(node.name, node.shape, node.dtype) for node in graph.inputs]
    outputs = [Port(f"output_{at}", node.shape, node.dtype) for at, node in enumerate(graph.outputs)]
    return Model.of(Path(name), "relax", graph, inputs, outputs)


def main_of(module: tvm.IRModule) -> Model:
    for variable, _, graph in readable_functions(module, only_public=True):
        if variable.name_hint == "main":
            return model_of("main", graph)
    raise InputError("The module has no function `main` of tensors with fixed shapes.")
