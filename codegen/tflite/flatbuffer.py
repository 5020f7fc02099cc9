"""A graph of builtin operators as a TFLite file, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tvm_vx.codegen.tflite.builtins import CONVOLUTIONS, Builtin, Stored, kind, options, tensor
from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, Origin, items
from tvm_vx.package.ports import Port

_SCHEMA_VERSION = 3
_LARGEST_OLD_CODE = 127
_BUFFER_ALIGNMENT = 16
PART_OF = " ;"
"""A tensor has its source layer's name. Those inside a layer have this and a number after it."""
_TABLES = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"), "Reducer"),
    "BATCH_MATMUL": "BatchMatMul",
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
}
_WITH_OPTIONS = """
    ADD ARG_MAX ARG_MIN CONCATENATION DIV FULLY_CONNECTED GATHER LEAKY_RELU MUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    SOFTMAX SQUEEZE STRIDED_SLICE SUB
"""
_TABLES |= {name: name.title().replace("_", "") for name in _WITH_OPTIONS.split()}
_WITHOUT_A_VERSION_FOR_INT8 = ("CAST", "EXPAND_DIMS", "GATHER_ND", "HARD_SWISH", "PRELU", "RESHAPE", "SQUEEZE")
_INT64_VERSIONS = {"ADD": 4, "MUL": 5, "SUB": 4}


def _version(node: Node) -> int:
    """The first that has this kernel."""
    name, x, given = kind(node), node.args[0], options(node)
    needs = {
        2: x.dtype == "int8" and name not in _WITHOUT_A_VERSION_FOR_INT8,
        3: (name in CONVOLUTIONS and x.dtype == "int8")
        or (name in ("GATHER", "STRIDED_SLICE", "TRANSPOSE") and x.dtype == "bool")
        or (name == "DEQUANTIZE" and x.dtype in ("float16", "int16"))
        or given.get("halfPixelCenters"),
        4: name == "TRANSPOSE" and x.rank > 4,
        5: given.get("keepNumDims"),
    }
    # Teflon reads a dilation only from the second version on.
    is_dilated = max(given.get("dilationHFactor", 1), given.get("dilationWFactor", 1)) > 1
    least = (
        _INT64_VERSIONS.get(name, 1) if x.dtype == "int64" else 1 + (is_dilated or bool(name == "RELU" and x.format))
    )
    return max([least, *(version for version, is_needed in needs.items() if is_needed)])


def _names(graph: Graph, inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[Node, str]:
    names = {node: port.name for node, port in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs))}
    computed = [node for node in graph.nodes if node not in names and node.dtype != "tuple" and not node.is_const]
    moves = ("DEQUANTIZE", "EXPAND_DIMS", "QUANTIZE", "RESHAPE", "SQUEEZE", "TRANSPOSE")
    results = {node.origin.source: node for node in computed if kind(node) not in moves and not node.origin.role}
    names |= {node: name for name, node in results.items() if name and name not in names.values()}
    return {node: f"{node.origin.source}{PART_OF}{at}" for at, node in enumerate(computed)} | names


class _Subgraph:
    """Ports come first, in order. A delegate sorts them by their numbers, and an NBG's have to match."""

    def __init__(self, graph: Graph, names: Mapping[Node, str]) -> None:
        self._names, self.tensors, self.contents = names, list[Any](), {b"": 0}
        self.numbers = {node: self._add(node) for node in (*graph.inputs, *graph.outputs)}

    def buffer(self, content: bytes) -> int:
        return self.contents.setdefault(content, len(self.contents))

    def _add(self, node: Node) -> int:
        name = self._names.get(node, f"constant {len(self.tensors)}").encode(errors="replace")
        made = schema.TensorT(list(node.shape), getattr(schema.TensorType, node.dtype.upper()), name=name)
        if coding := node.format:
            made.quantization = schema.QuantizationParametersT(
                scale=list(coding.scales), zeroPoint=list(coding.zero_points), quantizedDimension=coding.axis or 0
            )
        made.buffer = self.buffer(node.value.tobytes()) if node.is_const else 0
        self.tensors.append(made)
        return len(self.tensors) - 1

    def number(self, node: Node) -> int:
        """Each reader gets a constant of its own: the VX delegate transposes it in place for the first."""
        if node.is_const or node not in self.numbers:
            self.numbers[node] = self._add(node)
        return self.numbers[node]


