"""Offload a Relax module of your own, and run it in TVM's virtual machine on the simulator. Needs the SDK."""

import numpy as np
import tvm
from tvm import relax

from tvm_vx import partition_for_vx
from tvm_vx.relay_passes import UnrollRNN, gru

random = np.random.default_rng(0)
w, r, head = (relax.const(random.normal(0, 0.3, shape), "float32") for shape in ((1, 48, 8), (1, 48, 16), (16, 4)))
builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((5, 1, 8), "float32"))
with builder.function("main", [x]):
    with builder.dataflow():
        _, last = gru(x, w, r)
        output = builder.emit_output(relax.op.matmul(last, head))
    builder.emit_func_output(output)
module = builder.get()

samples = random.normal(0, 1, (32, 5, 1, 8)).astype(np.float32)
variants = {"CPU": UnrollRNN()(module), "NPU": partition_for_vx(module, "imx8mp", calibration={"x": samples})}
results = {}
for name, variant in variants.items():
    machine = relax.VirtualMachine(tvm.compile(variant, "llvm"), tvm.cpu())
    results[name] = machine["main"](tvm.runtime.tensor(samples[0])).numpy()
    print(name, results[name].ravel())
np.testing.assert_allclose(results["NPU"], results["CPU"], atol=0.05)
