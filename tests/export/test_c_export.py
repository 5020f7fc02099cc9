import re
import shlex
import zlib

import numpy as np
import onnxruntime
import pytest

import tvm_vx
from scripts.common import c_projects
from scripts.common.onnx_graphs import Net
from tests.support import mixed_net, saved, stateful_net
from tvm_vx.codegen import Refusal
from tvm_vx.codegen.host import c_functions
from tvm_vx.formats import sqnr_db
from tvm_vx.verification.sources.runtimes import source_runtime

pytestmark = pytest.mark.sim


def exported(folder, path, flags=c_projects.STRICT, **options):
    package = tvm_vx.compile(path, "imx8mp", folder, output_format="c", **options)
    return package, c_projects.build(folder, flags=flags, optimized=False)


def self_test(main, package, **variables):
    result = c_projects.simulated(main, package, "--self-test", **variables)
    return result.returncode, result.stdout + result.stderr


def recurrent_step(net):
    """Its state goes straight into a convolution and comes straight out of one."""
    state = net.Relu(net.MatMul(net.Concat(net.input(1, 8), net.input(1, 8, name="h"), axis=1), net.weights(16, 8)))
    return [net.MatMul(state, net.weights(8, 3)), state], {state: "h"}


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    outputs, state = recurrent_step(net := Net())
    samples, folder = {"x": net.samples(12)["x"]}, tmp_path_factory.mktemp("the project")
    options = {"calibration": samples, "state": state, "flags": c_projects.SANITIZED}
    return *exported(folder, saved(net, outputs), **options), samples


def test_state_is_carried_in_the_graphs_own_buffers_and_equals_the_simulators(step):
    package, main, samples = step
    assert package.manifest.program.functions == []
    got = c_projects.outputs_of(main, package, samples)
    for name, expected in tvm_vx.run(package, samples, device="sim").items():
        np.testing.assert_array_equal(got[name], expected)


def test_state_that_is_given_replaces_the_carried(step):
    package, main, samples = step
    given = {"x": samples["x"][:3], "h": np.abs(samples["x"][3:6])}
    got = c_projects.outputs_of(main, package, given)
    for name, expected in tvm_vx.run(package, given, device="sim").items():
        np.testing.assert_array_equal(got[name], expected)


def test_the_self_test_reports_the_chip_the_driver_the_result_and_both_times(step):
    code, report = self_test(step[1], step[0])
    lines = (
        r"OpenVX \d+\.\d+.*\nchip id: +0x9F\nresult: +PASS: identical.*\nmeasured: +[\d.]+ ms.*\nestimate: +[\d.]+ ms"
    )
    assert (code, bool(re.search(lines, report))) == (0, True), report


@pytest.mark.parametrize(
    ("chip", "sentence"),
    [("VIPNANOQI_PID0X88", "wrong chip: its id is 0x88"), ("", "device node /dev/galcore is missing")],
)
def test_a_wrong_chip_and_a_missing_device_node_are_named(step, chip, sentence):
    code, report = self_test(step[1], step[0], VSIMULATOR_CONFIG=chip)
    assert (code, sentence in report) == (3, True), report


def test_a_damaged_graph_a_wrong_result_and_a_rejected_version_are_told_apart(net, tmp_path):
    x, weights, samples = net.input(1, 16), net.weights(16, 16), net.samples(8)
    options = {"calibration": samples, "precision": "uint8", "calibration_method": "minmax"}
    package, main = exported(tmp_path, saved(net, net.MatMul(x, weights)), **options)
    graph, program = tmp_path / "vx_region_0.nb", tmp_path / "vx_program.c"
    whole, source = graph.read_bytes(), program.read_text()

    def report(content, with_its_checksum=True):
        graph.write_bytes(content)
        crc = zlib.crc32(content if with_its_checksum else whole)
        program.write_text(source.replace(f"0x{zlib.crc32(whole):X}u", f"0x{crc:X}u"))
        return self_test(c_projects.build(tmp_path, optimized=False), package)

    # With its columns reversed, the layer has the same formats.
    reversed_path = saved(net, net.MatMul(x, weights[:, ::-1].copy()))
    other = tvm_vx.compile(reversed_path, "imx8mp", precompile=True, **options).files["precompiled/vx_region_0.nb"]
    assert self_test(main, package)[0] == 0
    for (code, text), wanted, sentence in (
        (report(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], False), 3, "is damaged"),
        (report(other), 1, "is off by"),
        (report(whole[:4] + (0x10030).to_bytes(4, "little") + whole[8:]), 3, "earlier --nbg-version"),
    ):
        assert (code, sentence in text) == (wanted, True), text


def _state_on_the_host(net):
    (y, *states), _ = stateful_net(net)
    return [y, states[0], carried := net.Atan(states[1])], {states[0]: "h", carried: "c"}


def _detector(net):
    head = net.Conv(net.input(1, 3, 4, 4), net.weights(6, 3, 1, 1))
    rows = net.Transpose(net.Reshape(head, [1, 6, 16]), perm=[0, 2, 1])
    boxes, scores = net.Slice(rows, [0], [4], [2]), net.Transpose(net.Slice(rows, [4], [6], [2]), perm=[0, 2, 1])
    return net.NonMaxSuppression(boxes, scores, [5], np.float32([0.3]), np.float32([0.1])), {}


