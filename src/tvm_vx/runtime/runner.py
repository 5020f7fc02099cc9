"""Running a package, with its state kept between calls."""

from __future__ import annotations

import importlib
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tvm_vx.destinations import Destinations
from tvm_vx.errors import AccuracyError, InputError, choices_hint
from tvm_vx.files import PathLike
from tvm_vx.formats import Array
from tvm_vx.package import input_limits
from tvm_vx.package.archive import RANGE_GRAPH, Package
from tvm_vx.package.cameras import Frame
from tvm_vx.package.decoders.results import MIN_SCORE, Object, Thresholds
from tvm_vx.package.ports import Port
from tvm_vx.package.state import State
from tvm_vx.runtime import rpc
from tvm_vx.runtime.backends import DEVICES, Backend, open_backend
from tvm_vx.runtime.driver.regions import Regions
from tvm_vx.runtime.finding import objects_at, task_of
from tvm_vx.runtime.inputs.frames import Frames, Layout
from tvm_vx.runtime.inputs.photos import Photos, files_in, fitted, photo_paths, picture_of
from tvm_vx.runtime.inputs.samples import UNNAMED, Batch, Sample, batch_of

if TYPE_CHECKING:
    from PIL.Image import Image

FILL_MODES = ("zeros", "ones", "random")


