"""Writing small TFLite models."""

import tempfile
from pathlib import Path

import flatbuffers
import numpy as np
import support
from ai_edge_litert import schema_py_generated as schema


class Flat:
    def __init__(self, seed=0):
        self.random, self.model, self.graph = np.random.default_rng(seed), schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs, self.model.operatorCodes = 3, [self.graph], []
        self.model.buffers = [schema.BufferT()]
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []

    def tensor(self, shape, dtype="float32", scale=None, zero=0, axis=0, data=None, variable=False):
        tensor = schema.TensorT()
        tensor.name, tensor.shape, tensor.isVariable = f"t{len(self.graph.tensors)}", list(shape), variable
        tensor.type = getattr(schema.TensorType, dtype.upper())
        if scale is not None:
            tensor.quantization = grid = schema.QuantizationParametersT()
            grid.scale, grid.zeroPoint, grid.quantizedDimension = np.ravel(scale).tolist(), [zero] * np.size(scale), axis
        if data is not None:
            self.model.buffers.append(buffer := schema.BufferT())
            buffer.data, tensor.buffer = np.frombuffer(np.asarray(data, dtype).tobytes(), np.uint8), len(self.model.buffers) - 1
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *arguments, **options):
        self.graph.inputs.append(self.tensor(*arguments, **options))
        return self.graph.inputs[-1]

    def ints(self, values):
        return self.tensor(np.shape(values), "int32", data=values)

    def weights(self, *shape, scale=0.4):
        return self.tensor(shape, data=self.random.normal(0, scale, shape))

    def codes(self, shape, scale, dtype="int8", axis=0, top=127):
        return self.tensor(shape, dtype, scale, axis=axis, data=self.random.integers(-top, top + 1, shape))

    def op(self, name, inputs, outputs, options=None, intermediates=None, **fields):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex, operator.intermediates = len(self.model.operatorCodes), intermediates
        operator.inputs, operator.outputs = [-1 if each is None else each for each in inputs], np.ravel(outputs).tolist()
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
            assert set(fields) <= set(vars(operator.builtinOptions))
            vars(operator.builtinOptions).update(fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return outputs

    def save(self, outputs):
        self.graph.outputs = np.ravel(outputs).tolist()
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        (path := Path(tempfile.mkdtemp(dir=support.SCRATCH.name)) / "model.tflite").write_bytes(builder.Output())
        return path

    def samples(self, count):
        def draw(tensor):
            shape = (count, *tensor.shape)
            if tensor.type == schema.TensorType.FLOAT32:
                return self.random.normal(0, 1, shape).astype(np.float32)
            return self.random.integers(-128, 128, shape).astype("int8" if tensor.type == schema.TensorType.INT8 else "uint8")

        return {self.graph.tensors[at].name: draw(self.graph.tensors[at]) for at in self.graph.inputs}
