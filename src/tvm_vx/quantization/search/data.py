"""What the options say about a model's samples: arrays or photos, and how photos become inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.frontend.camera import first_real
from tvm_vx.frontend.model import Model
from tvm_vx.frontend.sound import sound_of
from tvm_vx.options import Options, Unstated
from tvm_vx.package.noise import Noise
from tvm_vx.package.ports import Port
from tvm_vx.package.preprocessing import Preprocessing, image_input, scaling_flags
from tvm_vx.package.state import State
from tvm_vx.quantization.statistics.samples import Samples, of_arrays, of_photos
from tvm_vx.runtime.inputs.photos import Photos, photo_paths
from tvm_vx.runtime.inputs.samples import Data, Sample, stream
from tvm_vx.runtime.inputs.sounds import Sounds
from tvm_vx.tasks.detect.candidates import Known
from tvm_vx.tasks.detect.heads import fits_a_grid
from tvm_vx.tasks.recognition import OF_OBJECTS, Wanted
from tvm_vx.tasks.tokens import token_input
from tvm_vx.verification.measure.columns import UNLIKE

# Grids over anything smaller have so few cells that a short sequence would pass for one.
_SMALLEST_PHOTO = 32
_FAR_OUTSIDE = 0.3


def _as_a_batch_takes_it(model: Model) -> tuple[list[Port], list[str], list[str]]:
    return [port for port in model.inputs if not port.internal], model.optional_inputs, [*model.frozen]


def _check_own_range(model: Model, photos: Preprocessing) -> None:
    """A model that quantizes its input says what range that has."""
    given = next(node for node in model.graph.inputs if node.name == photos.port.name)
    stored = first_real(model.graph, given).format
    if photos.takes_codes or stored is None or stored.is_float or stored.axis is not None:
        return
    (gain, offset), (low, high) = photos.line(), stored.limits
    ends = np.concatenate([offset, 255 * gain + offset])
    outside = max(low - ends.min(), ends.max() - high) / (high - low)
    if outside > _FAR_OUTSIDE or np.ptp(ends) * UNLIKE < high - low:
        std = 255 / (high - low)
        raise InputError(
            f"With {scaling_flags(photos.mean or 0, photos.std)}, '{given.name}' gets values from {ends.min():.4g} to "
            f"{ends.max():.4g}, and the model quantizes it for {low:.4g} to {high:.4g}. You probably mean "
            f"{scaling_flags(round(-low * std, 1), float(f'{std:.4g}'))}"
        )


def _in_streams(sounds: Sounds, model: Model) -> Iterator[Sample]:
    starts = State.of(model.inputs, model.feeds).starts
    return (starts | sample if at in sounds.stream_starts else sample for at, sample in enumerate(sounds))


class CalibrationData:
    def __init__(self, source: Model, options: Options) -> None:
        self._source, self._options = source, options
        self._samples: Samples | None = None
        self.sound = sound_of(source, options)
        self._sounds = Sounds.of(options.calibration, self.sound, *_as_a_batch_takes_it(source)[:2])
        self.photos = None if self._sounds else photo_paths(options.calibration, *_as_a_batch_takes_it(source))
        self.count = len(self.photos) if self.photos else None
        ports = [port for port in source.inputs if port.name not in source.feeds]
        wanted = self.photos or options.preprocessing
        self.preprocessing = Preprocessing.of(ports, **options.preprocessing) if wanted else None
        if self.preprocessing:
            self.preprocessing.check_scaling()
            _check_own_range(source, self.preprocessing)
        image = image_input(ports)
        self._size = Preprocessing.of(ports).size if image and image.shape[0] == 1 else None

    @property
    def is_of_arrays(self) -> bool:
        return not (self.photos or self._sounds)

    @property
    def as_a_batch_takes_it(self) -> tuple[list[Port], list[str], list[str]]:
        ports, optional, ignored = _as_a_batch_takes_it(self._source)
        return self.preprocessing.with_frames(ports) if self.preprocessing else ports, optional, ignored

    @property
    def pictures(self) -> Preprocessing | None:
        """Also for a model that was given no flags, if its input takes a photo's pixels as they are."""
        if self.preprocessing or not self._size or min(self._size) < _SMALLEST_PHOTO:
            return self.preprocessing
        plain = Preprocessing.of([port for port in self._source.inputs if port.name not in self._source.feeds])
        return plain if "int8" in plain.port.dtype and plain.channel_order != "gray" else None

    @property
    def task_name(self) -> str:
        """The user's, or else the metadata's. A head shows by itself what it is, and a cut model may be anything."""
        said = self._source.metadata.task
        is_implied = self._options.task == "auto" and said in ("classify", "mask", "text") and not self._source.cuts
        if self._options.task == "auto" and self.sound and self.sound.output:
            return "sound"
        if self._options.task == "auto" and token_input(self._source.graph):
            return "tokens"
        return str(said) if is_implied else self._options.task

    @property
    def known(self) -> Known:
        metadata = self._source.metadata
        anchors: Any = self._options.anchors or metadata.anchors
        classes = len(metadata.names) if metadata.is_ultralytics and metadata.names else None
        return Known(classes, metadata.point_depth, tuple(anchors), metadata.is_ultralytics)

    @property
    def has_a_grid(self) -> bool:
        """Whether an output has the shape of a detector's head."""
        size = self._size or (0, 0)
        return min(size) >= _SMALLEST_PHOTO and any(fits_a_grid(port.shape, size) for port in self._source.outputs)

    @property
    def task(self) -> Wanted | None:
        """None where every value is judged. Arrays may be anything, so they are not read as a detector's unasked."""
        options = self._options
        is_free = isinstance(options.min_sqnr, Unstated) and options.precision == "auto"
        may_detect = self.photos or options.detections != "auto" or options.task in OF_OBJECTS
        if (
            not is_free
            or self.task_name in ("values", "sound")
            or (self.task_name == "auto" and not (self._size or may_detect))
        ):
            return None
        return Wanted(self.task_name, options.detections if may_detect else "none", self._size, self.known)

    def samples(self, model: Model) -> Samples:
        """For the model as it is planned. With a camera, arrays are its frames. The data is read only once."""
        assert self._options.calibration is not None
        described, is_a_stream = _as_a_batch_takes_it(model), bool(model.feeds)
        if self._samples is None and self.photos and self.preprocessing:
            self._samples = of_photos(Photos(self.photos, self.preprocessing, *described[:2]), is_a_stream)
        elif self._samples is None and self._sounds:
            self._samples = of_arrays(_in_streams(self._sounds.at_two_levels(), model), is_a_stream)
        elif self._samples is None:
            noise, given = Noise(), self._arrays(self._options.calibration, *described)
            self._samples = of_arrays((noise.draw(model.inputs) | sample for sample in given), is_a_stream)
        return self._samples

    def _arrays(self, data: Data, ports: Sequence[Port], *names: Sequence[str]) -> Iterator[Sample]:
        if not (photos := self.preprocessing):
            return stream(data, ports, *names)
        return map(photos.fitted, stream(data, photos.with_frames(ports), *names))