class Runner:
    """Builds a package's graphs once and runs samples through them. Close it, or use it in a `with`.

    A state input that is left out of a call takes the value that the last call gave it, starting from zero.
    Calls from several threads take turns. A result that is known to be wrong raises `AccuracyError`, unless
    `checks` is off. `entry_point` names another way to call the package than its usual one.
    """

    def __init__(
        self,
        package: PathLike | Package,
        device: str = "cpu",
        *,
        threads: int | None = None,
        driver_log: PathLike | None = None,
        rpc_tracker: str | None = None,
        rpc_key: str | None = None,
        force: bool = False,
        checks: bool = True,
        entry_point: str | None = None,
    ) -> None:
        if device not in DEVICES:
            raise InputError(f"--device '{device}' is unknown. {choices_hint(device, DEVICES)}")
        Destinations([package], force).claim(driver_log)
        self.package, self.checks = Package.open(package).at(entry_point), checks
        self._lock, self._process = threading.RLock(), os.getpid()
        self._survives_a_fork = device == "cpu" and rpc_tracker is None
        self._inputs, self._outputs = self.package.all_inputs, self.package.all_outputs
        state, feeds = self.package.manifest.state, self.package.manifest.feeds
        carried = [port for port in self._inputs if port.name in feeds]
        self._feeds = [(feeds[port.name], self._outputs[feeds[port.name]], port) for port in carried]
        # It stays in the compiled code's formats.
        self._state = State({port.name: port.to_stored(port.start()) for port in carried}, feeds)
        self._visible = [(at, port) for at, port in enumerate(self._outputs) if not port.internal]
        names = [port.name for port in self._outputs]
        self._lengths = [
            (port.name, port.length[0], names.index(port.length[1])) for port in self._outputs if port.length
        ]
        self._exact = {port.name: (port.shape, np.dtype(port.dtype)) for port in self.package.inputs}
        self._needed = self._exact.keys() - set(state.values())
        photos = self.package.manifest.preprocessing
        self._fits_frames = bool(photos and photos.is_fitted_by_the_host)
        self._checks_saturation = device != "npu" and RANGE_GRAPH in self.package.files and bool(find_spec("tvm"))
        self._saturation: Any = None
        self.seconds = 0.0
        """What the latest sample took, where it ran. On the simulator this says nothing about a real NPU."""
        self.results: list[Array] = []
        """The latest sample's outputs, internal ones too, as the compiled code gave them."""
        self._backend: Backend
        if tracker := rpc.tracker_of(rpc_tracker, rpc_key):
            if driver_log is not None:
                raise InputError("--driver-log does not work over RPC. Run vxc on the board itself.")
            self._backend = rpc.RemoteBackend(tracker, self.package, device, threads)
        else:
            self._backend = self._local_backend(device, threads, driver_log)

    def _local_backend(self, device: str, threads: int | None, driver_log: PathLike | None) -> Backend:
        return open_backend(self.package, device, threads, driver_log)

    @property
    def regions(self) -> Regions | None:
        """None where no driver is in use on this machine."""
        return getattr(self._backend, "regions", None)

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _turn(self) -> Any:
        """The lock that each call holds."""
        if os.getpid() != self._process:
            if not self._survives_a_fork:
                raise InputError(
                    "This Runner was opened before a fork, and its driver is the parent's. Open a new one."
                )
            self._lock, self._process = threading.RLock(), os.getpid()
        return self._lock

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._lock:
                self._backend.close()

    def reset(self) -> None:
        """Return all state to its first value."""
        with self._turn():
            self._state.reset()
            if self._saturation:
                self._saturation.reset()

    @property
    def _model(self) -> tuple[Any, list[str], list[str]]:
        """What a `Batch` takes after its data."""
        manifest = self.package.manifest
        return self.package.inputs, list(manifest.state.values()), list(manifest.frozen)

    def batch(self, inputs: Any) -> Batch:
        if isinstance(inputs, Batch):
            return inputs
        photos = self.photos(inputs)
        return batch_of(inputs, *self._model) if photos is None else photos

    def photos(self, inputs: Any, layout: Layout | None = None) -> Photos | None:
        """None if `inputs` are neither photos nor a file of frames."""
        package, model, layout = self.package, self._model, layout or Layout()
        if layout.holds_frames(inputs):
            package.preprocessing.check_scaling()
            return Frames(Path(inputs), layout, package.preprocessing, *model[:2])
        if (paths := photo_paths(inputs, *model)) is None:
            return None
        package.preprocessing.check_scaling()
        is_one = isinstance(inputs, (str, Path)) and paths == [Path(inputs)]
        return Photos(paths, package.preprocessing, *model[:2], stacked=not is_one)

    def filled(self, mode: str, given: Mapping[str, Array] | None = None) -> Sample:
        """Made-up values for the inputs that are neither state nor given: zeros, ones, or seeded random numbers."""
        if mode not in FILL_MODES:
            raise InputError(f"--fill-mode '{mode}' is unknown. {choices_hint(mode, FILL_MODES)}")
        random = np.random.default_rng(0)

        def fill(port: Port) -> Array:
            if mode != "random":
                return np.full(port.shape, mode == "ones", port.dtype)
            if port.format:
                return random.integers(np.iinfo(port.dtype).min, np.iinfo(port.dtype).max, port.shape, port.dtype)
            if "float" not in port.dtype:
                return np.asarray(random.integers(0, 2, port.shape), port.dtype)
            low, high = np.clip(self.package.input_limits.get(port.name, (-1, 1)), -1, 1)
            return np.asarray(random.uniform(low, high, port.shape), port.dtype)

        made = {port.name: fill(port) for port in self.package.inputs if port.name in self._needed}
        return dict(given) if given and UNNAMED in given else made | dict(given or {})

    def _complaint(self, sample: Sample) -> str | None:
        if self._checks_saturation and self._saturation is None:
            # By name, because it needs the compiler's kernels, and a board has neither those nor a twin.
            module = importlib.import_module("tvm_vx.quantization.evaluation.saturation")
            self._saturation = module.SaturationCheck(self.package)
        of_inputs = input_limits.complaint(sample, self.package.input_limits)
        is_followed = self._saturation and not input_limits.with_nan(sample, self.package.input_limits)
        of_layers = self._saturation.complaint(sample) if is_followed else None
        return of_inputs or of_layers

    def step(self, sample: Sample) -> Sample:
        """Run one sample whose arrays have exactly the inputs' shapes and dtypes."""
        with self._turn():
            state = self._state.values
            sample = self.package.fitted(sample) if self._fits_frames else sample
            outputs = self._computed(sample)
            if self.checks and (complaint := self._complaint(sample)):
                if input_limits.with_nan(sample, self.package.input_limits):
                    self._state.values = state  # It would spoil every later result.
                raise AccuracyError(complaint, outputs)
            return outputs

    def _computed(self, sample: Sample) -> Sample:
        started, state = time.perf_counter(), self._state.values
        stored = [
            port.to_stored(sample[port.name]) if port.name in sample else state[port.name] for port in self._inputs
        ]
        self.results = results = self._backend.run(stored)
        if self._feeds:
            self._state.advance({at: given.carried_from(made, results[at]) for at, made, given in self._feeds})
        outputs = {port.name: port.from_stored(results[at]) for at, port in self._visible}
        for name, axis, at in self._lengths:
            outputs[name] = outputs[name].take(range(int(results[at].item())), axis)
        self.seconds = getattr(self._backend, "seconds", None) or time.perf_counter() - started
        return outputs

    def _is_exact(self, inputs: Any) -> bool:
        if not isinstance(inputs, dict) or not self._needed <= inputs.keys():
            return False
        for name, array in inputs.items():
            if not isinstance(array, np.ndarray) or self._exact.get(name) != (array.shape, array.dtype):
                return False
        return True

    def run(self, inputs: PathLike | Mapping[str, Any] | Array | Batch, *, reset_state: bool = False) -> Sample:
        """The outputs by name. Inputs with a leading axis of samples run in order and give outputs with one.

        An output whose length depends on the data is then an array of objects, with one array for each sample.
        """
        if not reset_state and isinstance(inputs, dict) and self._is_exact(inputs):
            return self.step(inputs)
        batch = self.batch(inputs)
        with self._turn():
            if batch.stacked:
                return self._stacked(batch, reset_state)
            if reset_state:
                self.reset()
            return {name: np.array(array) for name, array in self.step(next(iter(batch))).items()}

    def find(
        self,
        picture: PathLike | Frame | Array | Image,
        *,
        min_score: float = MIN_SCORE,
        max_overlap: float | None = None,
        region: Sequence[float] | None = None,
    ) -> list[Object]:
        """What the package's task finds in a picture, best first. An array holds RGB pixels of [height, width, 3].

        `region` is the left, top, right and bottom of the part to look at, such as another model's box. Positions are
        in the whole picture's pixels all the same.
        """
        task_of(self.package, "find")
        photos, wanted = self.package.preprocessing, Thresholds(min_score, max_overlap)
        if others := sorted(self._needed - {photos.port.name}):
            raise InputError(
                f"find gives the model only a picture, and it also takes '{others[0]}'. Use --freeze or --state."
            )
        image, placed = fitted(picture_of(picture), photos, region)
        with self._turn():
            return objects_at(
                self.package, self.step({photos.port.name: image}), photos.in_model_pixels(placed), wanted
            )

    def each(self, batch: Batch, reset_state: bool = False) -> Iterator[Sample]:
        """The outputs of every sample. If any is wrong, `AccuracyError` follows the last."""
        first, wrong = "", 0
        for at, sample in enumerate(batch):
            if reset_state:
                self.reset()
            try:
                yield self.step(sample)
            except AccuracyError as error:
                first, wrong = first or f"{batch.name_of(at)}: {error}", wrong + 1
                yield error.outputs
        if wrong:
            raise AccuracyError(first + f" {wrong} of the {batch.count} samples are wrong." * (batch.count > 1))

    def _stacked(self, batch: Batch, reset_state: bool) -> Sample:
        stacks = {
            port.name: np.empty(batch.count, object)
            if port.length
            else np.empty((batch.count, *port.shape), port.dtype)
            for _, port in self._visible
        }
        try:
            for at, outputs in enumerate(self.each(batch, reset_state)):
                for name, array in outputs.items():
                    stacks[name][at] = array
        except AccuracyError as error:
            error.outputs = stacks
            raise
        return stacks


