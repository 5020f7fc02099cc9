"""Each command, as a thin layer on the Python call of its name. Imports are late, so that a board needs no compiler."""

from __future__ import annotations

import json
import re
import shlex
import zipfile
from argparse import Namespace
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tvm_vx
from tvm_vx import terminal
from tvm_vx.cli import values
from tvm_vx.cli.run_results import Results
from tvm_vx.destinations import Destinations
from tvm_vx.errors import AccuracyError, InputError, SdkError
from tvm_vx.options import Options
from tvm_vx.package.archive import Package
from tvm_vx.package.typed_json import as_json
from tvm_vx.runtime import tflite_backends, timing
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.inputs.frames import Layout
from tvm_vx.runtime.inputs.photos import files_in
from tvm_vx.runtime.inputs.samples import Batch, Sample, read_arrays
from tvm_vx.runtime.inputs.sounds import Sounds
from tvm_vx.runtime.runner import Runner

_DEFAULT_OUTPUTS = {"tar": "module.tar", "nbg": "module.nb", "tflite": "module.tflite", "c": "module", "cpp": "module"}


def _given(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if hasattr(arguments, name)}


def _options(arguments: Namespace) -> dict[str, Any]:
    return _given(arguments, *(each.name for each in fields(Options))) | {
        "input_shapes": [*map(values.input_shapes, arguments.input_shapes)],
        "state": values.pairs("--state", "OUTPUT=INPUT", arguments.state),
        "freeze": values.frozen_values(arguments.freeze),
    }


def _runner_options(arguments: Namespace) -> dict[str, Any]:
    return _given(arguments, "threads", "driver_log", "rpc_tracker", "rpc_key", "force", "entry_point", "seed")


def _package(arguments: Namespace) -> Package:
    package = Package.open(arguments.package)
    if arguments.target in (None, "", package.target):
        return package
    from tvm_vx.target import parse_target

    if (wanted := parse_target(arguments.target).name) != package.target:
        raise InputError(
            f"'{arguments.package}' was compiled for {package.target}, not {wanted}. Compile it with --target {wanted}."
        )
    return package


def compile_command(arguments: Namespace) -> None:
    output, seconds = arguments.output or _DEFAULT_OUTPUTS[arguments.output_format], dict[str, float]()
    extras = _given(arguments, "output_format", "tuning_records", "save_quantization", "dump_code")
    extras |= _given(arguments, "board_api", "nbg_version", "precompile", "name", "delegate", "force")
    package = tvm_vx.compile(
        arguments.model, arguments.target, output, pass_times=seconds, **extras, **_options(arguments)
    )
    manifest = package.manifest
    if arguments.print_pass_times:
        terminal.print_table(["pass", "ms"], ([name, 1000 * taken] for name, taken in seconds.items()))
    delegation = manifest.delegate
    placed = terminal.placement(
        len(manifest.regions), len(manifest.fallbacks), delegation.title if delegation else None
    )
    print(terminal.printable(f"Wrote {output} for {package.target}" + f": {placed}" * (package.target != "llvm")))
    if delegation and delegation.nbg:
        print(terminal.printable(tflite_backends.how_to_load(Path(output), delegation)))
    terminal.print_fallbacks(as_json(manifest.fallbacks))
    for name, each in package.entry_points.items():
        if summary := timing.compile_summary(each):
            print(
                terminal.printable(f"{name}, {terminal.shapes(each.inputs)}: " * bool(package.other_shapes) + summary)
            )


def _run(runner: Runner, batch: Batch, arguments: Namespace, results: Results) -> tuple[Sample, AccuracyError | None]:
    """The outputs are those of the last sample alone, unless they are to be written."""
    outputs, failure = Sample(), None
    try:
        if results.keeps_arrays:
            outputs = runner.run(batch, reset_state=arguments.reset_state)
        else:
            for at, outputs in enumerate(runner.each(batch, arguments.reset_state)):
                results.add(at, outputs)
    except AccuracyError as error:
        outputs, failure = error.outputs or outputs, error
    for at in range(batch.count) if results.keeps_arrays else ():
        results.add(at, {name: each[at] for name, each in outputs.items()} if batch.stacked else outputs)
    return outputs, failure


def _batch(runner: Runner, arguments: Namespace) -> Batch:
    inputs, layout = arguments.inputs, Layout(arguments.camera, arguments.camera_size, arguments.stride)
    runner.choose_shape(inputs)
    if sounds := Sounds.of(
        inputs, runner.package.manifest.sound, runner.package.inputs, runner.package.optional_inputs
    ):
        return sounds
    # Beside photos, the other inputs get zeros and a warning.
    if (photos := runner.photos(inputs, layout)) is not None:
        photos.region = arguments.region
        return photos
    if arguments.region or layout != Layout():
        raise InputError("--region, --camera, --camera-size and --stride need photos or frames. Give them with -i.")
    if inputs is None or arguments.fill_mode:
        given = read_arrays(inputs) if inputs else {}
        inputs = runner.filled(arguments.fill_mode or "random", given)
        runner.checks = inputs.keys() == given.keys()  # Made-up data has no right result.
    return runner.batch(inputs)


def _holds_outputs_of(package: Package, path: Path) -> bool:
    """For a file of version 0.1.0, which did not mark its results."""
    with zipfile.ZipFile(path) as archive:
        keys = {re.sub(r"(/\d+)?\.npy$", "", name) for name in archive.namelist()}
    names = [port.name for port in package.outputs]
    return keys in (set(names), {f"output_{at}" for at in range(len(names))})


