"""Threads, forks and unfit inputs, in Python and in C."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvm_vx
from scripts.common import c_projects
from scripts.common.onnx_graphs import Net
from tests.support import saved
from tvm_vx.formats import sqnr_db
from tvm_vx.runtime.driver import sdk

NET = Net()
WEIGHTS = NET.weights(64, 64)
MODEL, SAMPLES = saved(NET, NET.MatMul(NET.input(1, 64), WEIGHTS)), NET.samples(32)["x"]
PROGRAM = """
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include "vx_model.h"
static vx_model* model;
static float inputs[16][64], outputs[16][64];
static int run(int at) {
  const void* input = inputs[at];
  void* output = outputs[at];
  return vx_model_run(model, &input, &output);
}
static void* every_other(void* first) {
  for (int at = *(int*)first; at < 16; at += 2) run(at);
  return NULL;
}
int main(void) {
  pthread_t threads[2];
  int firsts[2] = {0, 1}, status;
  if (fread(inputs, sizeof inputs, 1, fopen("in", "rb")) != 1 || !(model = vx_model_create())) return 1;
  for (int i = 0; i < 2; ++i) pthread_create(&threads[i], NULL, every_other, &firsts[i]);
  for (int i = 0; i < 2; ++i) pthread_join(threads[i], NULL);
  FILE* file = fopen("out", "wb");
  if (fwrite(outputs, sizeof outputs, 1, file) != 1 || fclose(file)) return 2;
  if (!fork()) _exit(!(run(0) && strstr(vx_model_error(), "forked")));
  if (wait(&status) < 0 || status || run(0)) return 3;
  for (int i = 0; i < 64; ++i) inputs[1][i] *= 20;
  outputs[1][0] = NAN;
  if (run(1) != VX_MODEL_BAD_INPUT || !strstr(vx_model_error(), "saturates") || isnan(outputs[1][0])) return 4;
  inputs[2][63] = NAN;
  if (run(2) != VX_MODEL_BAD_INPUT || !strstr(vx_model_error(), "NaN")) return 5;
  memset(inputs[3], 0, sizeof inputs[3]);
  return run(3) ? 6 : 0;
}
"""


@pytest.fixture(scope="module")
def package():
    return tvm_vx.compile(MODEL, "imx8mp", calibration=SAMPLES)


def is_right(runner, at):
    (result,) = runner.run({"x": SAMPLES[at]}).values()
    return sqnr_db(SAMPLES[at] @ WEIGHTS, result) > 25


@pytest.mark.parametrize(("device", "count"), [("cpu", 1000), pytest.param("sim", 12, marks=pytest.mark.sim)])
def test_each_thread_gets_its_own_result_and_a_fork_no_wrong_one(package, device, count):
    with tvm_vx.Runner(package, device) as runner:
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(lambda at: is_right(runner, at % 32), range(count)))
        assert all(is_right(runner, at) for at in range(4))
        if not (child := os.fork()):
            status = 1
            try:
                status = int(not all(is_right(runner, at) for at in range(8)))
            except tvm_vx.InputError as error:
                status = 7 * ("before a fork" in str(error))
                runner.close()
            finally:
                os._exit(status)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == {"cpu": 0, "sim": 7}[device]
        assert is_right(runner, 0)


@pytest.mark.sim
@pytest.mark.parametrize("output_format", ["c", "cpp"])
def test_a_project_takes_turns_and_fails_on_unfit_inputs(output_format, tmp_path):
    made = tvm_vx.compile(MODEL, "imx8mp", project := tmp_path / "p", output_format=output_format, calibration=SAMPLES)
    (project / "main.c").write_text(PROGRAM)
    flags = f"-DTIM_VX_ROOT={sdk.require().root}", "-DCMAKE_EXE_LINKER_FLAGS=-pthread"
    main = c_projects.build(project, *flags, optimized=False)
    SAMPLES[:16].tofile(main.parent / "in")
    assert c_projects.simulated(main, made).returncode == 0
    assert sqnr_db(SAMPLES[:16] @ WEIGHTS, np.fromfile(main.parent / "out", "f4").reshape(16, 1, 64)) > 30
    assert subprocess.run(["sha256sum", "--status", "-c", "exported.sha256"], cwd=project).returncode == 1