@pytest.mark.parametrize("make", [lambda net: (mixed_net(net), {}), _state_on_the_host, _detector])
def test_the_cpu_part_comes_along_as_plain_c(make, net, tmp_path):
    outputs, state = make(net)
    samples = {"x": net.samples(5)["x"]}
    options = {"calibration": samples, "state": state, "flags": c_projects.SANITIZED}
    package, main = exported(tmp_path, saved(net, outputs), **options)
    assert package.manifest.fallbacks
    code, report = self_test(main, package)
    assert code == 0, report
    got, expected = c_projects.outputs_of(main, package, samples), tvm_vx.run(package, samples, device="sim")
    for port in package.outputs:
        for at, wanted in enumerate(expected[port.name]):
            rows = got[port.name][at]
            np.testing.assert_allclose(
                rows[: got[port.length[1]][at].item()] if port.length else rows, wanted, atol=1e-5
            )


def test_kernels_in_c_agree_with_onnxruntime(net, tmp_path, monkeypatch):
    """With no operator left for the NPU, every kind of kernel is printed."""
    monkeypatch.setattr("tvm_vx.codegen.partition.placement.refusal", lambda *_: Refusal("it is being tested"))
    image = net.Conv(net.input(1, 4, 9, 7), net.weights(6, 2, 3, 3), net.weights(6), group=2, pads=[1, 0, 1, 2])
    pooled = net.MaxPool(net.Erf(image), kernel_shape=[2, 2], strides=[2, 2])
    rows = net.Reshape(net.Resize(pooled, None, np.float32([1, 1, 2, 2]), mode="linear"), [6, -1])
    places = net.ArgMax(rows, axis=1)
    outputs = [
        net.Softmax(net.MatMul(rows, net.Transpose(rows))),
        net.GatherElements(net.Asinh(rows), net.Mod(net.Neg(places), np.int64(5)), axis=1),
        net.Cast(net.ReduceMean(net.Tanh(net.Pad(rows, [0, 1, 0, 2])), [1]), to=10),
        net.Where(net.Less(rows, np.float32(0)), net.Round(net.Mul(rows, np.float32(9))), net.Sqrt(net.Abs(rows))),
    ]
    path, samples = saved(net, outputs), net.samples(1)
    package, main = exported(tmp_path, path, precision="fp32", flags=c_projects.SANITIZED)
    assert not package.manifest.regions
    expected = onnxruntime.InferenceSession(path).run(None, {"x": samples["x"][0]})
    assert (
        min(map(sqnr_db, expected, (each[0] for each in c_projects.outputs_of(main, package, samples).values()))) > 60
    )


def test_what_has_no_c_is_refused_with_a_cut_that_works(net, vxc, monkeypatch):
    monkeypatch.setattr(c_functions, "SORTS", ())  # Every operator of ONNX's that is known to fall back has C.
    scores = net.MatMul(net.input(1, 8), net.weights(8, 6), name="layer")
    path = saved(net, net.TopK(net.Cast(scores, to=11), [2], outputs=2, name="best"))
    np.savez("samples.npz", **net.samples(4))
    command = ["compile", path, "--target", "imx8mp", "--calibration", "samples.npz", "-f", "c"]
    code, _, said = vxc(*command)
    assert (code, "'best' (TopK)" in said) == (2, True), said
    assert vxc(*command, *shlex.split(re.search("add: (.*)", said)[1]))[0] == 0


@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-gcc", "arm-linux-gnueabihf-gcc", "musl-gcc"])
def test_the_library_compiles_for_boards(step, compiler, needs, tmp_path):
    needs(compiler)
    project = step[1].parents[1]
    options = [f"-DCMAKE_C_COMPILER={compiler}", "-DCMAKE_TOOLCHAIN_FILE=toolchains/aarch64-linux-gnu.cmake"]
    # The simulator's library is for another CPU, so only the demo's link is left out.
    assert c_projects.build(project, *options, name=compiler, target="vx_model").with_name("libvx_model.a").exists()


def test_sorts_scatters_and_scales_by_channel_have_c_that_agrees_with_onnxruntime(net, tmp_path):
    x, whole = net.input(2, 3, 7), net.input(2, 3, 7, name="whole", dtype="int32")
    layer, by_channel = net.MatMul(x, net.weights(7, 7)), (np.float32([0.1, 0.02, 0.3]), np.uint8([128, 100, 3]))
    outputs = [
        layer,
        *net.TopK(net.Cast(x, to=11), [2], axis=1, largest=0, outputs=2),
        net.DequantizeLinear(net.QuantizeLinear(x, *by_channel), *by_channel),
        net.BitwiseNot(whole),
        net.ScatterElements(x, net.Mod(net.Cast(whole, to=7), np.int64(7)), net.Neg(x), axis=2, reduction="add"),
    ]
    path, samples = saved(net, outputs), net.samples(2)
    package, main = exported(tmp_path, path, precision="fp32", flags=c_projects.SANITIZED)
    expected = source_runtime(path).run({name: each[0] for name, each in samples.items()})
    for name, got in c_projects.outputs_of(main, package, samples).items():
        np.testing.assert_allclose(got[0], expected[name], atol=1e-4)
