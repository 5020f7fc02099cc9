"""Calibration samples in an order, and with roles, that follow from their content and not from their place."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tvm_vx.errors import InputError
from tvm_vx.files import digest, read_bytes
from tvm_vx.runtime.inputs.photos import Photos
from tvm_vx.runtime.inputs.samples import Sample

_SET_ASIDE_EVERY = 4


@dataclass(frozen=True)
class Given:
    sample: Sample
    position: int
    """In the user's data."""
    is_set_aside: bool
    """It sets no range, and so shows how the plan does on other data."""


class Samples:
    def __init__(self, keys: Sequence[str], load: Callable[[int], Sample], is_a_stream: bool) -> None:
        """`keys` are checksums of the samples. Only a stream keeps its order, since each frame leaves a state."""
        if not keys:
            raise InputError("--calibration is empty: it holds no samples. Give at least one; a few dozen are better.")
        ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
        self._set_aside = [ranks[key] % _SET_ASIDE_EVERY == _SET_ASIDE_EVERY - 1 for key in keys]
        self._order = [*range(len(keys))] if is_a_stream else sorted(range(len(keys)), key=keys.__getitem__)
        self._load = load

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Given]:
        return (Given(self._load(at), at, self._set_aside[at]) for at in self._order)


def of_photos(photos: Photos, is_a_stream: bool) -> Samples:
    return Samples([digest(read_bytes(path, "photo")) for path in photos.paths], photos.sample, is_a_stream)


def of_arrays(given: Iterable[Sample], is_a_stream: bool) -> Samples:
    """They may come only once, and need not fit in memory, so they wait in a file that has no name."""
    keys, places = [], []
    try:
        spool = tempfile.TemporaryFile(prefix="vxc-")  # noqa: SIM115  It lasts as long as `load`.
        for sample in given:
            keys.append(digest(*(part for name in sorted(sample) for part in (name, sample[name].tobytes()))))
            places.append((spool.tell(), spool.write(pickle.dumps(sample))))
        spool.flush()
    except OSError as error:
        raise InputError(
            f"Cannot keep the calibration samples in '{tempfile.gettempdir()}': {error.strerror or error}. Free some "
            "space, or set TMPDIR to another folder."
        ) from error

    def load(at: int) -> Sample:
        start, size = places[at]
        return dict(pickle.loads(os.pread(spool.fileno(), size, start)))

    return Samples(keys, load, is_a_stream)
