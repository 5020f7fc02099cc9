"""Recurrent layers as TensorFlow 2.22's converter writes them (`fixtures/keras/make_models.py`), and other loops."""

import numpy as np
import pytest

import tvm_vx
from scripts.common.tflite_graphs import Flat
from scripts.common.trial import Trial, worst_db
from tests.support import ROOT, check_simulated, saved_flat
from tvm_vx.ir import ops

FOLDER = ROOT / "tests" / "fixtures" / "keras"
NAMES = sorted(path.stem for path in FOLDER.glob("*.tflite"))
# Calibrating takes seconds, and these differ from the others only in how they are imported.
ON_THE_CPU_ONLY = ("bilstm-looped-float", "cell-looped-float", "last_gru-unrolled-float", "lstm-open_batch-float")


def frames(path, count, seed):
    (port,) = (port for port in tvm_vx.load(path).inputs if not port.internal)
    return {port.name: np.random.default_rng(seed).normal(0, 1, (count, *port.shape)).astype(np.float32)}


def litert(name):
    """LiteRT has no tensor lists, so the same layer with a fixed batch answers for that file."""
    path = FOLDER / f"{name.replace('open_batch', 'looped')}.tflite"
    return Trial(path, frames(path, 4, 1)).expected()


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("float")])
def test_on_the_cpu(name):
    path = FOLDER / f"{name}.tflite"
    assert worst_db(litert(name), Trial(path, frames(path, 4, 1)).twin()) > 100


@pytest.mark.sim
@pytest.mark.parametrize("name", [name for name in NAMES if name not in ON_THE_CPU_ONLY])
def test_one_region_on_the_simulator(name):
    path = FOLDER / f"{name}.tflite"
    options = {"calibration": frames(path, 32, 2)} if name.endswith("float") else {}
    check_simulated(Trial(path, frames(path, 4, 1), "imx8mp", options), 25, litert(name))


def loop(steps=None, quantized=False):
    """rows[i] = h = tanh(w @ (h + x[i])). With no `steps`, their number is an input."""
    flat, count = Flat(), steps or 4
    grid = ("int8", 1 / 128) if quantized else ()

    def variables(graph, make):
        return [make(graph, (), "int32"), make(graph, (), "int32"), *(make(graph, s, *grid) for s in shapes)]

    shapes = (count, 1, 8), (1, 8), (count, 1, 8)
    test, body = flat.subgraph(), flat.subgraph()
    at, limit, *_ = variables(test, Flat.input)
    going = test.returning(test.op("LESS", [at, limit], test.tensor((), "bool")))
    at, limit, x, h, rows = variables(body, Flat.input)
    total = body.op(
        "ADD", [h, body.op("GATHER", [x, at], body.tensor((1, 8), *grid), "Gather")], body.tensor((1, 8), *grid), "Add"
    )
    weights = body.codes((8, 8), 0.004) if quantized else body.weights(8, 8)
    sums = body.tensor((1, 8), *(("int8", 1 / 64) if quantized else ()))
    h = body.op(
        "TANH", [body.op("FULLY_CONNECTED", [total, weights, None], sums, "FullyConnected")], body.tensor((1, 8), *grid)
    )
    place = body.op("PACK", [at, body.ints(0), body.ints(0)], body.tensor((3,), "int32"), "Pack", valuesCount=3)
    row = body.op("RESHAPE", [h, body.ints([1, 1, 8])], body.tensor((1, 1, 8), *grid))
    rows = body.op("DYNAMIC_UPDATE_SLICE", [rows, row, place], body.tensor(shapes[0], *grid))
    step = body.returning([body.op("ADD", [at, body.ints(1)], body.tensor((), "int32"), "Add"), limit, x, h, rows])
    given = [flat.ints(0), flat.ints(steps) if steps else flat.input((), "int32"), flat.input(shapes[0], *grid)]
    given += [flat.tensor(shape, *grid, data=np.zeros(shape)) for shape in shapes[1:]]
    results = flat.op(
        "WHILE", given, variables(flat, Flat.tensor), "While", condSubgraphIndex=going, bodySubgraphIndex=step
    )
    return flat, saved_flat(flat, results[-1])


@pytest.mark.sim
def test_an_int8_loop():
    flat, path = loop(6, quantized=True)
    check_simulated(Trial(path, flat.samples(3), "imx8mp"), 30)


def test_a_long_loop_keeps_one_copy_of_its_weights_and_joins_its_steps_once():
    flat, path = loop(200)
    trial = Trial(path, flat.samples(1))
    nodes = trial.imported.model.graph.nodes
    assert len({node.args[1] for node in nodes if node.is_a(ops.Dense)}) == 1
    assert [len(node.args) for node in nodes if node.is_a(ops.Concat)] == [200]
    assert worst_db(trial.expected(), trial.twin()) > 60


def test_a_loop_of_unknown_length_is_refused_until_that_is_frozen():
    _, path = loop()
    with pytest.raises(tvm_vx.UnsupportedError, match=r"WHILE \('t\d+'\).*fixed number of steps.*--freeze"):
        tvm_vx.load(path)
    assert tvm_vx.load(path, freeze={"t1": 4}).outputs[0].shape == (4, 1, 8)
