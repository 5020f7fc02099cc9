"""If, Loop and Scan, which are resolved or unrolled as they are imported."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend.bundles import refuse_bundles
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Node


def _step(site: Site, position: int) -> Builder:
    """A loop inside a loop keeps the outer one's step."""
    origin = site.build.origin
    return Builder(replace(origin, step=position if origin.step is None else origin.step))


def _stacked(site: Site, rows: Sequence[Sequence[Node]], axes: Sequence[int], backward: Sequence[int]) -> list[Node]:
    if not rows:
        raise UnsupportedError("it runs no step, so its results are empty")
    columns = zip(zip(*rows), axes, backward)
    return [site.build.stack(column[:: -1 if reverse else 1], axis) for column, axis, reverse in columns]


@converts("If")
def _if(site: Site) -> list[Node]:
    branches = site.attr("else_branch"), site.attr("then_branch")
    if site[0].is_const:
        return site.run_body(branches[bool(site[0].value.item())], [], None)
    # A graph with fixed shapes has no branches, so both run and the condition picks between their results.
    pairs = list(zip(*(site.run_body(branch, [], None) for branch in branches), strict=True))
    refuse_bundles([each for pair in pairs for each in pair])
    if any((no.shape, no.dtype) != (yes.shape, yes.dtype) for no, yes in pairs):
        raise UnsupportedError("its condition is known only at run time and its branches differ in shape; use --freeze")
    return [site.build.op(ops.Where(), site.build.reshape(site[0], ()), yes, no) for no, yes in pairs]


def _never_stops(body: Any, going: Node) -> bool:
    """Whether the body hands on a true condition, as that of an exported `for` does."""
    copies = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
    made = body.output[0].name
    return going.is_const and bool(going.value.item()) and copies.get(made, made) == body.input[1].name


@converts("Loop")
def _loop(site: Site) -> list[Node]:
    body, carried, rows = site.attr("body"), [site[at] for at in range(2, len(site.inputs))], []
    counted, conditional = site.optional(0) is not None, site.optional(1) is not None
    trips = int(site.value(0, "trip count").item()) if counted else limits.UNROLLED_STEPS + 1
    going = site[1] if conditional else const(True)
    with limits.unrolling(trips if counted and (not conditional or _never_stops(body, going)) else 1) as count_step:
        for position in range(trips):
            if conditional and not going.is_const:
                raise UnsupportedError("its condition is known only at run time; the NPU needs a constant trip count")
            if conditional and not going.value.item():
                break
            count_step()
            going, *results = site.run_body(
                body, [const(position, dtype="int64"), going, *carried], _step(site, position).origin
            )
            carried, row = results[: len(carried)], results[len(carried) :]
            rows.append(row)
    zeros = [0] * (len(site.output_names) - len(carried))
    return [*carried, *(_stacked(site, rows, zeros, zeros) if zeros else ())]


@converts("Scan")
def _scan(site: Site) -> list[Node]:
    if site.opset < 9:
        raise UnsupportedError("Scan needs opset 9 or later")
    body, count = site.attr("body"), site.attr("num_scan_inputs")
    carried, sequences = site.operands[:-count], site.operands[-count:]
    axes, backward = (site.attr(f"scan_input_{name}", [0] * count) for name in ("axes", "directions"))
    in_time = [site.build.move_axis(each, axis, 0) for each, axis in zip(sequences, axes, strict=True)]
    if len(lengths := {each.shape[0] for each in in_time}) > 1:
        raise InputError(f"its sequences have the lengths {sorted(lengths)}")
    steps, rows = lengths.pop(), []
    with limits.unrolling(steps) as count_step:
        for position in range(steps):
            count_step()
            step = _step(site, position)
            now = [
                step.role(f"step input {at}").take(each, const(-1 - position if reverse else position), 0)
                for at, (each, reverse) in enumerate(zip(in_time, backward, strict=True))
            ]
            results = site.run_body(body, [*carried, *now], step.origin)
            carried, row = results[: len(carried)], results[len(carried) :]
            rows.append(row)
    zeros = [0] * (len(body.output) - len(carried))
    layout = [site.attr(f"scan_output_{name}", zeros) for name in ("axes", "directions")]
    return [*carried, *_stacked(site, rows, *layout)]
