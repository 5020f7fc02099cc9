"""Arrays that users give: from files or from Python, one sample or many."""

from __future__ import annotations

import io
import itertools
import math
import os
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any, Union

import numpy as np

from tvm_vx import limits
from tvm_vx.destinations import ZIP_COMMENT
from tvm_vx.errors import InputError, choices_hint, first_line
from tvm_vx.files import PathLike
from tvm_vx.formats import Array
from tvm_vx.package.ports import Port

Sample = dict[str, Array]
Data = Union[PathLike, Array, Mapping[str, Any], Iterable[Any]]
UNNAMED = "arr_0"
_DAMAGE = (
    EOFError,
    MemoryError,
    OSError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    zipfile.BadZipFile,
    zlib.error,
)


def _unreadable(path: PathLike, cause: str) -> InputError:
    return InputError(f"Cannot read '{path}': {cause}. Give an .npz or .npy file saved by NumPy, or photos.")


def read_arrays(path: PathLike) -> Sample:
    """The arrays of an .npz file, or the one of an .npy file. Nothing is unpickled."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {UNNAMED: loaded}
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) <= limits.DATA_BYTES:
                return {name: np.asarray(loaded[name]) for name in loaded.files}
    except ValueError as error:
        if (suffix := Path(path).suffix.lower()) not in ("", ".npy", ".npz"):
            raise _unreadable(path, f"it is a {suffix} file, from which no samples are read") from error
        # NumPy's own words would advise the user to unpickle the file.
        raise _unreadable(path, "it is truncated, or is not a NumPy file of plain numbers") from error
    except _DAMAGE as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        raise _unreadable(path, cause.rstrip(".")) from error
    raise _unreadable(path, f"it unpacks to more than {limits.DATA_BYTES >> 30} GiB; use a folder of files")


def npz_of(arrays: Mapping[str, Array]) -> bytes:
    """As `np.savez`, which cannot take every name as a keyword. Samples of unlike lengths become NAME/0, NAME/1..."""
    ragged = {name: array for name, array in arrays.items() if np.asarray(array).dtype == object}
    arrays = {name: array for name, array in arrays.items() if name not in ragged}
    arrays.update({f"{name}/{at}": each for name, array in ragged.items() for at, each in enumerate(array)})
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.comment = ZIP_COMMENT
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, np.asarray(array), allow_pickle=False)
    return content.getvalue()


def _has_sample_axis(port: Port, array: Array) -> bool:
    forms = [port.shape, port.shape[1:]] if port.shape[:1] == (1,) else [port.shape]
    for form in forms:
        if array.shape == form or (array.ndim and array.shape[1:] == form):
            return array.shape != form
    raise InputError(
        f"The input '{port.name}' has the shape {list(port.shape)}, but the data for it has {list(array.shape)}. "
        "Give that shape, or one more leading axis of samples."
    )


class Batch:
    """Samples for a model's inputs. Those in `optional` may be left out."""

    stream_starts: Collection[int] = ()
    """The samples before which all state returns to its first value."""
    shared: Mapping[str, Array] = {}
    """The inputs that are the same in all of several samples."""

    def __init__(
        self,
        given: Mapping[str, Any] | Array,
        ports: Sequence[Port],
        optional: Collection[str] = (),
        ignored: Collection[str] = (),
    ) -> None:
        arrays = dict(given) if isinstance(given, Mapping) else {UNNAMED: given}
        by_name = {port.name: port for port in ports}
        for port in ports:
            if port.alias and port.alias in arrays and port.name not in arrays:
                arrays[port.name] = arrays.pop(port.alias)
        needed = [name for name in by_name if name not in optional]
        if list(arrays) == [UNNAMED] and UNNAMED not in by_name and len(needed) == 1:
            arrays = {needed[0]: arrays[UNNAMED]}
        for name in arrays:
            if name not in by_name and name not in ignored:
                raise InputError(
                    f"The data has an array '{name}', but the model has no such input. "
                    f"{choices_hint(str(name), by_name)}"
                )
        if missing := [name for name in needed if name not in arrays]:
            raise InputError(f"The data has no array for the input '{missing[0]}'. Save one under that name.")
        self._arrays, counts = {}, {}
        for name in by_name.keys() & arrays.keys():
            port, array = by_name[name], np.asarray(arrays[name])
            if _has_sample_axis(port, array):
                counts[name] = len(array)
            self._arrays[name] = port.accept(array).reshape(counts.get(name, 1), *port.shape)
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"'{name}' has {count}" for name, count in sorted(counts.items()))
            raise InputError(f"The inputs have different numbers of samples: {listed}. Give each as many.")
        self.shared = {name: array[0, ...] for name, array in self._arrays.items() if counts and name not in counts}
        self.stacked = bool(counts)
        """Whether the data has a leading axis of samples. An array without one serves every sample."""
        self.count = max(counts.values(), default=1)
        if not self.count:
            raise InputError("The data is empty: it holds no samples. Give at least one.")

    def name_of(self, at: int) -> str:
        return f"Sample {at}"

    def __iter__(self) -> Iterator[Sample]:
        for at in range(self.count):
            yield {name: np.asarray(array[at % len(array)]) for name, array in self._arrays.items()}


