"""Where to cut a model so that some of its nodes are left out."""

from collections import Counter
from collections.abc import Collection

from tvm_vx.files import read_bytes
from tvm_vx.frontend.model import Model
from tvm_vx.frontend.onnx import reading
from tvm_vx.ir import ops


def _onnx_results(model: Model) -> dict[str, list[str]]:
    """For each node, by the importer's name for it, the results that something reads."""
    graph, seen = reading.parse(read_bytes(model.path, "model")).graph, Counter[str]()
    read = {*(name for node in graph.node for name in node.input), *(value.name for value in graph.output)} - {""}
    results = {}
    for node in graph.node:
        seen[name := node.name or next(filter(None, node.output), node.op_type)] += 1
        results[name if seen[name] == 1 else f"{name}#{seen[name]}"] = [each for each in node.output if each in read]
    return results


def cuts_before(model: Model, sources: Collection[str]) -> list[str]:
    """The last tensors that need none of the named nodes."""
    graph, left_out = model.graph, set(sources)
    for node in graph.nodes:
        if any(arg.origin.source in left_out for arg in node.args if not arg.is_const):
            left_out.add(node.origin.source)
    read = [arg for node in graph.nodes if node.origin.source in left_out for arg in node.args]
    inputs = {node.origin.source for node in graph.inputs}
    last = [
        node.origin.source
        for node in (*read, *graph.outputs)
        if not (node.is_const or node.is_a(ops.Input) or node.origin.source in left_out | inputs)
    ]
    # Other formats name a node after its result.
    results = _onnx_results(model) if model.model_format == "onnx" else {name: [name] for name in last}
    return [tensor for name in dict.fromkeys(last) for tensor in results.get(name, ())]
