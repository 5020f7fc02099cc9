"""Running a package, with its state kept between calls."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tvm_vx.destinations import Destinations
from tvm_vx.errors import AccuracyError, DriverError, InputError, choices_hint
from tvm_vx.files import PathLike
from tvm_vx.formats import Array
from tvm_vx.package import input_limits
from tvm_vx.package.archive import Package
from tvm_vx.package.cameras import Frame
from tvm_vx.package.decoders.results import MIN_SCORE, Object, Thresholds
from tvm_vx.package.manifest import MAIN
from tvm_vx.package.noise import Noise
from tvm_vx.package.ports import Port
from tvm_vx.package.sound import Analysis, Synthesis
from tvm_vx.runtime import rpc, shapes
from tvm_vx.runtime.backends import DEVICES, Backend, open_backend
from tvm_vx.runtime.driver.regions import Regions
from tvm_vx.runtime.entry import Entry
from tvm_vx.runtime.finding import objects_at, task_of
from tvm_vx.runtime.inputs.frames import Frames, Layout
from tvm_vx.runtime.inputs.photos import Photos, files_in, fitted, photo_paths, picture_of
from tvm_vx.runtime.inputs.samples import UNNAMED, Batch, Sample, batch_of
from tvm_vx.runtime.inputs.sounds import Sounds, sound_paths
from tvm_vx.runtime.waveforms import FRAMES

if TYPE_CHECKING:
    from PIL.Image import Image

FILL_MODES = ("zeros", "ones", "random")


class Runner:
    """Builds a package's graphs once and runs samples through them. Close it, or use it in a `with`.

    A state input that is left out of a call takes the value that the last call gave it, starting from zero.
    Calls from several threads take turns. A result that is known to be wrong raises `AccuracyError`, unless
    `checks` is off. A package of several shapes takes each, unless `entry_point` names one. `seed` is for the noise
    of a model's random operators.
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
        seed: int = 0,
    ) -> None:
        if device not in DEVICES:
            raise InputError(f"--device '{device}' is unknown. {choices_hint(device, DEVICES)}")
        Destinations([package], force).claim(driver_log)
        self._packages, self.checks = Package.open(package).at(entry_point).entry_points, checks
        self._lock, self._process = threading.RLock(), os.getpid()
        self._tracker = rpc.tracker_of(rpc_tracker, rpc_key)
        if self._tracker and driver_log is not None:
            raise InputError("--driver-log does not work over RPC. Run vxc on the board itself.")
        self._settings, self.seed = (device, threads, driver_log), seed
        self._set_once: Sample = {}
        self._stream: tuple[Analysis, Synthesis] | None = None
        self._entries: dict[str, Entry] = {}
        self._use(MAIN)
        self._noise = Noise(seed)

    def _use(self, name: str) -> None:
        self.package: Package = self._packages[name]
        """In the shape that was last used."""
        if name not in self._entries:
            device, threads, _ = self._settings
            remote = self._tracker and rpc.RemoteBackend(self._tracker, self.package, device, threads)
            self._entries[name] = Entry(self.package, remote or self._local_backend(*self._settings), device)
        if len(self._entries) > 1 and self._entries[name] is not self._entry:
            self._entries[name].take_state(self._entry)
        self._entry: Entry = self._entries[name]
        self._exact = {port.name: (port.shape, np.dtype(port.dtype)) for port in self.package.inputs}

    def choose_shape(self, inputs: Any) -> None:
        """In a package of several shapes, turns to the one that suits these inputs. `run` and `find` do so too."""
        if len(self._packages) == 1 or inputs is None or isinstance(inputs, Batch) or sound_paths(inputs):
            return
        with self._turn():
            if paths := photo_paths(inputs, *self._model):
                self._use_for_pictures([picture_of(path).size for path in paths])
            else:
                self._use(shapes.for_arrays(self._packages, inputs, [*self._set_once]))

    def _use_for_pictures(self, sizes: Sequence[tuple[float, float]]) -> None:
        at = shapes.for_pictures([each.preprocessing.size for each in self._packages.values()], sizes)
        self._use([*self._packages][at])

    def _local_backend(self, device: str, threads: int | None, driver_log: PathLike | None) -> Backend:
        return open_backend(self.package, device, threads, driver_log)

    @property
    def regions(self) -> Regions | None:
        """None where no driver is in use on this machine."""
        return getattr(self._entry.backend, "regions", None)

    @property
    def seconds(self) -> float:
        """What the latest sample took, where it ran. On the simulator this says nothing about a real NPU."""
        return getattr(self._entry.backend, "seconds", None) or self._entry.seconds

    @property
    def results(self) -> list[Array]:
        """The latest sample's outputs, internal ones too, as the compiled code gave them."""
        return self._entry.results

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _turn(self) -> Any:
        """The lock that each call holds."""
        if os.getpid() != self._process:
            if self._settings[0] != "cpu" or self._tracker:
                raise InputError(
                    "This Runner was opened before a fork, and its driver is the parent's. Open a new one."
                )
            self._lock, self._process = threading.RLock(), os.getpid()
        return self._lock

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._lock:
                for each in self._entries.values():
                    each.backend.close()

    def reset(self) -> None:
        """Return all state to its first value."""
        with self._turn():
            self._stream = None
            for each in self._entries.values():
                each.reset()

    @property
    def _model(self) -> tuple[Any, list[str], list[str]]:
        """What a `Batch` takes after its data."""
        return self.package.inputs, [*self.package.optional_inputs, *self._set_once], [*self.package.manifest.frozen]

    @property
    def _needed(self) -> Set[str]:
        return self._exact.keys() - {*self.package.optional_inputs, *self._set_once}

    def batch(self, inputs: Any) -> Batch:
        if isinstance(inputs, Batch):
            return inputs
        self.choose_shape(inputs)
        if sounds := Sounds.of(inputs, self.package.manifest.sound, *self._model[:2]):
            return sounds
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

    def set(self, inputs: Mapping[str, Any]) -> None:
        """Converts inputs once, and leaves them in the NPU's memory. Calls may omit them, until one gives them."""
        known = [
            port for each in self._packages.values() for port in each.inputs if port.name not in each.manifest.feeds
        ]
        given = next(iter(batch := Batch(inputs, known[::-1], [port.name for port in known])))
        if batch.count > 1:
            raise InputError(f"An input that is set once has one value, and these are {batch.count} samples. Give one.")
        if self.checks and (complaint := input_limits.complaint(given, self.package.input_limits)):
            raise AccuracyError(complaint)
        with self._turn():
            self._set_once = self._set_once | {name: array.copy() for name, array in given.items()}

    def _run(self, sample: Sample) -> None:
        entry, state, package = self._entry, self._entry.state, self.package
        if not self._set_once.keys().isdisjoint(sample):
            self._set_once = {name: array for name, array in self._set_once.items() if name not in sample}
        missing = (port for port in entry.noise_inputs if port.name not in sample and port.name not in self._set_once)
        drawn = self._noise.draw(missing)
        photos = package.manifest.preprocessing
        sample = drawn | (package.fitted(sample) if photos and photos.is_fitted_by_the_host else sample)
        try:
            entry.run(sample, self._set_once)
        except DriverError as error:
            # The simulator aborts on an overflow of fp16.
            if self.checks and (complaint := entry.complaint(sample, self._set_once)):
                raise DriverError(f"{error}\nThe likely cause: {complaint}", error.what) from error
            raise
        if self.checks and (complaint := entry.complaint(sample, self._set_once)):
            if input_limits.with_nan(sample, package.input_limits):
                entry.state = state  # It would spoil every later result.
            raise AccuracyError(complaint, entry.outputs())

    def step(self, sample: Sample) -> Sample:
        """Run one sample whose arrays have exactly the inputs' shapes and dtypes."""
        with self._turn():
            self._run(sample)
            return self._entry.outputs()

    def next_token(self, inputs: Mapping[str, Any]) -> int:
        """Runs one sample, and gives the best position in the last row of the first output. No output is converted."""
        with self._turn():
            self._run(dict(inputs) if self._is_exact(inputs) else self._one(inputs))
            return int(np.atleast_1d(logits := self.results[0]).reshape(-1, logits.shape[-1])[-1].argmax())

    def _one(self, inputs: Mapping[str, Any]) -> Sample:
        if (batch := self.batch(inputs)).count > 1:
            raise InputError(f"next_token takes one sample, and these are {batch.count}. Give them one by one.")
        return next(iter(batch))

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
        picture, wanted = picture_of(picture), Thresholds(min_score, max_overlap)
        with self._turn():
            size = (
                (region[2] - region[0], region[3] - region[1])
                if region is not None and len(region) == 4
                else picture.size
            )
            if len(self._packages) > 1 and min(size) > 0:
                self._use_for_pictures([size])
            return self._found(picture, wanted, region)

    def _found(self, picture: Frame | Image, wanted: Thresholds, region: Sequence[float] | None) -> list[Object]:
        photos = self.package.preprocessing
        if others := sorted(self._needed - {photos.port.name}):
            raise InputError(
                f"find gives the model only a picture, and it also takes '{others[0]}'. Use --freeze or --state."
            )
        image, placed = fitted(picture, photos, region)
        return objects_at(self.package, self.step({photos.port.name: image}), photos.in_model_pixels(placed), wanted)

    def process(self, samples: Array) -> Sample:
        """One step of a stream of sound, which is `manifest.sound.step` samples from -1 to 1 at the model's rate.

        If the model gives sound, its output has as many samples, which are `manifest.sound.delay` late. A model that
        follows another takes that one's "frames" instead.
        """
        if (sound := self.package.manifest.sound) is None or sound.input is None:
            raise InputError("This package takes no sound. Compile it with --sample-rate, and perhaps --stft.")
        samples = np.asarray(samples)
        are_frames = samples.shape == (sound.frames, sound.size)
        if not (are_frames or samples.size == sound.step) or samples.dtype.kind != "f":
            raise InputError(
                f"A step is {sound.step} real samples, and not {samples.size} of {samples.dtype}. Divide 16-bit "
                "integers by 32768."
            )
        if not np.isfinite(samples).all():
            raise InputError("The samples hold NaN or infinity. Clean the data.")
        with self._turn():
            analysis, synthesis = self._stream = self._stream or (Analysis(sound), Synthesis(sound))
            frames = samples if are_frames else analysis.frames_of(samples.ravel())
            outputs = self.run({sound.input.port.name: analysis.of(frames)})
            if sound.output is None:
                return outputs
            made = synthesis.of(outputs, analysis.spectra)
            return {FRAMES: synthesis.frames.astype(np.float32), **outputs, sound.output.port.name: made}

    def each(self, batch: Batch, reset_state: bool = False) -> Iterator[Sample]:
        """The outputs of every sample. If any is wrong, `AccuracyError` follows the last."""
        first, wrong = "", 0
        shared = {name: x for name, x in batch.shared.items() if name not in self.package.manifest.feeds}
        for at, sample in enumerate(batch):
            if reset_state or at in batch.stream_starts:
                self.reset()
            try:
                yield self._step_beside(sample, shared if at else {})
            except AccuracyError as error:
                first, wrong = first or f"{batch.name_of(at)}: {error}", wrong + 1
                yield error.outputs
        if wrong:
            raise AccuracyError(first + f" {wrong} of the {batch.count} samples are wrong." * (batch.count > 1))

    def _step_beside(self, sample: Sample, shared: Sample) -> Sample:
        """What all samples share counts as set once, and the first has checked it."""
        with self._turn():
            own, self._set_once = self._set_once, self._set_once | shared
            try:
                return self.step({name: array for name, array in sample.items() if name not in shared})
            finally:
                self._set_once = own if shared else self._set_once

    def _stacked(self, batch: Batch, reset_state: bool) -> Sample:
        stacks = {
            port.name: np.empty(batch.count, object)
            if port.length
            else np.empty((batch.count, *port.shape), port.dtype)
            for port in self.package.outputs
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
    seed: int = 0,
) -> Sample:
    """Run a package once. With no inputs, `fill_mode` makes some. The last seven keywords are `Runner`'s."""
    Destinations(files_in(inputs), force).claim(driver_log)
    passed: dict[str, Any] = {"rpc_tracker": rpc_tracker, "rpc_key": rpc_key, "entry_point": entry_point}
    with Runner(package, device, threads=threads, driver_log=driver_log, force=force, seed=seed, **passed) as runner:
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
