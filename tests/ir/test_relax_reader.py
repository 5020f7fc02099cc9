"""Relax operators that are spelled out in ours, against stock TVM."""

import functools
import itertools

import numpy as np
import pytest
from tvm import relax

from tests.support import relax_module, stock_run
from tvm_vx.ir import ops
from tvm_vx.ir.relax.reader import read_function
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.kernels import Kernels

op, GAINS = relax.op, relax.const(np.float32([1, -2, 3, 0.5]))
THREE = relax.const(3, "int32")


def resized(method, coordinates, rounding, x):
    options = {"method": method, "coordinate_transformation_mode": coordinates, "rounding_method": rounding}
    return op.image.resize2d(x, (10, 12), cubic_exclude=int(coordinates == "asymmetric"), **options)


RESIZES = [
    *itertools.product(["nearest_neighbor"], ["half_pixel", "asymmetric", "align_corners"], ["floor", "ceil"]),
    *itertools.product(["cubic"], ["half_pixel", "asymmetric"], ["round"]),
    ("nearest_neighbor", "half_pixel", "round"),
]
CASES = {
    **{" ".join(each): functools.partial(resized, *each) for each in RESIZES},
    "log_softmax": lambda x: op.nn.log_softmax(x, 1),
    "variance": lambda x: op.variance(x, [1, -1]),
    "std": lambda x: op.std(x, keepdims=True),
    "rms_norm": lambda x: op.nn.rms_norm(x, GAINS, epsilon=0.1),
    "group_norm": lambda x: op.nn.group_norm(x, GAINS, GAINS, 2, 1, [2, 3], 0.1),
    "instance_norm": lambda x: op.nn.instance_norm(x, GAINS, GAINS, 1, [2, 3], 0.1),
    "einsum": lambda x: op.einsum([x, x], "abij,ackj->abc"),
    "cumsum": lambda x: op.cumsum(x, 2, exclusive=True),
    "cumprod": lambda x: op.cumprod(x, -1),
    "even means": lambda x: op.nn.adaptive_avg_pool2d(x, (1, 2)),
    "uneven means": lambda x: op.nn.adaptive_avg_pool2d(x, (3, 7)),
    "constant indices": lambda x: op.take(x, op.clip(op.mod(relax.const(np.int32([-5, 7, 9])), THREE), 0, 3), 1),
    "circular pad": lambda x: op.nn.pad(x, [0, 0, 0, 0, 1, 2, 3, 0], "circular"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_what_stock_tvm_gives(case):
    x = np.random.default_rng(0).normal(0, 1, (2, 4, 5, 4)).astype(np.float32)
    module = relax_module(CASES[case], x.shape)
    graph = read_function(module["main"])
    assert not any(node.is_a(ops.Opaque) for node in graph.nodes)
    (got,) = Interpreter(graph, Kernels()).run({graph.inputs[0].name: x})
    np.testing.assert_allclose(got, stock_run(module, x), atol=2e-5)
