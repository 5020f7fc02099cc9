"""Walking an exported program. PyTorch folds its constants, and decomposes what neither we nor TVM can take."""

import itertools
import operator
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tvm_vx.errors import InputError, UnsupportedError, first_line
from tvm_vx.formats import Array
from tvm_vx.frontend.model import InputOptions, Model, Refusals
from tvm_vx.frontend.pytorch import indexing, quantized, spectra
from tvm_vx.frontend.pytorch.layers import CONVERTERS
from tvm_vx.frontend.pytorch.spectra import Complex
from tvm_vx.frontend.pytorch.through_tvm import TvmImporter, in_pytorch
from tvm_vx.ir.builders.builder import Builder, const, parameter
from tvm_vx.ir.builders.rearranging import picked, positions
from tvm_vx.ir.graph import Graph, Node, Origin
from tvm_vx.package.ports import Port

_MOST_DECOMPOSITIONS = 3
_REFUSED = object()
# These only copy elements of their first operand, so PyTorch itself can tell which.
_NEAREST = itertools.product(("upsample_nearest", "_upsample_nearest_exact"), (1, 2, 3), ("default", "vec"))
_INDEXING = ("index.Tensor", "_unsafe_index.Tensor")
_PICKING = {*_INDEXING, *(f"{kind}{rank}d.{form}" for kind, rank, form in _NEAREST)}


@dataclass(frozen=True)
class PyTorchModel(Model):
    program: Any = field(default=None, repr=False, compare=False)
    """For `verify`, where it came from no file."""


def _array(tensor: Any) -> Array:
    return np.asarray((tensor.detach().float() if tensor.is_floating_point() else tensor.detach()).cpu().numpy())


def _constant(tensor: Any) -> Node | Complex:
    if tensor.is_complex():
        return Complex(const(_array(tensor.real)), const(_array(tensor.imag.resolve_neg())))
    return const(_array(tensor))


def _dtype(tensor: Any) -> str:
    if tensor.is_complex():
        raise UnsupportedError("an input or output is complex. Pass it as pairs, with torch.view_as_real")
    if (name := str(tensor.dtype).removeprefix("torch.")) not in np.sctypeDict:
        raise UnsupportedError(f"an input or output is {name}. Export the module after float()")
    return name


def output_names(program: Any) -> list[str]:
    """A dictionary's keys, or else "output" and its position."""
    count = len(program.graph_signature.user_outputs)
    keyed = program.call_spec.out_spec
    if issubclass(keyed.type or object, dict) and isinstance(keyed.context, list) and len(keyed.context) == count:
        return [*map(str, keyed.context)]
    return ["output"] if count == 1 else [f"output_{at}" for at in range(count)]


def _all_arguments(node: Any, positional: Any, named: Any) -> list[Any]:
    listed = node.target._schema.arguments
    return [*positional, *(named.get(each.name, each.default_value) for each in listed[len(positional) :])]


