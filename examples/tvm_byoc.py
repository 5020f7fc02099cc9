"""Offload with TVM's three BYOC passes, on the registered patterns and one of your own. Needs the SDK."""

import numpy as np
import tvm
from tvm import relax
from tvm.relax.backend import get_patterns_with_prefix
from tvm.relax.dpl import is_op, wildcard

random = np.random.default_rng(0)
builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((1, 3, 8, 8), "float32"))
with builder.function("main", [x]):
    with builder.dataflow():
        y = builder.emit(relax.op.nn.conv2d(x, relax.const(random.normal(0, 0.3, (4, 3, 3, 3)), "float32")))
        output = builder.emit_output(relax.op.atan(y * relax.op.sigmoid(y)))  # The NPU has no atan.
    builder.emit_func_output(output)
module = builder.get()

gated = wildcard()
swish = "vx.my_swish", is_op("relax.multiply")(gated, is_op("relax.sigmoid")(gated))
with tvm.target.Target("vx/imx8mp"):
    offloaded = relax.transform.FuseOpsByPattern([swish, *get_patterns_with_prefix("vx.")])(module)
    offloaded = relax.transform.MergeCompositeFunctions()(offloaded)
    offloaded = relax.transform.RunCodegen()(offloaded)
print(offloaded["main"])

sample = tvm.runtime.tensor(random.normal(0, 1, (1, 3, 8, 8)).astype(np.float32))
on_cpu, on_npu = (relax.VirtualMachine(tvm.compile(each, "llvm"), tvm.cpu())["main"] for each in (module, offloaded))
np.testing.assert_allclose(on_npu(sample).numpy(), on_cpu(sample).numpy(), atol=0.01)