class Listed(Batch):
    """Of samples that are known to fit."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples, self.count, self.stacked = samples, len(samples), True

    def __iter__(self) -> Iterator[Sample]:
        return iter(self._samples)


class _Folder(Batch):
    """Its files in the order of their names. Each is read when its turn comes."""

    def __init__(self, folder: Path, *model: Any) -> None:
        self._files, self._model, self.stacked = _files_with_arrays(folder), model, True
        self.count = sum(batch_of(file, *model).count for file in self._files)

    def __iter__(self) -> Iterator[Sample]:
        return stream(self._files, *self._model)


def _files_with_arrays(folder: Path) -> list[Path]:
    if not (files := array_files(folder)):
        raise InputError(f"The folder '{folder}' is empty of photos and of .npy and .npz files. Put samples in it.")
    return files


def _is_a_result(path: PathLike) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == ZIP_COMMENT


def _for_the_next_model(outputs: Sample, ports: Sequence[Port], optional: Collection[str] = (), *_: Any) -> Sample:
    """Each input gets the output of its own name, or else the only one of its size."""
    found = {}
    for port in (port for port in ports if port.name not in optional):
        size = math.prod(port.shape)
        fitting = [name for name, x in outputs.items() if size in (x.size, math.prod(x.shape[1:]))]
        if len(fitting := [port.name] if port.name in outputs else fitting) != 1:
            listed = ", ".join(f"'{name}' is {list(x.shape)}" for name, x in outputs.items())
            raise InputError(
                f"The input '{port.name}' is {list(port.shape)}, and {len(fitting)} of these outputs have its size: "
                f"{listed}. Save the right one under the input's name."
            )
        found[port.name] = outputs[fitting[0]].reshape(-1, *port.shape)
    return found


def batch_of(data: Any, *model: Any) -> Batch:
    """A `Batch` from a file, a folder or arrays; errors name the file. One package's outputs can feed the next."""
    if not isinstance(data, (str, Path)):
        return Batch(data, *model)
    if Path(data).is_dir():
        return _Folder(Path(data), *model)
    arrays = read_arrays(data)
    try:
        return Batch(_for_the_next_model(arrays, *model) if _is_a_result(data) else arrays, *model)
    except InputError as error:
        raise InputError(f"'{data}': {error}") from None


def parts_of(data: Any) -> Iterable[Any]:
    """Of a file, a folder of files in the order of their names, arrays, or an iterable of those."""
    if isinstance(data, (str, Path)) and Path(data).is_dir():
        return _files_with_arrays(Path(data))
    parts = [data] if isinstance(data, (str, Path, np.ndarray, Mapping)) else data
    assert isinstance(parts, Iterable)
    return parts


def stream(data: Data, *model: Any) -> Iterator[Sample]:
    return itertools.chain.from_iterable(batch_of(part, *model) for part in parts_of(data))


def visible_files(folder: Path) -> list[Path]:
    """In it and in the folders inside it, without what systems and editors leave there."""
    found, entered = list[Path](), set[str]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (place := os.path.realpath(parent)) in entered:
            folders.clear()
            continue
        entered.add(place)
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        found += [Path(parent, name) for name in names if not _is_hidden(name)]
    return in_natural_order(found)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def array_files(folder: Path) -> list[Path]:
    return [path for path in visible_files(folder) if path.suffix.lower() in (".npy", ".npz")]


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """With frame2 before frame10."""

    def key(path: Path) -> list[str]:
        runs = itertools.groupby(str(path), str.isdigit)
        return ["".join(run).zfill(20) if digits else "".join(run) for digits, run in runs]

    return sorted(paths, key=key)
