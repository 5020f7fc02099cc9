"""Files of raw camera frames as samples."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.package.cameras import CAMERAS, Frame
from tvm_vx.package.ports import Port
from tvm_vx.package.preprocessing import Preprocessing
from tvm_vx.runtime.inputs.photos import Photos

_SUFFIXES = (*(f".{camera}" for camera in CAMERAS), ".yuv", ".raw")


@dataclass(frozen=True)
class Layout:
    """Of the frames in a file. What is left out comes from the file's suffix, or from the package."""

    camera: str | None = None
    camera_size: Sequence[int] | None = None
    stride: int | None = None

    def holds_frames(self, data: object) -> bool:
        return isinstance(data, (str, Path)) and (self != Layout() or Path(data).suffix.lower() in _SUFFIXES)

    def frame(self, path: Path, photos: Preprocessing) -> Frame:
        """With no data yet."""
        suffix = path.suffix.lower()[1:]
        camera = self.camera or (suffix if suffix in CAMERAS else photos.camera)
        size = self.camera_size or photos.camera_size or (photos.size if photos.camera else None)
        if camera is None or size is None:
            raise InputError(f"'{path}' does not say what frames it holds. Give --camera and --camera-size.")
        return Frame(None, camera, size[0], size[1], self.stride)


class Frames(Photos):
    def __init__(
        self, path: Path, layout: Layout, photos: Preprocessing, ports: Sequence[Port], optional: Collection[str]
    ) -> None:
        self._frame = frame = layout.frame(path, photos)
        try:
            count, left = divmod(size := path.stat().st_size, frame.byte_count)
            if left or not count:
                raise InputError(
                    f"'{path}' has {size:,} bytes, and a frame of {frame.width}x{frame.height} in {frame.camera} has "
                    f"{frame.byte_count:,}. Check --camera, --camera-size and --stride."
                )
            self._content = np.memmap(path, np.uint8, "r").reshape(count, -1)
        except OSError as error:
            raise InputError(f"Cannot read the frames '{path}': {error.strerror}. Check the path.") from error
        super().__init__([path] * count, photos, ports, optional, stacked=count > 1)

    def name_of(self, at: int) -> str:
        return f"Frame {at} of '{self.paths[at]}'"

    def picture(self, at: int) -> Frame:
        return replace(self._frame, data=self._content[at])
