import json
import os
import signal
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from tvm.rpc.server import Server
from tvm.rpc.tracker import Tracker
from tvm.s_tir import meta_schedule as ms

import tvm_vx
import tvm_vx.runtime.rpc
from scripts.common.onnx_graphs import Net
from tests.support import DIGITS_MODEL, DIGITS_TEST, saved
from tvm_vx import stages
from tvm_vx.codegen.cpu import schedules
from tvm_vx.codegen.cpu.build import build_functions
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.ir.choices import OpenChoice
from tvm_vx.ir.relax.reader import read_function
from tvm_vx.quantization.stored.writing import plan_text
from tvm_vx.runtime.cpu_code import CpuCode
from tvm_vx.runtime.driver import sdk
from tvm_vx.target import Host
from tvm_vx.tuning import meta, npu
from tvm_vx.tuning.candidates import tuned
from tvm_vx.tuning.cost_model import Change, ChangeModel
from tvm_vx.tuning.keys import graph_key, model_key, plan_key
from tvm_vx.tuning.meters import Cost
from tvm_vx.tuning.records import FAILED, Record, Records, choosing
from tvm_vx.tuning.tasks import key_of, tasks_of, tuned_schedules, winners
from tvm_vx.verification.sources.runtimes import source_runtime


def strided_net(seed=0, tail="Relu"):
    """A model whose default form of stride is not the best."""
    net = Net(seed)
    y = net.Conv(net.input(1, 16, 31, 31), net.weights(8, 16, 3, 3), strides=[2, 2])
    return saved(net, net.node(tail, y)), {"calibration": net.samples(4), "precision": "uint8", "opt_level": 1}


def cycles(path, options, records=None):
    return tvm_vx.inspect(tvm_vx.compile(path, "imx8mp", tuning_records=records, **options)).total_cycles


@pytest.mark.sim
def test_npu_tuning_improves_resumes_and_serves_equal_layers(tmp_path):
    from tvm.s_tir.meta_schedule.database import JSONDatabase

    (path, options), records = strided_net(), tmp_path / "records"
    assert tvm_vx.tune(path, "imx8mp", records, trials=1, **options).npu["trials"] == 1
    tuning = tvm_vx.tune(path, "imx8mp", records, trials=8, **options)
    result = tuning.npu
    assert "times as fast" in tuning.lines()[1] and "stride native -> " in tuning.lines()[2]
    assert result["tuned_ms"] == pytest.approx(
        tvm_vx.inspect(tvm_vx.compile(path, "imx8mp", tuning_records=records, **options)).latency_ms["likely"], rel=0.01
    )
    assert (result["resumed"], result["trials"]) == (1, 2)
    assert cycles(path, options, records) == result["tuned_cycles"] < cycles(path, options) == result["default_cycles"]
    other = strided_net(1, "Tanh")
    assert cycles(*other, records) < cycles(*other)
    assert "hold nothing" in tvm_vx.compile(path, "a733", tuning_records=records, **options).manifest.notes[-1]
    assert len(JSONDatabase(work_dir=str(records), allow_missing=False)) == len(Records(records).all)


@pytest.mark.sim
def test_npu_tuning_survives_a_driver_crash(tmp_path, monkeypatch):
    measure, count = DriverCompiler._measure, []

    def crashing(model, graph, name):
        count.append(name)
        if len(count) == 2:
            os.kill(model._driver.pid, signal.SIGABRT)
        return measure(model, graph, name)

    monkeypatch.setattr(DriverCompiler, "_measure", crashing)
    monkeypatch.setattr(DriverCompiler, "blocks", lambda model, graph, name: model._measure(graph, name))
    path, options = strided_net()
    result = tvm_vx.tune(path, "imx8mp", tmp_path / "records", **options).npu
    assert (result["trials"], len(count)) == (3, 3)
    default, crashed, last = (record for record in Records(tmp_path / "records").all if record.kind == "trial")
    assert (crashed.cost, list(crashed.choices.values())) == (FAILED, ["pool"])
    # The driver came back for the last trial. That form is slower, and the one that crashed must not win.
    assert default.cost < last.cost < FAILED
    assert (result["choices"], result["tuned_cycles"]) == ([], cycles(path, options))


