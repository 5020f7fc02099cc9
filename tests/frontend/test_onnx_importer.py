import numpy as np
import onnx
import pytest
from onnx import helper

import tvm_vx
from scripts.common.onnx_graphs import Net
from scripts.common.trial import Trial
from scripts.fuzz import onnx_node_tests, onnx_rarer_cases
from tests.support import on_cpu, saved

# Those on which stock TVM gives a wrong answer with no error.
ONCE_WRONG = (
    "convtranspose_output_shape",
    "averagepool_2d_dilations",
    "downsample",
    "antialias",
    "wrap_pad",
    "training_mode",
)


def test_node_tests_that_stock_tvm_gets_wrong():
    cases = onnx_node_tests.cases(["AveragePool", "BatchNormalization", "ConvTranspose", "Pad", "Resize"])
    verdicts = {
        case.name: onnx_node_tests.outcome(case)[0] for case in cases if any(part in case.name for part in ONCE_WRONG)
    }
    assert len(verdicts) > 20
    assert {name for name, verdict in verdicts.items() if verdict != "passed"} == {
        f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")
    }
    assert set(verdicts.values()) == {"passed", "refused"}


def test_a_constant_keeps_its_declared_type_and_its_infinities(net, tmp_path):
    model = net.model([net.EyeLike(net.input(2, 2), dtype=11), net.Cast(net.Cast(np.float32([-np.inf]), to=10), to=1)])
    model.graph.output[0].type.tensor_type.elem_type = 11
    onnx.save(model, tmp_path / "model.onnx")
    eye, lowest = tvm_vx.run(tvm_vx.compile(tmp_path / "model.onnx", "llvm")).values()
    assert (eye.dtype, lowest.tolist()) == (np.float64, [-np.inf])


def test_nearest_resize_by_one_and_a_half(net):
    on_cpu(net, net.Resize(net.input(1, 2, 4, 6), None, np.float32([1, 1, 1.5, 1.5])))


def test_shape_arithmetic_folds(net):
    x = net.input("n", 3, 4)
    rows = net.Mul(net.Gather(net.Shape(x), [0]), net.Unsqueeze(net.Constant(value_int=3), [0]))
    trial = on_cpu(
        net,
        net.Reshape(x, net.Concat(rows, [-1], axis=0)),
        {"x": net.weights(1, 2, 3, 4)},
        input_shapes={"x": [2, 3, 4]},
    )
    assert [node.op for node in trial.planned.graph.nodes] == ["input", "reshape"]


@pytest.mark.parametrize(("rate", "formula"), [(16000, np.tanh), (8000, np.negative)])
def test_if_is_resolved_by_a_frozen_input(net, rate, formula):
    x, branches = net.input(4), [Net(), Net()]
    bodies = [body.graph(body.node(op, x)) for body, op in zip(branches, ("Tanh", "Neg"))]
    path = saved(
        net,
        y := net.If(
            net.Equal(net.input(dtype="int64", name="sr"), 16000), then_branch=bodies[0], else_branch=bodies[1]
        ),
    )
    values = net.weights(4)
    np.testing.assert_allclose(
        tvm_vx.run(tvm_vx.compile(path, "llvm", freeze={"sr": rate}), values)[y], formula(values), rtol=1e-5
    )
    unfrozen = tvm_vx.run(tvm_vx.compile(path, "llvm"), {x: values, "sr": np.int64(rate)})
    np.testing.assert_allclose(unfrozen[y], formula(values), rtol=1e-5)


def test_a_run_time_if_needs_branches_of_one_shape(net):
    x, short, whole = net.input(4), Net(), Net()
    branches = {"then_branch": short.graph(short.ReduceMax(x)), "else_branch": whole.graph(whole.Neg(x))}
    with pytest.raises(tvm_vx.UnsupportedError, match="--freeze"):
        tvm_vx.load(saved(net, net.If(net.input(dtype="bool"), **branches)))


def test_local_functions_are_inlined(net, tmp_path):
    y = net.node("Twice", net.input(3), domain="local")
    model = net.model(y)
    model.opset_import.append(helper.make_opsetid("local", 1))
    model.functions.append(
        helper.make_function(
            "local", "Twice", ["a"], ["b"], [helper.make_node("Add", ["a", "a"], ["b"])], model.opset_import[:1]
        )
    )
    onnx.save(model, tmp_path / "model.onnx")
    assert tvm_vx.run(tvm_vx.compile(tmp_path / "model.onnx", "llvm"), np.float32([1, 2, 3]))[y].tolist() == [2, 4, 6]


