"""One package for several input shapes."""

import json

import numpy as np
import pytest

import tvm_vx
from scripts.common import c_projects
from tests.support import saved
from tvm_vx.formats import sqnr_db

WIDTHS = (12, 40, 24)


def lines(net):
    x = net.Relu(net.Conv(net.input(1, 8, 4, "width"), net.weights(96, 8, 3, 3)))
    return saved(net, net.Conv(net.Relu(net.Conv(x, net.weights(192, 96, 1, 3))), net.weights(8, 192, 2, 1)))


def samples(net, width, count=32):
    return net.random.normal(size=(count, 1, 8, 4, width)).astype(np.float32)


def test_each_shape_is_right_and_the_weights_are_stored_once(net, vxc, tmp_path):
    np.save("cal.npy", samples(net, 24))
    common = "compile", (path := lines(net)), "--target", "imx8mp", "--calibration", "cal.npy"
    assert vxc(*common, "--input-shapes", "x:1x8x4x24", "-o", "one.tar")[0] == 0
    code, _, said = vxc(*common, *(f"--input-shapes=x[1,8,4,{width}]" for width in WIDTHS), "-o", "all.tar")
    assert code == 0
    assert "once for each shape" in said
    assert (tmp_path / "all.tar").stat().st_size < 1.1 * (tmp_path / "one.tar").stat().st_size
    assert [*json.loads(vxc("inspect", "all.tar", "--json")[1])["entry_points"]] == ["main", "shape2", "shape3"]
    for width in WIDTHS:
        assert tvm_vx.verify(path, "all.tar", samples(net, width, 4)).sqnr_db > 25
    assert vxc("selftest", "all.tar", "--device", "cpu")[0] == 0
    with pytest.raises(tvm_vx.InputError, match=r"takes x:\[1,8,4,12\]; or x:\[1,8,4,40\]"):
        tvm_vx.run("all.tar", samples(net, 13))
    with pytest.raises(tvm_vx.InputError, match="Did you mean 'shape"):
        tvm_vx.run("all.tar", entry_point="shape4")
    assert vxc(*common, "--input-shapes", "x:1,8,4,24", "--input-shapes", "x:1,8,4,12", "-f", "nbg")[0] == 2


def test_shapes_that_no_one_plan_suits_are_right_all_the_same(net, caplog):
    path, gains = lines(net), {12: 0.001, 40: 1}
    shapes = [{"x": [1, 8, 4, width]} for width in gains]
    calibration = [gain * samples(net, width) for width, gain in gains.items()]
    package = tvm_vx.compile(path, "imx8mp", input_shapes=shapes, calibration=calibration)
    assert "several sets of weights" in caplog.text
    for width, gain in gains.items():
        assert tvm_vx.verify(path, package, gain * samples(net, width, 4)).sqnr_db > 25


def running_sum(net):
    total = net.Add(net.input(1, 4, name="before"), net.ReduceSum(net.input("rows", 4, name="x"), [0]))
    shapes = [{"x": [rows, 4]} for rows in (1, 5)]
    return saved(net, [net.Neg(total), total]), {"input_shapes": shapes, "state": {total: "before"}}


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.sim)])
def test_shapes_share_their_state(net, device):
    path, options = running_sum(net)
    steps = [net.weights(rows, 4) for rows in (5, 1, 1, 5)]
    with tvm_vx.Runner(tvm_vx.compile(path, "imx8mp", **options), device) as runner:
        *_, last = (next(iter(runner.run({"x": step}).values())) for step in steps)
    assert sqnr_db(-np.concatenate(steps).sum(0, keepdims=True), last) > 90


HANDING_OVER = """
#include <stdio.h>
#include <stdlib.h>
#include "sum_model.h"
#include "shape2/sum_shape2_model.h"
int main(void) {
  float rows[20], made[4];
  void* state = malloc(sum_model_state_bytes());
  for (int i = 0; i < 20; ++i) rows[i] = (float)i;
  sum_shape2_model* five = sum_shape2_model_create();
  sum_model* one = sum_model_create();
  if (sum_shape2_model_run(five, (const void*[]){NULL, rows}, (void*[]){NULL, NULL})) return 1;
  if (sum_shape2_model_save_state(five, state) || sum_model_load_state(one, state)) return 1;
  if (sum_model_run(one, (const void*[]){NULL, rows}, (void*[]){made, NULL})) return 1;
  return printf("%g %d", made[3], sum_model_best(one, 0)) < 0;
}
"""


@pytest.mark.sim
def test_c_projects_hand_their_state_over(net, needs, tmp_path):
    needs("cmake")
    path, options = running_sum(net)
    package = tvm_vx.compile(path, "imx8mp", project := tmp_path / "sum", output_format="c", name="sum", **options)
    (project / "main.c").write_text(HANDING_OVER)
    with (project / "CMakeLists.txt").open("a") as rules:
        rules.write("add_subdirectory(shape2)\ntarget_link_libraries(main sum_shape2_model)\n")
    result = c_projects.simulated(c_projects.build(project, optimized=False, target="main"), package)
    assert result.stdout.endswith(f"{-(3 + 7 + 11 + 15 + 19) - 3} 0")
