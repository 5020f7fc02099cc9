"""From the graph view to Relax. Each format becomes a quantize and dequantize pair."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax

from tvm_vx.formats import Shape
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const, parameter
from tvm_vx.ir.builders.windows import swap_filter_channels
from tvm_vx.ir.graph import Graph, Node, Origin
from tvm_vx.ir.relax.opaque import relax_type, static_result


def _span(origin: Origin) -> Any:
    name = tvm.ir.SourceName(json.dumps([origin.source, origin.op_type, origin.role]))
    return tvm.ir.Span(name, 0 if origin.step is None else origin.step + 1, 0, 0, 0)


class FunctionWriter:
    """Collects the bindings of one dataflow block, or with `builder` emits them into its current block."""

    def __init__(
        self, graph: Graph, callees: Mapping[str, Any] | None = None, builder: Any = None, passed_on: Sequence[Any] = ()
    ) -> None:
        """`passed_on` are further parameters, which each callee gets too."""
        self._passed_on = list(passed_on)
        self._builder = builder
        self._callees = {} if callees is None else callees
        self._bindings: list[Any] = []
        self._types: dict[tuple[Shape, str], Any] = {}
        self._filters: dict[tuple[Node, str, int], Any] = {}
        self._parameters = [relax.Var(node.name, relax_type(node)) for node in graph.inputs]
        self.values: dict[Node, Any] = dict(zip(graph.inputs, self._parameters))

    def bind(self, expr: Any, node: Node, dtype: str | None = None) -> Any:
        if node.dtype == "tuple":
            result_type = relax_type(node)
        elif (result_type := self._types.get(key := (node.shape, dtype or node.dtype))) is None:
            result_type = self._types[key] = relax.TensorType(*key)
        if isinstance(expr, relax.Call):
            expr = relax.Call(expr.op, expr.args, expr.attrs, expr.ty_args, ret_ty=result_type)
        kind = relax.Var if self._builder and not self._builder.current_block_is_dataflow() else relax.DataflowVar
        variable = kind(f"v{len(self._bindings)}", result_type, _span(node.origin))
        self._bindings.append(relax.VarBinding(variable, expr))
        if self._builder:
            self._builder.emit_normalized(self._bindings[-1])
        return variable

    def value(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = self._constant(node)
        return self.values[node]

    def _constant(self, node: Node) -> Any:
        if node.format is None:
            return ops.relax_const(node.value)
        return self.bind(ops.Dequantize(node.format).to_relax([ops.relax_const(node.format.encode(node.value))]), node)

    def _layer(self, node: Node) -> Any:
        x, weights, bias = node.args
        key = (weights, node.op, node.as_(ops.Windowed).groups)
        if key not in self._filters:
            stored = weights if node.is_a(ops.Conv2d) else swap_filter_channels(Builder(), weights, key[2])
            self._filters[key] = self.value(stored)
        product = self.bind(node.operator.to_relax([self.value(x), self._filters[key]]), node)
        if not bias.value.any():
            return product
        offsets = ops.relax_const(bias.value.reshape(1, -1, *[1] * (node.rank - 2)))
        return self.bind(relax.op.add(product, offsets), node)

    def write(self, node: Node) -> None:
        if node.is_a(ops.Input, ops.Constant):
            return
        if node.is_a(ops.Weighted):
            result = self._layer(node)
        elif node.is_a(ops.Convert):
            result = self.value(node.args[0])
        elif node.is_a(ops.RegionCall):
            result = self.bind(
                relax.Call(self._callees[node.name], [*map(self.value, node.args), *self._passed_on]), node
            )
        else:
            result = self.bind(node.operator.to_relax([*map(self.value, node.args)]), node)
        self.values[node] = result if node.is_a(ops.Dequantize) else self.rounded(result, node)

    def rounded(self, value: Any, node: Node) -> Any:
        if node.format is None:
            return value
        codes = self.bind(ops.Quantize(node.format).to_relax([value]), node, node.format.dtype)
        return self.bind(ops.Dequantize(node.format).to_relax([codes]), node)

    def finish(self, outputs: tuple[Node, ...], as_tuple: bool) -> Any:
        values = [self.value(node) for node in outputs]
        returned = relax.Tuple(values) if as_tuple or len(values) != 1 else values[0]
        output = relax.Var("output", returned.ty)
        block = relax.DataflowBlock([*self._bindings, relax.VarBinding(output, returned)])
        body = relax.SeqExpr([block], output)
        return relax.BlockBuilder().normalize(relax.Function(self._parameters + self._passed_on, body, returned.ty))


def write_function(graph: Graph, as_tuple: bool = False, callees: Mapping[str, Any] | None = None) -> Any:
    """`callees` gives the module's variable for each function that a `call` node names."""
    writer = FunctionWriter(graph, callees)
    for node in graph.nodes:
        writer.write(node)
    return writer.finish(graph.outputs, as_tuple)


def emit_nodes(
    builder: Any, kind: str, operands: Sequence[Any | None], make: Callable[..., Sequence[Node]]
) -> list[Any]:
    """Emit into a block builder what `make` builds from a `Builder` and a node for each Relax operand."""
    given: dict[Node, Any] = {}

    def node(operand: Any) -> Node:
        if isinstance(operand, tvm.ir.GenericConst):
            return const(operand.value.numpy())
        variable = operand if isinstance(operand, relax.Var) else builder.emit(operand)
        given[made := parameter("x", *static_result(variable.ty, f"an operand of {kind}"))] = variable
        return made

    build = Builder(Origin(str(builder.get_unique_name(kind)), kind))
    results = make(build, *(None if operand is None else node(operand) for operand in operands))
    graph = Graph(tuple(given), tuple(results))
    writer = FunctionWriter(graph, builder=builder)
    writer.values |= given
    for each in graph.nodes:
        writer.write(each)
    return [writer.value(result) for result in results]
