"""From a TFLite file to a model. State kept inside it becomes internal inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import tflite

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend.bundles import check_output
from tvm_vx.frontend.cutting import Cuts
from tvm_vx.frontend.model import InputOptions, Model
from tvm_vx.frontend.tflite import signatures
from tvm_vx.frontend.tflite.control import HAVE_BODIES
from tvm_vx.frontend.tflite.metadata import metadata_of
from tvm_vx.frontend.tflite.reading import (
    NOT_TENSORS,
    info_of,
    is_narrow,
    operator_type,
    subgraph_at,
    tensor_at,
    tensor_name,
    vector,
)
from tvm_vx.frontend.tflite.site import TensorInfo
from tvm_vx.frontend.tflite.walker import STATEFUL, Values, Walker, real, stored
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import const, parameter
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.package.ports import Port

_Given = TypeVar("_Given")


def cut(model: Any, signature: signatures.Signature, cuts: Cuts) -> tuple[list[int], list[int], list[int]]:
    """The indices of the part's inputs and outputs in the signature's graph, and the positions of its operators."""
    main = subgraph_at(model, signature.subgraph)
    operators = [main.Operators(at) for at in range(main.OperatorsLength())]
    made = {tensor_name(main, index): index for each in operators for index in vector(each, "Outputs")}
    cuts = replace(cuts, after=[name if name in made else signature.outputs.get(name, name) for name in cuts.after])
    cuts.check(made)
    given, needed = [made[name] for name in cuts.before], set[int]()
    outputs = [made[name] for name in cuts.after] or vector(main, "Outputs")
    kinds, wanted = [operator_type(model, each)[0] for each in operators], set(outputs)
    has_variables = "CALL_ONCE" in kinds or "VAR_HANDLE" in kinds
    # What is written to a variable is needed by the next inference, if this one reads variables.
    for keeps_state in (False, True):
        keeps_state &= has_variables and any(kinds[at] in ("READ_VARIABLE", *HAVE_BODIES) for at in needed)
        for at, each in reversed([*enumerate(operators)]):
            if wanted.intersection({*vector(each, "Outputs")} - {*given}) or (
                keeps_state and kinds[at] in (*STATEFUL, *HAVE_BODIES)
            ):
                needed.add(at)
                wanted.update(vector(each, "Inputs"))
    cuts.check_use({index for at in needed for index in vector(operators[at], "Inputs")}, given)
    if any(index in given for at in needed for index in vector(operators[at], "Outputs")):
        raise InputError("--cut-before names one result of an operator whose others are needed. Name those too")
    inputs = [*given, *(index for index in vector(main, "Inputs") if index in wanted or not given)]
    return inputs, outputs, sorted(needed)


def _extents(tensor: Any, info: TensorInfo, options: InputOptions) -> list[int | str]:
    """An open dimension has a default in the file, which stands unless a shape is given."""
    signature = vector(tensor, "ShapeSignature") if info.name in options.shapes else []
    return ["?" if extent < 0 else extent for extent in signature or info.shape]


def _by_tensor(given: Mapping[str, _Given], aliases: Mapping[str, str]) -> dict[str, _Given]:
    renamed = {aliases.get(name, name): value for name, value in given.items()}
    if len(renamed) < len(given):
        raise InputError("an input is named twice: by its tensor's name and by its signature's. Give it once")
    return renamed


def _aliases(names: Mapping[str, str], tensors: Sequence[str]) -> dict[str, str]:
    """A tensor's own name wins over a signature's."""
    return {alias: name for alias, name in names.items() if alias not in tensors}


def _port(info: TensorInfo, node: Node, aliases: Mapping[str, str]) -> Port:
    alias = next((alias for alias, name in aliases.items() if name == info.name), None)
    return Port(info.name, node.shape, info.dtype, info.format, alias=alias)


def import_tflite(path: Path, content: bytes, options: InputOptions) -> Model:
    if content[4:8] != b"TFL3":
        raise InputError("it is not a TFLite model. Check the file, or name its format with --model-format")
    model = tflite.Model.GetRootAsModel(content, 0)
    signature, walker = signatures.choose(model, options.signature), Walker(model, content)
    main = walker.subgraph(signature.subgraph)
    taken, results, needed = cut(model, signature, options.cuts) if options.cuts else (main.inputs, main.outputs, None)
    infos = {index: main.info(index) for index in taken}
    by_name = {info.name: index for index, info in infos.items()}
    if len(by_name) < len(infos):
        raise InputError("two of its inputs have the same name")
    for index, info in infos.items():
        if info.dtype in NOT_TENSORS or is_narrow(tensor_at(main.table, index)):
            raise UnsupportedError(f"a package cannot take the type of its input '{info.name}'. Export it as float32")
    aliases = _aliases(signature.inputs, [*by_name])
    options = replace(options, shapes=_by_tensor(options.shapes, aliases), freeze=_by_tensor(options.freeze, aliases))
    options.check_names([*by_name, *aliases])
    extents: dict[str, Any] = {
        name: _extents(main.table.Tensors(at), infos[at], options) for name, at in by_name.items()
    }
    frozen = {
        name: options.frozen_value(name, infos[by_name[name]].dtype, extents.pop(name)) for name in options.freeze
    }
    given = {
        name: parameter(name, shape, infos[by_name[name]].dtype) for name, shape in options.resolve(extents).items()
    }
    starts = given | {name: const(value) for name, value in frozen.items()}
    values: Values = {by_name[name]: real(node, infos[by_name[name]]) for name, node in starts.items()}
    walker.run(main, values, only=needed)
    walker.refusals.stop_at(main.computed(values, results))
    walker.refusals.raise_if_any()
    inputs = [(_port(infos[by_name[name]], node, aliases), node) for name, node in given.items()]
    outputs, state = [], {}
    aliases = _aliases(signature.outputs, [tensor_name(main.table, index) for index in results])
    for index in results:
        info, result = info_of(tensor_at(main.table, index)), walker.read(main, values, index)
        if result is None:
            raise InputError(f"nothing in it makes the output '{info.name}'")
        check_output(info.name, result)
        outputs.append((_port(info, result, aliases), stored(result, info)))
    for name, (port, present) in walker.variables.items():
        following = walker.assigned.get(name, present)
        if (following.shape, following.dtype) != (port.shape, port.dtype):
            raise InputError(f"the variable '{name}' is {list(port.shape)} but is assigned {list(following.shape)}")
        written = following.as_(ops.Coding).format if following.is_a(ops.Quantize) else port.format
        inputs.append((port, present))
        outputs.append((replace(port, name=f"next {port.name}", format=written, initial=()), following))
        state[f"next {port.name}"] = port.name
    graph = Graph(tuple(node for _, node in inputs), tuple(node for _, node in outputs))
    ports = [[port for port, _ in pairs] for pairs in (inputs, outputs)]
    imported = Model.of(path, "tflite", graph, ports[0], ports[1], state, frozen)
    metadata = metadata_of(model, content, [port.shape for port in ports[1] if not port.internal])
    return replace(imported, signature=signature.key, metadata=metadata)
