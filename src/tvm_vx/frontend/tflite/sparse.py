"""Sparse constants, which pruned models hold."""

from typing import Any

import numpy as np
import tflite

from tvm_vx import limits
from tvm_vx.errors import InputError
from tvm_vx.formats import Array
from tvm_vx.frontend.tflite.site import TensorInfo, enum_names


def _indices(kind: int, table: Any) -> Array:
    vector = getattr(tflite, enum_names(tflite.SparseIndexVector)[kind])()
    vector.Init(table.Bytes, table.Pos)
    return np.array(vector.ValuesAsNumpy() if vector.ValuesLength() else [], np.int64)


def densified(values: Array, sparsity: Any, info: TensorInfo) -> Array:
    """The axes are visited in a stored order, blocks' axes last. Each lists all its positions or those in use."""
    order = sparsity.TraversalOrderAsNumpy().tolist()
    blocked = sparsity.BlockMapAsNumpy().tolist() if sparsity.BlockMapLength() else []
    levels = [sparsity.DimMetadata(at) for at in range(len(order))]
    coordinates = np.zeros((0, 1), np.int64)
    for level in levels:
        if level.Format() == tflite.DimensionType.DENSE:
            limits.check_shape([coordinates.shape[1], level.DenseSize()], f"the tensor '{info.name}'")
            counts, positions = level.DenseSize(), np.tile(np.arange(level.DenseSize()), coordinates.shape[1])
        else:
            counts = np.diff(_indices(level.ArraySegmentsType(), level.ArraySegments()))
            positions = _indices(level.ArrayIndicesType(), level.ArrayIndices())
            if np.sum(counts) != len(positions) or np.min(counts, initial=0) < 0:
                raise InputError(f"the sparse tensor '{info.name}' has segments that do not fit its indices")
        coordinates = np.vstack([np.repeat(coordinates, counts, 1), positions])
    by_axis, rank = coordinates[np.argsort(order)], len(info.shape)
    for at, axis in enumerate(blocked):
        by_axis[axis] = by_axis[axis] * levels[order.index(rank + at)].DenseSize() + by_axis[rank + at]
    dense = np.zeros(info.shape, info.dtype)
    dense[tuple(by_axis[:rank])] = values
    return dense
