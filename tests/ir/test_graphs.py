import numpy as np
import pytest

import tvm_vx
from scripts.common.trial import shared_driver, worst_db
from tests.support import calibrated, calls, mixed_net, on_cpu, on_npu, saved
from tvm_vx.codegen.npu import driver_compiler
from tvm_vx.codegen.npu.graph_builder import Lowering, tensor_in
from tvm_vx.codegen.npu.ops.movement import transposed
from tvm_vx.codegen.npu.worker import open_graph
from tvm_vx.formats import Format
from tvm_vx.target import find_chip


@pytest.mark.sim
@pytest.mark.parametrize("include", [0, 1])
def test_average_pool_borders(net, include):
    y = net.AveragePool(
        net.Add(net.input(1, 2, 5, 4), 3.0), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=include
    )
    on_cpu(net, y)
    on_npu(net, y, floor=30)


@pytest.mark.sim
@pytest.mark.parametrize("target", ["imx8mp", "a733"])
@pytest.mark.parametrize("precision", ["uint8", "int16", "fp16"])
def test_padding_never_wins_a_max_pool(net, precision, target):
    negative = net.Sub(-1.0, net.Abs(net.input(1, 2, 6, 5)))
    y = net.MaxPool(negative, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 0], ceil_mode=1)
    on_cpu(net, y)
    assert on_npu(net, y, precision=precision, target=target).simulated()[0].max() < -0.9


@pytest.mark.sim
def test_an_output_that_also_feeds_a_layer(net):
    first = net.Conv(net.input(1, 3, 5, 4), net.weights(4, 3, 2, 2))
    on_npu(net, [first, net.Conv(net.Relu(first), net.weights(2, 4, 1, 2)), net.Reshape(first, [-1])])


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.sim)])
@pytest.mark.parametrize("order", [1, -1])
def test_outputs_keep_their_order_and_names(net, tmp_path, device, order):
    x = net.input(1, 6)
    outputs = [net.MatMul(x, net.weights(6, size), name=f"of{size}") for size in (2, 8)][::order]
    path, samples = saved(net, outputs), net.samples(3)
    tvm_vx.compile(path, "imx8mp", tmp_path / "model.tar", calibration=samples)
    assert list(tvm_vx.run(tmp_path / "model.tar", device=device)) == outputs
    assert tvm_vx.verify(path, tmp_path / "model.tar", samples, device=device, min_sqnr=25).passed


def test_a_reshape_with_a_run_time_shape_is_refused(net):
    y = net.Reshape(net.input(2, 6), net.input(2, dtype="int64"), name="bend")
    with pytest.raises(tvm_vx.UnsupportedError, match=r"Reshape \('bend'\): its shape is known only at run time"):
        tvm_vx.load(saved(net, y))


def test_a_symbolic_batch_shows_the_flag_to_type(net):
    path = saved(net, net.Relu(net.input("batch", 3, name="in:0/a")))
    with pytest.raises(tvm_vx.InputError, match=r'--input-shapes "in:0/a:\[1,3\]"'):
        tvm_vx.load(path)
    assert tvm_vx.load(path, input_shapes={"in:0/a": [4, 3]}).outputs[0].shape == (4, 3)


@pytest.mark.sim
def test_a_node_the_npu_lacks_runs_on_the_cpu_with_a_reason(net):
    path, samples = saved(net, mixed_net(net)), net.samples(3)
    package = tvm_vx.compile(path, "imx8mp", calibration=samples)
    report = tvm_vx.inspect(package)
    assert report.npu_regions == 2
    assert [(each["node"], each["op"], each["reason"]) for each in report.fallbacks] == [
        ("odd", "Atan", "the NPU has no operator for relax.atan")
    ]
    assert tvm_vx.verify(path, package, samples, device="sim", min_sqnr=25).passed


def test_an_island_that_saves_nothing_stays_on_the_cpu(net):
    trial = calibrated(net, net.Atan(net.Tanh(net.Atan(net.input(2, 5)), name="small")))
    assert trial.lowered.npu_graphs == {}
    assert "cost more than it saves" in {each.node: each.reason for each in trial.fallbacks}["small"]
    assert worst_db(trial.expected(), trial.twin()) >= 25


