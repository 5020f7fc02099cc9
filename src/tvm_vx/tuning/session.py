"""`tvm_vx.tune`."""

import logging
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import tvm

from tvm_vx import stages
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.errors import InputError
from tvm_vx.export.packaging import cross_flags
from tvm_vx.files import PathLike
from tvm_vx.frontend.model import Model
from tvm_vx.frontend.relax_module import main_of
from tvm_vx.options import OptionKeywords, Options
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.toolchain import default_compiler
from tvm_vx.runtime.rpc import tracker_of
from tvm_vx.target import Host, Target
from tvm_vx.tuning.kernels import KernelTuner
from tvm_vx.tuning.meters import Boards, Estimator
from tvm_vx.tuning.npu import NpuTuner
from tvm_vx.tuning.records import Records
from tvm_vx.tuning.summary import cpu_lines, npu_lines
from tvm_vx.tuning.tasks import tasks_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    npu: dict[str, Any] | None
    """The trials run, lost and resumed, the `changes`, and `default_ms` and `tuned_ms` with their `basis`."""
    cpu: dict[str, Any] | None
    """The trials run, lost and resumed, and the default and tuned seconds of the whole and of each layer."""

    def lines(self) -> list[str]:
        """The time before and after, and what changed."""
        return [*(npu_lines(self.npu) if self.npu else ()), *(cpu_lines(self.cpu) if self.cpu else ())]


@np.errstate(all="ignore")
def tune(
    model: PathLike | Model | tvm.IRModule,
    target: str | Target,
    output: PathLike,
    *,
    trials: int = 48,
    threads: int | None = None,
    rpc_tracker: str | None = None,
    rpc_key: str | None = None,
    **options: Unpack[OptionKeywords],
) -> Tuning:
    """Tune into the records at `output`, going on from what they hold. `options` are the fields of `Options`.

    The NPU's choices and the CPU's kernels each get up to `trials` trials.
    """
    if trials < 1 or (threads is not None and threads < 1):
        raise InputError("--trials and --threads must be 1 or more.")
    records, tracker = Records(output, create=True), tracker_of(rpc_tracker, rpc_key)
    source = main_of(model) if isinstance(model, tvm.IRModule) else model
    imported = stages.import_model(source, target, Options(**options))
    if tracker:
        tracker.connect()
    records.touch()
    npu, chip, machine = None, imported.target.chip, machine_for(imported.target.host)
    if chip:
        with DriverCompiler(sdk.require(), chip.simulator_id) as driver:
            tuner = NpuTuner(imported, records, Boards(tracker) if tracker else Estimator(driver))
            npu = tuner.tune(trials)
        main = tuner.winner().partitioned.main
    else:
        main = stages.by_default(imported).partitioned.main
    if chip and not tasks_of(main, machine):
        return Tuning(npu, None)
    foreign = machine.family != machine_for(Host()).family
    if foreign and tracker is None:
        complaint = f"Kernels for {machine.triple} cannot be timed here. Give --rpc-tracker and --rpc-key."
        if npu is None:
            raise InputError(complaint)
        log.warning("%s", complaint)
        return Tuning(npu, None)
    compiler = imported.options.cross_compiler or (None if foreign else default_compiler())
    kernels = KernelTuner(records, machine, tracker, threads, compiler, cross_flags(imported.options))
    return Tuning(npu, kernels.tune(main, trials))