@pytest.mark.sim
def test_a_winner_that_the_simulator_gets_wrong_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(npu.NpuTuner, "_agreement", lambda _, candidate: 3.0 if candidate.choices else 60.0)
    path, options = strided_net()
    result = tvm_vx.tune(path, "imx8mp", tmp_path / "records", **options).npu
    assert (result["choices"], result["tuned_cycles"]) == ([], result["default_cycles"])


@pytest.mark.parametrize("dense", [False, True])
def test_every_cpu_tiling_gives_the_right_answer(net, dense):
    x = net.input(7, 19) if dense else net.input(2, 6, 7, 21)
    y = (
        net.MatMul(x, net.weights(19, 21))
        if dense
        else net.Conv(x, net.weights(22, 3, 2, 3), group=2, strides=[1, 2], pads=[1, 2, 0, 0])
    )
    path, sample = saved(net, y), {"x": net.samples(1)["x"][0]}
    graph, expected = read_function(tvm_vx.load(path).module["main"]), source_runtime(path).run(sample)[y]
    machine = machine_for(Host())
    for at, tiling in enumerate(
        schedules.tilings(next(node for node in graph.nodes if node.op in ("dense", "conv2d")))
    ):
        schedule = schedules.Schedule(
            *tiling, unroll=1 << at % 3, channels_outside=at % 2 == 0, parallel=at % 4 == 0, planes=1 + at % 2
        )
        built = build_functions(
            {"main": graph}, machine, dict.fromkeys((x.name for x in tasks_of(graph, machine)), schedule)
        )
        np.testing.assert_allclose(CpuCode(built, [], None).run("main", [sample["x"]])[0], expected, atol=1e-4)


def test_cpu_tuning_resumes_and_its_records_apply(tmp_path):
    first, second = (
        tvm_vx.tune(DIGITS_MODEL, "llvm", tmp_path / "records", trials=trials, threads=1).cpu for trials in (4, 9)
    )
    assert [(each["trials"], each["resumed"]) for each in (first, second)] == [(4, 0), (5, 4)]
    assert second["layers"][0]["name"] == "lstm"
    package = tvm_vx.compile(DIGITS_MODEL, "llvm", tuning_records=tmp_path / "records")
    assert (package.manifest.notes, tvm_vx.verify(DIGITS_MODEL, package, DIGITS_TEST, min_sqnr=60).passed) == (
        [],
        True,
    )


def test_metaschedule_opens_and_replays_every_record_of_a_convolution(net, tmp_path):
    import tvm
    from tvm.s_tir.meta_schedule.database import JSONDatabase

    path = saved(net, net.Conv(net.input(1, 16, 6, 6), net.weights(16, 16, 1, 1)))
    tvm_vx.tune(path, "llvm", tmp_path / "records", trials=4, threads=1)
    found = JSONDatabase(work_dir=str(tmp_path / "records"), allow_missing=False).get_all_tuning_records()
    assert len(found) == len(Records(tmp_path / "records").all) >= 4
    for record in found:
        before = str(record.workload.mod)
        record.trace.apply_to_schedule(replayed := tvm.s_tir.Schedule(record.workload.mod), remove_postproc=False)
        assert str(record.workload.mod) == before
        assert "tvm_vx.record" in str(replayed.mod)


@pytest.mark.parametrize(("seconds", "wins"), [(0.5, True), (0.98, False)])
def test_a_recorded_schedule_is_built_only_if_it_is_clearly_faster(net, tmp_path, seconds, wins):
    """Timings are made up, since real ones are too noisy to say which schedule has to win."""
    path, machine = saved(net, net.MatMul(net.input(7, 19), net.weights(19, 21))), machine_for(Host())
    (task,) = tasks_of(tvm_vx.load(path).graph, machine)
    default = schedules.as_choices(task.default)
    other = {"tiling": "channels 1 1", "unroll": 1, "channels_outside": False, "parallel": False}  # As version 0.1.0.
    records = Records(tmp_path / "records", create=True)
    for choices, cost in ((default, 1.0), (other, seconds)):
        records.add(Record("kernel", machine.name, task.name, choices, cost), {})
    (layer,) = tvm_vx.tune(path, "llvm", tmp_path / "records", trials=2).cpu["layers"]
    assert (layer["default_seconds"], layer["tuned_seconds"]) == (1.0, seconds if wins else 1.0)
    plain, package = (tvm_vx.compile(path, "llvm", tuning_records=each).files for each in (None, tmp_path / "records"))
    assert (package != plain) == wins
    chosen = winners(records, [task], machine)
    records.add(Record("kernels together", machine.name, key_of(chosen), {}, 1.1, {"default_seconds": 1.0}), {})
    assert tuned_schedules(records, tvm_vx.load(path).graph, machine) == {task.name: task.default}
    assert "Nothing was gained" in tvm_vx.tune(path, "llvm", tmp_path / "records", trials=2).lines()[1]


