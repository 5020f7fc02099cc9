"""What a decoder's loop needs: caches that stay in the driver, inputs that are set once, noise, and cuts."""

import numpy as np
import pytest

import tvm_vx
from scripts.common import c_projects
from scripts.common.onnx_graphs import Net
from scripts.common.tflite_graphs import Flat
from tests.frontend.test_pytorch import nn, torch
from tests.support import saved, saved_flat
from tvm_vx.formats import sqnr_db
from tvm_vx.quantization.search import decoders
from tvm_vx.runtime.driver.process import Driver

WORDS, WIDTH, CACHE = 1000, 32, 24


class Decoder(nn.Module):
    """One layer, with its embedding tied to its head, and one channel far larger than the rest."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(WORDS, 3 * WIDTH), nn.Linear(3 * WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, 3 * WIDTH)
        self.out.bias.data[0] = 30
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(CACHE, WIDTH))

    def forward(self, token, position):
        x = self.table(token)
        query, key, value = self.mix(x).chunk(3, 1)
        self.keys.index_copy_(0, position, key)
        self.values[position] = value
        scores = (query @ self.keys.T).masked_fill(torch.arange(CACHE) > position, -1e4)
        return nn.functional.linear(x.flip(1) + self.out(scores.softmax(1) @ self.values), self.table.weight)


def text(seed, count=CACHE):
    return {"token": np.random.default_rng(seed).integers(0, WORDS, (count, 1)), "position": np.arange(count)[:, None]}


@pytest.fixture
def decoder(monkeypatch):
    monkeypatch.setattr(decoders, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(tvm_vx.stages, "_MOST_DECODER_WEIGHTS", 50_000)
    torch.manual_seed(0)
    program = torch.export.export(Decoder().eval(), (torch.tensor([1]), torch.tensor([0])))
    return program, tvm_vx.compile(program, "a733", calibration=text(0))


@pytest.fixture
def sent_bytes(monkeypatch):
    """For each run, what passes to the driver and back."""
    counts, call = [], Driver._call

    def counted(driver, graph, action, parts=(), **fields):
        made = call(driver, graph, action, parts, **fields)
        counts.extend([sum(map(len, (*parts, *made)))] * (action in ("run", "read")))
        return made

    monkeypatch.setattr(Driver, "_call", counted)
    return counts


@pytest.mark.sim
def test_a_decoder_has_8_bit_weights_and_keeps_its_cache_in_the_driver(decoder, sent_bytes):
    program, package = decoder
    assert len(package.manifest.regions) == 2
    assert sum(len(x) for name, x in package.files.items() if name.endswith(".weights")) < 1.5 * WORDS * 3 * WIDTH
    result = tvm_vx.verify(program, package, text(1, 6), device="sim")
    assert (result.task_name, result.passed) == ("tokens", True)
    assert max(sent_bytes[2::2]) < 4 * CACHE * WIDTH


def test_verify_lets_a_decoder_run_freely(decoder):
    result = tvm_vx.verify(*decoder, text(1, 12))
    assert (result.free_running.steps, result.free_running.agreement) == (6, 1.0)


def test_a_position_past_the_cache_is_an_error(decoder):
    with tvm_vx.Runner(decoder[1]) as runner:
        expected = decoder[0].module()(torch.tensor([5]), torch.tensor([0])).argmax()
        assert runner.next_token({"token": [5], "position": [0]}) == expected
        with pytest.raises(tvm_vx.AccuracyError, match="export a larger cache"):
            runner.next_token({"token": [5], "position": [CACHE]})


def test_an_onnx_cache_is_state_unasked():
    net = Net(opset=24)
    cache = net.TensorScatter(
        net.input(1, 4, 2, name="cache"), net.input(1, 1, 2, name="row"), net.input(1, dtype="int64", name="at")
    )
    rows = net.weights(3, 1, 1, 2)
    made = tvm_vx.run(tvm_vx.compile(saved(net, cache), "imx8mp"), {"row": rows, "at": [[2], [0], [1]]})[cache]
    np.testing.assert_array_equal(made[-1, 0], [*rows[[1, 2, 0], 0, 0], [0, 0]])


def lookup(net):
    return saved(net, net.MatMul(net.input(1, 50, name="query"), net.input(50, 60, name="memory")))


@pytest.mark.sim
def test_an_input_that_is_set_once_is_sent_once(net, sent_bytes):
    queries, memories = net.weights(3, 1, 50), net.weights(2, 50, 60)
    with tvm_vx.Runner(tvm_vx.compile(lookup(net), "imx8mp"), "sim") as runner:
        for memory in memories:
            runner.set({"memory": (given := memory.copy())})
            given[:] = 0
            assert (
                sqnr_db(queries @ memory, np.stack([y for x in queries for y in runner.run({"query": x}).values()]))
                > 90
            )
        assert [count > memory.nbytes for count in sent_bytes] == [True, False, False] * 2
        (made,) = runner.run({"query": queries, "memory": memories[0]}).values()
        assert sqnr_db(queries @ memories[0], made) > 90
        assert sent_bytes[-1] < memory.nbytes


SETTING_ONCE = """
#include <stdio.h>
#include "vx_model.h"
int main(void) {
  static float query[50] = {1}, memory[50 * 60], made[60];
  vx_model* model = vx_model_create();
  for (int step = 0; step < 4; ++step) {
    memory[0] = (float)step + 1;
    if (step % 2 == 0 && vx_model_set_input(model, 1, memory)) return 1;
    if (vx_model_run(model, (const void*[]){query, NULL}, (void*[]){made})) return 1;
    printf(" %g", made[0]);
  }
  return 0;
}
"""


@pytest.mark.sim
def test_setting_once_in_c(net, needs, tmp_path):
    needs("cmake")
    package = tvm_vx.compile(lookup(net), "imx8mp", tmp_path / "c", output_format="c")
    (tmp_path / "c/main.c").write_text(SETTING_ONCE)
    assert c_projects.simulated(c_projects.build(tmp_path / "c", optimized=False), package).stdout.endswith(" 1 1 3 3")


@pytest.mark.sim
def test_random_operators_are_inputs_that_the_host_draws(net, needs, tmp_path):
    needs("cmake")
    x = net.input(1, 4000)
    normal, uniform = (
        net.RandomNormalLike(x, mean=2.0, scale=0.5),
        net.RandomUniform(shape=[1, 4000], low=-3.0, high=1.0),
    )
    path, zeros = saved(net, [net.Add(x, normal), net.Add(x, uniform)]), {"x": np.zeros((2, 1, 4000), np.float32)}
    package = tvm_vx.compile(path, "imx8mp", tmp_path / "c", output_format="c")
    first, second = (drawn := tvm_vx.run(package, zeros)).values()
    assert [first.mean(), first.std(), second.min(), second.max()] == pytest.approx([2, 0.5, -3, 1], abs=0.02)
    assert not np.array_equal(*first)
    in_c = c_projects.outputs_of(c_projects.build(tmp_path / "c", optimized=False), package, zeros)
    assert all(sqnr_db(drawn[name], in_c[name]) > 100 for name in drawn)
    assert not next(iter(tvm_vx.run(package, zeros | {normal: zeros["x"]}).values())).any()
    assert tvm_vx.verify(path, tvm_vx.compile(path, "imx8mp", calibration=net.samples(32)), net.samples(2)).passed


def test_verify_draws_its_noise_from_the_seed(net):
    x = net.input(1, 200)
    path, samples = saved(net, net.Add(x, net.RandomNormalLike(x))), net.samples(2)
    package = tvm_vx.compile(path, "imx8mp", calibration=net.samples(32))
    first, again, other = (tvm_vx.verify(path, package, samples, seed=seed) for seed in (0, 0, 1))
    assert other.passed
    assert first.outputs[0].overall_db == again.outputs[0].overall_db != other.outputs[0].overall_db


def test_a_cut_before_a_tensor(net):
    inner = net.Tanh(net.Hardmax(net.input("rows", 6)))
    last = net.MatMul(inner, weights := net.weights(6, 3))
    package = tvm_vx.compile(path := saved(net, last), "llvm", cut_before=[inner], input_shapes={inner: [2, 6]})
    assert sqnr_db((x := net.weights(2, 6)) @ weights, tvm_vx.run(package, x)[last]) > 100
    assert tvm_vx.verify(path, package, x).passed
    with pytest.raises(tvm_vx.InputError, match="which nothing before the outputs reads"):
        tvm_vx.load(path, cut_before=[last], cut_after=[inner])


def test_a_cut_before_a_tflite_tensor():
    flat = Flat()
    inner = flat.op("TANH", [flat.input((2, 3))], flat.tensor((2, 3)))
    path, x = saved_flat(flat, flat.op("NEG", [inner], flat.tensor((2, 3)))), np.float32([[1, 2, 3], [4, 5, 6]])
    package = tvm_vx.compile(path, "llvm", cut_before=["t1"])
    np.testing.assert_array_equal(tvm_vx.run(package, x)["t2"], -x)
    assert tvm_vx.verify(path, package, x).passed
