"""The estimator of board time, and what the commands show of it."""

import csv
import itertools
import json
import re
import statistics
import tomllib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import tvm_vx
from scripts import fit_prices
from scripts.benchmarks import published
from scripts.common.doc_sections import section
from tests.support import ROOT, mixed_net, saved
from tvm_vx.codegen.npu.graph import NpuGraph, Operation, Tensor
from tvm_vx.export.stored_graphs import npu_graphs
from tvm_vx.runtime import runner
from tvm_vx.target import chips, find_chip
from tvm_vx.target.cost.lists import LISTS, tally_of
from tvm_vx.target.cost.memory import memory_bytes
from tvm_vx.target.cost.prediction import predicted_schedule
from tvm_vx.target.cost.prices import PRICES_FILE, board_of, latency_range
from tvm_vx.target.cost.schedule import Block
from tvm_vx.target.cost.work import npu_work, total

LONG_NAME = "model/backbone/" + "inverted_residual_block/" * 6 + "expand"


@pytest.fixture
def no_sdk(monkeypatch):
    monkeypatch.setattr("tvm_vx.runtime.driver.sdk.find", lambda: None)


def chain(side, dtype="uint8", layers=3):
    tensors = [Tensor((1, 16, side, side), dtype) for _ in range(layers + 1)]
    codes = np.arange(256).reshape(16, 16, 1, 1).astype(dtype)
    calls = [
        Operation("Conv2d", [x, Tensor(codes.shape, dtype, data=codes)], [y], {"strides": (1, 1)})
        for x, y in itertools.pairwise(tensors)
    ]
    return NpuGraph(tensors[:1], tensors[-1:], calls)


def work_of(graph):
    chip = find_chip("imx8mp")
    return total(npu_work(graph, predicted_schedule(graph, chip), chip))


def test_networks_left_out_of_the_fit_are_estimated_well():
    rows = fit_prices.left_out(published.timings())
    ranges = [latency_range(row.ms) for row in rows]
    assert statistics.median(fit_prices.factor(row.ms, row.timing.ms) for row in rows) <= 1.3
    assert np.mean([each["low"] <= row.timing.ms <= each["high"] for each, row in zip(ranges, rows)]) >= 0.9
    assert max(each["high"] / each["low"] for each in ranges) <= 3
    assert max(fit_prices.factor(row.graph_only_ms, row.ms) for row in rows) <= 1.5


def test_the_shipped_prices_give_the_published_times():
    errors = [fit_prices.factor(board_of(each.chip).milliseconds(each.work), each.ms) for each in published.timings()]
    assert statistics.median(errors) <= 1.25
    assert max(errors) <= 2


def test_the_fit_finds_a_board_whose_times_follow_other_prices():
    """Made-up times, from a board on which DDR is three times as dear, and a graph run half as dear."""
    prices = tomllib.loads(PRICES_FILE.read_text())
    prices["npu_cycles"]["ddr_byte"] *= 3
    prices["host_ns"]["graph_run"] /= 2
    timings = [replace(each, ms=board_of(each.chip, prices).milliseconds(each.work)) for each in published.timings()]

    def typical_miss(used):
        return statistics.median(fit_prices.factor(board_of(x.chip, used).milliseconds(x.work), x.ms) for x in timings)

    fitted = fit_prices.fit(timings)
    assert fitted["npu_cycles"]["ddr_byte"] == pytest.approx(prices["npu_cycles"]["ddr_byte"], rel=0.1)
    assert typical_miss(fitted) < 1.05 < 1.3 < typical_miss(None)


def test_every_chip_has_its_own_board():
    assert tomllib.loads(PRICES_FILE.with_name("boards.toml").read_text()).keys() == chips().keys()


def test_products_are_charged_to_the_engine_that_takes_their_format():
    narrow, wide, real = (work_of(chain(8, dtype)) for dtype in ("uint8", "int16", "float16"))
    products = 3 * 8 * 8 * 256
    assert (narrow["nn_pass"], wide["nn_pass"]) == pytest.approx((products / 1152, 4 * products / 1152))
    assert (real["shader_mac"], real["shader_start"], "nn_pass" in real) == (products, 3, False)


def test_only_tensors_that_outgrow_the_chip_cross_to_ddr():
    def of_one_more_layer(side):
        return work_of(chain(side, layers=4))["ddr_byte"] - work_of(chain(side))["ddr_byte"]

    assert of_one_more_layer(32) == 256
    assert of_one_more_layer(256) > 16 * 256 * 256 / 2  # The driver tiles some chains.


def test_memory_is_reused_between_layers():
    assert memory_bytes(chain(8, layers=10)) == 10 * 256 + 4 * 16 * 8 * 8


def test_the_race_is_priced_by_the_fixed_lists():
    kinds = [("NN", "CONVOLUTION"), ("TP", "TENSOR_TRANS"), ("TP", "FULLYCONNECTED"), ("TP", "RESHUFFLE")]
    blocks = [
        Block(engine, f"VXNNE_OPERATOR_{name}", 1000 * at, 0, "", False, 0)
        for at, (engine, name) in enumerate([*kinds, ("SH", "TENSOR_ADD"), ("SH", "TENSOR_ADD")], 1)
    ]
    assert [prices.milliseconds(tally_of(blocks)) for prices in LISTS.values()] == pytest.approx([0.0798, 0.08728])