def run_command(arguments: Namespace) -> None:
    package, times_ms = _package(arguments), []
    destinations = Destinations([arguments.package, *files_in(arguments.inputs)], arguments.force)
    destinations.claim(arguments.driver_log)
    destinations.claim(arguments.save_timing)
    if arguments.save_timing:
        timing.check_recordable(package, arguments.device)
    is_timed = arguments.print_time or arguments.save_timing or arguments.json or arguments.repeat > 1
    with Runner(package, arguments.device, **_runner_options(arguments)) as runner:
        batch = _batch(runner, arguments)
        package = runner.package
        results = Results(package, batch, arguments, destinations)
        if not results.sound_files:
            destinations.claim(arguments.outputs, partial(_holds_outputs_of, package))
        first = next(iter(batch))
        outputs, failure = _run(runner, batch, arguments, results)
        runner.checks = False
        for _ in range(arguments.repeat if is_timed else 0):
            runner.step(first)
            times_ms.append(1000 * runner.seconds)
    if arguments.save_timing:
        destinations.write({arguments.save_timing: timing.timing_record(package, times_ms)})
    if arguments.outputs:
        destinations.write(results.files(outputs))
    results.show(outputs, times_ms)
    if failure:
        raise failure


def selftest_command(arguments: Namespace) -> int:
    test = tvm_vx.selftest(arguments.package, device=arguments.device)
    print(terminal.printable(test))
    return test.error.exit_code if test.error else int(not test.passed)


def verify_command(arguments: Namespace) -> int:
    from tvm_vx.verification.text import print_verification

    destinations = Destinations([arguments.package], arguments.force)
    destinations.claim(arguments.html)
    destinations.claim(arguments.driver_log)
    names = "device", "labels", "per_layer", "min_sqnr", "reset_state", "detections", "task", "draw", "html"
    settings = _given(arguments, *names) | _runner_options(arguments)
    result = tvm_vx.verify(arguments.model, _package(arguments), arguments.inputs, **settings)
    if arguments.json:
        print(json.dumps(result.to_json()))
    else:
        print_verification(result)
    return int(not result.passed)


def inspect_command(arguments: Namespace) -> None:
    from tvm_vx.inspection.page import report_page
    from tvm_vx.inspection.report import is_a_layer_table
    from tvm_vx.inspection.text import print_report

    destinations = Destinations([arguments.package], arguments.force)
    destinations.claim(arguments.csv, is_a_layer_table)
    destinations.claim(arguments.html)
    report = tvm_vx.inspect(arguments.package, sort=arguments.sort, entry_point=arguments.entry_point)
    if arguments.csv:
        destinations.write({arguments.csv: report.to_csv().encode()})
    if arguments.html:
        destinations.write({arguments.html: report_page(report)})
    if arguments.json:
        print(json.dumps(report.to_json(), indent=1))
    elif not (arguments.csv or arguments.html):
        print_report(report)


def tune_command(arguments: Namespace) -> None:
    settings = _given(arguments, "trials", "threads", "rpc_tracker", "rpc_key")
    result = tvm_vx.tune(arguments.model, arguments.target, arguments.output, **settings, **_options(arguments))
    for line in result.lines():
        print(terminal.printable(line))
    print(terminal.printable(f"Compile with --tuning-records {arguments.output} and the same options."))


def runtime_command(arguments: Namespace) -> None:
    from tvm_vx.export.light_runtime import write_wheel

    print(terminal.printable(f"Wrote {write_wheel(arguments.output, arguments.force)}"))


def sdk_command(arguments: Namespace) -> None:
    from tvm_vx.target import parse_target

    if (chip := parse_target(arguments.target).chip) is None:
        raise InputError("--target has to name a chip here. `vxc targets` lists them.")
    if arguments.source and arguments.action != "install":
        raise InputError("--from goes with `vxc sdk install`.")
    installed = sdk.install(arguments.source) if arguments.action == "install" else sdk.require()
    if arguments.action == "env":
        # Projects that were exported with a CPU part in TVM's runtime look for it there.
        wheels = {"TVM_ROOT": find_spec("tvm"), "TVM_FFI_ROOT": find_spec("tvm_ffi")}
        roots = {name: Path(spec.origin).parent for name, spec in wheels.items() if spec and spec.origin}
        for name, value in {**installed.environment(chip.simulator_id), "TIM_VX_ROOT": installed.root, **roots}.items():
            print(f"export {name}={shlex.quote(str(value))}")
        return
    print(terminal.printable(f"SDK {installed.version} at {installed.root}"))
    if arguments.action == "status":
        from tvm_vx.codegen.npu.worker import runs_a_tiny_graph

        if not runs_a_tiny_graph(installed, chip.simulator_id):
            raise SdkError("The simulator gave a wrong result for a tiny graph. Run `vxc sdk install` again.")
        print(f"A tiny graph ran correctly on the simulated {chip.name}.")


def targets_command(arguments: Namespace) -> None:
    from tvm_vx.target import chips

    if arguments.faults:
        from tvm_vx.inspection import faults

        print(faults.faults_page(), end="")
        return
    rows = [
        [chip.name, chip.product, chip.simulator_id, chip.board_api, chip.nbg_version and f"0x{chip.nbg_version:X}"]
        for chip in chips().values()
    ]
    headers = ["target", "chip", "simulator id", "board API", "NBG version"]
    terminal.print_table(headers, [*rows, ["llvm", "the CPU alone", None, None, None]])
    print("For a chip that is not listed, give its simulator id as the target.")


def ops_command(arguments: Namespace) -> None:
    from tvm_vx.inspection import operators

    if arguments.markdown:
        print(operators.operators_page(), end="")
        return
    for source, names in operators.imported_operators().items():
        print(f"{source} ({len(names)}): {', '.join(names)}\n")
    terminal.print_table(["on the NPU", "notes"], operators.npu_operators())
