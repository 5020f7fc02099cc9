"""TFLite files of builtin operators: in plain LiteRT, on the simulator, and through the commands."""

import json
import os
import zipfile

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import tvm_vx
from scripts.common.tflite_graphs import Flat
from scripts.common.trial import worst_db
from scripts.fuzz.delegates import FileTrial
from tests.support import DIGITS_CALIBRATION, DIGITS_MODEL, DIGITS_TEST, ROOT, saved, saved_flat, stateful_net
from tvm_vx.codegen.tflite.builtins import kind
from tvm_vx.codegen.tflite.flatbuffer import graph_in
from tvm_vx.codegen.tflite.guards import vx
from tvm_vx.runtime.driver import sdk
from tvm_vx.verification.layers import quantized_layers


@pytest.fixture
def no_sdk(monkeypatch):
    """A file needs none, and is written sooner without."""
    monkeypatch.setattr(sdk, "find", lambda: None)


def exported(model, file, **options):
    return tvm_vx.compile(model, "imx8mp", file, output_format="tflite", **options)


def operators(file):
    return [node for node in graph_in(file.read_bytes()).nodes if kind(node)]


def image_net(net):
    first = net.Relu(net.Conv(net.input(1, 3, 12, 12, name="photo"), net.weights(8, 3, 3, 3), pads=[1] * 4))
    return net.Conv(net.Add(first, net.Conv(first, net.weights(8, 8, 1, 1))), net.weights(4, 8, 3, 3), strides=[2, 2])


def per_channel_model():
    """Two layers whose channels differ a thousandfold in scale."""
    flat, window = Flat(), {"strideH": 1, "strideW": 1, "padding": 1}
    gains = np.geomspace(1e-3, 1, 16)[flat.random.permutation(16)]
    x = flat.input((1, 6, 6, 8), "int8", 0.02)
    for scales, shape, step, result in (
        (gains / 127, (16, 1, 1, 8), 0.02, 0.05),
        (np.geomspace(2e-3, 6e-3, 8), (8, 3, 3, 16), 0.05, 0.05),
    ):
        bias = flat.tensor(shape[:1], "int32", scales * step, data=np.zeros(shape[0]))
        side = flat.graph.tensors[x].shape[1] - shape[1] + 1
        made = flat.tensor((1, side, side, shape[0]), "int8", result)
        x = flat.op("CONV_2D", [x, flat.codes(shape, scales), bias], made, "Conv2D", **window)
    return saved_flat(flat, x), flat.samples(24)


def test_plain_litert_gives_the_sources_result_under_the_sources_names(net, no_sdk, tmp_path):
    path, samples = saved(net, image_net(net)), net.samples(33)
    exported(path, file := tmp_path / "model.tflite", calibration=samples, precision="uint8")
    source, photo = onnxruntime.InferenceSession(path), samples["photo"][0]
    got = Interpreter(str(file)).get_signature_runner()(photo=photo)
    assert list(got) == [source.get_outputs()[0].name]
    assert worst_db(source.run(None, {"photo": photo}), list(got.values())) > 28
    assert not any(code.customCode for code in schema.ModelT.InitFromPackedBuf(file.read_bytes()).operatorCodes)
    assert {node.dtype for node in operators(file) if kind(node) == "CONV_2D"} == {"uint8"}
    assert [kind(node) for node in operators(file)].count("TRANSPOSE") == 2


def test_a_tflite_sources_types_scales_and_signature_are_kept(no_sdk, tmp_path):
    path, samples = per_channel_model()
    exported(path, file := tmp_path / "model.tflite", calibration=samples)
    for side in ("get_input_details", "get_output_details"):
        theirs, ours = (getattr(Interpreter(str(each)), side)()[0] for each in (path, file))
        assert [str(ours[key]) for key in ("name", "dtype", "shape", "quantization")] == [
            str(theirs[key]) for key in ("name", "dtype", "shape", "quantization")
        ]


def test_per_channel_layers_get_one_scale_each_and_keep_their_results(no_sdk, tmp_path):
    path, samples = per_channel_model()
    package = exported(
        path, file := tmp_path / "model.tflite", calibration=samples, save_quantization=tmp_path / "plan"
    )
    assert all(node.args[1].format.axis is None for node in operators(file) if kind(node) == "CONV_2D")
    assert any("Numbers changed" in note for note in package.manifest.notes)
    assert tvm_vx.verify(path, file, samples, min_sqnr=23).passed
    exported(path, again := tmp_path / "again.tflite", quantization=tmp_path / "plan")
    np.testing.assert_equal(tvm_vx.run(again, samples), tvm_vx.run(file, samples))


@pytest.mark.parametrize("keeps", [{}, {"keep_numbers": True}])
def test_without_samples_or_permission_no_weight_changes(no_sdk, tmp_path, keeps):
    path, samples = per_channel_model()
    exported(path, file := tmp_path / "model.tflite", **(keeps and {"calibration": samples, **keeps}))
    assert all(node.args[1].format.axis == 0 for node in operators(file) if kind(node) == "CONV_2D")
    assert tvm_vx.verify(path, file, samples, min_sqnr=40).passed