def _operator(graph: Graph, node: Node, tensors: _Subgraph, code: int) -> Any:
    results = [node]
    if node.dtype == "tuple":
        read = {user.as_(ops.Item).index: user for user in graph.users[node]}
        results = [read.get(at, unread) for at, unread in enumerate(items(node))]
    made = schema.OperatorT(code, [*map(tensors.number, node.args)], [*map(tensors.number, results)])
    if table := _TABLES.get(kind(node)):
        made.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
        made.builtinOptions = getattr(schema, f"{table}OptionsT")(**options(node))
    return made


class _Buffer(schema.BufferT):
    """Kernels read their weights in place, with instructions that need them aligned."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(_BUFFER_ALIGNMENT, len(self.data))
        return int(super().Pack(builder))


def _code(name: str, version: int) -> Any:
    number = getattr(schema.BuiltinOperator, name)
    return schema.OperatorCodeT(
        deprecatedBuiltinCode=min(number, _LARGEST_OLD_CODE), version=version, builtinCode=number
    )


def content_of(
    graph: Graph,
    inputs: Sequence[Port] = (),
    outputs: Sequence[Port] = (),
    signature: str = "serving_default",
    metadata: Mapping[str, bytes] | None = None,
    description: str = "",
) -> bytes:
    tensors, codes = _Subgraph(graph, _names(graph, inputs, outputs)), dict[tuple[str, int], int]()
    operators = [
        _operator(graph, node, tensors, codes.setdefault((kind(node), _version(node)), len(codes)))
        for node in graph.nodes
        if kind(node)
    ]
    ends = [[tensors.numbers[node] for node in side] for side in (graph.inputs, graph.outputs)]
    named = (
        [schema.TensorMapT(port.alias or port.name, number) for port, number in zip(*side)]
        for side in zip((inputs, outputs), ends)
    )
    entries = [schema.MetadataT(name, tensors.buffer(content)) for name, content in (metadata or {}).items()]
    model = schema.ModelT(
        version=_SCHEMA_VERSION,
        operatorCodes=[_code(*each) for each in codes],
        subgraphs=[schema.SubGraphT(tensors.tensors, *ends, operators, name="main")],
        description=description,
        buffers=[_Buffer(np.frombuffer(each, np.uint8)) if each else schema.BufferT() for each in tensors.contents],
        metadata=entries,
        signatureDefs=[schema.SignatureDefT(*named, signature)] if outputs else None,
    )
    builder = flatbuffers.Builder(sum(map(len, tensors.contents)) + (1 << 16))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _named(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if name.isupper()}


def graph_in(content: bytes) -> Graph:
    """Of a file that `content_of` wrote."""
    model = schema.ModelT.InitFromPackedBuf(content)
    (main,), types, names = model.subgraphs, _named(schema.TensorType), _named(schema.BuiltinOperator)

    def node_at(number: int, operator: ops.Operator | None = None, args: Sequence[Node] = ()) -> Node:
        table = main.tensors[number]
        stored: Stored = types[table.type].lower()
        if coding := table.quantization:
            stored = Format.of(str(stored), coding.scale, coding.zeroPoint, coding.quantizedDimension)
        name = table.name.decode(errors="replace")
        made = tensor(operator or ops.Input(name), args, table.shape, stored, Origin(name.rsplit(PART_OF, 1)[0]))
        if table.buffer:
            data = model.buffers[table.buffer].data.view(made.dtype).reshape(made.shape)
            return replace(made, operator=ops.Constant(), data=data)
        return made

    nodes = {number: node_at(number) for number in main.inputs}
    for each in main.operators:
        name = names[model.operatorCodes[each.opcodeIndex].builtinCode]
        given = tuple(sorted(vars(each.builtinOptions).items())) if each.builtinOptions else ()
        args = [nodes.get(number) or node_at(number) for number in each.inputs]
        results = [node_at(number, Builtin((), name, given), args) for number in each.outputs]
        if len(results) > 1:
            several = Builtin([(result.shape, result.dtype) for result in results], name)
            results = items(Node(several, tuple(args), (), "tuple", results[0].origin))
        nodes |= zip(each.outputs, results)
    return Graph(*(tuple(nodes[number] for number in side) for side in (main.inputs, main.outputs)))
