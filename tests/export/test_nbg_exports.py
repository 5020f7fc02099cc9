"""The NBG's versions, and the TFLite file around it."""

import json
import struct
import zlib

import numpy as np
import pytest
import tflite
from ai_edge_litert import interpreter, schema_py_generated

import tvm_vx
from scripts.common.onnx_graphs import Net
from tests.support import load_nbg, saved
from tvm_vx.export import nbg_versions
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.process import Driver
from tvm_vx.target import chips

pytestmark = pytest.mark.sim
# From board makers' public files: the sections, and the bytes of an operation and of a patch.
PUBLIC_LAYOUTS = {0x1000F: (17, 24, 28), 0x10014: (18, 28, 40), 0x1001E: (27, 32, 40), 0x10020: (34, 32, 40)}


@pytest.fixture(scope="module")
def layers():
    """Work for all three engines, with buffers in on-chip memory."""
    net = Net()
    first = net.Relu(net.Conv(net.input(1, 3, 20, 20), net.weights(8, 3, 3, 3)))
    second = net.Conv(net.Sigmoid(net.Conv(first, net.weights(8, 8, 3, 3))), net.weights(4, 8, 1, 1))
    return saved(net, net.Mul(second, net.Sigmoid(second))), net.samples(2)


def graph_of(package):
    return package.files["precompiled/vx_region_0.nb"]


