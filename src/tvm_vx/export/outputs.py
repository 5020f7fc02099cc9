"""The output formats: checking a request for one, completing the package for it, and handing that to its writer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tvm_vx.codegen.npu.workarounds.unknown_faults import Avoided
from tvm_vx.destinations import Destinations
from tvm_vx.errors import DriverError, InputError, SdkError, UnsupportedError, choices_hint, first_line
from tvm_vx.export import dumps, nbg, tflite_file
from tvm_vx.export.acceptance import Accepted, Wanted, accepted
from tvm_vx.export.nbg_versions import parse_version
from tvm_vx.export.packaging import Packager
from tvm_vx.export.projects import c, cpp, folders
from tvm_vx.export.projects.naming import check_name, default_name
from tvm_vx.export.self_tests import with_self_test
from tvm_vx.files import PathLike
from tvm_vx.package.archive import Package
from tvm_vx.runtime import exported_files
from tvm_vx.runtime.driver import precompiled, sdk
from tvm_vx.stages import Compilation, Lowered
from tvm_vx.target import Chip, Target

OUTPUT_FORMATS = ("tar", "c", "cpp", "nbg", "tflite")
NPU_ONLY = ("nbg", "tflite")
_PROJECTS = ("c", "cpp")
_FOR_EITHER_API = ("c", "nbg")
_PRECOMPILED = ("c", *NPU_ONLY)
_LARGEST_SAFE_NBG_MB = 118


@dataclass(frozen=True)
class Request:
    output: PathLike | None
    output_format: str = "tar"
    board_api: str | None = None
    nbg_version: int | str | None = None
    precompile: bool | None = None
    name: str | None = None

    @property
    def _needs_nbgs(self) -> bool:
        return self.output_format in _PRECOMPILED or bool(self.precompile) or self.nbg_version is not None

    def _board_api(self, chip: Chip) -> str:
        return self.board_api or (chip.board_api if self.output_format in _FOR_EITHER_API else "openvx")

    def _name(self, compilation: Compilation) -> str:
        return self.name or default_name(compilation.model)

    def check(self, target: Target, dump_code: Sequence[str]) -> None:
        """What can be refused before any time is spent."""
        for flag, given, known in (
            ("--output-format", [self.output_format], OUTPUT_FORMATS),
            ("--board-api", [self.board_api] if self.board_api else [], c.BOARD_APIS),
            ("--dump-code", dump_code, dumps.KINDS),
        ):
            if unknown := [name for name in given if name not in known]:
                raise InputError(f"{flag} '{unknown[0]}' is unknown. {choices_hint(unknown[0], known)}")
        if self.output is None and (dump_code or self.output_format != "tar"):
            raise InputError("Code dumps and every format but tar are written to files. Give an output path.")
        if self.name is not None:
            if self.output_format not in _PROJECTS:
                raise InputError("--name goes with --output-format c or cpp.")
            check_name(self.name)
        self._check_board_flags(target)

    def claim(self, destinations: Destinations, chip: Chip | None) -> None:
        if self.output is None:
            return
        path = Path(self.output)
        if self.output_format in _PROJECTS:
            folders.check_folder(path, destinations.force)
            return
        is_ours = partial(nbg.is_described, path)
        destinations.claim(path, is_ours)
        if self.output_format == "nbg":
            destinations.claim(exported_files.beside(path), nbg.is_an_untouched_description)
        if self.output_format in NPU_ONLY and chip and not chip.simulates_its_nbgs:
            destinations.claim(exported_files.stand_in_beside(path), is_ours)

    def _check_board_flags(self, target: Target) -> None:
        if self.nbg_version is not None:
            parse_version(self.nbg_version)
        if self.board_api and self.output_format not in _FOR_EITHER_API:
            raise InputError("--board-api goes with --output-format c or nbg.")
        if self._needs_nbgs and self.output_format == "cpp":
            raise InputError("A cpp project holds no NBG, so --precompile and --nbg-version do not apply. Use c.")
        if self._needs_nbgs and self.precompile is False:
            raise InputError("--no-precompile leaves the NBG out, and --output-format or --nbg-version asks for one.")
        if target.chip is None and (self._needs_nbgs or self.output_format != "tar"):
            asked = "An NBG" if self.output_format == "tar" else f"--output-format {self.output_format}"
            raise InputError(f"{asked} is for an NPU. Name a chip in --target.")
        if self._needs_nbgs:
            sdk.require()

    def _wanted(self, compilation: Compilation, chip: Chip) -> Wanted:
        """An NBG holds the weights again, so a package gets one only if it is for a board."""
        host, options = compilation.target.host, compilation.options
        is_for_a_board = bool(host.triple or options.cross_compiler or options.sysroot)
        nbgs = self._needs_nbgs or (self.output_format == "tar" and self.precompile is None and is_for_a_board)
        version = chip.nbg_version if self.nbg_version is None else parse_version(self.nbg_version)
        return Wanted(nbgs, version, self._board_api(chip), self.output_format in NPU_ONLY)

    def accepted(self, compilation: Compilation, lower: Callable[[Avoided], Lowered]) -> Accepted:
        """The model as the driver takes it, wherever there is a driver to ask."""
        if (chip := compilation.target.chip) is None:
            return Accepted(lower({}))
        wanted = self._wanted(compilation, chip)
        if (installed := sdk.find()) is None:
            if wanted.nbgs:
                compilation.note(
                    "Without the SDK nothing is precompiled, so a board needs TIM-VX. Run: vxc sdk install"
                )
            return Accepted(lower({}))
        try:
            return accepted(lower, installed, chip, wanted)
        except UnsupportedError as error:
            if self._needs_nbgs or not wanted.nbgs:
                raise
            compilation.note(f"Nothing is precompiled, so a board needs TIM-VX. {first_line(error)}")
            return accepted(lower, installed, chip, replace(wanted, nbgs=False))
        except SdkError as error:
            if self._needs_nbgs or isinstance(error, DriverError):
                raise
            compilation.note(f"The driver could not be asked whether it takes the model. {first_line(error)}")
            return Accepted(lower({}))

    def _completed(self, package: Package, compilation: Compilation, taken: Accepted) -> Package:
        chip, package = compilation.target.chip, replace(package, files={**package.files, **taken.nbgs})
        stored = [package.files.get(precompiled.member(region["name"]), b"") for region in package.manifest["regions"]]
        largest_mb = max(map(len, stored), default=0) / 1e6
        if chip and largest_mb > _LARGEST_SAFE_NBG_MB and chip.has_fault("large-nbg"):
            compilation.note(
                f"An NBG has {largest_mb:.0f} MB, and this chip is reported to fail somewhere past "
                f"{_LARGEST_SAFE_NBG_MB}. Run the self-test on the board, and if it fails, lower --min-sqnr."
            )
        return with_self_test(package, taken.lowered.npu_graphs if taken.nbgs else None)

    def fulfil(
        self, package: Package, compilation: Compilation, taken: Accepted, packager: Packager, to: Destinations
    ) -> Package:
        """The package with its NBGs and its self-test, after writing whatever was asked for."""
        # A format's refusals come before the time on the simulator.
        if self.output_format == "c":
            program = c.program_for(package, taken.lowered.partitioned.main, compilation.model)
        elif self.output_format == "tflite":
            tflite_file.check(package)
        elif self.output_format == "nbg":
            nbg.OneGraph.of(package)
        package, chip = self._completed(package, compilation, taken), compilation.target.chip
        if self.output is None:
            return package
        path = Path(self.output)
        if self.output_format == "tar" or chip is None:
            to.write({path: package.to_bytes()})
        elif self.output_format == "c":
            files = c.files_of(package, program, self._board_api(chip), self._name(compilation))
            folders.write_folder(path, files, to)
        elif self.output_format == "cpp":
            files = cpp.files_of(package, packager.host_objects(), self._name(compilation))
            folders.write_folder(path, files, to)
        else:
            to.write((nbg if self.output_format == "nbg" else tflite_file).files_of(package, path))
        return package
