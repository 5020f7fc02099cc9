"""TensorFlow's tensor lists, in which a Keras loop with an open batch size collects its steps."""

from collections.abc import Callable

import numpy as np

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend.bundles import LIST, bundle, parts_of
from tvm_vx.frontend.tflite.site import Site, converts
from tvm_vx.ir.builders.builder import const
from tvm_vx.ir.graph import Node

_UNWRITTEN = const(np.zeros(0, np.float32))


def _place(site: Site) -> int:
    (at,), count = site.ints(1, "position"), len(parts_of(site[0], LIST))
    if not 0 <= at < count:
        raise InputError(f"a list of {count} tensors has no position {at}")
    return at


def _written(parts: list[Node]) -> list[Node]:
    if _UNWRITTEN in parts or not parts:
        raise UnsupportedError("it reads an element of a list that nothing has written")
    return parts


def _reserve(site: Site) -> Node:
    limits.check_steps(count := site.ints(1, "length")[0])
    return bundle(LIST, [_UNWRITTEN] * count)


def _from_tensor(site: Site) -> Node:
    return bundle(LIST, (site.build.squeeze(row, [0]) for row in site.build.split(site[0], 0, site[0].shape[0])))


def _set_item(site: Site) -> Node:
    parts = parts_of(site[0], LIST)
    parts[_place(site)] = site[2]
    return bundle(LIST, parts)


def _stack(site: Site) -> Node:
    build, parts = site.build, _written(parts_of(site[0], LIST))
    joined = build.concat(parts, 0) if parts[0].rank else build.stack(parts)
    return build.reshape(joined, (len(parts), *parts[0].shape))


_BY_VERB: dict[str, Callable[[Site], Node]] = {
    "FromTensor": _from_tensor,
    "GetItem": lambda site: _written([site[0].args[_place(site)]])[0],
    "Length": lambda site: const(len(parts_of(site[0], LIST)), dtype="int32"),
    "Reserve": _reserve,
    "SetItem": _set_item,
    "Stack": _stack,
}
TAKE_LISTS = {f"FlexTensorList{verb}": converter for verb, converter in _BY_VERB.items()}
for _name, _converter in TAKE_LISTS.items():
    converts(_name)(_converter)
