"""Asking whether a TFLite model that could not be imported is at fault."""

import struct
import subprocess
import sys
from typing import Any

import numpy as np
import tflite

from tvm_vx.errors import InputError, first_line
from tvm_vx.frontend.tflite.reading import constant_of, info_of, options_of, tensor_at, vector

_SECONDS = 60
# In a process of its own, because LiteRT can crash on a damaged file.
_ASK_LITERT = """
import sys
from ai_edge_litert.interpreter import Interpreter, OpResolverType
try:
    Interpreter(
        model_content=sys.stdin.buffer.read(),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    ).allocate_tensors()
except (RuntimeError, ValueError) as error:
    print(error)
"""
_ONLY_UNKNOWN = ("unresolved custom op", "Select TensorFlow op", "Didn't find op")


def _read_through(model: Any, content: bytes) -> None:
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            constant_of(model, content, tensor, info_of(tensor))
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            options_of(operator)
            for index in np.setdiff1d([*vector(operator, "Inputs"), *vector(operator, "Outputs")], [-1]).tolist():
                tensor_at(graph, index)


def complaint(content: bytes) -> str | None:
    """Its tables have to be readable, and LiteRT, which is optional, has to accept it."""
    try:
        _read_through(tflite.Model.GetRootAsModel(content, 0), content)
    except InputError:
        pass  # The importer would have said so itself, had it needed that part.
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError, struct.error) as error:
        return first_line(error)
    command = [sys.executable, "-P", "-c", _ASK_LITERT]
    try:
        asked = subprocess.run(command, input=content, capture_output=True, timeout=_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return None
    said = " ".join(asked.stdout.decode(errors="replace").split())
    if asked.returncode < 0:
        return "it crashes LiteRT"
    return f"LiteRT says: {said[:300]}" if said and not any(words in said for words in _ONLY_UNKNOWN) else None
