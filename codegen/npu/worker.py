"""Building an NPU graph in the driver without compiling C++ for it."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from tvm_vx.codegen import templates
from tvm_vx.codegen.npu.calls import CALLS, Value
from tvm_vx.codegen.npu.graph import NpuGraph, Operation, Tensor
from tvm_vx.codegen.npu.statements import DATA_TYPES, Declaration, statements
from tvm_vx.formats import Array, Format
from tvm_vx.runtime.driver.process import Driver, GraphHandle
from tvm_vx.runtime.driver.sdk import Sdk


@functools.cache
def sources() -> dict[str, bytes]:
    """The C++ files of the worker, by name."""
    files = templates.headers(CALLS) | {
        "worker.cc": templates.render("region/worker.cc", calls=CALLS, data_types=DATA_TYPES.values()),
    }
    return {name: text.encode() for name, text in files.items()}


def _words(*values: Value | str) -> Iterator[str]:
    for value in values:
        if isinstance(value, list):
            yield from _words(len(value), *value)
        else:
            yield str(value)


def serialize(graph: NpuGraph) -> str:
    """The text that `worker.cc` reads: a statement a line, each list led by its length."""
    lines = []
    for item in statements(graph):
        if isinstance(item, Declaration):
            head = _words("tensor", item.role, item.id, item.scheme, item.data_type, *item.scheme_arguments)
            words = [*head, *_words(item.shape, "" if item.offset is None else item.offset)]
        else:
            words = [*_words("call", item.name, item.inputs, item.outputs, *item.arguments.values())]
        lines.append(" ".join(words))
    return "\n".join(lines)


def open_graph(driver: Driver, graph: NpuGraph, name: str) -> GraphHandle:
    return driver.open(name, driver.sdk.library(sources()), "vx_build", serialize(graph).encode(), graph.weights()[0])


def run_graph(driver: Driver, graph: NpuGraph, inputs: Sequence[Array], name: str) -> list[Array]:
    handle = open_graph(driver, graph, name)
    results = driver.run(handle, inputs, [(tensor.shape, tensor.dtype) for tensor in graph.outputs])
    driver.close(handle)
    return results


def tiny_graph() -> NpuGraph:
    """A ReLU of eight codes, whose zero point is 4."""
    x, y = (Tensor((1, 8), "uint8", Format.of("uint8", 1, 4)) for _ in range(2))
    return NpuGraph([x], [y], [Operation("Relu", [x], [y])])


def runs_a_tiny_graph(sdk: Sdk, simulator_id: str) -> bool:
    """Whether the simulator gets a ReLU right."""
    codes = np.arange(8, dtype=np.uint8).reshape(1, 8)
    with Driver(sdk, simulator_id, cycles=True) as driver:
        (result,) = run_graph(driver, tiny_graph(), [codes], "self-test")
    return np.array_equal(result, np.maximum(codes, 4))