def test_external_data_is_read_from_the_model_folder_only(net, tmp_path):
    model = net.model(net.MatMul(net.input(2, 40), net.weights(40, 30)))
    (folder := tmp_path / "inner").mkdir()
    onnx.save(model, path := folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    assert tvm_vx.verify(path, tvm_vx.compile(path, "llvm"), net.samples(1), min_sqnr=60).passed
    (folder / "weights.bin").rename(tmp_path / "weights.bin")
    with pytest.raises(tvm_vx.InputError, match=r"'weights\.bin' is missing"):
        tvm_vx.load(path)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(tvm_vx.InputError, match=r"'\.\./weights\.bin'.*outside the model's folder"):
        tvm_vx.load(path)


def test_unsupported_nodes_are_listed_together(net):
    first = net.Det(net.input(2, 3, 3), name="determinant")
    outputs = [
        net.Unique(first, name="where"),
        net.Relu("x", name="odd", domain="other"),
        net.Relu("x", name="tuned", gain=2),
    ]
    with pytest.raises(tvm_vx.UnsupportedError) as error:
        tvm_vx.load(saved(net, outputs))
    for text in (
        "Det ('determinant')",
        "Unique ('where')",
        "other.Relu ('odd')",
        "Relu ('tuned'): the attribute 'gain'",
    ):
        assert text in str(error.value)


GRID, OTHER, RESULT = ((np.float32(scale), np.uint8(zero)) for scale, zero in ((0.03, 120), (0.004, 131), (0.05, 110)))
CONTRIB = {"domain": "com.microsoft"}


def codes(net, *shape):
    return net.random.integers(60, 200, shape).astype(np.uint8)


QUANTIZED = {
    "QLinearConv": lambda net, x: net.QLinearConv(
        x, *GRID, codes(net, 3, 2, 2, 3), *OTHER, *RESULT, np.int32([500, -900, 7]), pads=[1, 0, 0, 2]
    ),
    "QLinearMatMul": lambda net, x: net.QLinearMatMul(x, *GRID, codes(net, 4, 3), *OTHER, *RESULT),
    "QGemm": lambda net, x: net.QGemm(
        net.Reshape(x, [5, 8]), *GRID, codes(net, 3, 8), *OTHER, np.int32([500, -900, 7]), *RESULT, transB=1, **CONTRIB
    ),
    "QLinearAdd": lambda net, x: net.QLinearAdd(x, *GRID, codes(net, 4), *OTHER, *RESULT, **CONTRIB),
    "QLinearMul": lambda net, x: net.QLinearMul(x, *GRID, codes(net, 4), *OTHER, *RESULT, **CONTRIB),
    "QLinearConcat": lambda net, x: net.QLinearConcat(
        *RESULT, x, *GRID, codes(net, 1, 1, 5, 4), *OTHER, axis=1, **CONTRIB
    ),
    "QLinearSigmoid": lambda net, x: net.QLinearSigmoid(x, *GRID, *OTHER, **CONTRIB),
    "QLinearLeakyRelu": lambda net, x: net.QLinearLeakyRelu(x, *GRID, *RESULT, alpha=0.3, **CONTRIB),
    "QLinearSoftmax": lambda net, x: net.QLinearSoftmax(
        x, *GRID, np.float32(1 / 256), np.uint8(0), axis=-1, opset=13, **CONTRIB
    ),
    "QLinearAveragePool": lambda net, x: net.QLinearAveragePool(x, *GRID, *RESULT, kernel_shape=[3, 2], **CONTRIB),
    "QLinearGlobalAveragePool": lambda net, x: net.QLinearGlobalAveragePool(
        x, *GRID, *RESULT, channels_last=1, **CONTRIB
    ),
    "MaxPool on codes": lambda net, x: net.MaxPool(
        net.QLinearSigmoid(x, *GRID, *OTHER, **CONTRIB), kernel_shape=[2, 2]
    ),
    "ConvInteger": lambda net, x: net.ConvInteger(x, codes(net, 3, 2, 2, 3), GRID[1], OTHER[1], pads=[1, 0, 0, 2]),
    "MatMulInteger": lambda net, x: net.MatMulInteger(x, codes(net, 4, 3), GRID[1], OTHER[1]),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_each_quantized_operator_is_within_one_step_of_onnxruntime(net, name):
    trial = Trial(saved(net, QUANTIZED[name](net, net.input(1, 2, 5, 4, dtype="uint8"))), net.samples(3))
    (port,), (expected,), (got,) = trial.lowered.outputs, trial.expected(), trial.twin()
    assert np.abs(expected - got).max() <= (port.format.scale * 1.001 if port.format else 0)


@pytest.mark.parametrize("pads", [[-4, 2], [2, -4]])
def test_a_crop_past_the_end_takes_from_the_padding(net, pads):
    y = net.Pad(net.input(3), pads, -1.0)
    assert tvm_vx.run(tvm_vx.compile(saved(net, y), "llvm"), np.float32([1, 2, 3]))[y].tolist() == [-1]


@pytest.mark.parametrize(
    "name", sorted(onnx_rarer_cases.CASES.keys() - {"NonMaxSuppression", "NonZero", "ConvInteger", "MatMulInteger"})
)
def test_a_rarer_operator_gives_what_onnxruntime_does(net, name):
    on_cpu(net, onnx_rarer_cases.CASES[name](net))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_a_shift_past_the_width_leaves_only_the_sign(dtype, direction):
    net = Net(opset=28)
    x, amounts = np.array([-100, 100, -3, 7, -1]).astype(dtype), np.array([8, 9, 1, 2, 100], dtype)
    path = saved(net, net.BitShift(net.input(5, dtype=dtype.__name__), amounts, direction=direction))
    (got,) = tvm_vx.run(tvm_vx.compile(path, "llvm"), x).values()
    assert got.tolist() == (x << amounts if direction == "LEFT" else x >> amounts).tolist()


def test_a_remainder_of_real_numbers_has_the_divisors_sign():
    net = Net(opset=28)
    x, divisors = np.float32([-4.5, 7.25, 5, 1e8]), np.float32([2, -3, 8, 3])
    path = saved(net, net.Mod(net.input(4), divisors))
    (got,) = tvm_vx.run(tvm_vx.compile(path, "llvm"), x).values()
    assert got.tolist() == (x % divisors).tolist()