@pytest.mark.parametrize("chip", ["imx8mp", "v853"])
def test_each_version_has_the_public_layout_and_the_same_results(layers, chip):
    path, samples = layers
    plain = tvm_vx.compile(path, chip, calibration=samples, precision="uint8")
    expected = tvm_vx.run(plain, samples, device="sim")
    latest = tvm_vx.compile(path, chip, calibration=samples, precision="uint8", nbg_version="0x10020")
    for version, (count, operation_bytes, patch_bytes) in PUBLIC_LAYOUTS.items():
        binary = nbg_versions.in_version(graph_of(latest), version)
        table = np.frombuffer(binary, "<u4", 2 * count, 376).reshape(-1, 2)
        operations = np.frombuffer(binary, "<u4", table[3, 1] // 4, table[3, 0]).reshape(-1, operation_bytes // 4)
        assert struct.unpack_from("<I", binary, 4) == (version,)
        assert (table[0, 0], len(operations)) == (376 + 8 * count, *struct.unpack_from("<I", binary, 80))
        assert (operations[:, 4] + operations[:, 5]).max() * patch_bytes == table[9, 1]
        checksum = zlib.crc32(binary[:108] + bytes(4) + binary[112:]) if version >= 0x1001E else 0
        assert struct.unpack_from("<I", binary, 108) == (checksum,)
        # With no sources in it, the package can only run by its NBG.
        got = tvm_vx.run(tvm_vx.Package(latest.manifest, {"precompiled/vx_region_0.nb": binary}), samples, device="sim")
        np.testing.assert_array_equal(*got.values(), *expected.values())


def test_an_nbg_for_viplite_keeps_offsets_in_bytes_as_public_files_do(layers, tmp_path):
    path, samples = layers
    options = {"calibration": samples, "precision": "uint8", "output_format": "nbg"}
    found = {}
    for version in (None, 0x10020):
        tvm_vx.compile(path, "v853", output := tmp_path / f"{version}.nb", nbg_version=version, **options)
        sections = nbg_versions.sections_of(output.read_bytes())
        patches = np.frombuffer(sections["patches"], "<u4").reshape(-1, 10)
        operations = np.frombuffer(sections["operations"], "<u4").reshape(-1, 8 if version else 7)
        commands = np.frombuffer(sections["nn"], "<u4").reshape(-1, 48)
        found[version] = [
            (commands[index, patch[1] // 4] & (1 << 26) - 1, patch[4])
            for _, index, _, _, first, count in operations[operations[:, 0] == 2, :6]
            for patch in patches[first : first + count]
            if patch[2] == 8 and patch[5]
        ]
    assert any(offset for _, offset in found[0x10020])
    assert found[None] == [(offset, 0) for _, offset in found[0x10020]]
    assert json.loads((tmp_path / "None.json").read_text())["nbg_version"] == "0x10014"
    assert tvm_vx.selftest(tmp_path / "None.nb", device="sim").passed


def test_every_chip_has_a_version_that_can_be_written():
    assert {chip.nbg_version for chip in chips().values()} <= set(PUBLIC_LAYOUTS)


def test_a_graph_that_a_version_cannot_hold_is_refused_at_compile_time(layers, tmp_path):
    path, options = layers[0], {"calibration": layers[1], "precision": "uint8"}
    with pytest.raises(tvm_vx.UnsupportedError, match=r"(?s)The layer '\w+'.*0x10014 cannot hold work for the.*--nbg"):
        tvm_vx.compile(path, "a733", tmp_path / "x.nb", output_format="nbg", nbg_version="10014", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "sentence"),
    [
        (["--nbg-version", "0x10015"], "The choices are: 0x1000F"),
        (["--nbg-version", "new"], "'new' cannot be written"),
        (["--board-api", "viplite"], "goes with --output-format c"),
        (["-f", "cpp", "--precompile"], "holds no NBG"),
        (["-f", "c", "--no-precompile"], "leaves the NBG out"),
        (["-f", "tflite", "--target", "llvm"], "is for an NPU"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(vxc, layers, flags, sentence):
    code, _, said = vxc("compile", layers[0], "--target", "imx8mp", *flags)
    assert (code, sentence in said) == (2, True), said


def _as_the_delegate_describes(tensor):
    dtype = {value: name.lower() for name, value in vars(tflite.TensorType).items() if name.isupper()}[tensor.type]
    coding = tensor.quantization and {"scale": tensor.quantization.scale, "zero_point": tensor.quantization.zeroPoint}
    return {"shape": tensor.shape.tolist(), "dtype": dtype, "npu_format": coding and {"dtype": dtype, **coding}}


def _builtins(content, operators, inputs, outputs, arrays):
    """Runs part of the file in LiteRT."""
    model = schema_py_generated.ModelT.InitFromPackedBuf(content)
    graph, model.signatureDefs = model.subgraphs[0], None
    graph.operators, graph.inputs, graph.outputs = graph.operators[operators], inputs, outputs
    for code in model.operatorCodes:
        if code.customCode:
            code.customCode, code.builtinCode, code.deprecatedBuiltinCode = None, 0, 0
    builder = schema_py_generated.flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    runtime = interpreter.Interpreter(model_content=bytes(builder.Output()))
    runtime.allocate_tensors()
    for at, array in zip(inputs, arrays):
        runtime.set_tensor(at, array)
    runtime.invoke()
    return [runtime.get_tensor(at) for at in outputs]


@pytest.mark.parametrize(("precision", "dtype"), [("uint8", "float32"), ("int16", "float32"), ("uint8", "int8")])
def test_the_tflite_file_runs_with_its_tensors_in_the_delegates_order(net, precision, dtype, tmp_path):
    def layer(name, *shape):
        x, grid = net.input(1, shape[0], name=name, dtype=dtype), (np.float32(0.05), np.int8(3))
        if dtype == "int8":
            return net.QuantizeLinear(net.MatMul(net.DequantizeLinear(x, *grid), net.weights(*shape)), *grid)
        return net.MatMul(x, net.weights(*shape))

    late, early = layer("a", 6, 5), layer("b", 9, 2)
    path, samples, file = saved(net, [early, late]), net.samples(3), tmp_path / "model.tflite"
    package = tvm_vx.compile(path, "imx8mp", file, output_format="tflite", calibration=samples, precision=precision)
    content = file.read_bytes()
    model = schema_py_generated.ModelT.InitFromPackedBuf(content)
    graph, details = model.subgraphs[0], interpreter.Interpreter(model_content=content)
    for ports, found in (
        (package.inputs, details.get_input_details()),
        (package.outputs, details.get_output_details()),
    ):
        assert [(each["name"], tuple(each["shape"]), each["dtype"]) for each in found] == [
            (port.name, port.shape, np.dtype(dtype)) for port in ports
        ]
    codes = [model.operatorCodes[each.opcodeIndex].customCode for each in graph.operators]
    custom = graph.operators[at := codes.index(b"vsi-npu")]
    # The delegate builds the operator only if it is alone in its graph, and declines int16 results and int64 operands.
    assert tflite.TensorType.INT16 not in [graph.tensors[i].type for i in custom.outputs]
    for other in graph.operators:
        if {*other.outputs} & {*custom.inputs} or {*other.inputs} & {*custom.outputs}:
            assert tflite.TensorType.INT64 in [graph.tensors[i].type for i in other.inputs]
    sides = {"inputs": custom.inputs, "outputs": custom.outputs}
    region = {side: [_as_the_delegate_describes(graph.tensors[i]) for i in places] for side, places in sides.items()}
    first = {name: each[0] for name, each in samples.items()}
    operands = _builtins(content, slice(at), graph.inputs, custom.inputs, first.values())
    with Driver(sdk.require(), package.manifest.simulator_id) as driver:
        handle = load_nbg(driver, custom.customOptions.tobytes(), **region)
        results = driver.run(handle, operands, [(each["shape"], each["dtype"]) for each in region["outputs"]])
    got = _builtins(content, slice(at + 1, None), custom.outputs, graph.outputs, results)
    for ours, expected in zip(got, tvm_vx.run(package, first, device="sim").values(), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-6)
    assert tvm_vx.selftest(file, device="sim").passed
    place = content.index(b"VPMN") + 600
    file.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
    with pytest.raises(tvm_vx.InputError, match="is damaged"):
        tvm_vx.selftest(file, device="sim")


def test_an_input_that_the_delegate_would_decline_is_refused(net, tmp_path):
    with pytest.raises(tvm_vx.InputError, match="at most 6 axes of 65,535"):
        tvm_vx.compile(saved(net, net.Neg(net.input(1, 70_000))), "imx8mp", tmp_path / "m", output_format="tflite")
