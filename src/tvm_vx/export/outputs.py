"""The output formats: checking a request for one, completing the package for it, and handing that to its writer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tvm_vx import stages
from tvm_vx.codegen.host.c_program import CProgram
from tvm_vx.codegen.npu.workarounds.unknown_faults import Avoided
from tvm_vx.destinations import Destinations
from tvm_vx.errors import DriverError, InputError, SdkError, UnsupportedError, choices_hint, first_line
from tvm_vx.export import dumps, nbg
from tvm_vx.export.acceptance import Accepted, Wanted, accepted
from tvm_vx.export.nbg_versions import parse_version
from tvm_vx.export.projects import folders, project
from tvm_vx.export.projects.naming import check_name, default_name
from tvm_vx.export.self_tests import with_self_test
from tvm_vx.export.written import Written
from tvm_vx.files import PathLike
from tvm_vx.ir.garbage import give_back_memory
from tvm_vx.notes import Notes, on_the_shader
from tvm_vx.package import tflite_files
from tvm_vx.package.archive import Package
from tvm_vx.package.manifest import MAIN
from tvm_vx.runtime import exported_files
from tvm_vx.runtime.driver import precompiled, sdk
from tvm_vx.stages import Fixed, Imported, Lowered, Placement, Quantized
from tvm_vx.target import Chip, Target
from tvm_vx.target.delegates import Delegate, find_delegate

OUTPUT_FORMATS = ("tar", "c", "cpp", "nbg", "tflite")
NPU_ONLY = ("nbg", "tflite")
_PROJECTS = ("c", "cpp")
_FOR_EITHER_API = ("c", "nbg")
_PRECOMPILED = ("c", "nbg")
_LARGEST_SAFE_NBG_MB = 118


@dataclass(frozen=True)
class Request:
    output: PathLike | None
    output_format: str = "tar"
    board_api: str | None = None
    nbg_version: int | str | None = None
    precompile: bool | None = None
    name: str | None = None
    delegate: str | None = None

    def version_for(self, chip: Chip) -> int | None:
        return chip.nbg_version if self.nbg_version is None else parse_version(self.nbg_version)

    def delegate_for(self, chip: Chip) -> Delegate:
        return find_delegate(self.delegate or "vx", chip.name)

    @property
    def needs_nbgs(self) -> bool:
        return self.output_format in _PRECOMPILED or bool(self.precompile) or self.nbg_version is not None

    def _board_api(self, chip: Chip) -> str:
        return self.board_api or (chip.board_api if self.output_format in _FOR_EITHER_API else "openvx")

    def check(self, target: Target, dump_code: Sequence[str]) -> None:
        """What can be refused before any time is spent."""
        for flag, given, known in (
            ("--output-format", [self.output_format], OUTPUT_FORMATS),
            ("--board-api", [self.board_api] if self.board_api else [], project.BOARD_APIS),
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
        self._check_delegate(target, dump_code)

    def _check_delegate(self, target: Target, dump_code: Sequence[str]) -> None:
        if self.output_format != "tflite" or target.chip is None:
            if self.delegate:
                raise InputError("--delegate goes with --output-format tflite.")
            return
        delegate = self.delegate_for(target.chip)
        if self.needs_nbgs and not delegate.uses_the_vendors_driver:
            raise InputError(f"{delegate.title} loads no NBG. Leave out --precompile and --nbg-version.")
        if unlike := set(dump_code) - {"relax"}:
            raise InputError(f"A TFLite file holds no {min(unlike)} code. Only --dump-code relax goes with it.")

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
        if self.output_format == "nbg" and chip and not chip.simulates_its_nbgs:
            destinations.claim(exported_files.stand_in_beside(path), is_ours)
        for member in tflite_files.BESIDE if self.output_format == "tflite" else ():
            destinations.claim(tflite_files.beside(path, member), is_ours)

    def _check_board_flags(self, target: Target) -> None:
        if self.nbg_version is not None:
            parse_version(self.nbg_version)
        if self.board_api and self.output_format not in _FOR_EITHER_API:
            raise InputError("--board-api goes with --output-format c or nbg.")
        if self.needs_nbgs and self.output_format == "cpp":
            raise InputError("A cpp project holds no NBG, so --precompile and --nbg-version do not apply. Use c.")
        if self.needs_nbgs and self.precompile is False:
            raise InputError("--no-precompile leaves the NBG out, and --output-format or --nbg-version asks for one.")
        if target.chip is None and (self.needs_nbgs or self.output_format != "tar"):
            asked = "An NBG" if self.output_format == "tar" else f"--output-format {self.output_format}"
            raise InputError(f"{asked} is for an NPU. Name a chip in --target.")
        if self.needs_nbgs:
            sdk.require()

    def _wanted(self, imported: Imported, chip: Chip) -> Wanted:
        """An NBG holds the weights again, so a package gets one only if it is for a board."""
        options = imported.options
        is_for_a_board = bool(imported.target.host.triple or options.cross_compiler or options.sysroot)
        nbgs = self.needs_nbgs or (self.output_format == "tar" and self.precompile is None and is_for_a_board)
        return Wanted(nbgs, self.version_for(chip), self._board_api(chip), self.output_format in NPU_ONLY)

    def accepted(self, quantized: Quantized, fixed: Fixed, notes: Notes) -> Accepted:
        """The model as the driver takes it, wherever there is a driver to ask."""

        def lower(avoided: Avoided) -> Lowered:
            has_a_host = self.output_format not in NPU_ONLY
            return stages.lower(quantized, fixed, Placement(has_a_host, False, avoided, None if has_a_host else True))

        imported = quantized.planned.imported
        if (chip := imported.target.chip) is None:
            return Accepted(lower({}))
        taken = self._by_the_driver(lower, chip, self._wanted(imported, chip), notes)
        for note in (*taken.notes, *_notes_on_size(taken, chip), *on_the_shader(taken.lowered)):
            notes.add(note)
        return taken

    def _by_the_driver(self, lower: Callable[[Avoided], Lowered], chip: Chip, wanted: Wanted, notes: Notes) -> Accepted:
        if (installed := sdk.find()) is None:
            if wanted.nbgs:
                notes.add("Without the SDK nothing is precompiled, so a board needs TIM-VX. Run: vxc sdk install")
            return Accepted(lower({}))
        try:
            return accepted(lower, installed, chip, wanted)
        except UnsupportedError as error:
            if self.needs_nbgs or not wanted.nbgs:
                raise
            notes.add(f"Nothing is precompiled, so a board needs TIM-VX. {first_line(error)}")
            return accepted(lower, installed, chip, replace(wanted, nbgs=False))
        except SdkError as error:
            if self.needs_nbgs or isinstance(error, DriverError):
                raise
            notes.add(f"The driver could not be asked whether it takes the model. {first_line(error)}")
            return Accepted(lower({}))

    def finished(self, package: Package, taken: Accepted) -> tuple[Package, CProgram | None]:
        """With its NBGs and its self-test, and for a project with its code."""
        lowered, code = taken.lowered, None
        # A format's refusals come before the time on the simulator.
        if self.output_format in _PROJECTS:
            code = project.code_for(package, lowered)
        elif self.output_format == "nbg":
            nbg.OneGraph.of(package)
        give_back_memory(lowered.graph)  # The self-test runs the whole model.
        package = with_self_test(replace(package, files={**package.files, **taken.nbgs}), lowered, bool(taken.nbgs))
        return package, code

    def _project_files(self, shapes: Mapping[str, Written]) -> Iterator[tuple[str, bytes]]:
        """Each further shape is a project of its own, in a folder inside the first."""
        imported = shapes[MAIN].planned.imported
        assert imported.target.chip is not None
        board_api = self._board_api(imported.target.chip) if self.output_format == "c" else project.TIM_VX
        name = self.name or default_name(imported.model)
        for entry, each in shapes.items():
            assert each.code is not None
            folder, own_name = ("", name) if entry == MAIN else (f"{entry}/", f"{name}_{entry}")
            for file, content in project.files_of(each.package, each.code, board_api, own_name).items():
                yield folder + file, content

    def write(self, shapes: Sequence[Written], to: Destinations) -> Package:
        """Whatever was asked for. It returns the one package that holds every shape."""
        package = replace(shapes[0].package, other_shapes=tuple(each.package for each in shapes[1:]))
        if self.output is None:
            return package
        path = Path(self.output)
        if self.output_format in _PROJECTS:
            folders.write_folder(path, dict(self._project_files(dict(zip(package.entry_points, shapes)))), to)
        elif self.output_format == "tar":
            to.write({path: package.to_bytes()})
        elif self.output_format == "tflite":
            _write_tflite(package, path, to)
        else:
            to.write(nbg.files_of(package, path))
        return package


def _write_tflite(package: Package, path: Path, to: Destinations) -> None:
    """An NBG from an earlier export would give the earlier model's results, so it goes."""
    files, places = package.files_at(path), (tflite_files.beside(path, member) for member in tflite_files.BESIDE)
    to.write(files, [place for place in places if place not in files and place.is_file()])


def _notes_on_size(taken: Accepted, chip: Chip) -> Iterator[str]:
    sizes = (len(taken.nbgs.get(precompiled.member(region), b"")) for region in taken.lowered.npu_graphs)
    if (largest_mb := max(sizes, default=0) / 1e6) > _LARGEST_SAFE_NBG_MB and chip.has_fault("large-nbg"):
        yield (
            f"An NBG has {largest_mb:.0f} MB, and this chip is reported to fail somewhere past "
            f"{_LARGEST_SAFE_NBG_MB}. Run the self-test on the board, and if it fails, lower --min-sqnr."
        )
