"""What TVM's current `Target` and `PassContext` mean for us."""

import platform
from dataclasses import dataclass, field
from typing import Any

import tvm

from tvm_vx.errors import InputError
from tvm_vx.ir.graph import Graph
from tvm_vx.ir.relax.passes import GraphPass, module_of
from tvm_vx.pipeline import optional_passes
from tvm_vx.target import TAG_PREFIX, Host, Target, chips, find_chip, parse_target

_USUAL_CHIP = "imx8mp"


def _host(given: Any) -> Host:
    cpu = given.host or given
    if cpu.kind.name != "llvm":
        raise InputError(f"The NPU's host has to be an llvm target, and this is {cpu.kind.name}.")
    triple, name, abi = (str(cpu.attrs.get(key, "")) or None for key in ("mtriple", "mcpu", "mfloat-abi"))
    attributes = ",".join(map(str, cpu.attrs.get("mattr", ()))) or None
    triple = None if triple and triple.startswith(platform.machine()) else triple
    # TVM compiles for a generic CPU unless one is named, and so must we.
    return Host(triple, name or "generic", attributes, abi)


def current_target() -> Target:
    """A `Target` that names no chip stands for the usual one's host."""
    given = tvm.target.Target.current(allow_none=True)
    if given is None:
        return Target(find_chip(_USUAL_CHIP), Host(cpu="generic"))
    model = str(given.attrs.get("model", ""))
    return Target(find_chip(model if model in chips() else _USUAL_CHIP), _host(given))


def target_of(given: Any) -> Target:
    """From our text, a tag or TVM's own object. None stands for the current one."""
    if given is None:
        return current_target()
    if isinstance(given, tvm.target.Target):
        target = Target(parse_target(str(given.attrs.get("model", "llvm"))).chip, _host(given))
    else:
        target = parse_target(given.removeprefix(TAG_PREFIX) if isinstance(given, str) else given)
    if target.chip is None:
        raise InputError(f"Offloading needs a chip, such as 'imx8mp' or the tag '{TAG_PREFIX}imx8mp'.")
    return Target(target.chip, current_target().host) if target.host == Host() else target


def is_simulated(target: Target) -> bool:
    return target.host.triple is None


def pass_options() -> dict[str, Any]:
    """The level and the disabled passes. Names that are not ours belong to TVM's passes."""
    context = tvm.transform.PassContext.current()
    return {
        "opt_level": min(max(int(context.opt_level), 0), 3),
        "disabled": [str(name) for name in context.disabled_pass if str(name) in optional_passes()],
    }


@dataclass
class ThroughTvm:
    """For a pipeline's `run_pass`: the instruments of the current context see each pass, and may refuse it."""

    refused: set[str] = field(default_factory=set)

    def __call__(self, step: GraphPass, graph: Graph) -> Graph:
        results = []

        def apply(module: tvm.IRModule, _: Any) -> tvm.IRModule:
            results.append(step.on_graph(graph))
            return module if results[0] is graph else module_of(results[0])

        tvm.transform.module_pass(apply, step.info.opt_level, str(step.info.name))(module_of(graph))
        if not results:
            self.refused.add(str(step.info.name))
        return results[0] if results else graph