def test_labels_and_normalisation_are_in_the_files_metadata(net, no_sdk, tmp_path):
    pooled = net.Flatten(net.GlobalAveragePool(net.Conv(net.input(1, 3, 32, 32), net.weights(3, 3, 3, 3))))
    names = ["cat", "naïve dog", "=fox"]
    exported(
        saved(net, net.Softmax(pooled)),
        file := tmp_path / "m.tflite",
        task="classify",
        names=names,
        mean=[1, 2, 3],
        std=64,
    )
    assert zipfile.ZipFile(file).read("labels.txt").decode().splitlines() == names
    metadata = tvm_vx.load(file).metadata
    assert (list(metadata.names), metadata.preprocessing["mean"], metadata.preprocessing["std"]) == (
        names,
        [1, 2, 3],
        [64, 64, 64],
    )


@pytest.mark.sim
def test_a_recurrent_model_goes_through_every_command(vxc):
    flags = "--target", "imx8mp", "--calibration", DIGITS_CALIBRATION, "-f", "tflite", "-o", "m.tflite"
    code, said, _ = vxc("compile", DIGITS_MODEL, *flags)
    assert (code, "1 partition(s) for the VX delegate, 0 fallback(s)" in said) == (0, True), said
    np.savez("few.npz", image=np.load(DIGITS_TEST)["image"][:4])
    assert vxc("verify", DIGITS_MODEL, "m.tflite", "-i", DIGITS_TEST)[0] == 0
    assert vxc("verify", DIGITS_MODEL, "m.tflite", "-i", "few.npz", "--device", "sim")[0] == 0
    assert [vxc("selftest", "m.tflite", "--device", device)[0] for device in ("cpu", "sim")] == [0, 0]
    report = json.loads(vxc("inspect", "m.tflite", "--json")[1])
    assert (report["delegate"]["name"], report["products_on_shader"]) == ("vx", 0)
    assert "needs a package" in vxc("verify", DIGITS_MODEL, "m.tflite", "-i", "few.npz", "--per-layer")[2]


@pytest.mark.sim
def test_wider_layers_get_an_nbg_with_the_files_ports_and_a_later_export_removes_it(net, vxc, tmp_path):
    outputs, state = stateful_net(net)
    path, samples = saved(net, outputs), {"x": net.samples(40)["x"]}
    np.savez("samples.npz", **samples)
    flags = [path, "--target", "imx8mp", "--calibration", "samples.npz", "-f", "tflite", "-o", "m.tflite"]
    flags += [f"--state={made}={given}" for made, given in state.items()]
    code, said, _ = vxc("compile", *flags, "--precision", "int16", "--precompile")
    assert (code, "allowed_cache_mode:true;cache_file_path:m.tflite.nb" in said) == (0, True), said
    for device in ("cpu", "sim"):
        assert tvm_vx.verify(path, "m.tflite", {"x": samples["x"][:5]}, device=device, min_sqnr=40).passed
    os.rename("m.tflite.nb", "kept")
    assert "needs its NBG" in vxc("selftest", "m.tflite", "--device", "sim")[2]
    os.rename("kept", "m.tflite.nb")
    assert vxc("compile", *flags, "--precision", "uint8")[0] == 0
    assert not (tmp_path / "m.tflite.nb").exists()


@pytest.mark.sim
def test_an_nbg_takes_and_gives_the_sources_int8(tmp_path):
    path, samples = per_channel_model()
    exported(path, file := tmp_path / "model.tflite", precompile=True)
    assert tvm_vx.verify(
        path, file, {name: each[:3] for name, each in samples.items()}, device="sim", min_sqnr=30
    ).passed


def test_what_the_delegate_leaves_to_the_cpu_is_said_and_priced(net, no_sdk, tmp_path):
    x = net.Conv(net.input(1, 3, 6, 5), net.weights(4, 3, 3, 3))
    path = saved(net, net.Conv(net.Round(x, name="odd"), net.weights(2, 4, 1, 1)))
    exported(path, file := tmp_path / "model.tflite")
    report = tvm_vx.inspect(file)
    assert ([each["node"] for each in report.fallbacks], report.npu_regions) == (["odd"], 2)
    assert "has no ROUND" in report.fallbacks[0]["reason"]
    assert next(layer["ms"] for layer in report.layers if layer["name"] == "odd") > 0


def test_a_node_that_no_builtin_can_do_is_refused_and_nothing_is_written(net, no_sdk, tmp_path):
    with pytest.raises(tvm_vx.UnsupportedError, match=r"(?s)'odd'.*Use --output-format c"):
        exported(saved(net, net.Asinh(net.input(2, 3), name="odd")), tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())


def _split_into_layers(net):
    parts = net.Split(net.input(4, 16), outputs=4, num_outputs=4)
    return [net.MatMul(part, net.weights(16, 16)) for part in parts]


def _joined_and_clamped(net):
    x = net.input(1, 4, 5, 5)
    return net.Max(net.Concat(*(net.Mul(net.Tanh(x), net.input(1, 4, 5, 5)) for _ in range(2)), axis=1), 0.25)


