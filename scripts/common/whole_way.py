"""Taking a model from its file to exports that run, by the commands that a user types."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import tvm_vx
from scripts.common.c_projects import STRICT
from tvm_vx.files import digest
from tvm_vx.runtime.driver import sdk

FORMATS = ("c", "tar", "cpp", "nbg", "tflite")
_FILES = {"c": "c", "cpp": "cpp", "tar": "model.tar", "nbg": "model.nb", "tflite": "model.tflite"}
_BUILD = f"CFLAGS='{STRICT}' cmake -B build -DCMAKE_BUILD_TYPE=Debug >/dev/null && cmake --build build >/dev/null"
_SELF_TEST = "build/main --self-test"
_UNSUITED = "Use --output-format"
# `compile` goes on after these, but each means that we have a fault to find.
_ALARMS = ("is far from", "Please report")


@dataclass(frozen=True)
class Job:
    name: str
    model: Path
    chip: str
    flags: Sequence[str] = ()
    calibration: Path | None = None
    test: Path | None = None
    verify_flags: Sequence[str] = ()
    formats: Sequence[str] = ("c",)
    """The model is verified if "tar" is among them."""
    patience: float = 0.0
    """If the C project's self-test takes more seconds than this, the other formats' are not run."""
    calibration_for_tflite: Path | None = None
    """A TFLite file gains from samples even where the model is quantized already."""


@dataclass
class Outcome:
    formats: dict[str, str] = field(default_factory=dict)
    """"passed", "same NBG" or "untested". A format that does not suit the model is left out."""
    test_seconds: float = 0.0
    inspection: dict[str, Any] = field(default_factory=dict)
    verification: dict[str, Any] = field(default_factory=dict)
    tflite: dict[str, Any] = field(default_factory=dict)
    """What `inspect` and `verify` say of the TFLite file."""
    failure: str = ""


class StepFailed(Exception):
    pass


class _Steps:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder, self.outcome = job, folder, Outcome()

    @property
    def _is_slow(self) -> bool:
        return self.outcome.test_seconds > self._job.patience

    def _logged(self, what: str, result: subprocess.CompletedProcess[str], allowed: Sequence[int] = (0,)) -> str:
        with (self._folder / "log.txt").open("a") as log:
            log.write(f"$ {what}\n{result.stderr}{result.stdout[:2000]}\n")
        alarms = [
            line
            for line in result.stderr.splitlines()
            if "Trying again" not in line and any(alarm in line for alarm in _ALARMS)
        ]
        if result.returncode not in allowed or alarms:
            raise StepFailed(f"{what}: {' '.join(alarms) or (result.stdout + result.stderr).strip()[-600:]}")
        return result.stdout

    def _vxc(self, *arguments: object, allowed: Sequence[int] = (0,)) -> str:
        words = [str(each) for each in arguments]
        result = subprocess.run([sys.executable, "-m", "tvm_vx", *words], capture_output=True, text=True)
        return self._logged(" ".join(["vxc", *words]), result, allowed)

    def _export(self, kind: str) -> Path:
        job, output, plan = self._job, self._folder / _FILES[kind], self._folder / "plan.toml"
        flags: list[object] = [*job.flags, *["--precompile"] * (kind == "tar")]
        if kind == "tflite":
            flags += ["--calibration", job.calibration_for_tflite] if job.calibration_for_tflite else []
        elif plan.exists():
            flags += ["--quantization", plan]
        elif job.calibration:
            flags += ["--calibration", job.calibration, "--save-quantization", plan]
        self._vxc("compile", job.model, "--target", job.chip, *flags, "-f", kind, "-o", output)
        return output

    def _in_project(self, project: Path, commands: str) -> None:
        """In a shell that is set up for the simulator as the manual says."""
        script = f'eval "$("$0" -m tvm_vx sdk env --target "$1")" && {commands}'
        command = ["sh", "-c", script, sys.executable, self._job.chip]
        self._logged(commands, subprocess.run(command, cwd=project, capture_output=True, text=True))

    def _tested_project(self, project: Path) -> float:
        """The self-test's seconds. A project that has passed is not run again, whichever compiler wrote it."""
        record = self._folder.parent / "passed" / folder_digest(project)
        self._in_project(project, _BUILD)
        if not record.exists():
            start = time.monotonic()
            self._in_project(project, _SELF_TEST)
            record.parent.mkdir(exist_ok=True)
            record.write_text(str(time.monotonic() - start))
        return float(record.read_text())

    def c(self) -> str:
        self.outcome.test_seconds = self._tested_project(self._export("c"))
        return "passed"

    def cpp(self) -> str:
        if self._is_slow:
            self._in_project(self._export("cpp"), _BUILD)
            return "untested"
        self._tested_project(self._export("cpp"))
        return "passed"

    def _tested_file(self, path: Path) -> str:
        if not self._is_slow:
            self._vxc("selftest", path, "--device", "sim")
            return "passed"
        graphs = [each.read_bytes() for each in (self._folder / "c").glob("*.nb")]
        content = _members(path) if path.suffix == ".tar" else path.read_bytes()
        return "same NBG" if graphs and all(graph in content for graph in graphs) else "untested"

    def _verified(self, path: Path) -> dict[str, Any]:
        job = self._job
        return dict(
            json.loads(
                self._vxc("verify", job.model, path, "-i", job.test, *job.verify_flags, "--json", allowed=(0, 1))
            )
        )

    def tflite(self) -> str | None:
        """Exporting it has compared the simulator with LiteRT."""
        if (file := self._if_suited("tflite")) is None:
            return None
        report = json.loads(self._vxc("inspect", file, "--json"))
        self.outcome.tflite = {key: report[key] for key in ("npu_regions", "latency_ms", "fallbacks", "delegate")}
        self.outcome.tflite["verification"] = self._verified(file)
        # On the CPU a model that amplifies rounding, such as MoveNet, can give the self-test nothing to judge by.
        printed = self._vxc("selftest", file, "--device", "cpu", allowed=(0, 1))
        if "PASS" not in printed and "UNDECIDED" not in printed:
            raise StepFailed(f"vxc selftest: {printed.strip()}")
        return "passed"

    def tar(self) -> str:
        package = self._export("tar")
        report = json.loads(self._vxc("inspect", package, "--json"))
        self.outcome.inspection = {key: report[key] for key in ("macs", "latency_ms", "fallbacks")}
        self.outcome.verification = self._verified(package)
        return self._tested_file(package)

    def nbg(self) -> str | None:
        file = None if self.outcome.inspection.get("fallbacks") else self._if_suited("nbg")
        return self._tested_file(file) if file else None

    def _if_suited(self, kind: str) -> Path | None:
        try:
            return self._export(kind)
        except StepFailed as error:
            if _UNSUITED in str(error):
                return None
            raise

    def take(self) -> None:
        steps = {"c": self.c, "tar": self.tar, "cpp": self.cpp, "nbg": self.nbg, "tflite": self.tflite}
        for kind in self._job.formats:
            if result := steps[kind]():
                self.outcome.formats[kind] = result
        if not all(
            each.get("passed", True)
            for each in (self.outcome.verification, self.outcome.tflite.get("verification", {}))
        ):
            raise StepFailed("vxc verify: FAIL")


