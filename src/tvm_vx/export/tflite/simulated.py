"""Running a TFLite file on the simulator with no delegate at hand: LiteRT runs the CPU's partitions, and the driver
gets the calls that the VX delegate would make of the others, without our flags."""

from collections.abc import Sequence

from tvm_vx.codegen.npu.worker import open_graph
from tvm_vx.codegen.tflite.builtins import stored_as, tensor
from tvm_vx.codegen.tflite.flatbuffer import content_of
from tvm_vx.codegen.tflite.partitions import Partition
from tvm_vx.export.tflite.delegated import Delegated
from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, substitute
from tvm_vx.package.archive import Package
from tvm_vx.runtime.driver.litert import LiteRt
from tvm_vx.runtime.driver.process import Driver


def _alone(partition: Partition) -> LiteRt:
    inputs = {x: tensor(ops.Input(""), (), x.shape, stored_as(x), x.origin) for x in partition.inputs}
    return LiteRt(content_of(Graph(tuple(inputs.values()), substitute(partition.outputs, inputs))))


class SimulatedFile:
    def __init__(self, package: Package, driver: Driver) -> None:
        self._file, self._driver = Delegated.of(package), driver
        self._graphs = {name: open_graph(driver, graph, name) for name, graph in self._file.npu_graphs.items()}
        self._on_the_cpu = {name: _alone(each) for name, each in self._file.partitions.items() if not each.is_delegated}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        values = dict(zip(self._file.graph.inputs, inputs))
        for name, partition in self._file.partitions.items():
            operands = [values[x] for x in partition.inputs]
            if partition.is_delegated:
                results = self._driver.run(
                    self._graphs[name], operands, [(x.shape, x.dtype) for x in partition.outputs]
                )
            else:
                results = self._on_the_cpu[name].run(operands)
            values |= zip(partition.outputs, results)
        return [values[x] for x in self._file.graph.outputs]

    def close(self) -> None:
        self._driver.stop()
