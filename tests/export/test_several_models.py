"""Several exported models in one program."""

import re
import subprocess

import numpy as np
import pytest

import tvm_vx
from scripts.common import c_projects
from scripts.common.onnx_graphs import Net
from tests.support import saved
from tvm_vx.export.projects.naming import default_name
from tvm_vx.formats import sqnr_db
from tvm_vx.runtime.driver import sdk

pytestmark = pytest.mark.sim

USER = """
#include "{header}"
int run_{name}(const void* input, void* output) {{
  {prefix}_model* model = {prefix}_model_create();  /* It stays open beside the other. */
  return !model || {prefix}_model_run(model, &input, &output);
}}
"""
PROGRAM = """
#include <stdio.h>
int run_a(const void*, void*), run_b(const void*, void*);
int main(void) {
  float input[16], outputs[16];
  if (fread(input, 4, 16, fopen("input", "rb")) != 16 || run_a(input, outputs) || run_b(input, outputs + 8)) return 1;
  return fwrite(outputs, 4, 16, fopen("outputs", "wb")) != 16;
}
"""
PARENT = """
cmake_minimum_required(VERSION 3.16)
project(app C CXX)
add_subdirectory(a)
add_subdirectory(b)
add_executable(main main.c use_a.c use_b.c)
target_link_libraries(main a_model b_model)
"""


def layer(seed):
    """Its last operator runs on the CPU, so that the models' kernels have the same names too."""
    net = Net(seed)
    weights = net.weights(16, 8, scale=0.2)
    return saved(net, net.Atan(net.MatMul(net.input(1, 16), weights))), weights


SAMPLES = np.random.default_rng(0).normal(size=(32, 1, 16)).astype(np.float32)


def export(folder, seed, output_format="c", **options):
    path, weights = layer(seed)
    package = tvm_vx.compile(path, "imx8mp", folder, output_format=output_format, calibration=SAMPLES, **options)
    return package, np.arctan(SAMPLES[0] @ weights)


def write_program(folder, header, prefix):
    for name in "ab":
        source = USER.format(name=name, header=header.format(name), prefix=prefix.format(name))
        (folder / f"use_{name}.c").write_text(source)
    (folder / "main.c").write_text(PROGRAM)
    (folder / "CMakeLists.txt").write_text(PARENT)


def check_program(main, package, expected):
    SAMPLES[0].tofile(main.parent / "input")
    result = c_projects.simulated(main, package)
    assert result.returncode == 0, result.stdout + result.stderr
    got = np.fromfile(main.parent / "outputs", np.float32).reshape(2, 1, 8)
    assert min(map(sqnr_db, expected, got)) > 25


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two models")
    (package, first), (_, second) = export(folder / "a", 1, name="a"), export(folder / "b", 2, name="b")
    return folder, package, [first, second]


@pytest.mark.parametrize(("header", "prefix"), [("{}_model.h", "{}"), ("{}/vx_model.h", "vx")])
def test_each_of_two_subdirectories_computes_its_own_model(pair, header, prefix):
    folder, package, expected = pair
    write_program(folder, header, prefix)
    check_program(c_projects.build(folder, optimized=False, target="main"), package, expected)


def test_the_libraries_share_one_symbol_which_holds_the_drivers_context(pair):
    write_program(folder := pair[0], "{}_model.h", "{}")
    build = c_projects.build(folder, optimized=False, target="main").parent

    def defined(name):
        listed = subprocess.check_output(["nm", "-g", "--defined-only", build / name / "libvx_model.a"], text=True)
        return set(re.findall(r"^\w+ \w (\w+)$", listed, re.MULTILINE))

    assert defined("a") & defined("b") == {"vx_process_2"}


def test_a_header_that_could_be_either_models_is_an_error(pair):
    write_program(folder := pair[0], "vx_model.h", "vx")
    with pytest.raises(RuntimeError, match=r"Two models have a vx_model\.h"):
        c_projects.build(folder, optimized=False, target="main")
    (folder / "both.c").write_text('#include "a/vx_model.h"\n#include "b/vx_model.h"\n')
    said = subprocess.run(["cc", "-fsyntax-only", "both.c"], cwd=folder, capture_output=True, text=True).stderr
    assert "Include b_model.h instead" in said


def test_one_subdirectory_still_serves_under_the_manuals_names(pair, tmp_path):
    (tmp_path / "main.c").write_text('#include "vx_model.h"\nint main(void) { return vx_model_input_count() != 1; }\n')
    (tmp_path / "CMakeLists.txt").write_text(
        f'cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_subdirectory("{pair[0]}/a" a)\n'
        "add_executable(main main.c)\ntarget_link_libraries(main vx_model)\n"
    )
    assert c_projects.simulated(c_projects.build(tmp_path, optimized=False, target="main"), pair[1]).returncode == 0


def test_two_models_that_were_given_one_name_do_not_link(tmp_path):
    write_program(tmp_path, "{}/vx_model.h", "vx")
    libraries = []
    for seed, folder in enumerate("ab"):
        export(tmp_path / folder, seed, name="same")
        main = c_projects.build(tmp_path / folder, optimized=False, target="vx_model")
        libraries.append(main.with_name("libvx_model.a"))
    command = ["cc", "main.c", "use_a.c", "use_b.c", *libraries, "-lm", sdk.require().openvx]
    assert "multiple definition" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr


@pytest.mark.long
def test_two_cpp_projects_each_find_their_own_cpu_code(tmp_path, vxc, monkeypatch):
    (package, first), (_, second) = (export(tmp_path / name, ord(name), "cpp", name=name) for name in "ab")
    for name, value in re.findall(r"export (\w+_ROOT)=(.*)", vxc("sdk", "env")[1]):
        monkeypatch.setenv(name, value)
    write_program(tmp_path, "{}_model.h", "{}")
    check_program(c_projects.build(tmp_path, optimized=False, target="main"), package, [first, second])


def test_the_default_name_follows_the_weights_and_not_the_folder():
    first, again, other = (default_name(tvm_vx.load(layer(seed)[0])) for seed in (1, 1, 2))
    assert first == again != other
    assert re.fullmatch("model_[0-9a-f]{8}", first)


@pytest.mark.parametrize("name", ["", "2nd", "a-b", "a;b", "vx", "vx_board", "é", "a\n"])
def test_a_name_that_c_cannot_take_is_refused(name, tmp_path):
    with pytest.raises(tvm_vx.InputError, match="cannot start a C name"):
        tvm_vx.compile(layer(0)[0], "imx8mp", tmp_path, output_format="c", name=name)


@pytest.mark.parametrize("chip", ["a311d", "v853"])
def test_a_project_for_any_board_tests_itself_on_the_simulator(chip, tmp_path):
    package = tvm_vx.compile(layer(0)[0], chip, tmp_path, output_format="c", calibration=SAMPLES)
    result = c_projects.simulated(c_projects.build(tmp_path, optimized=False), package, "--self-test")
    assert (result.returncode, "a stand-in" in result.stdout) == (0, chip == "a311d"), result.stdout