class _Walk:
    def __init__(self, values: dict[str, Any], tvm: TvmImporter) -> None:
        self.values, self.refusals, self.refused = values, Refusals(), set[Any]()
        self._tvm, self._names = tvm, Counter[str]()

    def _origin(self, node: Any) -> Origin:
        """Named after the module that it is in, as users know it."""
        kind, modules = node.target.__name__.split(".")[0], node.meta.get("nn_module_stack", {}).values()
        name = ".".join(filter(None, [*[path for path, _ in modules][-1:], kind]))
        self._names[name] += 1
        return Origin(name if self._names[name] == 1 else f"{name}#{self._names[name]}", kind)

    def _converted(self, node: Any, arguments: Any, origin: Origin) -> Any:
        is_several = isinstance(node.meta.get("val"), list | tuple)
        wanted = sorted({user.args[1] for user in node.users if user.users}) if is_several else [0]
        if converter := CONVERTERS.get(node.target.__name__):
            made = converter(Builder(origin), *_all_arguments(node, *arguments))
            if is_several and max(wanted, default=0) >= len(made):
                raise UnsupportedError("its indices are not supported")
            return made
        x, *others = pytree.tree_leaves(arguments)
        if node.target.__name__ in _PICKING and all(each.is_const for each in others if isinstance(each, Node)):
            picks = in_pytorch(node.target, arguments, {x: positions(x).astype(np.float64)})
            return picked(Builder(origin), x, picks.long().numpy())
        if node.target.__name__ in _INDEXING:
            return indexing.at_computed_indices(Builder(origin), *arguments[0])
        if node.target.__name__ in ("add.Tensor", "sub.Tensor") and (alpha := arguments[1].pop("alpha", 1)) != 1:
            first, second = arguments[0]  # TVM's importer would ignore the factor.
            scaled = Builder(origin).multiply(second, alpha) if isinstance(second, Node) else second * alpha
            arguments = (first, scaled), {}
        made = self._tvm.convert(node.target, arguments, origin, wanted)
        return dict(zip(wanted, made)) if is_several else made[0]

    def _with_complex(self, node: Any, arguments: Any, origin: Origin) -> Any:
        (first, *rest), named = arguments
        if origin.op_type in spectra.MOVES and node.target.__name__ != "view.dtype":
            parts = first.real, first.imaginary
            return Complex(*(self._converted(node, ((part, *rest), named), origin) for part in parts))
        if converter := spectra.CONVERTERS.get(node.target.__name__):
            return converter(Builder(origin), *_all_arguments(node, *arguments))
        raise UnsupportedError("this operator is not supported for complex numbers")

    def _value(self, node: Any) -> Any:
        arguments = pytree.tree_map_only(
            fx.Node, lambda each: self.values[each.name], (tuple(node.args), dict(node.kwargs))
        )
        leaves, name = pytree.tree_leaves(arguments), node.target.__name__
        if any(each is _REFUSED for each in leaves):
            return _REFUSED
        if node.target is operator.getitem:
            return operator.getitem(*arguments[0])
        if name == "sym_size.int":
            return getattr(arguments[0][0], "real", arguments[0][0]).shape[arguments[0][1]]
        origin, is_aten = self._origin(node), isinstance(node.target, torch._ops.OpOverload)
        try:
            is_random = is_aten and torch.Tag.nondeterministic_seeded in node.target.tags and name not in CONVERTERS
            is_fixed = all(each.is_const for each in leaves if isinstance(each, Node | Complex))
            is_fixed &= name not in quantized.KEEP_FORMATS
            if is_fixed and not is_random and not isinstance(node.target, torch._ops.HigherOrderOperator):
                return pytree.tree_map_only(torch.Tensor, _constant, in_pytorch(node.target, arguments, {}))
            if not is_aten:
                raise UnsupportedError("branches and loops on the data are not supported")
            tensors = (each for each in pytree.tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor))
            has_complex = any(each.is_complex() for each in tensors) or any(isinstance(x, Complex) for x in leaves)
            convert = self._with_complex if has_complex or name == "stft.default" else self._converted
            return convert(node, arguments, origin)
        except UnsupportedError as error:
            self.refusals.add(name, origin.source, str(error))
            self.refused.add(node.target)
            return _REFUSED

    def run(self, graph: Any) -> list[Any]:
        for node in graph.nodes:
            if node.op == "call_function" and node.users:  # Those with no users only assert.
                self.values[node.name] = self._value(node)
            self.values.setdefault(node.name, None)
        return [self.values[each.name] if isinstance(each, fx.Node) else each for each in graph.output_node().args[0]]


