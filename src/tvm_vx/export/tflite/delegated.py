"""A graph of builtins as its delegate will run it: its partitions, what stays on the CPU, and the estimate."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.codegen.tflite.builtins import CONVOLUTIONS, kind
from tvm_vx.codegen.tflite.flatbuffer import graph_in
from tvm_vx.codegen.tflite.npu_graphs import Translation
from tvm_vx.codegen.tflite.partitions import Partition, partitions, why_declined
from tvm_vx.errors import DriverError
from tvm_vx.formats import Format
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.package.archive import Package
from tvm_vx.package.manifest import Fallback, Layer
from tvm_vx.package.tflite_files import MODEL
from tvm_vx.runtime.driver import sdk
from tvm_vx.target import Chip, find_chip
from tvm_vx.target.cost.estimate import Estimate
from tvm_vx.target.cost.schedule import Block
from tvm_vx.target.cost.work import Work, total
from tvm_vx.target.delegates import Delegate, find_delegate

_CHOOSING = ("ARG_MAX", "ARG_MIN", "NON_MAX_SUPPRESSION_V5", "TOPK_V2")
_AT_AN_INPUT = ("MAXIMUM", "QUANTIZE", "RESHAPE", "TRANSPOSE")
_VIEWS = ("EXPAND_DIMS", "RESHAPE", "SQUEEZE")


def _cpu_work(node: Node) -> Work:
    elements = (
        0
        if kind(node) in _VIEWS
        else node.size
        if kind(node).startswith(("GATHER", "STRIDED"))
        else max(node.size, node.args[0].size)
    )
    products = node.size // node.shape[3] * node.args[1].size if kind(node) in CONVOLUTIONS else 0
    return {"cpu_element": elements, "cpu_mac": products}


@dataclass(frozen=True)
class Delegated:
    graph: Graph
    chip: Chip
    delegate: Delegate

    @staticmethod
    def of(package: Package) -> "Delegated":
        assert package.manifest.delegate is not None
        delegate = find_delegate(package.manifest.delegate.name, package.target)
        return Delegated(graph_in(package.files[MODEL]), find_chip(package.target).through(delegate), delegate)

    @cached_property
    def partitions(self) -> dict[str, Partition]:
        """Those of the CPU too."""
        found = partitions(self.graph, self.delegate)
        return {f"partition_{at}": each for at, each in enumerate(found)}

    @cached_property
    def npu_graphs(self) -> dict[str, NpuGraph]:
        return {name: Translation(each).graph for name, each in self.partitions.items() if each.is_delegated}

    @cached_property
    def _on_the_cpu(self) -> dict[str, list[Node]]:
        found = defaultdict(list)
        for each in self.partitions.values():
            for node in filter(kind, () if each.is_delegated else each.nodes):
                found[node.origin.source].append(node)
        return found

    def first_format(self, given: Node) -> Format | None:
        """The codes that an input is, or first becomes."""
        copies = self.graph.onwards([given], lambda node: kind(node) in _AT_AN_INPUT)
        return next((node.format for node in self.graph.nodes if node in copies and node.format), None)

    @cached_property
    def chosen(self) -> set[Node]:
        """What follows from a choice between values, which one step of rounding can turn."""
        return self.graph.onwards([node for node in self.graph.nodes if kind(node) in _CHOOSING], lambda _: True)

    def with_inner_outputs(self) -> "Delegated":
        """What the NPU hands to the CPU comes out too. The partitions stay as they are."""
        inner = [x for each in self.partitions.values() if each.is_delegated for x in each.outputs]
        added = [x for x in inner if not self.graph.is_output(x) and x not in self.chosen]
        return replace(self, graph=Graph(self.graph.inputs, (*self.graph.outputs, *added)))

    @cached_property
    def output_steps(self) -> list[float]:
        """For each output, about the coarsest rounding that is left in it, in its own units."""
        steps: dict[Node, float] = {}
        for node in self.graph.nodes:
            inherited = 0.0 if kind(node) in CONVOLUTIONS else max((steps[x] for x in node.args), default=0.0)
            steps[node] = 0.0 if node.is_const else node.format.scale if node.format else inherited
        return [1.0 if node.format else steps[node] * (node.dtype == "float32") for node in self.graph.outputs]

    @property
    def slow_layers(self) -> list[str]:
        """The layers that the driver gives to the shader for their formats."""
        layers = (node for each in self.partitions.values() if each.is_delegated for node in each.nodes)
        slow = (node for node in layers if kind(node) in CONVOLUTIONS and not self._is_for_the_engine(node))
        return list(dict.fromkeys(node.origin.source for node in slow))

    def _is_for_the_engine(self, layer: Node) -> bool:
        weights = layer.args[1].format
        return weights is not None and (weights.axis is None or self.chip.stream_processor)

    def fallbacks(self, layers: Sequence[Layer]) -> list[Fallback]:
        types, remedy = {layer.name: layer.op for layer in layers}, "LiteRT runs it on the board's CPU."
        found = []
        for source, nodes in self._on_the_cpu.items():
            node = max(nodes, key=lambda node: _cpu_work(node)["cpu_element"])
            found.append(
                Fallback(source, types.get(source, kind(node)), why_declined(node, self.delegate) or "", remedy)
            )
        return found

    def placed(self, layer: Layer) -> Layer:
        on_the_npu = layer.name in self._on_the_npu
        work = total(map(_cpu_work, self._on_the_cpu.get(layer.name, ())))
        device = "+".join(["npu"] * (on_the_npu or not work) + ["cpu"] * bool(work))
        return replace(
            layer, device=device, cpu_macs=int(work.get("cpu_mac", 0)), cpu_elements=int(work.get("cpu_element", 0))
        )

    @cached_property
    def _on_the_npu(self) -> set[str]:
        return {call.source for graph in self.npu_graphs.values() for call in graph.operations}

    def _schedules(self) -> Mapping[str, Sequence[Block]] | None:
        """The vendor's driver is asked where it is the one that runs the file."""
        if not self.delegate.uses_the_vendors_driver or (installed := sdk.find()) is None:
            return None
        # A graph that it cannot compile shows in the self-test, unless an NBG runs in its place.
        with suppress(DriverError), DriverCompiler(installed, self.chip.simulator_id, stock_flags=True) as driver:
            return {name: driver.blocks(graph, name) for name, graph in self.npu_graphs.items()}
        return None

    def estimate(self) -> Estimate:
        on_the_cpu = {source: total(map(_cpu_work, nodes)) for source, nodes in self._on_the_cpu.items()}
        return Estimate(self.chip, self.npu_graphs, dict.fromkeys(self.npu_graphs, 1), on_the_cpu, 0, self._schedules())
