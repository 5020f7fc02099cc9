"""Lists of tensors, whose lengths and positions are known as the model is imported."""

from tvm_vx.errors import InputError
from tvm_vx.frontend.bundles import LIST, bundle, parts_of
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir.builders.builder import const, normal_axis
from tvm_vx.ir.graph import Node

TAKE_LISTS = (
    "ConcatFromSequence",
    "Identity",
    "Loop",
    *(f"Sequence{verb}" for verb in ("At", "Erase", "Insert", "Length")),
)

converts("SequenceConstruct")(lambda site: bundle(LIST, site.operands))
converts("SequenceLength")(lambda site: const(len(parts_of(site[0], LIST)), dtype="int64"))


def _position(site: Site, index: int, last: int) -> int:
    """It is the `last` that is allowed, unless one is given."""
    count, at = len(site[0].args), last if site.optional(index) is None else site.value(index, "position").item()
    if not max(-count, -last - 1) <= at <= last:
        raise InputError(f"a list of {count} tensors has no position {at}")
    return int(at + count * (at < 0))


@converts("SequenceEmpty")
def _empty(site: Site) -> Node:
    site.attr("dtype", 1)  # What is put in has its own.
    return bundle(LIST, ())


@converts("SequenceAt", "SequenceErase")
def _element(site: Site) -> Node:
    parts = parts_of(site[0], LIST)
    element = parts.pop(_position(site, 1, len(parts) - 1))
    return element if site.op_type == "SequenceAt" else bundle(LIST, parts)


@converts("SequenceInsert")
def _insert(site: Site) -> Node:
    parts = parts_of(site[0], LIST)
    parts.insert(_position(site, 2, len(parts)), site[1])
    return bundle(LIST, parts)


@converts("SplitToSequence")
def _split(site: Site) -> Node:
    build, axis, keep = site.build, normal_axis(site.attr("axis", 0), site[0].rank), site.attr("keepdims", 1)
    extent, sizes = site[0].shape[axis], 1 if site.optional(1) is None else site.value(1, "split").tolist()
    if isinstance(sizes, int):
        sizes = [min(sizes, extent - start) for start in range(0, extent, max(sizes, 1))]
    parts = build.split(site[0], axis, sizes)
    return bundle(LIST, parts if keep or site.optional(1) else (build.squeeze(part, [axis]) for part in parts))


@converts("ConcatFromSequence")
def _join(site: Site) -> Node:
    if not (parts := parts_of(site[0], LIST)):
        raise InputError("its list is empty")
    return (site.build.stack if site.attr("new_axis", 0) else site.build.concat)(parts, site.attr("axis"))
