"""Writing small TFLite models."""

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


class Flat:
    def __init__(self, seed: int = 0) -> None:
        self.random, self.model, self.graph = np.random.default_rng(seed), schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs, self.model.operatorCodes = 3, [self.graph], []
        self.model.buffers = [schema.BufferT()]
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []

    def subgraph(self) -> "Flat":
        """A writer for one more subgraph of the same model."""
        other = Flat()
        other.random, other.model = self.random, self.model
        self.model.subgraphs.append(other.graph)
        return other

    def returning(self, outputs: Any) -> int:
        """Ends the subgraph, and gives its index."""
        self.graph.outputs = np.ravel(outputs).tolist()
        return int(self.model.subgraphs.index(self.graph))

    def signature(self, key: str, inputs: dict[str, int], outputs: dict[str, int]) -> None:
        sides = [[schema.TensorMapT(name, index) for name, index in side.items()] for side in (inputs, outputs)]
        added = schema.SignatureDefT(*sides, key, self.returning([*outputs.values()]))
        self.model.signatureDefs = [*(self.model.signatureDefs or ()), added]

    def custom(self, name: str, inputs: list[int | None], outputs: Any, options: bytes = b"", version: int = 1) -> Any:
        self.op("CUSTOM", inputs, outputs)
        self.model.operatorCodes[-1].customCode, self.model.operatorCodes[-1].version = name, version
        self.graph.operators[-1].customOptions = list(options)
        return outputs

    def tensor(
        self,
        shape: Any,
        dtype: str = "float32",
        scale: Any = None,
        zero: int = 0,
        axis: int = 0,
        data: Any = None,
        variable: bool = False,
    ) -> int:
        tensor = schema.TensorT()
        tensor.name, tensor.shape, tensor.isVariable = f"t{len(self.graph.tensors)}", list(shape), variable
        tensor.type = getattr(schema.TensorType, dtype.upper())
        if scale is not None:
            tensor.quantization = grid = schema.QuantizationParametersT()
            grid.scale, grid.zeroPoint, grid.quantizedDimension = (
                np.ravel(scale).tolist(),
                [zero] * np.size(scale),
                axis,
            )
        if data is not None:
            self.model.buffers.append(buffer := schema.BufferT())
            buffer.data, tensor.buffer = (
                np.frombuffer(np.asarray(data, dtype).tobytes(), np.uint8),
                len(self.model.buffers) - 1,
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *arguments: Any, **options: Any) -> int:
        self.graph.inputs.append(self.tensor(*arguments, **options))
        return self.graph.inputs[-1]

    def ints(self, values: Any) -> int:
        return self.tensor(np.shape(values), "int32", data=values)

    def weights(self, *shape: int, scale: float = 0.4) -> int:
        return self.tensor(shape, data=self.random.normal(0, scale, shape))

    def codes(self, shape: Any, scale: Any, dtype: str = "int8", axis: int = 0, top: int = 127) -> int:
        return self.tensor(shape, dtype, scale, axis=axis, data=self.random.integers(-top, top + 1, shape))

    def sparse(self, shape: Any, kept: np.ndarray, blocks: np.ndarray) -> int:
        """A matrix that stores only the runs along its rows which `kept` marks."""
        index, sparsity = self.tensor(shape, data=blocks), schema.SparsityParametersT()
        rows, runs, within = sparsity.dimMetadata = [schema.DimensionMetadataT() for _ in range(3)]
        sparsity.traversalOrder, sparsity.blockMap = [0, 1, 2], [1]
        rows.denseSize, within.denseSize, runs.format = shape[0], blocks.shape[1], schema.DimensionType.SPARSE_CSR
        runs.arraySegmentsType = runs.arrayIndicesType = schema.SparseIndexVector.Int32Vector
        runs.arraySegments, runs.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
        runs.arraySegments.values = [0, *np.cumsum(kept.sum(1)).tolist()]
        runs.arrayIndices.values = np.nonzero(kept)[1].tolist()
        self.graph.tensors[index].sparsity = sparsity
        return index

    def op(self, name: str, inputs: list[int | None], outputs: Any, options: str | None = None, **fields: Any) -> Any:
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name)
        code.version = 2 if name == "BROADCAST_TO" else 1  # It has no version 1.
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs, operator.outputs = (
            [-1 if each is None else each for each in inputs],
            np.ravel(outputs).tolist(),
        )
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
            assert set(fields) <= set(vars(operator.builtinOptions))
            vars(operator.builtinOptions).update(fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return outputs

    def content(self, outputs: Any) -> bytes:
        self.returning(outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def samples(self, count: int) -> dict[str, np.ndarray]:
        def draw(tensor: Any) -> np.ndarray:
            shape = (count, *tensor.shape)
            if tensor.type == schema.TensorType.FLOAT32:
                return self.random.normal(0, 1, shape).astype(np.float32)
            return self.random.integers(-128, 128, shape).astype(
                "int8" if tensor.type == schema.TensorType.INT8 else "uint8"
            )

        return {self.graph.tensors[at].name: draw(self.graph.tensors[at]) for at in self.graph.inputs}
