import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.backend import get_patterns_with_prefix
from tvm.relax.dpl import is_op, wildcard

import tvm_vx
from tests.support import ROOT, ops, relax_module, stock_run
from tvm_vx import partition_for_vx
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.formats import sqnr_db
from tvm_vx.relay_passes import ConvertLayout, Simplify
from tvm_vx.runtime.driver import sdk
from tvm_vx.target import Host, find_chip

pytestmark = pytest.mark.usefixtures("without_torch")


def python(script, folder, **environment):
    """The simulator fixes its chip for a process and writes into its working directory."""
    variables = os.environ | {"PYTHONPATH": f"{ROOT}/src:{ROOT}:{os.environ['PYTHONPATH']}"} | environment
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(("first", "runtime_only"), [("tvm", "0"), ("tvm_vx.relay_passes", "0"), ("tvm", "1")])
def test_importing_tvm_registers_the_plugin(tmp_path, first, runtime_only):
    script = f"import {first}, sys, tvm; tvm.get_global_func('relax.ext.vx'); print('tvm_vx.codegen' in sys.modules)"
    tag = "" if runtime_only == "1" else "; assert tvm.target.Target('vx/a733').attrs['model'] == 'a733'"
    assert python(script + tag, tmp_path, TVM_USE_RUNTIME_LIB=runtime_only) == "False\n"


def nhwc_module():
    random = np.random.default_rng(0)
    first, second = (relax.const(random.normal(0, 0.3, shape), "float32") for shape in ((3, 2, 3, 4), (1, 1, 4, 2)))

    def make(x):
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
        y = relax.op.nn.max_pool2d(relax.op.nn.relu(relax.op.nn.conv2d(x, first, **layouts)), (2, 2), layout="NHWC")
        return relax.op.nn.conv2d(relax.op.atan(y), second, **layouts)

    return relax_module(make, (1, 7, 6, 3)), random.normal(0, 1, (8, 1, 7, 6, 3)).astype(np.float32)


def offloaded_db(**options):
    module, samples = nhwc_module()
    offloaded = partition_for_vx(module, tvm.target.Target("vx/imx8mp"), calibration={"x0": samples}, **options)
    tvm.compile(offloaded, "llvm").export_library("model.so")
    result = stock_run(offloaded, samples[0])
    machine = relax.VirtualMachine(tvm.runtime.load_module("./model.so"), tvm.cpu())
    assert np.array_equal(machine["main"](tvm.runtime.tensor(samples[0])).numpy(), result)
    return sqnr_db(stock_run(module, samples[0]), result)


def test_partitioning_leaves_regions_for_run_codegen():
    module = partition_for_vx(nhwc_module()[0], "imx8mp", run_codegen=False)
    assert [function.attrs["Codegen"] for function in module.functions.values() if "Codegen" in function.attrs] == [
        "vx",
        "vx",
    ]
    assert "relax.atan" in str(module["main"]).replace("R.", "relax.")


@pytest.mark.sim
def test_a_board_target_gives_cpp_that_calls_tim_vx_itself(tmp_path):
    """Only with an SDK is there another kind of module, which carries a library built for the simulator."""
    (source,) = partition_for_vx(nhwc_module()[0], "imx8mp, llvm -mtriple=aarch64-linux-gnu").attrs["external_mods"]
    (tmp_path / "module.cc").write_text(source.inspect_source())
    command = ["g++", "-std=c++17", "-c", f"-I{tvm_ffi.__path__[0]}/include", *sdk.require().compile_flags, "module.cc"]
    subprocess.run(command, cwd=tmp_path, check=True)
    needed = subprocess.check_output(["nm", "--undefined-only", "--demangle", "module.o"], cwd=tmp_path, text=True)
    assert ("tim::vx::ops::Conv2d" in needed, "dlopen" in needed) == (True, False)


@pytest.mark.sim
def test_a_user_module_runs_in_the_usual_virtual_machine(tmp_path):
    assert (
        float(
            python("from tests.integration import test_plugin; print(test_plugin.offloaded_db())", tmp_path).split()[-1]
        )
        > 25
    )


