"""Running the unmodified model in its own runtime: onnxruntime or LiteRT."""

import contextlib
import importlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import onnx
import tflite

from tvm_vx.errors import InputError, first_line
from tvm_vx.files import PathLike, read_bytes
from tvm_vx.formats import Array
from tvm_vx.frontend.cutting import WHOLE, Cuts
from tvm_vx.frontend.onnx import cutting as onnx_cutting
from tvm_vx.frontend.tflite import importer as tflite_importer
from tvm_vx.frontend.tflite import signatures
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.terminal import quiet_stderr
from tvm_vx.verification.sources import unrounded
from tvm_vx.verification.sources.model_operators import onnx_operators, tflite_custom_operators

_INTEGER_PRODUCTS = {
    "QLinearConv",
    "QLinearConvTranspose",
    "QLinearMatMul",
    "QGemm",
    "MatMulInteger",
    "MatMulIntegerToFloat",
}


def _imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        needed = module.split(".")[0].replace("_", "-")
        raise InputError(
            f"Verifying needs {needed}, which the extra [all] of tvm-vx holds. Run: pip install {needed}"
        ) from error


class OnnxRuntime:
    name = "onnxruntime"
    KERNEL_SETS = ("optimized", "unoptimized")
    UNROUNDED = "unrounded"
    """Stands for a kernel set, where the model `rounds_dynamically`."""

    def __init__(
        self,
        path: PathLike,
        threads: int,
        exact: bool = True,
        kernels: str | None = None,
        traced: bool = False,
        cuts: Cuts = WHOLE,
    ) -> None:
        runtime = _imported("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        if exact:
            # Its 8-bit kernels saturate on AVX2. The setting that cures this is itself an optimization, so
            # those stay on for a model with integer operators; for any other they would bring such kernels in.
            options.add_session_config_entry("session.x64quantprecision", "1")
        operators = onnx_operators(read_bytes(path, "model")) if exact else set()
        integer, self.rounds_dynamically = _INTEGER_PRODUCTS & operators, bool(unrounded.ROUNDING & operators)
        if kernels == "unoptimized" or (exact and kernels is None and not integer):
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._layers: dict[str, str] = {}
        source: str | bytes = os.fspath(path)
        if traced or cuts or kernels == self.UNROUNDED:
            model = onnx.load(path, format="protobuf")
            if cuts:
                onnx_cutting.cut(model, cuts)
            if kernels == self.UNROUNDED:
                unrounded.take_rounding_out(model)
            nodes = [node for node in model.graph.node if node.output and traced]
            self._layers = {node.name or node.output[0]: node.output[0] for node in nodes}
            fresh = set(self._layers.values()) - {each.name for each in model.graph.output}
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(fresh))
            source = model.SerializeToString()
        self._session = runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        self.inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def reset(self) -> None:
        """An ONNX model holds no state."""

    def run(self, sample: Mapping[str, Array]) -> Sample:
        return dict(zip(self._outputs, self._session.run(None, sample)))

    def trace(self, sample: Mapping[str, Array]) -> Sample:
        """Each node's first result, by the node's name."""
        results = self.run(sample)
        return {layer: results[tensor] for layer, tensor in self._layers.items()}


def _part_of_tflite(content: bytes, key: str | None, cuts: Cuts) -> bytes:
    """A file whose first subgraph is the signature's, between the cuts if there are any."""
    tables = tflite.Model.GetRootAsModel(content, 0)
    signature = signatures.choose(tables, key or signatures.FIRST_SUBGRAPH)
    if not signature.subgraph and not cuts:
        return content
    model, writer = (
        _imported("ai_edge_litert.schema_py_generated").ModelT.InitFromPackedBuf(content, 0),
        flatbuffers.Builder(),
    )
    graphs, model.signatureDefs = model.subgraphs, None
    main, graphs[signature.subgraph] = graphs[signature.subgraph], graphs[0]
    graphs[0] = main
    if cuts:
        main.inputs, main.outputs, needed = tflite_importer.cut(tables, signature, cuts)
        main.operators = [main.operators[at] for at in needed]
    # LiteRT looks up every operator that is listed, used or not.
    operators = [each for graph in model.subgraphs for each in graph.operators or ()]
    used = sorted({each.opcodeIndex for each in operators})
    model.operatorCodes = [model.operatorCodes[at] for at in used]
    for each in operators:
        each.opcodeIndex = used.index(each.opcodeIndex)
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data, buffer.offset, buffer.size = np.frombuffer(content, np.uint8, buffer.size, buffer.offset), 0, 0
    writer.Finish(model.Pack(writer), b"TFL3")
    return bytes(writer.Output())


