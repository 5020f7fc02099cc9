"""Whether a saved plan was made for this model, and for these pixels."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.files import digest
from tvm_vx.frontend.checksum import graph_checksum
from tvm_vx.frontend.model import Model
from tvm_vx.options import Options
from tvm_vx.package.preprocessing import Preprocessing
from tvm_vx.quantization.plan import Provenance

# Ranges hold for any fit, padding and size of frame, so only those may differ from the plan's.
_SETS_RANGES = ("mean", "std", "channel_order", "camera")
_REMEDY = "Calibrate this model with --calibration, and save its own plan"


def _file_checksum(model: Model) -> str:
    """Of the files and of what was made of them. It outlasts changes to the importers, and the graph's does not."""
    parts: list[str | bytes] = [repr((list(model.cuts.after), model.signature)), *model.cuts.before]
    for path in model.files:
        with path.open("rb") as stream:
            parts.append(hashlib.file_digest(stream, "sha256").digest())
    return digest(*parts, *(each for name, x in sorted(model.frozen.items()) for each in (name, x.tobytes())))


def _shapes(model: Model) -> dict[str, list[int]]:
    return {port.name: list(port.shape) for port in model.inputs if not port.internal}


def _visible_state(model: Model) -> dict[str, str]:
    return {made: given for made, given in model.state.items() if given in _shapes(model)}


def _checksums(model: Model) -> tuple[str, ...]:
    is_whole = model.files and model.is_as_imported and all(path.is_file() for path in model.files)
    return graph_checksum(model), *([_file_checksum(model)] if is_whole else [])


def provenance_of(model: Model, photos: Preprocessing | None, options: Options) -> Provenance:
    settings = {key: value for key, value in photos.settings.items() if value is not None} if photos else {}
    given: Any = tuple(options.names or ()), tuple(options.anchors or ())  # type: ignore[arg-type]
    return Provenance(
        model.path.name, _checksums(model), _shapes(model), _visible_state(model), settings | options.sound, *given
    )


def check_model(made_for: Provenance, model: Model) -> None:
    for name, shape in _shapes(model).items():
        if made_for.inputs.get(name, shape) != shape:
            raise InputError(
                f"it was made for '{name}' of {made_for.inputs[name]}, and that is {shape} here. {_REMEDY}"
            )
    if set(made_for.checksums).isdisjoint(_checksums(model)):
        raise InputError(
            f"it was made for another model ('{made_for.model}'), or for other weights, --freeze or "
            f"--cut-after. {_REMEDY}"
        )
    if more := [f"{made}={given}" for made, given in _visible_state(model).items() if made not in made_for.state]:
        raise InputError(f"it was made without --state {more[0]}, and state needs finer formats. {_REMEDY}")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ",".join(f"{each:g}" for each in np.ravel(value))


def _are_alike(given: Any, recorded: Any) -> bool:
    if isinstance(given, str) or isinstance(recorded, str):
        return bool(given == recorded)
    return len(np.ravel(given)) in (1, len(np.ravel(recorded))) and np.allclose(np.ravel(given), recorded, 1e-3)


def with_recorded(options: Options, made_for: Provenance) -> Options:
    """The options with the plan's settings for photos and for results."""
    recorded, unstated = made_for.preprocessing, {"mean": 0, "std": 1, "camera": "none"}
    for name, given in options.preprocessing.items() if recorded.keys() - {"sample_rate", "stft"} else ():
        if name in _SETS_RANGES and not _are_alike(given, own := recorded.get(name, unstated.get(name))):
            flag = f"--{name.replace('_', '-')}"
            raise InputError(
                f"it was made with {flag} {_text(own)}, and not {_text(given)}. Leave {flag} out, or calibrate again"
            )
    for name, given in options.sound.items():
        if given != (own := recorded.get(name, given)):
            raise InputError(
                f"it was made with another --{name.replace('_', '-')}: {own}. Leave that out, or calibrate again"
            )
    options = replace(
        options, names=options.names or made_for.names or None, anchors=options.anchors or made_for.anchors or None
    )
    return replace(options, **{**recorded, **options.preprocessing})
