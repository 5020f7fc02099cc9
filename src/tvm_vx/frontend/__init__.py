"""Reading ONNX, TFLite and PyTorch models into Relax."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vx.errors import InputError, UnreadableFileError, VxError, choices_hint
from tvm_vx.files import PathLike, read_bytes
from tvm_vx.frontend.cutting import Cuts
from tvm_vx.frontend.file_sniffing import other_kind_of_file
from tvm_vx.frontend.model import InputOptions, Model
from tvm_vx.frontend.pytorch import import_pytorch

FORMATS = ("onnx", "tflite", "pytorch")
_Checker = Callable[[bytes], str | None]


def _importer_of(path: Path, content: bytes, model_format: str | None) -> tuple[Callable[..., Model], _Checker]:
    is_tflite = content[4:8] == b"TFL3" or path.suffix.lower() == ".tflite"
    if (model_format or ("tflite" if is_tflite else "onnx")) == "tflite":
        from tvm_vx.frontend.tflite import importer, validity

        return importer.import_tflite, validity.complaint
    from tvm_vx.frontend.onnx.importer import import_onnx
    from tvm_vx.frontend.onnx.validity import complaint

    return import_onnx, complaint


def _import(path: Path, model_format: str | None, options: InputOptions) -> Model:
    if not (content := read_bytes(path, "model")):
        raise InputError("the file is empty. Export or download it again")
    is_pytorch = model_format == "pytorch" or (model_format is None and path.suffix.lower() == ".pt2")
    if is_pytorch and options.signature:
        raise InputError("--signature is for TFLite files. Leave it out")
    if is_pytorch and (content.startswith(b"PK") or not other_kind_of_file(content)):
        del content  # PyTorch reads the file itself.
        return import_pytorch(path, options)
    if mistake := other_kind_of_file(content):
        raise InputError(mistake)
    importer, checker = _importer_of(path, content, model_format)
    try:
        return importer(path, content, options)
    except (VxError, MemoryError, OSError):
        raise
    except Exception as error:
        if complaint := checker(content):
            raise InputError(f"it is truncated or damaged ({complaint}). Export or download it again") from error
        where = "".join(f" {note}" for note in getattr(error, "__notes__", ())[-1:])
        raise RuntimeError(f"the importer failed{where}, though the file is valid: {error!r}") from error


@np.errstate(all="ignore")
def load(
    path: PathLike | Any,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    freeze: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    model_format: str | None = None,
    cut_before: Sequence[str] = (),
    cut_after: Sequence[str] = (),
    signature: str | None = None,
    onnx_forms: Mapping[str, str] | None = None,
    import_version: int = 2,
) -> Model:
    """Import a model file or an `ExportedProgram`. `state` maps an output to the input whose next value it is.

    `cut_before` and `cut_after` name tensors that become the inputs and the outputs, in place of the model's own.
    `signature` picks one of a TFLite file's several. The last two come from a saved plan, and give the graph the form
    that it was made for.
    """
    cuts = Cuts(*([each] if isinstance(each, str) else list(each) for each in (cut_before, cut_after)))
    if model_format not in (None, *FORMATS):
        raise InputError(f"--model-format '{model_format}' is unknown. {choices_hint(str(model_format), FORMATS)}")
    options = InputOptions(input_shapes or {}, freeze or {}, cuts, signature, onnx_forms or {}, import_version)
    is_program = type(path).__name__ == "ExportedProgram"
    try:
        model = import_pytorch(path, options) if is_program else _import(Path(path), model_format, options)
    except UnreadableFileError:
        raise
    except InputError as error:
        what = "the exported program" if is_program else f"'{path}'"
        raise type(error)(f"Cannot import {what}: {str(error).rstrip('.')}.") from error
    files = [] if is_program else [Path(path), *model.files]
    return replace(model, cuts=cuts, files=files).with_state(state or {})
