"""The options that a model's metadata implies, and the names and anchors that the user gives."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.files import PathLike, read_text
from tvm_vx.frontend.model import Model
from tvm_vx.options import Options
from tvm_vx.package.preprocessing import image_input, scaling_flags
from tvm_vx.runtime.inputs.samples import read_arrays

# Coral's files have a number before each name, and skip some.
_NUMBERED = re.compile(r"\s*([0-9]{1,5})[\s:,;]+(\S.*)")


def _names_in(path: PathLike, are_characters: bool) -> list[str]:
    lines = re.split(r"\r\n?|\n", read_text(path, "file of names").rstrip("\r\n"))
    if are_characters:
        return lines
    while lines and not lines[-1].strip():
        lines.pop()
    if not lines:
        raise InputError(f"--names '{path}' is empty. Write one class's name on each line.")
    numbered = {int(match[1]): match[2].strip() for line in lines if (match := _NUMBERED.fullmatch(line))}
    if len(numbered) == len(lines) and 0 in numbered:
        return [numbered.get(at, str(at)) for at in range(max(numbered) + 1)]
    return [line.strip() for line in lines]


def _anchors(given: PathLike | Sequence[float]) -> tuple[float, ...]:
    values = np.ravel([*read_arrays(given).values()][:1] if isinstance(given, (str, os.PathLike)) else given)
    if values.dtype.kind not in "fiu" or not values.size or not np.isfinite(values).all():
        raise InputError("--anchors holds no numbers, or some that are not finite. Check them.")
    return tuple(values.astype(float).tolist())


def with_files_read(options: Options, model: Model) -> Options:
    names, anchors = options.names, options.anchors
    if isinstance(names, (str, os.PathLike)):
        names = _names_in(names, "text" in (options.task, model.metadata.task))
    return replace(options, names=names and [*map(str, names)], anchors=None if anchors is None else _anchors(anchors))


def _implied(model: Model) -> dict[str, Any]:
    image = image_input(port for port in model.inputs if port.name not in model.feeds)
    if image is None or image.shape[0] != 1:
        return {}
    # TFLite's normalisation is for real inputs. An integer one takes the pixels.
    is_scaled = "float" in image.dtype or (model.metadata.is_ultralytics and image.format)
    return {name: value for name, value in model.metadata.preprocessing.items() if is_scaled or name == "fit"}


def with_metadata(options: Options, model: Model) -> Options:
    """A flag goes before the metadata, and --mean and --std go together."""
    given = {*options.preprocessing, *(("mean", "std") if {"mean", "std"} & options.preprocessing.keys() else ())}
    return replace(options, **{name: value for name, value in _implied(model).items() if name not in given})


def what_was_taken(given: Options, used: Options, model: Model, task: str | None) -> list[str]:
    """`task` is the package's."""
    metadata, implied = model.metadata, _implied(model)
    taken = [f"the task {task}"] * bool(task and task == metadata.task and given.task == "auto")
    taken += [f"{len(metadata.names):,} name(s)"] * bool(task and metadata.names and not used.names)
    taken += ["the anchors"] * bool(task and metadata.anchors and not used.anchors)
    if metadata.size and not given.input_shapes:
        taken.append("the size {}x{}".format(*metadata.size))
    if "std" in implied and given.std is None and np.allclose(used.std or 0, implied["std"]):
        taken.append(scaling_flags(implied.get("mean", 0), implied["std"]))
    return taken + [f"--fit {used.fit}"] * ("fit" in implied and given.fit is None and used.fit == implied["fit"])