class LiteRt:
    name = "LiteRT"
    KERNEL_SETS = ("BUILTIN_REF", "AUTO")

    def __init__(
        self,
        path: PathLike,
        threads: int,
        exact: bool = True,
        kernels: str | None = None,
        traced: bool = False,
        cuts: Cuts = WHOLE,
        signature: str | None = None,
    ) -> None:
        self._content, self._threads, self._traced = read_bytes(path, "model"), threads, traced
        self._content = _part_of_tflite(self._content, signature, cuts)
        # Only the default delegate knows MediaPipe's operator.
        delegate = not exact or "Convolution2DTransposeBias" in tflite_custom_operators(self._content)
        self._kernels = kernels or ("AUTO" if delegate else "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
        self._module = _imported("ai_edge_litert.interpreter")
        self.reset()
        self.inputs = [each["name"] for each in self._interpreter.get_input_details()]

    def reset(self) -> None:
        resolver = self._module.OpResolverType[self._kernels]
        self._interpreter = self._module.Interpreter(
            model_content=self._content,
            num_threads=self._threads,
            experimental_op_resolver_type=resolver,
            experimental_preserve_all_tensors=self._traced,
        )
        self._slots: list[tuple[str, int]] = []

    def _allocate(self, sample: Mapping[str, Array]) -> None:
        interpreter = self._interpreter
        for each in interpreter.get_input_details():
            if tuple(each["shape"]) != sample[each["name"]].shape:
                interpreter.resize_tensor_input(each["index"], sample[each["name"]].shape)
        with quiet_stderr():
            interpreter.allocate_tensors()
        self._slots = [(each["name"], each["index"]) for each in interpreter.get_input_details()]
        self._results = [(each["name"], each["index"]) for each in interpreter.get_output_details()]

    def run(self, sample: Mapping[str, Array]) -> Sample:
        if not self._slots:
            self._allocate(sample)
        for name, index in self._slots:
            self._interpreter.set_tensor(index, np.asarray(sample[name], order="C"))
        self._interpreter.invoke()
        return {name: self._interpreter.get_tensor(index) for name, index in self._results}

    def trace(self, sample: Mapping[str, Array]) -> Sample:
        """Each tensor, by its name, which is also that of the node that makes it."""
        self.run(sample)
        found = {}
        for each in self._interpreter.get_tensor_details():
            with contextlib.suppress(ValueError):  # A scratch tensor has no data.
                found[each["name"]] = self._interpreter.get_tensor(each["index"])
        return found


SourceRuntime = OnnxRuntime | LiteRt


def source_runtime(
    path: PathLike,
    threads: int = 1,
    exact: bool = True,
    kernels: str | None = None,
    traced: bool = False,
    cuts: Cuts = WHOLE,
    signature: str | None = None,
) -> SourceRuntime:
    """With `exact` off, the runtime runs as fast as it can instead of as the model says.

    `kernels` picks another of its `KERNEL_SETS`, and `traced` lets it `trace`.
    """
    is_tflite = read_bytes(path, "model")[4:8] == b"TFL3" or Path(path).suffix.lower() == ".tflite"
    settings = path, threads, exact, kernels, traced, cuts
    with failures_of((LiteRt if is_tflite else OnnxRuntime).name, path):
        return LiteRt(*settings, signature) if is_tflite else OnnxRuntime(*settings)


@contextlib.contextmanager
def failures_of(runtime: str, path: PathLike) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise InputError(
            f"{runtime} cannot run '{path}': {first_line(error)}. Check that it is the package's model."
        ) from error