def test_records_of_version_0_1_0_serve_a_layer_that_now_has_its_channels_last(net, tmp_path):
    y = net.Relu(net.Conv(net.input(1, 32, 5, 3), net.weights(64, 32, 3, 3)))
    path, machine = saved(net, net.Conv(y, net.weights(16, 64, 1, 1))), machine_for(Host())
    task = tasks_of(graph := tvm_vx.load(path).graph, machine)[0]
    assert task.name.endswith("NHWC")
    usual = {key: value for key, value in schedules.as_choices(task.default).items() if key not in ("band", "strip")}
    records = Records(tmp_path / "records", create=True)
    for choices, cost in (({}, 1.0), ({"tiling": "channels 1 1"}, 0.5), ({"tiling": "pixels 1 1"}, 0.1)):
        records.add(Record("kernel", machine.name, task.name.rpartition(", NCHW")[0], usual | choices, cost), {})
    assert tuned_schedules(records, graph, machine) == {task.name: replace(task.default, rows=1, vectors=1)}
    assert tvm_vx.tune(path, "llvm", tmp_path / "records", trials=3).cpu["resumed"] == 3


@pytest.fixture
def boards(without_torch):
    tracker = Tracker(host="127.0.0.1", port=19190, port_end=19290, silent=True)
    servers = [
        Server(
            host="127.0.0.1",
            port=19300,
            port_end=19400,
            tracker_addr=("127.0.0.1", tracker.port),
            key="board",
            silent=True,
        )
        for _ in range(2)
    ]
    connection = tvm_vx.runtime.rpc.Tracker("127.0.0.1", tracker.port, "board")
    from tvm import rpc

    while connection.servers(rpc.connect_tracker("127.0.0.1", tracker.port)) < 2:
        time.sleep(0.1)
    yield servers, {"rpc_tracker": f"127.0.0.1:{tracker.port}", "rpc_key": "board"}
    for each in (*servers, tracker):
        each.terminate()


@pytest.mark.long
def test_running_and_tuning_on_two_servers_of_which_one_is_lost(boards, digits_package, tmp_path):
    servers, remote = boards
    samples = {"image": np.load(DIGITS_TEST)["image"][:4]}
    assert tvm_vx.verify(DIGITS_MODEL, digits_package, samples, **remote).passed
    with pytest.raises(tvm_vx.SdkError, match="On the board: The NPU's device node"):
        tvm_vx.run(digits_package, samples, device="npu", **remote)
    with pytest.raises(tvm_vx.InputError, match="no server with the key 'other'"):
        tvm_vx.run(digits_package, **remote | {"rpc_key": "other"})

    def lose_one():
        while not (tmp_path / "records" / "database_tuning_record.json").exists() and not finished.wait(0.02):
            pass
        servers[0].terminate()

    finished, saboteur = threading.Event(), threading.Thread(target=lose_one)
    saboteur.start()
    try:
        result = tvm_vx.tune(DIGITS_MODEL, "llvm", tmp_path / "records", trials=18, **remote).cpu
    finally:
        finished.set()
        saboteur.join()
    assert result["trials"] + result["lost"] == 18
    assert result["lost"] <= 2


