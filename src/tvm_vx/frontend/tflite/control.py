"""WHILE, IF and composite operators, whose subgraphs are unrolled or inlined as they are imported."""

import itertools
from dataclasses import replace

from tvm_vx import limits
from tvm_vx.errors import UnsupportedError
from tvm_vx.frontend.bundles import refuse_bundles
from tvm_vx.frontend.tflite.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node

HAVE_BODIES = ("IF", "STABLEHLO_COMPOSITE", "WHILE")


def _joined_once(build: Builder, x: Node) -> Node:
    """A loop adds a row to its result at each step, and one concat of them all copies each only once."""
    pending, parts = [x], []
    while pending and x.is_a(ops.Concat):
        part = pending.pop()
        if part.operator == x.operator and part.origin.step is not None and part.format in (None, x.format):
            pending += part.args[::-1]
        else:
            parts.append(part)
    if len(parts) <= len(x.args):
        return x
    return build.rounded(build.concat(parts, x.as_(ops.Concat).axis), x.format)


@converts("WHILE")
def _while(site: Site) -> list[Node]:
    carried, origin = site.operands, site.build.origin
    with limits.unrolling() as count_step:
        for position in itertools.count():
            # A loop inside a loop keeps the outer one's step.
            step = replace(origin, step=position if origin.step is None else origin.step)
            (going,) = site.run_body(site.option("CondSubgraphIndex"), carried, step)
            if not going.is_const:
                raise UnsupportedError(
                    "its condition is known only at run time, and the NPU needs a fixed number of steps. "
                    "Give the sequence a fixed length, or use --freeze"
                )
            if not going.value.item():
                break
            count_step()
            carried = site.run_body(site.option("BodySubgraphIndex"), carried, step)
    return [_joined_once(site.build.role(f"{origin.role} steps {at}".strip()), x) for at, x in enumerate(carried)]


@converts("IF")
def _if(site: Site) -> list[Node]:
    build, (condition, *given) = site.build, site.operands
    branches = site.option("ElseSubgraphIndex"), site.option("ThenSubgraphIndex")
    if condition.is_const:
        return site.run_body(branches[bool(condition.value.item())], given, build.origin)
    # A graph with fixed shapes has no branches, so both run and the condition picks between their results.
    before = dict(site.assigned)
    pairs = list(zip(*(site.run_body(branch, given, build.origin) for branch in branches), strict=True))
    refuse_bundles([each for pair in pairs for each in pair])
    if site.assigned != before or any((no.shape, no.dtype) != (yes.shape, yes.dtype) for no, yes in pairs):
        raise UnsupportedError(
            "its condition is known only at run time, and its branches write variables or differ in shape; use --freeze"
        )
    return [build.op(ops.Where(), build.reshape(condition, ()), yes, no) for no, yes in pairs]


@converts("STABLEHLO_COMPOSITE")
def _composite(site: Site) -> list[Node]:
    return site.run_body(site.option("DecompositionSubgraphIndex"), site.operands, site.build.origin)