OWN_OPERATOR = """
import numpy as np, tvm
from tests.support import relax_module, stock_run
from tvm import relax
from tvm_vx import partition_for_vx
from tvm_vx.codegen import lowers

tvm.get_global_func("ir.RegisterOp")("my.cube", "")
tvm.ir.register_op_attr("my.cube", "FInferType", lambda call, _: call.args[0].ty)
tvm.ir.register_op_attr("my.cube", "FPurity", True)

@lowers("my.cube")
def cube(lowering, node):
    x = lowering.tensor(node.args[0])
    square = lowering.emit("Square", [x], x.like(x.shape))
    return lowering.finish(lowering.emit("Multiply", [square, x], x.like(x.shape)), node)

module = relax_module(lambda x: relax.Call(tvm.ir.Op.get("my.cube"), [x]), (1, 4))
assert stock_run(partition_for_vx(module, "imx8mp"), np.float32([[1, -2, 3, 0.5]])).tolist() == [[1, -8, 27, 0.125]]
"""


@pytest.mark.sim
@pytest.mark.long
def test_a_user_can_lower_an_operator_of_their_own(tmp_path):
    python(OWN_OPERATOR, tmp_path)


def test_a_pass_leaves_a_function_with_open_shapes_alone(caplog):
    module = relax_module(relax.op.nn.relu, (tvm.tirx.Var("n", "int64"), 3))
    tvm.ir.assert_structural_equal(Simplify()(module), module)
    assert "left as it is" in caplog.text


def test_layouts_of_a_user_module_cancel():
    assert ops(ConvertLayout()(nhwc_module()[0]))["transpose"] == 4


def regions(module):
    return [each for each in module.functions.values() if each.attrs and "Codegen" in each.attrs]


def three_passes(module, patterns, **options):
    passes = relax.transform
    steps = [passes.FuseOpsByPattern(patterns, **options), passes.MergeCompositeFunctions()]
    return tvm.transform.Sequential(steps)(module)


def qdq_module(dtype):
    """A quantized layer between codes, whose input is rounded once more on the way."""
    random, zero = np.random.default_rng(0), 128 * (dtype == "uint8")
    codes = relax.const(random.integers(-100, 100, (4, 3, 3, 3)) + zero, dtype)

    def coded(make, x, scale, **options):
        return make(x, relax.const(scale, "float32"), relax.const(zero + 3, dtype), **options)

    def rounded(x, scale):
        return coded(relax.op.dequantize, coded(relax.op.quantize, x, scale, out_dtype=dtype), scale)

    def make(x):
        y = relax.op.nn.conv2d(rounded(x, 0.03), coded(relax.op.dequantize, codes, 0.004))
        return coded(relax.op.quantize, relax.op.nn.relu(rounded(y, 0.04)), 0.04, out_dtype=dtype)

    return relax_module(make, (1, 3, 6, 6)), random.normal(0, 1, (8, 1, 3, 6, 6)).astype(np.float32)


def long_module():
    def make(x):
        for _ in range(30):
            x = relax.op.add(relax.op.tanh(x), relax.const(0.25, "float32"))
        return x

    return relax_module(make, (1, 6)), np.random.default_rng(0).normal(0, 1, (1, 1, 6)).astype(np.float32)


def check_the_three_passes():
    own = [("vx.squashed_sum", is_op("relax.add")(is_op("relax.tanh")(wildcard()), wildcard()))]
    ours = get_patterns_with_prefix("vx.")
    cases = (
        (nhwc_module(), ours, 2),
        (qdq_module("uint8"), ours, 1),
        (qdq_module("int8"), ours, 1),
        (long_module(), own, 1),
    )
    for (module, samples), patterns, count in cases:
        merged = three_passes(module, patterns)
        assert len(regions(merged)) == count
        expected, got = (stock_run(each, samples[0]) for each in (module, relax.transform.RunCodegen()(merged)))
        np.testing.assert_allclose(np.float32(got), np.float32(expected), atol=1 if "int" in got.dtype.name else 2e-3)


@pytest.mark.sim
@pytest.mark.long
def test_the_three_byoc_passes_take_our_patterns_and_a_user_s(tmp_path):
    python("from tests.integration import test_plugin; test_plugin.check_the_three_passes()", tmp_path)


def test_a_pattern_that_the_npu_cannot_run_is_refused_by_name():
    merged = three_passes(nhwc_module()[0], [("vx.mine", is_op("relax.atan")(wildcard()))])
    with pytest.raises(Exception, match=r"no operator for relax\.atan"):
        relax.transform.RunCodegen()(merged)


FRESH_PROCESS = """
import numpy as np, tvm
machine = tvm.runtime.vm.VirtualMachine(tvm.runtime.load_module("./model.so"), tvm.cpu())
np.save("y.npy", machine["main"](tvm.runtime.tensor(np.load("x.npy"))).numpy())
"""


