import contextlib
import functools
import os
import shutil

import hypothesis
import pytest

import tvm_vx
from scripts.common import corpus
from scripts.common.onnx_graphs import Net
from tests.support import DIGITS
from tvm_vx.cli import main
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.runtime.driver import sdk

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def _missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


def pytest_runtest_setup(item):
    if item.get_closest_marker("sim") and sdk.find() is None:
        _missing("the vendor's simulator is not installed; on x86-64 Linux run `vxc sdk install`")


@pytest.fixture
def needs():
    def check(*programs):
        for program in programs:
            if shutil.which(program) is None:
                _missing(f"{program} is not installed")

    return check


@pytest.fixture(scope="session")
def _compilers():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda *arguments: stack.enter_context(DriverCompiler(*arguments)))


@pytest.fixture(autouse=True)
def _one_driver_checks_every_compile(request, monkeypatch, _compilers):
    """Each new driver process spends seconds on its shaders. The tests of exports and of tuning start their own."""

    def check(own, graph, name):
        _compilers(own._sdk, own._simulator_id).blocks(graph, name)

    if request.path.parent.name not in ("export", "tuning"):
        monkeypatch.setattr(DriverCompiler, "check_export", check)


@pytest.fixture
def without_torch(tmp_path_factory, monkeypatch):
    """For child processes. TVM imports PyTorch where it is installed, which takes seconds."""
    (folder := tmp_path_factory.mktemp("hidden")).joinpath("torch.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def entry():
    def find(name):
        if not corpus.FOLDER.is_dir():
            pytest.skip(f"the model corpus is not at {corpus.FOLDER}")
        return corpus.entries([name])[0]

    return find


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def vxc(capsys, tmp_path, monkeypatch):
    """Runs the command in a scratch folder, and gives its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def digits_package(tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "digits.tar"
    tvm_vx.compile(DIGITS / "model.onnx", "imx8mp", path, calibration=DIGITS / "calibration.npz")
    return path
