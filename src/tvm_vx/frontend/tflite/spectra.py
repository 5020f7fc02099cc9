"""Fourier transforms, whose complex results are pairs of real tensors."""

from tvm_vx.errors import InputError
from tvm_vx.frontend import spectra
from tvm_vx.frontend.bundles import COMPLEX, bundle, parts_of
from tvm_vx.frontend.tflite.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node

TAKE_COMPLEX = ("COMPLEX_ABS", "IMAG", "REAL")
MOVE_COMPLEX = ("EXPAND_DIMS", "GATHER", "RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE")
"""These move each part of their first operand."""

converts("REAL", "IMAG")(lambda site: parts_of(site[0], COMPLEX)[site.op_type == "IMAG"])


@converts("RFFT2D")
def _transform(site: Site) -> Node:
    build, x, lengths = site.build, site[0], site.ints(1, "length")
    if len(lengths) != 2 or min(lengths) < 1 or x.rank < 2:
        raise InputError(f"it cannot transform {list(x.shape)} with the lengths {lengths}")
    rows = build.unsqueeze(build.slice(x, -2, 0, lengths[0]), x.rank)
    bins = spectra.dft(build, rows, x.rank - 1, spectra.Transform(lengths[1], onesided=True))
    if lengths[0] > 1:
        bins = spectra.dft(build.role("columns"), bins, x.rank - 2, spectra.Transform(lengths[0]))
    return bundle(COMPLEX, (build.squeeze(part, [-1]) for part in build.split(bins, -1, 2)), bins.shape[:-1])


@converts("COMPLEX_ABS")
def _magnitude(site: Site) -> Node:
    build = site.build
    return build.op(ops.Sqrt(), build.add(*(build.op(ops.Square(), part) for part in parts_of(site[0], COMPLEX))))