@pytest.mark.sim
def test_the_pipeline_s_library_loads_in_a_fresh_process(tmp_path):
    module, samples = nhwc_module()
    pipeline = relax.get_pipeline("vx", calibration={"x0": samples})
    tvm.compile(module, tvm.target.Target("vx/a311d"), relax_pipeline=pipeline).export_library(
        str(tmp_path / "model.so")
    )
    np.save(tmp_path / "x.npy", samples[0])
    python(FRESH_PROCESS, tmp_path)
    assert 25 < sqnr_db(stock_run(module, samples[0]), np.load(tmp_path / "y.npy")) < 100
    assert find_chip("a311d").simulator_id.encode() in (tmp_path / "model.so").read_bytes()


def test_the_target_s_host_decides_what_is_generated():
    target = tvm.target.Target("vx/a733", host={"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a55"})
    built = tvm.compile(nhwc_module()[0], target, relax_pipeline="vx")
    sources = {
        each.kind: each.inspect_source()
        for each in built.mod._collect_from_import_tree(lambda each: each.kind in ("llvm", "c"))
    }
    assert ("aarch64" in sources["llvm"], "dlopen" in sources["c"]) == (True, False)
    assert find_chip("a733").simulator_id in sources["c"]


@pytest.mark.parametrize("cpu", ["generic", machine_for(Host()).cpu])
def test_our_cpu_kernels_survive_tvm_s_own_lowering(cpu):
    """The pipeline's kernels go through passes that a package's skip."""
    random = np.random.default_rng(0)

    def layer(x, shape, **options):
        return relax.op.nn.relu(relax.op.nn.conv2d(x, relax.const(random.normal(0, 0.3, shape), "float32"), **options))

    def make(x):
        y = layer(layer(x, (8, 1, 3, 3), groups=8, strides=2, padding=1), (20, 8, 1, 1))
        return relax.op.image.resize2d(y, (40, 21))

    cases = (relax_module(make, (1, 8, 64, 64)), random.normal(0, 1, (1, 1, 8, 64, 64))), qdq_module("int8")
    for module, samples in cases:
        with tvm.transform.PassContext(disabled_pass=["PartitionForVX"]):
            built = tvm.compile(module, tvm.target.Target({"kind": "llvm", "mcpu": cpu}), relax_pipeline="vx")
        assert len(re.findall(r"call  (?!vm\.)", built.as_text())) == 1, (
            "Kernels in a row are one call, as in a package."
        )
        got = relax.VirtualMachine(built, tvm.cpu())["main"](tvm.runtime.tensor(x := np.float32(samples[0]))).numpy()
        assert sqnr_db(stock_run(module, x), got) > (90 if got.dtype == np.float32 else 40)


def test_the_pass_context_is_honoured():
    @tvm.instrument.pass_instrument
    class Watcher:
        def __init__(self, refused):
            self.seen, self.refused = [], refused

        def should_run(self, _, info):
            return info.name != self.refused

        def run_before_pass(self, _, info):
            self.seen.append(info.name)

    module = relax_module(lambda x: relax.op.matmul(x, relax.const(np.eye(16, 4), "float32")), (1, 16))
    samples, watcher = {"x0": np.random.default_rng(0).normal(0, 1, (8, 1, 16)).astype(np.float32)}, Watcher(None)

    def is_convolved(**context):
        with tvm.transform.PassContext(**context):
            return "conv2d" in str(partition_for_vx(module, calibration=samples, run_codegen=False))

    assert is_convolved(instruments=[watcher])
    assert [watcher.seen.count(name) for name in ("Quantize", "FCToConv", "VectorizeLoop")] == [1, 1, 0]
    assert not is_convolved(opt_level=0)
    assert not is_convolved(disabled_pass=["FCToConv", "FoldConstant"])
    assert not is_convolved(instruments=[Watcher("FCToConv")])


def module_of_several():
    """`main` calls a private function and a TIR function, and `other` has an input of another name."""
    builder, random = relax.BlockBuilder(), np.random.default_rng(0)
    weights = relax.const(random.normal(0, 0.3, (8, 8)), "float32")

    def define(name, parameter, make, **options):
        with builder.function(name, [x := relax.Var(parameter, relax.TensorType((1, 8), "float32"))], **options):
            with builder.dataflow():
                output = builder.emit_output(make(x))
            return builder.emit_func_output(output)

    layer = define("layer", "a", lambda x: relax.op.matmul(x, weights), private=True)
    define("main", "x", lambda x: layer(builder.emit_te(tvm.topi.atan, builder.emit(layer(x)))))
    define("other", "z", lambda x: layer(x))
    return builder.get(), random.normal(0, 1, (16, 1, 8)).astype(np.float32)