def run(
    package: PathLike | Package,
    inputs: PathLike | Mapping[str, Any] | Array | None = None,
    *,
    device: str = "cpu",
    fill_mode: str = "random",
    reset_state: bool = False,
    threads: int | None = None,
    driver_log: PathLike | None = None,
    rpc_tracker: str | None = None,
    rpc_key: str | None = None,
    force: bool = False,
    entry_point: str | None = None,
) -> Sample:
    """Run a package once. With no inputs, `fill_mode` makes some. The last six keywords are `Runner`'s."""
    Destinations(files_in(inputs), force).claim(driver_log)
    passed: dict[str, Any] = {"rpc_tracker": rpc_tracker, "rpc_key": rpc_key, "entry_point": entry_point}
    with Runner(package, device, threads=threads, driver_log=driver_log, force=force, **passed) as runner:
        runner.checks = inputs is not None
        return runner.run(runner.filled(fill_mode) if inputs is None else inputs, reset_state=reset_state)


def find(
    package: PathLike | Package,
    picture: PathLike | Frame | Array | Image,
    *,
    device: str = "cpu",
    min_score: float = MIN_SCORE,
    max_overlap: float | None = None,
    region: Sequence[float] | None = None,
) -> list[Object]:
    """`Runner.find`, for one picture."""
    with Runner(package, device) as runner:
        return runner.find(picture, min_score=min_score, max_overlap=max_overlap, region=region)
