import os
import subprocess
import sys

import numpy as np
import pytest
import tvm
import tvm_ffi
from support import ROOT, ops, relax_module
from tvm import relax

from tvm_vx import partition_for_vx
from tvm_vx.formats import sqnr_db
from tvm_vx.relay_passes import ConvertLayout, Simplify
from tvm_vx.runtime import sdk


def python(script, folder, **environment):
    """The simulator fixes its chip for a process and writes into its working directory."""
    variables = os.environ | {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/scripts"} | environment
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
    from support import stock_run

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
    assert float(python("import test_plugin; print(test_plugin.offloaded_db())", tmp_path).split()[-1]) > 25


OWN_OPERATOR = """
import numpy as np, tvm
from support import relax_module, stock_run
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
def test_a_user_can_lower_an_operator_of_their_own(tmp_path):
    python(OWN_OPERATOR, tmp_path)


def test_a_pass_leaves_a_function_with_open_shapes_alone(caplog):
    module = relax_module(relax.op.nn.relu, (tvm.tirx.Var("n", "int64"), 3))
    tvm.ir.assert_structural_equal(Simplify()(module), module)
    assert "left as it is" in caplog.text


def test_layouts_of_a_user_module_cancel():
    assert ops(ConvertLayout()(nhwc_module()[0]))["transpose"] == 4
