"""Reading ONNX and TFLite files into Relax."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vx import limits
from tvm_vx.errors import InputError, UnreadableFileError, choices_hint, first_line
from tvm_vx.files import PathLike, read_bytes
from tvm_vx.frontend.model import InputOptions, Model

FORMATS = ("onnx", "tflite")
_SIGNATURES = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the model. Fetch the model with: git lfs pull",
    b"PK\x03\x04": "it is a zip archive, not a model. Export the model as ONNX or TFLite",
    b"\x89HDF": "it is a Keras file. Export the model as ONNX or TFLite",
}
# What a parser raises on a file whose structure is not what its format promises.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)


def _import(path: Path, model_format: str | None, options: InputOptions) -> Model:
    if path.is_file() and path.stat().st_size > limits.FILE_BYTES:
        raise InputError(f"it is larger than the limit of {limits.FILE_BYTES >> 30} GiB")
    if not (content := read_bytes(path, "model")):
        raise InputError("the file is empty. Export or download it again")
    for signature, complaint in _SIGNATURES.items():
        if content.startswith(signature):
            raise InputError(complaint)
    is_tflite = content[4:8] == b"TFL3" or path.suffix.lower() == ".tflite"
    if (model_format or ("tflite" if is_tflite else "onnx")) == "tflite":
        from tvm_vx.frontend.tflite.importer import import_tflite

        return import_tflite(path, content, options)
    from tvm_vx.frontend.onnx.importer import import_onnx

    return import_onnx(path, content, options)


@np.errstate(all="ignore")
def load(
    path: PathLike,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    freeze: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    model_format: str | None = None,
    cut_after: Sequence[str] = (),
) -> Model:
    """Import a model. `state` maps an output to the input whose next value it is.

    `cut_after` names tensors that become the outputs, in place of the model's own.
    """
    cut_after = [cut_after] if isinstance(cut_after, str) else list(cut_after)
    if model_format not in (None, *FORMATS):
        raise InputError(f"--model-format '{model_format}' is unknown. {choices_hint(str(model_format), FORMATS)}")
    try:
        model = _import(Path(path), model_format, InputOptions(input_shapes or {}, freeze or {}, cut_after))
    except UnreadableFileError:
        raise
    except InputError as error:
        raise type(error)(f"Cannot import '{path}': {str(error).rstrip('.')}.") from error
    except _MALFORMED as error:
        raise InputError(
            f"Cannot import '{path}': it is truncated or damaged ({first_line(error)}). Export or download it again."
        ) from error
    return replace(model, cut_after=cut_after).with_state(state or {})