@pytest.mark.sim
@pytest.mark.parametrize("op", ["Relu", "Flatten"])
def test_a_wholly_supported_model_is_offloaded_however_small(net, op):
    on_npu(net, net.node(op, net.input(1, 2, 2)))


STREAM_PROCESSOR_FAULTS = {
    "strided slice": lambda net, x: net.Slice(x, [0, 1], [4, 5], [2, 3], [2, 2]),
    "slice as the only reader": lambda net, x: net.Mul(
        net.Add(net.Slice(net.Sigmoid(x), [0], [1], [1]), 1.0), net.Tanh(net.input(1, 1, 4, 5))
    ),
    "output that is read": lambda net, x: [y := net.Conv(x, net.weights(3, 2, 4, 5)), net.HardSwish(y)],
    "maximum on one axis": lambda net, x: net.Max(net.Reshape(x, [-1]), net.input(40)),
    "reductions": lambda net, x: [net.node(op, x, [3]) for op in ("ReduceSum", "ReduceMax")],
    "pool of one": lambda net, x: net.Conv(net.AveragePool(x, kernel_shape=[1, 1]), net.weights(3, 2, 1, 2)),
    "pool on a column": lambda net, x: net.MaxPool(
        net.Reshape(x, [1, 4, 10, 1]), kernel_shape=[3, 1], pads=[1, 0, 0, 0]
    ),
    "pool on a row": lambda net, x: net.MaxPool(net.Reshape(x, [1, 4, 10]), kernel_shape=[3], strides=[2]),
    "gain of zero": lambda net, x: net.Shrink(x),
}


@pytest.mark.sim
@pytest.mark.parametrize("name", STREAM_PROCESSOR_FAULTS)
def test_driver_faults_of_a_stream_processor_are_avoided(net, name):
    on_npu(net, STREAM_PROCESSOR_FAULTS[name](net, net.input(1, 2, 4, 5)), target="a733")


@pytest.mark.sim
def test_abs_keeps_its_corner_on_a_stream_processor(net):
    on_npu(net, net.Abs(net.Clip(net.input(1, 15), -0.3, 2.0)), floor=60, target="a733", precision="fp16")


@pytest.mark.sim
@pytest.mark.parametrize("target", ["imx8mp", "a733"])
@pytest.mark.parametrize("rows", [3, 600])
@pytest.mark.parametrize("columns", [1, 2])
def test_a_concat_with_a_narrow_part_is_whole_before_it_is_read(net, target, rows, columns):
    x, narrow = net.input(rows, 4), net.Neg(net.input(rows, columns))
    padded, joined = net.Pad(x, [0, columns, 0, columns], 0.5), net.Concat(net.Abs(x), narrow, axis=1)
    on_npu(net, [net.Sin(padded), net.Sin(joined)], target=target)


@pytest.mark.sim
@pytest.mark.parametrize("precision", ["uint8", "fp16"])
def test_small_tensors_are_rearranged_by_gathers(net, precision):
    x = net.Transpose(net.Tanh(net.input(2, 3, 5)), perm=[2, 0, 1])
    y = net.Pad(net.Concat(x, net.Slice(x, [0], [3], [2], [2]), axis=2), [1, 2], 0.0, [1])
    made = calls(on_npu(net, y, precision=precision))
    assert (made["Transpose"], made["StridedSlice"], made["Gather"] > 0) == (0, 0, True)


@pytest.mark.sim
def test_the_driver_does_not_merge_transposes():
    """When it does, it can drop one in a large graph. Built call by call, since the passes would merge these."""
    lowering = Lowering(chip := find_chip("imx8mp"))
    lowering.graph.inputs.append(x := tensor_in(Format.of("uint8", 0.1), (4, 30, 32)))
    turned = transposed(lowering, transposed(lowering, lowering.copy(x), (1, 0, 2)), (0, 2, 1))
    lowering.graph.outputs.append(lowering.copy(turned))
    driver = shared_driver(chip.simulator_id)
    driver.compile(open_graph(driver, lowering.graph, "region"))
    blocks = driver_compiler.parse(driver.last_log, lowering.graph, chip.simulator_id)
    assert [block.engine for block in blocks].count("TP") == 2


