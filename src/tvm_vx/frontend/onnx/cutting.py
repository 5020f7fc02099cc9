"""The part of an ONNX model between two sets of tensors."""

import copy

import onnx

from tvm_vx.frontend.cutting import Cuts
from tvm_vx.frontend.onnx import reading


def _as_input(name: str, known: onnx.ValueInfoProto | None) -> onnx.ValueInfoProto:
    if known is None or not known.type.tensor_type.elem_type:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    return copy.copy(known)


def cut(model: onnx.ModelProto, cuts: Cuts) -> None:
    """Drops the nodes that the outputs do not need, and after a cut before a tensor such inputs too."""
    graph = model.graph
    cuts.check(dict.fromkeys(name for node in graph.node for name in node.output if name))
    typed = onnx.shape_inference.infer_shapes(model).graph if cuts.before else graph
    declared = {value.name: value for value in (*typed.value_info, *graph.output)}
    names = cuts.after or [value.name for value in graph.output]
    outputs = [copy.copy(declared.get(name, onnx.ValueInfoProto(name=name))) for name in names]
    inputs = [*(_as_input(name, declared.get(name)) for name in cuts.before), *map(copy.copy, graph.input)]
    for node in graph.node:
        node.output[:] = [f"{name} (cut off)" if name in cuts.before else name for name in node.output]
    nodes = [*map(copy.copy, reading.needed(graph.node, names))]
    read = {name for node in nodes for name in reading.reads(node)}
    cuts.check_use(read, cuts.before)
    del graph.input[:], graph.output[:], graph.node[:], graph.value_info[:]
    graph.input.extend(value for value in inputs if not cuts.before or value.name in {*read, *names})
    graph.output.extend(outputs)
    graph.node.extend(nodes)