@pytest.mark.sim
def test_the_estimate_without_the_sdk_is_near_the_one_with_it(net, monkeypatch):
    x = net.Conv(net.input(1, 3, 128, 128), net.weights(16, 3, 3, 3), strides=[2, 2])
    x = net.Transpose(net.Sigmoid(net.Conv(x, net.weights(32, 16, 3, 3))), perm=[0, 2, 3, 1])
    with monkeypatch.context() as patches:
        patches.setattr("tvm_vx.runtime.driver.sdk.find", lambda: None)
        package = tvm_vx.compile(saved(net, x), "imx8mp", calibration=net.samples(1), precision="uint8", opt_level=0)
    report, stored = tvm_vx.inspect(package), package.manifest.estimate
    assert (report.latency_basis, stored["latency_basis"]) == ("schedule", "graph")
    assert fit_prices.factor(stored["latency_ms"]["likely"], report.latency_ms["likely"]) <= 1.5


def test_a_released_package_is_estimated_without_the_sdk(vxc, no_sdk):
    package = ROOT / "tests" / "fixtures" / "digits-v1.tar.gz"
    report = json.loads(vxc("inspect", package, "--json", "--sort", "time", "--csv", "r.csv", "--html", "r.html")[1])
    times = [layer["ms"] for layer in report["layers"]]
    assert times == sorted(times, reverse=True)
    assert sum(times) + sum(report["overhead_ms"].values()) == pytest.approx(report["latency_ms"]["likely"])
    (graph,) = npu_graphs(tvm_vx.Package.open(package)).values()
    assert report["memory_bytes"] > sum(each.byte_size for each in graph.tensors() if each.data is not None)
    with open("r.csv", newline="") as table, open("r.html") as page:
        assert [float(row["ms"]) for row in csv.DictReader(table)] == times
        assert re.search(f"nothing has run on silicon.*{times[0]:.3f}", page.read(), re.DOTALL)


def test_a_fallback_on_a_scaled_chip_at_80_columns(vxc, net, no_sdk, monkeypatch):
    model = saved(net, net.Relu(mixed_net(net), name=LONG_NAME))
    last = vxc("compile", model, "--target", "v853", "-o", "m.tar")[1].splitlines()[-1]
    assert re.match(r"Estimated \S+ ms \(\S+ to \S+\), \S+ frames/s, .*B of NPU memory, accuracy not measured", last)
    assert "scaled from other chips; nothing has run on silicon" in last
    report = tvm_vx.inspect("m.tar")
    assert (report.work["graph_run"], report.work["cpu_element"]) == (2, 4 * 4 * 3)
    assert report.advice[0]["layers"] == ["odd"]
    monkeypatch.setenv("COLUMNS", "80")
    lines = [line for line in vxc("inspect", "m.tar")[1].splitlines() if not line.startswith("On the CPU")]
    assert max(map(len, lines)) <= 80
    assert [line for line in lines if re.search(r"model/\S*…\S*/expand .* \d+\.\d%", line)]


def test_advice_names_the_saving_that_following_it_gives(net, no_sdk):
    x = net.Conv(net.input(1, 16, 32, 32), net.weights(16, 16, 3, 3), name="conv")
    model = saved(net, x)
    before = tvm_vx.inspect(tvm_vx.compile(model, "imx8mp"))
    after = tvm_vx.inspect(tvm_vx.compile(model, "imx8mp", calibration=net.samples(2), precision="uint8"))
    (advice,) = before.advice
    assert (advice["layers"], after.advice) == (["conv"], [])
    assert advice["saving_ms"] == pytest.approx(before.latency_ms["likely"] - after.latency_ms["likely"], rel=0.1)


@pytest.mark.parametrize("is_last", [False, True])
def test_only_an_input_with_its_channels_last_is_advised_to_change(net, no_sdk, is_last):
    x = net.Transpose(net.input(1, 256, 256, 3), perm=[0, 3, 1, 2]) if is_last else net.input(1, 3, 256, 256)
    model = saved(net, net.Conv(x, net.weights(2, 3, 2, 2), strides=[1 if is_last else 2] * 2))
    report = tvm_vx.inspect(tvm_vx.compile(model, "imx8mp", calibration=net.samples(1), precision="uint8"))
    assert any("channels first" in each["text"] for each in report.advice) == is_last


def test_a_boards_time_stands_beside_the_estimate_and_refits_it(vxc, digits_package, monkeypatch, tmp_path):
    assert vxc("run", digits_package, "--save-timing", "t.json")[0] == 2
    # The twin stands in for a board that takes 5 ms.
    twin = runner.open_backend(tvm_vx.Package.open(digits_package), "cpu", 1, None)
    board = SimpleNamespace(run=twin.run, close=twin.close, seconds=0.005)
    monkeypatch.setattr(runner, "open_backend", lambda *_: board)
    stdout = vxc("run", digits_package, "--device", "npu", "--print-time", "--save-timing", "t.json")[1]
    assert "Measured 5.00 ms, outside the range of the estimate" in stdout
    timing = fit_prices.measured(tmp_path / "t.json")
    refitted = board_of("imx8mp", fit_prices.fit([*published.timings(), timing]))
    assert refitted.milliseconds(timing.work) > 1.2 * board_of("imx8mp").milliseconds(timing.work)


def test_a_softmax_costs_by_its_row_until_there_are_many():
    def classes(*shape):
        x, y = (Tensor(shape, "uint8") for _ in range(2))
        return work_of(NpuGraph([x], [y], [Operation("Softmax", [x], [y], {"axis": 1})]))["softmax_class"]

    assert classes(1, 1000) == classes(8, 1000) < classes(4096, 1000) < 4096 * classes(1, 1000) / 8


def test_a_script_rewrites_only_its_own_section_of_a_page(tmp_path):
    rest = "<!-- end -->\nProse.\n<!-- second -->\nKept.\n<!-- end -->\n"
    (page := tmp_path / "page.md").write_text(f"<!-- first -->\n{rest}")
    with section(page, "first", write=True):
        print("New.")
    assert page.read_text() == f"<!-- first -->\n\nNew.\n\n{rest}"