@pytest.mark.sim
def test_a_slice_that_is_an_output_and_feeds_a_convolution(net):
    cut = net.Slice(net.Tanh(net.input(2, 1, 10, 6)), [0], [9], [2])
    on_npu(net, [cut, net.Conv(cut, net.weights(3, 1, 2, 2))])


@pytest.mark.sim
def test_a_square_keeps_its_small_values(net):
    trial = calibrated(net, net.Sqrt(net.Pow(net.input(1, 64), 2.0)), precision="fp16")
    smallest = np.sqrt(np.finfo(np.float16).smallest_normal)  # The shader flushes what is below it.
    np.testing.assert_allclose(trial.simulated(), trial.expected(), rtol=0.002, atol=smallest)


def test_branches_that_never_meet_share_a_region(net):
    trial = calibrated(net, [net.Tanh(net.input(1, 4)), net.Sigmoid(net.input(1, 4))])
    assert len(trial.lowered.npu_graphs) == 1


NEUTRAL = {
    "add": lambda net, x: net.Add(x, net.Mul(net.Sigmoid(x), net.weights(4))),
    "concat": lambda net, x: net.Concat(net.Tanh(x), x, axis=-2),
    "split": lambda net, x: net.Concat(*net.Split(x, [1, 3], axis=-1, outputs=2)[::-1], axis=-1),
    "slice": lambda net, x: net.Slice(x, [1], [4], [1]),
    "pad": lambda net, x: net.Pad(x, [1, 2], 0.5, [-2]),
    "reduce": lambda net, x: net.Mul(x, net.ReduceMean(x, [-2])),
    "softmax": lambda net, x: net.Softmax(x, axis=-1),
    "quantize": lambda net, x: net.DequantizeLinear(
        net.QuantizeLinear(x, np.float32(2**-12), np.int16(0)), np.float32(2**-12), np.int16(0)
    ),
}


@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("name", NEUTRAL)
def test_no_transpose_is_left_between_two_convolutions(net, name, rank):
    last, first = [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]
    x = net.Conv(net.input(*(1, 3, 7, 6)[:rank]), net.weights(*(4, 3, 2, 2)[:rank]))
    x = net.Transpose(NEUTRAL[name](net, net.Transpose(x, perm=last)), perm=first)
    y = net.Conv(x, net.weights(*(2, 4, 2, 2)[:rank]))
    on_cpu(net, y)
    trial = calibrated(net, y)
    assert (trial.fallbacks, calls(trial)["Transpose"]) == ([], 0)


def test_ports_keep_their_types(net):
    x = net.Cast(net.input(2, 3, dtype="float64"), to=1)
    outputs = [net.Cast(net.Relu(x), to=10), net.ArgMax(x, axis=1), net.Greater(x, 0.0)]
    path, samples = saved(net, outputs), net.samples(2)
    model = tvm_vx.load(path)
    assert [port.dtype for port in (*model.inputs, *model.outputs)] == ["float64", "float32", "int64", "bool"]
    package = tvm_vx.compile(model, "imx8mp", precision="fp32")
    assert (package.manifest.fallbacks, tvm_vx.verify(path, package, samples, min_sqnr=60).passed) == ([], True)
    assert [each.dtype.name for each in tvm_vx.run(package).values()] == [port.dtype for port in model.outputs]
    assert np.dtype(package.inputs[0].stored_dtype) == np.float32


@pytest.mark.sim
@pytest.mark.parametrize("op", ["Add", "Mul", "Max"])
def test_a_concat_meets_a_tensor_that_another_sum_reads(net, op):
    x = net.input(1, 4, 6, 6)
    first, second, shared, other = (net.Conv(x, net.weights(count, 4, 1, 1)) for count in (5, 3, 8, 8))
    joined = net.Concat(net.Tanh(first), net.Sigmoid(second), axis=1)
    trial = calibrated(net, [getattr(net, op)(joined, shared), net.Add(other, shared)], precision="uint8")
    assert worst_db(trial.expected(), trial.simulated()) > 25