def several_db():
    module, samples = module_of_several()
    pipeline = tvm_vx.relax_pipeline(calibration={"main": {"x": samples}, "other": {"z": samples}}, precision="uint8")
    ours, theirs = (
        relax.VirtualMachine(tvm.compile(module, "llvm", relax_pipeline=each), tvm.cpu())
        for each in (pipeline, "default")
    )
    x = tvm.runtime.tensor(samples[0])
    return [round(sqnr_db(theirs[name](x).numpy(), ours[name](x).numpy())) for name in ("main", "other")]


@pytest.mark.sim
def test_several_functions_and_call_tir_are_calibrated(tmp_path):
    assert all(
        25 < int(each) < 70
        for each in python(
            "from tests.integration import test_plugin; print(*test_plugin.several_db())", tmp_path
        ).split()[-2:]
    )
    module, samples = module_of_several()
    with pytest.raises(tvm_vx.InputError, match=r"In the function 'other'.*its own data"):
        partition_for_vx(module, calibration={"x": samples})


def test_weights_as_inputs_are_bound_or_named():
    module, weights = relax_module(relax.op.matmul, (1, 8), (8, 4)), np.ones((8, 4), np.float32)
    module["main"] = module["main"].with_attr("num_input", 1)
    samples = {"x0": np.random.default_rng(0).normal(0, 1, (8, 1, 8)).astype(np.float32)}
    with pytest.raises(tvm_vx.InputError, match=r"weights as inputs, such as 'x1'.*params="):
        partition_for_vx(module, calibration=samples)
    for params in ({"x1": weights}, {"main": [tvm.runtime.tensor(weights)]}):
        offloaded = partition_for_vx(module, params=params, calibration=samples, run_codegen=False)
        assert (len(offloaded["main"].params), "conv2d" in str(regions(offloaded)[0])) == (1, True)


def test_no_calibration_and_open_shapes_are_spoken_of(caplog):
    partition_for_vx(nhwc_module()[0], run_codegen=False)
    assert "slow shader" in caplog.text
    module = relax_module(relax.op.nn.relu, (tvm.tirx.Var("n", "int64"), 3))
    with pytest.raises(tvm_vx.InputError, match="BindSymbolicVars"):
        partition_for_vx(module, calibration={"x0": np.ones((4, 1, 3), np.float32)})
    machine = relax.VirtualMachine(tvm.compile(module, "llvm", relax_pipeline="vx"), tvm.cpu())
    assert machine["main"](tvm.runtime.tensor(np.float32([[-1, 0, 2]] * 2))).numpy().tolist() == [[0, 0, 2]] * 2


@pytest.mark.sim
def test_a_module_is_tuned_and_its_records_apply(tmp_path):
    random = np.random.default_rng(0)
    weights = relax.const(random.normal(0, 0.1, (8, 16, 3, 3)), "float32")
    module = relax_module(lambda x: relax.op.nn.conv2d(x, weights, strides=2), (1, 16, 31, 31))
    options = {"calibration": {"x0": np.float32(random.normal(0, 1, (4, 1, 16, 31, 31)))}, "opt_level": 1}
    options["precision"] = "uint8"
    assert tvm_vx.tune(module, "imx8mp", tmp_path / "records", trials=3, **options).npu["changes"]
    plain, tuned = (
        str(partition_for_vx(module, tuning_records=each, run_codegen=False, **options))
        for each in (None, tmp_path / "records")
    )
    assert ("strides=[2, 2], padding=[0, 0, 0, 0], dilation=[1, 1], groups" in plain, tuned != plain) == (True, True)


@pytest.mark.parametrize(
    "name", ["meta_schedule", *(pytest.param(each, marks=pytest.mark.sim) for each in ("pipeline", "byoc"))]
)
@pytest.mark.long
def test_each_of_tvm_s_ways_in_has_an_example_that_runs(name, tmp_path):
    python(f"import runpy; runpy.run_path({str(ROOT / 'examples' / f'tvm_{name}.py')!r})", tmp_path)