def _inputs(program: Any, options: InputOptions) -> tuple[dict[str, Node], dict[str, Array]]:
    """The parameters for the program's tensor inputs, and the frozen ones."""
    examples = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    names = [name for name in program.graph_signature.user_inputs if isinstance(examples.get(name), torch.Tensor)]
    options.check_names(names)
    extents: dict[str, Any] = {n: [x if isinstance(x, int) else str(x) for x in examples[n].shape] for n in names}
    frozen = {name: options.frozen_value(name, _dtype(examples[name]), extents.pop(name)) for name in options.freeze}
    return {
        name: parameter(name, shape, _dtype(examples[name])) for name, shape in options.resolve(extents).items()
    }, frozen


def _real(node: Node) -> Node:
    return Builder(node.origin).astype(node, "float32") if node.dtype.startswith("float") else node


def _walked(program: Any, options: InputOptions, tvm: TvmImporter) -> tuple[_Walk, Any]:
    signature, (given, frozen) = program.graph_signature, _inputs(program, options)
    values: dict[str, Any] = {
        name: _real(node) for name, node in (given | {n: const(x) for n, x in frozen.items()}).items()
    }
    stored, ports = {**program.constants, **program.state_dict}, [Port(n, x.shape, x.dtype) for n, x in given.items()]
    for spec in signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            values.setdefault(spec.arg.name, getattr(spec.arg, "value", None))
        elif spec.target in signature.buffers_to_mutate.values():
            if stored[spec.target].is_complex():
                raise UnsupportedError(f"the buffer '{spec.target}' is complex. Keep it as pairs")
            first = _array(stored[spec.target])
            initial = tuple(first.ravel().tolist()) if first.any() else ()
            ports.append(Port(f"state:{spec.target}", first.shape, first.dtype.name, internal=True, initial=initial))
            values[spec.arg.name] = given[ports[-1].name] = parameter(ports[-1].name, first.shape, first.dtype.name)
        elif isinstance(stored.get(spec.target), torch.Tensor):
            values[spec.arg.name] = _constant(stored[spec.target])
    walk = _Walk(values, tvm)
    return walk, (walk.run(program.graph), given, ports, frozen)


def _decomposed(program: Any, operators: set[Any]) -> Any:
    """Even with no operators, this turns in-place ones into plain ones."""
    table = torch.export.default_decompositions().materialize()
    try:
        with warnings.catch_warnings(action="ignore"):
            return program.run_decompositions({each: table[each] for each in operators if each in table})
    except Exception as error:  # PyTorch's errors share no narrower base.
        raise UnsupportedError(f"PyTorch cannot trace it again ({first_line(error)}). Export it to ONNX") from error


def import_program(path: Path, original: Any, options: InputOptions) -> Model:
    if options.cuts:
        raise InputError("--cut-before and --cut-after are for ONNX and TFLite. Export only the part that you need")
    tvm, program = TvmImporter(), _decomposed(original, set())
    walk, (results, given, ports, frozen) = _walked(program, options, tvm)
    for _ in range(_MOST_DECOMPOSITIONS):
        if walk.refused:
            walk, (results, given, ports, frozen) = _walked(program := _decomposed(program, walk.refused), options, tvm)
    walk.refusals.raise_if_any()
    names, visible, internal, state = iter(output_names(original)), [], [], {}
    for spec, node, result in zip(program.graph_signature.output_specs, program.graph.output_node().args[0], results):
        if spec.kind == OutputKind.USER_OUTPUT and (name := next(names)) and isinstance(result, Node | Complex):
            dtype = _dtype(node.meta["val"])
            assert isinstance(result, Node)
            result = Builder(result.origin).astype(result, dtype)
            visible.append((Port(name, result.shape, result.dtype), result))
        elif spec.kind == OutputKind.BUFFER_MUTATION:
            state[name := f"next state:{spec.target}"] = f"state:{spec.target}"
            internal.append((Port(name, result.shape, result.dtype, internal=True), result))
    graph = Graph(tuple(given.values()), tuple(node for _, node in visible + internal))
    model = Model.of(path, "pytorch", graph, ports, [port for port, _ in visible + internal], state, frozen)
    return replace(PyTorchModel(**vars(model)), program=original)
