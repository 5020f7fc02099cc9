"""Running a TFLite file in LiteRT, or in the TensorFlow Lite that a board's image has."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tvm_vx.runtime.driver.openvx import RefusedError

_CACHE = "cache.nb"
PACKAGES = ("tflite_runtime", "ai_edge_litert")
"""A board's own comes first, since its delegate was built for that."""


def cache_options(path: str) -> dict[str, str]:
    """With these the VX delegate loads an NBG."""
    return {"allowed_cache_mode": "true", "cache_file_path": path}


def installed() -> str | None:
    return next(filter(find_spec, PACKAGES), None)


class LiteRt:
    """A delegate is a vendor's library, so one is given only in the driver's process."""

    def __init__(
        self,
        content: bytes,
        threads: int | None = None,
        delegate: str | None = None,
        options: Mapping[str, str] | None = None,
    ) -> None:
        module = importlib.import_module(f"{installed()}.interpreter")
        try:
            delegates = [module.load_delegate(delegate, options)] if delegate else None
            self._interpreter = module.Interpreter(
                model_content=content, experimental_delegates=delegates, num_threads=threads
            )
            self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise RefusedError(str(error).strip()) from error
        self.inputs, self._outputs = self._interpreter.get_input_details(), self._interpreter.get_output_details()

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        for details, array in zip(self.inputs, inputs):
            self._interpreter.set_tensor(details["index"], array.reshape(details["shape"]))
        try:
            self._interpreter.invoke()
        except RuntimeError as error:
            raise RefusedError(str(error).strip()) from error
        return [self._interpreter.get_tensor(details["index"]) for details in self._outputs]

    def close(self) -> None:
        """It holds only memory."""


class Delegated(LiteRt):
    """For the driver's process, whose messages hold bytes, and whose folder is its own."""

    def __init__(self, library: str, content: bytes, nbg: bytes = b"") -> None:
        # The delegate opens its cache for writing, so it gets a copy.
        Path(_CACHE).write_bytes(nbg)
        super().__init__(content, None, library, cache_options(_CACHE) if nbg else {})

    def run(self, inputs: Sequence[Any], _: object = None) -> list[Any]:
        numpy = importlib.import_module("numpy")
        arrays = [numpy.frombuffer(content, details["dtype"]) for content, details in zip(inputs, self.inputs)]
        return [each.tobytes() for each in super().run(arrays)]

    def compile(self) -> None:
        """A delegate compiles in its first run."""
        self._interpreter.invoke()

    def export(self) -> bytes:
        raise RefusedError
