"""From a photo's pixels to a model's input."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from tvm_vx.errors import InputError, choices_hint
from tvm_vx.formats import Array
from tvm_vx.package import cameras, fitting
from tvm_vx.package.cameras import Frame
from tvm_vx.package.fitting import Placement, Size
from tvm_vx.package.ports import Port

CHANNEL_ORDERS = ("rgb", "bgr", "gray")
FITS = ("stretch", "letterbox", "crop")
PAD_VALUE = 114
_SMALLEST_SIDE = 4
_IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
# A --std below this is a factor such as 1/255, as the vendor's tool takes it.
_LARGEST_FACTOR = 0.04


def scaling_flags(mean: Any, std: Any) -> str:
    def listed(values: Any) -> str:
        texts = [f"{value:.6g}" for value in np.ravel(values)]
        return ",".join(texts if len(set(texts)) > 1 else texts[:1])

    return f"--mean {listed(mean)} " * bool(np.any(mean)) + f"--std {listed(std)}"


def layout_of(port: Port) -> str | None:
    """None for an input that is no image."""
    for layout in ("NCHW", "NHWC", "NHW"):
        extents = dict(zip(layout, port.shape))
        fits = len(layout) == len(port.shape) and extents.get("C", 1) in (1, 3) and port.dtype != "bool"
        if fits and min(extents["H"], extents["W"]) >= _SMALLEST_SIDE:
            return layout
    return None


def image_input(ports: Iterable[Port]) -> Port | None:
    images = [port for port in ports if layout_of(port)]
    return max(images, key=lambda port: (len(port.shape), math.prod(port.shape)), default=None)


def _per_channel(flag: str, given: Any, channels: int) -> tuple[float, ...] | None:
    if given is None:
        return None
    values = np.ravel(given)
    if values.dtype.kind not in "fiu" or len(values) not in (1, channels) or not np.isfinite(values).all():
        wanted = "one number" + f", or one for each of the model's {channels} channels" * (channels > 1)
        raise InputError(f"{flag} is {values.tolist()}. Give {wanted}.")
    if flag == "--std" and not values.all():
        raise InputError("--std holds a zero, and pixels are divided by it. Give 1 to leave them as they are.")
    return tuple(np.broadcast_to(values, channels).astype(float).tolist())


def _frame_size(camera: str | None, given: Sequence[int] | None) -> Size | None:
    if given is None:
        return None
    if camera is None:
        raise InputError(f"--camera-size needs --camera, to say what a frame holds: {', '.join(cameras.CAMERAS)}.")
    if np.shape(given) != (2,) or np.asarray(given).dtype.kind not in "iu":
        raise InputError(f"--camera-size is {given!r}. Give a width and a height, such as 1280x720.")
    cameras.frame_shape(camera, given[1], given[0])
    return int(given[0]), int(given[1])


@dataclass(frozen=True)
class Preprocessing:
    port: Port
    """The source model's image input."""
    layout: str
    channel_order: str
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    fit: str = "stretch"
    pad_value: int = PAD_VALUE
    camera: str | None = None
    camera_size: Size | None = None
    """The frames' own size, where it is not the model's."""
    fits_on_the_npu: bool = False
    """Whether the compiled code takes frames of that size. Otherwise the host fits them first."""

    @staticmethod
    def of(
        ports: Sequence[Port],
        mean: Any = None,
        std: Any = None,
        channel_order: str | None = None,
        fit: str = "stretch",
        pad_value: int = PAD_VALUE,
        camera: str | None = None,
        camera_size: Sequence[int] | None = None,
    ) -> Preprocessing:
        if (port := image_input(ports)) is None or (layout := layout_of(port)) is None:
            listed = ", ".join(f"'{each.name}' is {list(each.shape)}" for each in ports) or "it has no inputs"
            raise InputError(
                f"Photos and their flags need an input of [1,3,H,W], [1,H,W,3] or one channel, but {listed}. "
                "Give arrays in an .npz file instead."
            )
        if port.shape[0] != 1:
            raise InputError(
                f"The input '{port.name}' takes {port.shape[0]} images at once. Make it 1 with --input-shapes."
            )
        channels = dict(zip(layout, port.shape)).get("C", 1)
        order = channel_order or ("gray" if channels == 1 else "rgb")
        for flag, value, known in (
            ("--channel-order", order, CHANNEL_ORDERS),
            ("--fit", fit, FITS),
            ("--camera", camera or "rgb", cameras.CAMERAS),
        ):
            if value not in known:
                raise InputError(f"{flag} '{value}' is unknown. {choices_hint(str(value), known)}")
        if (order == "gray") != (channels == 1):
            raise InputError(f"--channel-order is {order}, but '{port.name}' has {channels} channel(s). Leave it out.")
        if pad_value not in range(256):
            raise InputError(f"--pad-value is {pad_value}. Give a whole number from 0 to 255.")
        terms = _per_channel("--mean", mean, channels), _per_channel("--std", std, channels)
        made = Preprocessing(port, layout, order, *terms, fit, int(pad_value), camera)
        size = _frame_size(camera, camera_size)
        return made if size == made.size else replace(made, camera_size=size)

    @property
    def size(self) -> Size:
        """The model's."""
        return self.port.shape[self.layout.index("W")], self.port.shape[self.layout.index("H")]

    @property
    def takes_codes(self) -> bool:
        """Whether the pixels are the input's integers as they are."""
        return "int" in self.port.dtype and self.mean is None and self.std is None

    def check_scaling(self) -> None:
        """Nothing can tell later that the pixels are wrong, since `verify` gives both sides the same."""
        if self.takes_codes and (self.port.format is None or "int8" in self.port.dtype):
            return
        if self.std is None:
            raise InputError(
                f"Photos need --std, because the model does not say what pixels '{self.port.name}' was trained on. "
                "Compile it with --std 255 for 0 to 1, --mean 127.5 --std 127.5 for -1 to 1, --std 1 for 0 to 255, or "
                f"{scaling_flags(*_IMAGENET)} for torchvision's ImageNet models."
            )
        mean, std = np.array(self.mean or [0.0]), np.array(self.std)
        is_a_share = bool(mean.any() and np.abs(mean).max() <= 1)
        if is_a_share or np.abs(std).min() < 1:
            is_a_factor = np.abs(std).max() < _LARGEST_FACTOR
            meant = 1 / std if is_a_factor else std * 255 if np.abs(std).max() <= 1 else std
            offsets = mean * (meant if (mean == 1).all() else 255) if is_a_share else mean
            raise InputError(
                f"{scaling_flags(mean, std)} cannot be meant: the input is (pixel - mean) / std, with pixels from 0 to "
                f"255. You probably mean {scaling_flags(offsets, meant)}"
            )

    def line(self) -> tuple[Array, Array]:
        """For each channel, the gain and the offset from a pixel to the input's real value."""
        ones = np.ones(1 if self.channel_order == "gray" else 3)
        if not self.takes_codes:
            return ones / (self.std or ones), -np.array(self.mean or 0 * ones) / (self.std or ones)
        black, white = self.port.real(np.array([0, 255]) - 128 * (self.port.dtype == "int8")).astype(np.float64)
        return ones * (white - black) / 255, ones * black

    @property
    def frame_port(self) -> Port:
        """What a package with a camera takes."""
        assert self.camera is not None
        return Port(self.port.name, cameras.frame_shape(self.camera, *(self.camera_size or self.size)[::-1]), "uint8")

    @property
    def is_fitted_by_the_host(self) -> bool:
        """Whether the package takes frames of another size than its compiled code does."""
        return self.camera_size is not None and not self.fits_on_the_npu

    @property
    def canvas_size(self) -> Size:
        """Of the image that the compiled code takes."""
        return self.camera_size if self.camera_size and self.fits_on_the_npu else self.size

    @property
    def camera_placement(self) -> Placement:
        """Of a frame of the camera's size, in the model's pixels."""
        return fitting.placement(self.fit, self.camera_size or self.size, self.size)

    def placement(self, picture: Size, region: Sequence[float] | None = None) -> Placement:
        """Of a picture or a region of it, on the canvas."""
        return fitting.placement(self.fit, picture, self.canvas_size, region)

    def in_model_pixels(self, placed: Placement) -> Placement:
        if not self.fits_on_the_npu:
            return placed
        return placed[0].through(self.camera_placement[0]), placed[1].through(self.camera_placement[1])

    def _in_layout(self, values: Array) -> Array:
        return (values.transpose(2, 0, 1) if self.layout == "NCHW" else values).reshape(self.port.shape)

    def values_of(self, rgb: Array) -> Array:
        """What the model takes for these pixels, with its channels last."""
        pixels, port = cameras.recoloured(rgb, "rgb", self.channel_order), self.port
        if self.takes_codes:
            return (pixels.astype(np.int16) - 128 * (port.dtype == "int8")).astype(port.dtype)
        real = (pixels - np.array(self.mean or 0, "f4")) / np.array(self.std or 1, "f4")
        if port.format:
            return port.format.encode(real)
        return real.astype(port.dtype) if "float" in port.dtype else port.accept(np.rint(real))

    def for_model(self, rgb: Array) -> Array:
        return self._in_layout(self.values_of(rgb))

    def for_package(self, rgb: Array) -> Array:
        return cameras.to_frame(self.camera, rgb) if self.camera else self.for_model(rgb)

    def for_frame(self, frame: Frame, placed: Placement) -> Array:
        if self.camera:
            return fitting.as_frame(frame, placed, self.pad_value, self.camera)
        return self.for_model(fitting.as_pixels(frame, placed, self.pad_value))

    def at_model_size(self, given: Array) -> Array:
        """A frame of the camera's size is fitted, and anything else stays."""
        if not (self.camera and self.camera_size and given.shape == self.frame_port.shape):
            return given
        return self.for_frame(Frame.of(self.camera, given), self.camera_placement)

    def with_frames(self, ports: Sequence[Port]) -> list[Port]:
        """With the image input at the camera's size, if that was given."""
        return [self.frame_port if self.camera_size and port.name == self.port.name else port for port in ports]

    def fitted(self, sample: dict[str, Array]) -> dict[str, Array]:
        """With a camera's frame at the model's size."""
        return sample | {self.port.name: self.at_model_size(sample[self.port.name])} if self.camera_size else sample

    def for_source(self, given: Array) -> Array:
        """From what the package takes to what the source model does."""
        return self.for_model(cameras.from_frame(self.camera, self.at_model_size(given))) if self.camera else given

    def pixels(self, model_input: Array) -> Array:
        """The RGB pixels that an input of the source model stands for."""
        (gain, offset), real = self.line(), self.port.real(model_input)[0]
        planes = real.transpose(1, 2, 0) if self.layout == "NCHW" else real.reshape(*real.shape[:2], -1)
        pixels = np.clip(np.rint(np.nan_to_num((planes - offset) / gain)), 0, 255).astype(np.uint8)
        return cameras.recoloured(pixels, self.channel_order, "rgb")

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords of `of`."""
        return {key: value for key, value in asdict(self).items() if key not in ("port", "layout", "fits_on_the_npu")}

    def to_json(self) -> dict[str, Any]:
        return {
            "input": self.port.to_json(),
            "layout": self.layout,
            **self.settings,
            "fits_on_the_npu": self.fits_on_the_npu,
        }

    @staticmethod
    def from_json(entry: dict[str, Any]) -> Preprocessing:
        settings = {key: value for key, value in entry.items() if key not in ("input", "layout", "fits_on_the_npu")}
        made = Preprocessing.of([Port.from_json(entry["input"])], **settings)
        return replace(made, fits_on_the_npu=bool(entry.get("fits_on_the_npu")))