@pytest.mark.sim
@pytest.mark.long
def test_npu_trials_are_timed_on_two_servers_of_which_one_is_lost(boards, tmp_path, monkeypatch):
    (servers, remote), (path, options), run, sessions = boards, strided_net(), tvm_vx.runtime.rpc.RemoteBackend.run, []
    both = threading.Barrier(2, action=servers[0].terminate, timeout=120)

    def losing_one(backend, inputs):
        """The default has a batch to itself. The two other forms have to meet here, each on its server."""
        if backend not in sessions:
            sessions.append(backend)
            if len(sessions) in (2, 3):
                both.wait()
        return run(backend, inputs)

    monkeypatch.setattr(tvm_vx.runtime.rpc.RemoteBackend, "run", losing_one)
    first, second = (tvm_vx.tune(path, "imx8mp", tmp_path / "records", **options, **remote).npu for _ in range(2))
    assert [(each["trials"], each["lost"], each["basis"]) for each in (first, second)] == [(2, 1, "sim"), (1, 0, "sim")]


@pytest.mark.sim
def test_cells_and_directions_reach_the_tuner_and_the_saved_plan(net, tmp_path):
    weights = net.weights(2, 32, 6, scale=0.4), net.weights(2, 32, 8, scale=0.4)
    path, samples = (
        saved(net, net.LSTM(net.input(3, 1, 6), *weights, hidden_size=8, direction="bidirectional")),
        net.samples(16),
    )
    tvm_vx.tune(path, "imx8mp", tmp_path / "records", trials=3, calibration=samples)
    records = Records(tmp_path / "records")
    default, *others = (each for each in records.all if each.kind == "trial")
    assert sorted(json.loads(key)[0] for each in others for key in list(each.choices)[-1:]) == ["cells", "directions"]
    assert default.details["cycles"] not in [each.details["cycles"] for each in others]
    for trial in (default, *others):  # Whichever won, each is made the winner in turn.
        records.add(replace(trial, kind="model"), {})
        options = {"tuning_records": tmp_path / "records", "save_quantization": tmp_path / "plan.toml"}
        package = tvm_vx.compile(path, "imx8mp", calibration=samples, **options)
        again = tvm_vx.compile(path, "imx8mp", quantization=tmp_path / "plan.toml")
        assert tvm_vx.inspect(package).total_cycles == trial.details["cycles"]
        assert again.folder("regions") == package.folder("regions")
        assert tvm_vx.verify(path, package, samples).passed


def test_a_tuned_plan_is_applied_only_to_its_own_graph(monkeypatch):
    monkeypatch.setattr(sdk, "find", lambda: None)
    path, options = strided_net()
    imported = stages.import_model(path, "imx8mp", tvm_vx.Options(**options))
    planned = stages.plan(stages.prepare(imported))
    usual = planned.plan
    other = replace(usual, layers={name: replace(each, levels=63) for name, each in usual.layers.items()})
    for graph, levels in ((graph_key(planned.graph), 63), ("another", 255)):
        records, details = Records(), {"plan": plan_text(other), "graph": graph}
        records.add(Record("model", imported.target.chip.simulator_id, model_key(planned), {}, 1, details), {})
        assert [each.levels for each in tuned(records, imported).planned.plan.layers.values()] == [levels]
    with_offsets = {name: replace(each, rounding_offsets=b"1") for name, each in usual.layers.items()}
    assert len({plan_key(each) for each in (usual, other, replace(usual, layers=with_offsets))}) == 3


def test_a_gain_that_a_price_list_calls_a_loss_is_not_safe():
    usual = Cost(2.0, 9.0, listed=[1.0, 1.0])
    assert Cost(1.9, 8.0, listed=[0.9, 1.0]).is_safely_below(usual)
    assert not Cost(1.9, 8.0, listed=[0.9, 1.1]).is_safely_below(usual)


def test_the_cost_model_goes_by_prices_and_learns_from_trials():
    def candidate(key):
        return meta.candidate(meta.keyed(choosing("model", {}, {}), key))

    context = meta.choosing_context(choosing("model", {}, {}).mod, "model")
    offer = OpenChoice(["given", "near", "far"], "given", None, 100, {"given": 10, "near": 11, "far": 20})
    model, candidates = ChangeModel(), [candidate("near"), candidate("far")]
    for option in ("near", "far"):
        model.expect(option, Change.of("tiles", offer, option))
    near, far = model.predict(context, candidates)
    results = [ms.runner.RunnerResult([seconds], None) for seconds in (2.0, 3.0, 1.0)]
    model.update(context, [candidate("usual"), *candidates], results)
    assert near > far
    assert (model.predict(context, candidates) / (near, far)).tolist() == pytest.approx([2 / 3, 4 / 3])
