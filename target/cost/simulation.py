"""How long the vendor's simulator takes for a graph, so that a wait can show its time left."""

from tvm_vx.target.cost.graph import Call, Graph, is_view, products

# Fitted to the zoo's models for imx8mp, on one core of a desktop computer.
_PRODUCTS_A_SECOND = {"uint8": 24e6, "int8": 4e6, "int16": 11e6, "float16": 10e6, "float32": 4e6}
_WEIGHTS_A_SECOND, _ELEMENTS_A_SECOND, _CALLS_A_SECOND = 1.5e6, 1e6, 1800


def _seconds(call: Call) -> float:
    if not (count := products(call)):
        return call.outputs[0].size / _ELEMENTS_A_SECOND
    x, weights = call.inputs[:2]
    if x.dtype == "int16" and call.parameters.get("multiplier"):
        count *= x.shape[1]  # The driver makes a depthwise layer a full one, with zeros for most weights.
    return count / _PRODUCTS_A_SECOND[x.dtype] + weights.size / _WEIGHTS_A_SECOND


def simulator_seconds(graph: Graph) -> float:
    return sum(1 / _CALLS_A_SECOND + _seconds(call) for call in graph.operations if not is_view(call))
