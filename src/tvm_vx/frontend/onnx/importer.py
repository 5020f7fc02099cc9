"""Walking an ONNX graph: each node is converted, expanded by its definition, or folded."""

import contextlib
from collections import ChainMap, Counter
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend import bundles
from tvm_vx.frontend.model import AlreadyRefused, InputOptions, InvalidNodeError, Model, Refusals
from tvm_vx.frontend.onnx import (  # noqa: F401  Importing a family registers its converters.
    attention,
    control,
    cutting,
    definitions,
    dynamic,
    elementwise,
    fused,
    fused_attention,
    images,
    indexing,
    layers,
    movement,
    noise,
    quantized,
    reading,
    recurrent,
    reductions,
    resize,
    selection,
    sequences,
    spectra,
    validity,
)
from tvm_vx.frontend.onnx.lengths import Lengths
from tvm_vx.frontend.onnx.metadata import metadata_of
from tvm_vx.frontend.onnx.site import CONVERTERS, Site
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const, parameter
from tvm_vx.ir.graph import Graph, Node, Origin
from tvm_vx.package.ports import Port

# None stands for a value that a refused node would have made.
Scope = MutableMapping[str, Node | None]
_OTHER_FORMS = {"Attention": "definition", "Einsum": "relax", "RotaryEmbedding": "definition"}


