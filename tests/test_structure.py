"""Where things live, and that they are still found where version 0.1.0 had them."""

import importlib
import inspect
import pkgutil
import re

import pytest
import tvm
from support import ROOT, relax_module, stock_run
from tvm import relax

from tvm_vx import moved, relay_passes
from tvm_vx.ir.relax.passes import GraphPass

# What version 0.1.0 documented, and the types that its public calls took or gave.
RELEASED_NAMES = {
    "tvm_vx": """InputError Options Package Runner SdkError UnsupportedError VxError compile inspect load
        partition_for_vx run tune verify""",
    "tvm_vx.codegen": "Lowering Refusal lowers",
    "tvm_vx.codegen.calls": "CALLS",
    "tvm_vx.formats": "Format",
    "tvm_vx.frontend.model": "Model",
    "tvm_vx.frontend.rearranging": "depth_to_space positions rearrange space_to_depth",
    "tvm_vx.frontend.resizing": "Taps cubic filtered nearest resize source_positions triangle",
    "tvm_vx.packaging": "PLAN_FILE Packager",
    "tvm_vx.relay_passes": """ContiguousCopies ConvertLayout DropClips Equalize FCToConv FoldAffine FuseActivations
        LowerDeconv LowerPerChannel LowerStrides MergeFC MoveToUint8 Quantize RecogniseCells Simplify SplitKernels
        UnrollRNN caffe_lstm convert_filter gru lstm lstm_block_cell rnn""",
    "tvm_vx.relay_passes.activations": "Activation",
    "tvm_vx.relay_passes.builder": "Builder const parameter",
    "tvm_vx.relay_passes.choices": "Choices Decision Offer",
    "tvm_vx.relay_passes.filter_layout": "convert_filter",
    "tvm_vx.relay_passes.graph": "Graph Node Origin",
    "tvm_vx.relay_passes.graph_pass": "graph_of graph_pass module_of",
    "tvm_vx.relay_passes.plan": "LayerPlan Plan TensorPlan",
    "tvm_vx.relay_passes.recurrent": "Cell Weights",
    "tvm_vx.relay_passes.relax_builders": "caffe_lstm gru lstm lstm_block_cell rnn",
    "tvm_vx.relay_passes.relax_reader": "read_function",
    "tvm_vx.relay_passes.relax_writer": "write_function",
    "tvm_vx.target": "Chip Host Target chips find_chip parse_target",
}


@pytest.mark.parametrize("name", sorted({*RELEASED_NAMES, *moved.MODULES}))
def test_released_names_import_from_where_they_did(name):
    module = importlib.import_module(name)
    assert [each for each in RELEASED_NAMES[name].split() if not hasattr(module, each)] == []


def test_a_script_with_the_old_names_still_runs(net):
    from tvm_vx.relay_passes.graph_pass import graph_of, graph_pass, module_of
    from tvm_vx.relay_passes.plan import Plan, TensorPlan, names

    module, x = relax_module(relax.op.nn.relu, (5,)), net.weights(5, scale=50)
    plan = Plan({name: TensorPlan("uint8", -128, 127) for name in names(graph_of(module["main"])).values()})
    steps = tvm.transform.Sequential([graph_pass("Nothing", lambda graph: graph), relay_passes.Quantize(plan)])
    (result,) = stock_run(module_of(graph_of(steps(module)["main"])), x)
    assert result.tolist() == x.round().clip(0, 127).tolist()


def test_a_module_that_never_existed_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tvm_vx.relay_passes.nothing")


@pytest.mark.parametrize("file", [each.name for each in pkgutil.iter_modules([ROOT / "relay_passes"])])
def test_each_file_of_relay_passes_is_one_pass(file):
    module = importlib.import_module(f"tvm_vx.relay_passes.{file}")
    (name,) = (
        name
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and function.__annotations__.get("return") is GraphPass
    )
    assert (name.lower(), name in relay_passes.__all__) == (file.replace("_", ""), True)
    assert re.search(r" (->|becomes?) ", module.__doc__), "Its docstring shows the graph before and after."
