"""What the released manual names is where it says, and each pass has a file of its own."""

import importlib
import inspect

import pytest

from tests.support import ROOT
from tvm_vx import relay_passes
from tvm_vx.ir.relax.passes import GraphPass

DOCUMENTED = {
    "tvm_vx": """InputError Options Package Runner SdkError UnsupportedError VxError compile inspect load
        partition_for_vx relax_pipeline run selftest tune verify""",
    "tvm_vx.byoc": "supports",
    "tvm_vx.codegen": "Refusal lowers",
    "tvm_vx.relay_passes": "FCToConv UnrollRNN caffe_lstm gru lstm lstm_block_cell rnn",
    "tvm_vx.target": "find_chip",
}
PASS_FILES = sorted(path for path in (ROOT / "relay_passes").rglob("*.py") if path.stem != "__init__")


@pytest.mark.parametrize("module", DOCUMENTED)
def test_documented_names_can_be_called(module):
    imported = importlib.import_module(module)
    assert [name for name in DOCUMENTED[module].split() if not callable(getattr(imported, name, None))] == []


@pytest.mark.parametrize("path", PASS_FILES, ids=lambda path: path.stem)
def test_each_file_of_relay_passes_is_one_public_pass(path):
    module = importlib.import_module(f"tvm_vx.relay_passes.{path.parent.name}.{path.stem}")
    (name,) = (
        name
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and function.__annotations__.get("return") is GraphPass
    )
    assert name.lower() == path.stem.replace("_", "")
    assert getattr(relay_passes, name) is getattr(module, name)
