"""Run ONNX's node test suite on the LLVM target, with every input but the first made constant.

    python -m scripts.fuzz.onnx_node_tests [-v] [NAME_PART ...]

Exits with 1 if any case is wrong or crashes. A refusal is a clear error, and is only counted. So is a case with
random results.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tvm_vx
from scripts.common.doc_sections import TESTING, section
from scripts.common.reporting import print_header, print_row

VERDICTS = ("passed", "refused", "random", "wrong", "crashed")
CORE_OPERATORS = [
    "AveragePool",
    "BatchNormalization",
    "Conv",
    "ConvInteger",
    "ConvTranspose",
    "DequantizeLinear",
    "Gemm",
    "GlobalAveragePool",
    "GRU",
    "GlobalMaxPool",
    "LSTM",
    "MatMul",
    "MatMulInteger",
    "MaxPool",
    "Pad",
    "QLinearConv",
    "QLinearMatMul",
    "QuantizeLinear",
    "Resize",
    "RNN",
    "Slice",
    "Softmax",
    "Split",
]


def cases(operators: list[str] | None = None) -> Iterator[Any]:
    from onnx.backend.test.case import node

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        if operators is None:
            return iter(node.collect_testcases(None))
        for name in operators:
            __import__(f"{node.__name__}.{name.lower().replace('batchnormalization', 'batch_normalization')}")
    return (case for case in node._NodeTestCases if case.model.graph.node[0].op_type in operators)


def _array(value: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def outcome(case: Any, constant: bool = True) -> tuple[str, str]:
    """One of `VERDICTS`, with the details."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs, expected = case.data_sets[0]
    named = list(zip((each.name for each in model.graph.input), inputs))
    for name, value in named[1:] if constant else ():
        if isinstance(value, np.ndarray | np.generic | onnx.TensorProto):
            model.graph.initializer.append(onnx.numpy_helper.from_array(_array(value), name))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(model, path := Path(scratch) / "model.onnx")
            package = tvm_vx.compile(path, "llvm")
        results = tvm_vx.run(package, {name: _array(value) for name, value in named[: 1 if constant else None]})
    except tvm_vx.InputError as error:
        return "refused", " ".join(str(error).split("model.onnx': ")[-1].split())
    except Exception as error:
        return "crashed", repr(error)
    if any(port.noise for port in package.all_inputs):
        return "random", "it expects one draw of NumPy's generator"
    for got, wanted in zip(results.values(), map(_array, expected), strict=True):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return "wrong", f"{got.dtype} {got.shape} for {wanted.dtype} {wanted.shape}"
        exact = wanted.dtype.kind in "biu"
        slack = 4e-3 if wanted.dtype == np.float16 else 1e-5
        if not (
            np.array_equal(got, wanted)
            if exact
            else np.allclose(got, wanted, max(case.rtol, slack), max(case.atol, slack), True)
        ):
            return "wrong", f"off by up to {np.abs(got.astype(float) - wanted.astype(float)).max()}"
    return "passed", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("-v", "--verbose", action="store_true", help="print why each case was refused")
    parser.add_argument("--write", action="store_true", help="write the manual's table")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    counts: dict[str, Counter[str]] = {"all": Counter(), "core": Counter()}
    for case in cases():
        if arguments.names and not any(part in case.name for part in arguments.names):
            continue
        verdict, details = outcome(case)
        is_core = len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in CORE_OPERATORS
        counts["all"][verdict] += 1
        counts["core"][verdict] += is_core
        if verdict in ("wrong", "crashed") or (verdict == "refused" and arguments.verbose):
            print(f"{verdict}{' (core)' * is_core} {case.name}: {details[:220]}", flush=True)
    with section(TESTING, "node-tests", arguments.write):
        print_header(["Cases", "Total", *map(str.capitalize, VERDICTS)])
        for name, count in counts.items():
            print_row(name.capitalize(), count.total(), *(count[each] for each in VERDICTS))
    return int(bool(counts["all"]["wrong"] + counts["all"]["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