def _short(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _is_computed(value: Node | None) -> bool:
    return value is not None and not (value.is_const or value.is_a(ops.Input) or bundles.is_bundle(value))


class _Importer:
    def __init__(self, model: onnx.ModelProto, path: Path, options: InputOptions) -> None:
        self.refusals = Refusals()
        self.external, self._forms, self.lengths = reading.ExternalData(path), options.onnx_forms, Lengths()
        self._version = options.import_version
        self._is_a_detector = any(node.op_type == "NonMaxSuppression" for node in model.graph.node)
        self._opsets = {_short(entry.domain): entry.version for entry in model.opset_import}
        self._names: Counter[str] = Counter()
        self._depth = self._count = self._expanding = 0
        self.noise: dict[Node, Port] = {}
        newest = onnx.defs.onnx_opset_version()
        if not reading.OLDEST_OPSET <= (opset := self._opsets.setdefault("", newest)) <= newest:
            raise UnsupportedError(
                f"it has opset {opset}, and opsets {reading.OLDEST_OPSET} to {newest} are supported. "
                "Convert it with onnx.version_converter"
            )

    def graph(self, graph: onnx.GraphProto, scope: Scope, within: Origin | None = None) -> list[Node]:
        if graph.sparse_initializer:
            raise UnsupportedError("sparse constants are not supported")
        own = scope.maps[0] if isinstance(scope, ChainMap) else scope
        for tensor in graph.initializer:
            if tensor.name not in own:
                scope[tensor.name] = reading.constant(tensor, self.external)
        return self._nodes(graph.node, [output.name for output in graph.output], scope, within)

    def _nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope, within: Origin | None
    ) -> list[Node]:
        self._depth += 1
        try:
            if self._depth > limits.NESTING:
                raise InvalidNodeError(f"its graphs nest more than {limits.NESTING} deep")
            for node in reading.needed(nodes, outputs):
                self._node(node, scope, within)
        finally:
            self._depth -= 1
        results = [self._look_up(name, scope) for name in outputs]
        if None in results:
            raise AlreadyRefused
        return [result for result in results if result is not None]

    @staticmethod
    def _look_up(name: str, scope: Scope) -> Node | None:
        if name not in scope:
            raise InputError(f"nothing in it makes the tensor '{name}'")
        return scope[name]

    def _origin(self, node: onnx.NodeProto, within: Origin | None) -> Origin:
        name = str(node.name or next(filter(None, node.output), node.op_type))
        if within is not None:
            return replace(within, role=f"{within.role} {name}".strip())
        self._names[name] += 1
        return Origin(name if self._names[name] == 1 else f"{name}#{self._names[name]}", str(node.op_type))

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return reading.constant(value, self.external)
        if isinstance(value, list):
            return [each.decode() if isinstance(each, bytes) else each for each in value]
        return value.decode() if isinstance(value, bytes) else value

    def _node(self, node: onnx.NodeProto, scope: Scope, within: Origin | None) -> None:
        self._count += 1
        if self._count > limits.NODES:
            raise InvalidNodeError(f"it unrolls to more than {limits.NODES:,} nodes")
        origin, domain = self._origin(node, within), _short(node.domain)
        op_type = f"{domain}.{node.op_type}" if domain else str(node.op_type)
        inputs = [self._look_up(name, scope) if name else None for name in node.input]
        results: Sequence[Node | None] = ()
        try:
            if all(value is not None for name, value in zip(node.input, inputs) if name):
                results = self._convert(node, op_type, inputs, scope, origin, within)
            elif op_type not in CONVERTERS and not definitions.has_body(node, self._opsets[""]):
                self.refusals.add(op_type, origin.source)
        except AlreadyRefused:
            pass
        except UnsupportedError as error:
            self.refusals.add(op_type, origin.source, str(error))
        except InvalidNodeError:
            raise
        except Exception as error:
            # A node of an operator's definition is not the file's, so the operator answers for it.
            if not self._expanding and (complaint := validity.node_complaint(node, inputs, self._opsets[""])):
                reason = error if isinstance(error, InputError) else complaint
                raise InvalidNodeError(f"the node '{origin.source}' ({op_type}) is not valid: {reason}") from error
            if self._expanding or not isinstance(error, InputError):
                error.add_note(f"while importing the node '{origin.source}' ({op_type})")
                raise
            self.refusals.add(op_type, origin.source, str(error))
        if not results and self._depth == 1:
            self.refusals.stop_at(name for name, value in zip(node.input, inputs) if _is_computed(value))
        for at, name in enumerate(node.output):
            if name and results and (at >= len(results) or results[at] is None):
                self.refusals.add(op_type, origin.source, f"its output {at} is not supported")
            scope[name] = results[at] if at < len(results) else None

    def _asked_form(self, op_type: str, origin: Origin) -> str | None:
        """Where this node is not to go through our converter."""
        asked = self._forms.get(" | ".join(filter(None, (origin.source, origin.role))))
        return asked if asked == _OTHER_FORMS.get(op_type) else None

    def _convert(
        self,
        node: onnx.NodeProto,
        op_type: str,
        inputs: list[Node | None],
        scope: Scope,
        origin: Origin,
        within: Origin | None,
    ) -> Sequence[Node | None]:
        opset = self._opsets[""]
        constant = bool(inputs) and all(value is None or value.is_const for value in inputs)
        if op_type not in sequences.TAKE_LISTS:
            bundles.refuse_bundles(inputs)
        if op_type in noise.KINDS:
            if self._depth > 1:
                raise UnsupportedError("random numbers inside a loop, a branch or a function are not supported")
            made, port = noise.as_an_input(node, inputs)
            self.noise[made] = port
            return [Builder(origin).astype(made, reading.working_dtype(made.dtype))]
        form = self._asked_form(op_type, origin)
        if op_type not in CONVERTERS or form == "definition":
            if body := definitions.body(node, inputs, opset):
                return self._expand(body, inputs, origin)
            if constant and (folded := definitions.fold(node, inputs, opset)):
                return folded
            if node.domain == "com.microsoft.nchwc":
                raise UnsupportedError("it is laid out for one CPU; save the model at ORT_ENABLE_EXTENDED or below")
            raise UnsupportedError("this operator is not supported")

        def run_body(graph: onnx.GraphProto, values: Sequence[Node], step: Origin | None) -> list[Node]:
            given: Scope = dict(zip((each.name for each in graph.input), values, strict=True))
            return self.graph(graph, ChainMap(given, scope), step or within)

        attributes = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        context = run_body, self.lengths, self._is_a_detector, self._version
        site = Site(node.op_type, Builder(origin), inputs, opset, node.output, attributes, *context)
        converted = layers.einsum_in_relax(site) if form == "relax" else CONVERTERS[op_type](site)
        if unread := sorted(set(attributes) - site.read):
            raise UnsupportedError(f"the attribute '{unread[0]}' is not supported")
        results = [converted] if isinstance(converted, Node) else converted
        from_the_start = op_type == "Slice" and min(site.setting("ends", 2), default=0) >= 0
        self.lengths.follow(filter(None, results), may_shorten=from_the_start)
        if constant and not all(each is None or each.is_const for each in results):
            return definitions.fold(node, inputs, opset) or results
        return results

    def _expand(self, body: onnx.FunctionProto, inputs: list[Node | None], origin: Origin) -> list[Node | None]:
        scope: Scope = {name: value for name, value in zip(body.input, inputs) if value is not None}
        outer = self._opsets
        self._opsets = outer | {entry.domain: entry.version for entry in body.opset_import}
        self._expanding += 1
        try:
            made = iter(self._nodes(body.node, [*filter(None, body.output)], scope, origin))
            return [next(made) if name else None for name in body.output]
        finally:
            self._expanding -= 1
            self._opsets = outer