def _members(archive: Path) -> bytes:
    return b"".join(tvm_vx.Package.open(archive).files.values())


def folder_digest(folder: Path) -> str:
    """Of its sources, and the SDK that they run on. The package's folders include links."""
    files = []
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = sorted(set(children) - {"build", "__pycache__"})
        files += [Path(parent, name) for name in sorted(names)]
    return digest(sdk.require().version, *(path.read_bytes() for path in files))


def _resumed(job: Job, folder: Path, source: str) -> Outcome:
    """A success is kept until the compiler or the job changes."""
    record, stamp = folder / "outcome.json", digest(source, repr(job), job.model.read_bytes())
    if record.exists() and (kept := json.loads(record.read_text()))["stamp"] == stamp and not kept["failure"]:
        return Outcome(**{key: value for key, value in kept.items() if key != "stamp"})
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    steps = _Steps(job, folder)
    try:
        steps.take()
    except StepFailed as error:
        steps.outcome.failure = str(error)
    record.write_text(json.dumps({"stamp": stamp, **asdict(steps.outcome)}))
    print(f"{job.chip} {job.name}: {steps.outcome.failure or 'passed'}", file=sys.stderr, flush=True)
    return steps.outcome


def outcomes(jobs: Sequence[Job], work: Path, at_once: int) -> Iterator[Outcome]:
    """Each job keeps its exports and its log in `work`/CHIP/NAME."""
    if at_once > 1:
        os.environ |= dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "TVM_NUM_THREADS"), "1")
    source = folder_digest(Path(tvm_vx.__file__).parent)
    with ThreadPoolExecutor(at_once) as pool:
        yield from pool.map(lambda job: _resumed(job, work.absolute() / job.chip / job.name, source), jobs)
