"""Offloading parts of a TVM user's own Relax module."""

from pathlib import Path
from typing import Any, Unpack

import numpy as np
import tvm
from tvm import relax

from tvm_vx import plugin
from tvm_vx.codegen.partition import CODEGEN, add_regions, partition
from tvm_vx.compiler import Compilation
from tvm_vx.errors import InputError
from tvm_vx.frontend.model import Model
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.relax.passes import readable_functions, rewritten
from tvm_vx.options import OptionKeywords, Options
from tvm_vx.runtime.ports import Port
from tvm_vx.target import Target, parse_target


def _target(given: Any) -> Target:
    name = str(given.attrs.get("model", "llvm")) if isinstance(given, tvm.target.Target) else given
    target = parse_target(name.removeprefix(plugin.TAG_PREFIX) if isinstance(name, str) else name)
    if target.chip is None:
        raise InputError(f"partition_for_vx needs a chip, such as 'imx8mp' or the tag '{plugin.TAG_PREFIX}imx8mp'.")
    return target


@np.errstate(all="ignore")
def partition_for_vx(
    module: tvm.IRModule, target: Any = "imx8mp", *, run_codegen: bool = True, **options: Unpack[OptionKeywords]
) -> tvm.IRModule:
    """Run the NPU's passes on each function and offload what the chip supports, ready for `tvm.compile`.

    `options` are the fields of `Options`. With no calibration data, real numbers stay in fp32. A target with a
    host triple gives C++ for a board; any other gives code that runs on the simulator in this process. With
    `run_codegen` off, the regions stay Relax functions, for a later `relax.transform.RunCodegen()`.
    """
    wanted = _target(target)
    assert wanted.chip is not None
    if "calibration" not in options and "quantization" not in options:
        options.setdefault("precision", "fp32")
    builder = relax.BlockBuilder(module.clone())
    for number, (variable, function, graph) in enumerate(readable_functions(module)):
        inputs = [Port(node.name, node.shape, node.dtype) for node in graph.inputs]
        outputs = [Port(f"output_{at}", node.shape, node.dtype) for at, node in enumerate(graph.outputs)]
        model = Model.of(Path(variable.name_hint), "relax", graph, inputs, outputs)
        compilation = Compilation(model, wanted, Options(**options))
        if compilation.is_planned:
            compilation.explain(compilation.plan)
        lowered = compilation.pipeline.lower(compilation.quantized(compilation.plan), Choices())
        parts = partition(lowered, wanted.chip, prefix=f"vx_function{number}_region_")
        for node, refusal in {node.origin.source: refusal for node, refusal in parts.fallbacks.items()}.items():
            compilation.note(f"'{node}' runs on the CPU: {refusal}.")
        builder.update_func(variable, rewritten(function, parts.main, callees=add_regions(builder, parts, wanted.chip)))
    if not run_codegen:
        return builder.get()
    plugin.register()
    return relax.transform.RunCodegen({CODEGEN: {"simulator": wanted.host.triple is None}})(builder.get())
