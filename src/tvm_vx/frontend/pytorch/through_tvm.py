"""One ATen operator through TVM's own importer. The result counts only if it computes what PyTorch does."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import tvm
from torch import fx
from torch.utils import _pytree as pytree
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tvm_vx.errors import UnsupportedError, first_line
from tvm_vx.formats import Array, sqnr_db
from tvm_vx.frontend.pytorch.spectra import Complex
from tvm_vx.ir import ops
from tvm_vx.ir.builders.decomposition import decomposed
from tvm_vx.ir.graph import Graph, Node, Origin
from tvm_vx.ir.relax.opaque import relax_type
from tvm_vx.ir.relax.passes import module_of
from tvm_vx.ir.relax.reader import read_function

_SAME_DB = 70.0
# A wrong epsilon shows only on small operands.
_SIZES = (2.0, 0.02)


def in_pytorch(target: Any, arguments: Any, values: Mapping[Node, Array]) -> Any:
    """`arguments` is a pair of the positional and the named ones, with nodes for tensors."""

    def tensor(node: Node | Complex) -> Any:
        if isinstance(node, Complex):
            return torch.complex(tensor(node.real), tensor(node.imaginary))
        return torch.from_numpy(np.array(node.value if node.is_const else values[node]))

    positional, named = pytree.tree_map_only((Node, Complex), tensor, arguments)
    return target(*positional, **named)


def _probed(target: Any, arguments: Any, operands: Sequence[Node], size: float) -> tuple[dict[Node, Array], Any]:
    """Random operands and PyTorch's result. An integer may be an index, so they are the boldest that it accepts."""
    random = np.random.default_rng(0)

    def attempt(integers: Sequence[int]) -> tuple[dict[Node, Array], Any]:
        def probe(node: Node) -> Array:
            if node.is_real or node.dtype == "bool":
                return size * random.normal(0.15, 1, node.shape) if node.is_real else random.random(node.shape) < 0.5
            return np.asarray(random.choice(integers, node.shape))

        given = {node: np.asarray(probe(node), node.dtype) for node in operands if not node.is_const}
        return given, in_pytorch(target, arguments, given)

    for integers in ([-7, -2, 1, 3, 4], [-1, 1], [0, 1]):
        with contextlib.suppress(IndexError, RuntimeError):
            return attempt(integers)
    return attempt([0])


def _evaluator(graph: Graph) -> Callable[[Sequence[Array]], list[Array]]:
    if any(node.is_a(ops.Opaque) for node in graph.nodes):
        main = relax.VirtualMachine(tvm.compile(module_of(graph), "llvm"), tvm.cpu())["main"]
        return lambda given: [x.numpy() for x in main(*(tvm.runtime.tensor(np.array(x, order="C")) for x in given))]
    return functools.partial(_evaluated, decomposed(graph))


def _evaluated(graph: Graph, given: Sequence[Array]) -> list[Array]:
    values = dict(zip(graph.inputs, given))
    for node in graph.nodes:
        if node not in values:
            values[node] = node.value if node.is_const else node.operator.evaluate([values[x] for x in node.args])
    return [values[node] for node in graph.outputs]


def _is_the_same(tensor: Any, got: Array) -> bool:
    expected = tensor.float().numpy() if tensor.is_floating_point() else tensor.numpy()
    return (got.shape, got.dtype.kind) == (expected.shape, expected.dtype.kind) and sqnr_db(expected, got) >= _SAME_DB


class TvmImporter:
    def __init__(self) -> None:
        self._importer, self._checked = ExportedProgramImporter(), set[str]()

    def _function(self, target: Any, arguments: Any, varying: Sequence[Node], wanted: Sequence[int]) -> Any:
        importer, sketch = self._importer, fx.Graph()
        variables = {node: relax.Var(f"x{at}", relax_type(node)) for at, node in enumerate(varying)}
        importer.block_builder, importer.env = relax.BlockBuilder(), {}

        def placeholder(node: Node) -> Any:
            made = sketch.placeholder(f"x{len(importer.env)}")
            made.meta["val"] = torch.empty(node.shape, dtype=getattr(torch, node.dtype), device="meta")
            importer.env[made] = ops.relax_const(node.value) if node.is_const else variables[node]
            return made

        call = sketch.call_function(target, *pytree.tree_map_only(Node, placeholder, arguments))
        failure = None
        with (builder := importer.block_builder).function("main", list(variables.values())):
            with builder.dataflow():
                try:
                    made = importer.convert_map[target.__name__](call)
                    is_one = not isinstance(made, list | tuple) and not isinstance(made.ty, relax.TupleType)
                    output = builder.emit_output(relax.Tuple([made if is_one else made[at] for at in wanted]))
                except Exception as error:  # TVM would print a warning about a function that is left open.
                    failure, output = error, relax.Tuple([])
            builder.emit_func_output(output)
        if failure:
            raise failure
        return builder.get()["main"]

    def _check(
        self, graph: Graph, target: Any, arguments: Any, operands: Sequence[Node], wanted: Sequence[int]
    ) -> None:
        if (
            key := f"{target} {pytree.tree_map_only(Node, lambda x: (x.shape, x.dtype, x.is_const), arguments)}"
        ) in self._checked:
            return
        evaluate = _evaluator(graph)
        for size in _SIZES:
            given, made = _probed(target, arguments, operands, size)
            expected = [pytree.tree_leaves(made)[at] for at in wanted]
            if not all(_is_the_same(*pair) for pair in zip(expected, evaluate(list(given.values())), strict=True)):
                raise UnsupportedError("TVM's importer does not compute what PyTorch does for these arguments")
        self._checked.add(key)

    def convert(self, target: Any, arguments: Any, origin: Origin, wanted: Sequence[int]) -> list[Node]:
        """The results at the positions `wanted`."""
        if target.__name__ not in self._importer.convert_map:
            raise UnsupportedError("this operator is not supported")
        operands = list(dict.fromkeys(each for each in pytree.tree_leaves(arguments) if isinstance(each, Node)))
        varying = [node for node in operands if not node.is_const]
        try:
            graph = read_function(self._function(target, arguments, varying, wanted))
            self._check(graph, target, arguments, operands, wanted)
        except UnsupportedError:
            raise
        except Exception as error:  # Whatever TVM raises, PyTorch's decomposition may still get through.
            raise UnsupportedError(f"TVM's importer fails on it ({first_line(error)})") from error
        made = dict(zip(graph.inputs, varying))
        for node in graph.nodes:
            made.setdefault(node, replace(node, args=tuple(made[arg] for arg in node.args), origin=origin))
        return [made[node] for node in graph.outputs]
