"""Tuning records: a MetaSchedule JSON database in a folder, beside a file that gives the format's version.

Each record's trace samples its choices and carries them again by name, in an annotation. Reading goes by that
text alone, so records outlive changes to the options and to TVM, and a damaged file never reaches TVM's parser.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from tvm_vx.errors import InputError, first_line
from tvm_vx.files import PathLike, cache_root, digest, read_text, write_text

FORMAT_VERSION = 1
FAILED = 1e10
"""The cost of a trial that did not run, as MetaSchedule marks one."""
_VERSION_FILE, _WORKLOADS, _RECORDS = "format.json", "database_workload.json", "database_tuning_record.json"
_ANNOTATION = "tvm_vx.record"
_WHAT = "tuning records"


@dataclass(frozen=True)
class Record:
    kind: str
    """"kernel" and "kernels together" for a CPU; "trial" for an NPU, with "model" and "layer" for what won there."""
    machine: str
    """A CPU, or a chip's simulator id."""
    subject: str
    choices: Mapping[str, Any]
    cost: float
    """Seconds. The first records have estimated cycles for an NPU."""
    details: Mapping[str, Any] = field(default_factory=dict)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value


def _parsed(line: str) -> Record:
    (text,) = (each for each in _strings(json.loads(line)) if each.lstrip('"').startswith("{"))
    checksum, content = (json.loads(text.strip('"'))[key] for key in ("checksum", "record"))
    if digest(json.dumps(content)) != checksum:
        raise ValueError("it does not match its checksum")
    record = Record(**content)
    if not (isinstance(record.choices, dict) and isinstance(record.details, dict) and math.isfinite(record.cost)):
        raise ValueError("a field has the wrong type")
    return record


def choosing(subject: str, choices: Mapping[str, Any], options: Mapping[str, Sequence[Any]]) -> Any:
    """A schedule that only samples choices. Those of a whole model transform no loops, so its workload has none."""
    import tvm
    from tvm import te

    workload = te.create_prim_func([te.compute((1,), lambda _: 0)]).with_attr("tvm_vx.subject", subject)
    schedule = tvm.s_tir.Schedule(tvm.IRModule({"main": workload}))
    for knob, offered in options.items():
        schedule.sample_categorical(
            [*range(len(offered))], [1 / len(offered)] * len(offered), offered.index(choices[knob])
        )
    return schedule


def _as_json(record: Record, module: Any, schedule: Any, target: Any) -> tuple[Any, Any]:
    """A workload and a tuning record in MetaSchedule's own form."""
    import tvm
    from tvm.s_tir import meta_schedule

    content = json.loads(json.dumps(asdict(record)))
    text = json.dumps({"checksum": digest(json.dumps(content)), "record": content})
    workload = meta_schedule.database.Workload(module)
    schedule.annotate(schedule.get_sblock("root"), _ANNOTATION, text)
    made = meta_schedule.database.TuningRecord(schedule.trace, workload, [record.cost], tvm.target.Target(target), [])
    return workload.as_json(), made.as_json()


class Records:
    def __init__(self, folder: PathLike | None = None, create: bool = False) -> None:
        """With `create`, a folder that does not exist yet is an empty database."""
        self.folder = None if folder is None else Path(folder)
        self.all: list[Record] = []
        if self.folder is None or (create and (not self.folder.exists() or self._is_empty(self.folder))):
            return
        if not (self.folder / _VERSION_FILE).is_file():
            raise InputError(
                f"'{folder}' does not hold tuning records. Give a folder that `vxc tune -o` wrote, or a new name."
            )
        where = _VERSION_FILE
        try:
            if (
                version := json.loads(read_text(self.folder / _VERSION_FILE, _WHAT))["format_version"]
            ) != FORMAT_VERSION:
                raise InputError(
                    f"The tuning records '{folder}' have format version {version!r}, and this tvm-vx reads "
                    f"up to {FORMAT_VERSION}. Upgrade tvm-vx."
                )
            for number, line in enumerate(self._lines(_RECORDS), 1):
                where = f"line {number} of {_RECORDS}"
                self.all.append(_parsed(line))
        except InputError:
            raise
        except (LookupError, RecursionError, TypeError, ValueError) as error:
            raise InputError(
                f"The tuning records '{folder}' are damaged at {where} ({first_line(error)}). "
                "Remove that line, or tune again."
            ) from error

    @staticmethod
    def _is_empty(folder: Path) -> bool:
        return folder.is_dir() and not any(folder.iterdir())

    def _lines(self, name: str) -> list[str]:
        assert self.folder is not None
        text = read_text(self.folder / name, _WHAT) if (self.folder / name).exists() else ""
        return [line.strip() for line in text.split("\n") if line.strip()]

    def of(self, kind: str, machine: str, subject: str | None = None) -> list[Record]:
        return [
            each
            for each in self.all
            if (each.kind, each.machine) == (kind, machine) and subject in (None, each.subject)
        ]

    def touch(self) -> None:
        """Make the folder a database, even if nothing is ever added."""
        if self.folder is not None and not (self.folder / _VERSION_FILE).exists():
            write_text(self.folder / _VERSION_FILE, json.dumps({"format_version": FORMAT_VERSION}) + "\n")

    def add(self, record: Record, options: Mapping[str, Sequence[Any]]) -> None:
        """`options` lists what each choice was chosen from."""
        schedule = choosing(f"{record.kind} {record.machine} {record.subject}", record.choices, options)
        self.add_traced(record, schedule.mod, schedule, "llvm")

    def add_traced(self, record: Record, module: Any, schedule: Any, target: Any) -> None:
        """With the schedule of a workload. It is saved at once, so that an interrupt loses nothing."""
        self.all.append(record)
        if self.folder is None:
            return
        workload, made = _as_json(record, module, schedule, target)
        (locks := cache_root() / "locks").mkdir(parents=True, exist_ok=True)
        with FileLock(locks / digest(str(self.folder.resolve()))):
            self.touch()
            workloads, line = self._lines(_WORKLOADS), json.dumps(workload)
            if line not in workloads:
                workloads.append(line)
                write_text(self.folder / _WORKLOADS, "\n".join(workloads) + "\n")
            write_text(
                self.folder / _RECORDS,
                "\n".join([*self._lines(_RECORDS), json.dumps([workloads.index(line), made])]) + "\n",
            )