def _extents(value: onnx.ValueInfoProto) -> list[int | str] | None:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"'{value.name}' is not a tensor, and a package takes only tensors. Export it so")
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else str(d.dim_param or "?")
        for d in value.type.tensor_type.shape.dim
    ]


def _exported_shape(
    extents: Mapping[str, list[int | str] | None], size: tuple[int, int] | None
) -> dict[str, list[int]]:
    """For a lone image input with open dimensions."""
    (name, shape), *others = extents.items() or [("", None)]
    if others or size is None or shape is None or len(shape) != 4 or isinstance(shape[1], str) or min(size) < 1:
        return {}
    return {name: [own if isinstance(own, int) and own else usual for own, usual in zip(shape, (1, 3, *size[::-1]))]}


def _caches(graph: onnx.GraphProto, inputs: Collection[str]) -> dict[str, str]:
    """For each output that is an input with new rows in it, that input."""
    outputs = {value.name for value in graph.output}
    writes = [(node.output[0], node.input[0]) for node in graph.node if node.op_type == "TensorScatter"]
    given = Counter(cache for _, cache in writes)
    return {made: cache for made, cache in writes if made in outputs and cache in inputs and given[cache] == 1}


def import_onnx(path: Path, content: bytes, options: InputOptions) -> Model:
    model = reading.parse(content)
    if options.signature:
        raise InputError("--signature is for TFLite files, and this one is ONNX. Leave it out")
    metadata = metadata_of(model, bool(options.cuts))
    if options.cuts:
        cutting.cut(model, options.cuts)
    if options.import_version > 1:
        dynamic.leave_unrounded(model.graph)
    importer = _Importer(model, path, options)
    constants = {tensor.name for tensor in model.graph.initializer}
    declared = {str(value.name): value for value in model.graph.input if value.name not in constants}
    options.check_names(
        [*declared, *(name for node in model.graph.node if node.op_type in noise.KINDS for name in node.output)]
    )
    extents = {name: _extents(value) for name, value in declared.items()}
    dtypes = {name: reading.declared_dtype(value.type.tensor_type.elem_type) for name, value in declared.items()}
    frozen = {name: options.frozen_value(name, dtypes[name], extents.pop(name)) for name in options.freeze}
    options = replace(options, shapes={**_exported_shape(extents, metadata.size), **options.shapes})
    parameters = [parameter(name, shape, dtypes[name]) for name, shape in options.resolve(extents).items()]
    scope: Scope = {name: const(reading.working_array(value)) for name, value in frozen.items()}
    for each in parameters:
        given = each if each.size else const(np.zeros(each.shape, each.dtype))
        scope[each.name] = Builder(each.origin).astype(given, reading.working_dtype(each.dtype))
    results = []
    with contextlib.suppress(AlreadyRefused):
        results = importer.graph(model.graph, scope)
    importer.refusals.stop_at(value.name for value in model.graph.output if _is_computed(scope.get(value.name)))
    importer.refusals.raise_if_any()
    outputs = []
    for value, result in zip(model.graph.output, results):
        bundles.check_output(value.name, result)
        stated = value.type.tensor_type.elem_type
        outputs.append(
            Builder(result.origin).astype(result, reading.declared_dtype(stated) if stated else result.dtype)
        )
    lengths = {at: length for at, result in enumerate(results) if (length := importer.lengths.of(result))}
    graph = Graph((*parameters, *importer.noise), (*outputs, *(length.value for length in lengths.values())))

    def input_port(node: Node) -> Port:
        formats = {user.as_(ops.Coding).format if user.is_a(ops.Dequantize) else None for user in graph.users[node]}
        return Port(node.name, node.shape, node.dtype, formats.pop() if len(formats) == 1 else None)

    output_ports = [
        Port(str(value.name), node.shape, node.dtype, node.as_(ops.Coding).format if node.is_a(ops.Quantize) else None)
        for value, node in zip(model.graph.output, outputs)
    ]
    for at, length in lengths.items():
        output_ports.append(Port(f"length of {output_ports[at].name}", (), "int32", internal=True))
        output_ports[at] = replace(output_ports[at], length=(length.axis, output_ports[-1].name))
    input_ports = [*map(input_port, parameters), *importer.noise.values()]
    caches = _caches(model.graph, [each.name for each in parameters])
    imported = Model.of(path, "onnx", graph, input_ports, output_ports, caches, frozen)
    return replace(imported, files=sorted(importer.external.files), metadata=metadata)
