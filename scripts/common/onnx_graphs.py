"""Writing small ONNX models, for the tests and the differential tester."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tvm_vx.formats import Array


class Net:
    """`net.Relu(x)` adds a node and returns its output's name. Arrays given as inputs become constants."""

    def __init__(self, seed: int = 0, opset: int = 21) -> None:
        self.random, self.opset = np.random.default_rng(seed), opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: dict[str, tuple[tuple[Any, ...], str]] = {}
        self.state: dict[str, str] = {}
        """As `--state` pairs outputs with inputs."""

    def input(self, *shape: Any, dtype: str = "float32", name: str | None = None) -> str:
        self.inputs[name := name or f"x{len(self.inputs) or ''}"] = shape, dtype
        return name

    def weights(self, *shape: int, scale: float | None = None) -> Array:
        """Random, and by default sized to keep a layer's output near unit variance."""
        spread = scale or 1 / np.sqrt(max(np.prod(shape[1:]), 1))
        return self.random.normal(0, spread, shape).astype(np.float32)

    def _name(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(onnx.numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return str(self.constants[-1].name)

    def node(self, op_type: str, *inputs: Any, outputs: int = 1, name: str | None = None, **attributes: Any) -> Any:
        name = name or f"{op_type.lower()}{len(self.nodes)}"
        results = [f"{name}_{at}" for at in range(outputs)]
        self.nodes.append(helper.make_node(op_type, [*map(self._name, inputs)], results, name, **attributes))
        return results[0] if outputs == 1 else results

    def __getattr__(self, op_type: str) -> Any:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, *inputs, **attributes)

    def graph(self, outputs: str | Sequence[str]) -> onnx.GraphProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, (shape, dtype) in self.inputs.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in ([outputs] if isinstance(outputs, str) else outputs)]
        return helper.make_graph(self.nodes, "net", inputs, results, self.constants)

    def model(self, outputs: str | Sequence[str]) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(self.graph(outputs), opset_imports=opsets, ir_version=10)

    def save(self, outputs: str | Sequence[str], path: Path) -> Path:
        onnx.save(self.model(outputs), path, format="protobuf")
        return path

    def samples(self, count: int) -> dict[str, Array]:
        def draw(shape: tuple[int, ...], dtype: str) -> Array:
            if "int8" in dtype:
                return self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, (count, *shape)).astype(dtype)
            return self.random.normal(0, 1, (count, *shape)).astype(dtype)

        return {name: draw(*spec) for name, spec in self.inputs.items()}