def _padded_pool(net):
    return net.AveragePool(net.input(1, 2, 3, 7), kernel_shape=[1, 3], pads=[0, 1, 0, 2], count_include_pad=1)


@pytest.mark.sim
@pytest.mark.parametrize("build", [_split_into_layers, _joined_and_clamped, _padded_pool])
def test_the_driver_is_right_without_our_flags(net, build):
    path, samples = saved(net, build(net)), net.samples(32)
    judged = {name: each[:1] for name, each in samples.items()}
    assert FileTrial(path, judged, None if build is _padded_pool else samples).complaint(True, least_db=25) is None


def _reshape_read_twice(net):
    rows = net.Reshape(net.input(2, 2, 7), np.array([2, 14]))
    return net.Mul(rows, rows)


def _one_channel_read_by_two_layers(net):
    image = net.Reshape(net.input(1, 48), np.array([1, 1, 6, 8]))
    return net.Add(*(net.Conv(image, net.random.normal(size=(4, 1, 3, 3)).astype("float32")) for _ in range(2)))


@pytest.mark.parametrize("build", [_reshape_read_twice, _one_channel_read_by_two_layers])
def test_no_reading_of_a_reshape_is_one_that_the_driver_would_lose(net, build):
    """By the calls, since only a TIM-VX that makes nodes of reshapes shows the fault, and the SDK's makes none."""
    trial = FileTrial(saved(net, build(net)), net.samples(2))
    (graph,) = trial.file.delegated.npu_graphs.values()
    reshaped = {call.outputs[0] for call in graph.operations if call.call == "Reshape"}
    aliases = {call.outputs[0] for call in graph.operations if call.call == "Transpose" and call.inputs[0] in reshaped}
    operands = [x for call in graph.operations for x in call.inputs]
    assert reshaped
    assert all(call.inputs.count(x) <= 1 for call in graph.operations for x in reshaped)
    assert all(operands.count(x) == 1 for x in aliases)
    assert trial.complaint(False, least_db=55) is None


@pytest.mark.sim
def test_a_fault_with_no_rule_is_found_at_export_and_avoided(net, monkeypatch, tmp_path):
    guarded = vx.guarded
    monkeypatch.setattr(
        vx, "guarded", lambda graph, chip, how: guarded(graph, chip, how) if how is vx.Caution.COPIES else graph
    )
    path, samples = saved(net, _padded_pool(net)), net.samples(2)
    package = exported(path, file := tmp_path / "model.tflite")
    assert any("reads copies" in note for note in package.manifest.notes)
    assert tvm_vx.verify(path, file, samples, device="sim", min_sqnr=60).passed


@pytest.mark.sim
def test_a_released_file_still_tests_itself():
    file = ROOT / "tests/fixtures/strided-released.tflite"
    assert tvm_vx.selftest(file, device="sim").passed
    with pytest.raises(tvm_vx.InputError, match="only `vxc selftest` takes that"):
        tvm_vx.inspect(file)


def test_teflon_gets_pools_and_slices_as_convolutions_in_one_partition(net, tmp_path):
    x = net.Clip(net.Conv(net.input(1, 3, 16, 16), net.weights(8, 3, 3, 3), pads=[1] * 4), 0.0, 6.0)
    x = net.Conv(net.Slice(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), [2], [7], [1]), net.weights(6, 5, 1, 3))
    path = saved(net, net.Conv(net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), net.weights(4, 6, 1, 1)))
    samples = net.samples(33)
    package = exported(path, file := tmp_path / "m.tflite", calibration=samples, delegate="teflon", min_sqnr=22)
    assert len(package.manifest.regions) == 1
    assert not {"AVERAGE_POOL_2D", "MAX_POOL_2D", "STRIDED_SLICE"} & {*map(kind, operators(file))}
    layers = [node for node in operators(file) if kind(node).endswith("CONV_2D")]
    assert all(node.dtype == "uint8" and node.args[1].shape[1] == node.args[1].shape[2] for node in layers)
    assert tvm_vx.verify(path, file, samples).passed
    assert tvm_vx.selftest(file, device="cpu").passed


def test_teflon_is_refused_what_it_would_get_wrong(net, tmp_path):
    path, file = saved(net, image_net(net)), tmp_path / "m.tflite"
    with pytest.raises(tvm_vx.InputError, match=r"only in uint8.*Give --calibration"):
        exported(path, file, delegate="teflon")
    with pytest.raises(tvm_vx.InputError, match=r"only in uint8.*Leave out --precision"):
        exported(path, file, delegate="teflon", calibration=net.samples(8), precision="int16")
    assert not file.exists()


def test_a_layers_values_are_matched_by_place_and_a_part_by_its_channels(net):
    theirs = net.random.normal(size=(1, 5, 6, 8)) + np.arange(8)
    ours = theirs.transpose(0, 3, 1, 2)

    def error(values):
        result = quantized_layers._Result(theirs, is_judged=True)
        return quantized_layers._nearest(quantized_layers._candidates(result, values, None, True), values)[0]

    assert error(ours) == error(ours[:, 3:7]) == 0
    assert error(ours[:, :, ::-1]) > 1
