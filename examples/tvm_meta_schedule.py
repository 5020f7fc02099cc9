"""Tune a Relax module's CPU kernels with MetaSchedule, open the database, and replay its fastest trace."""

import numpy as np
import tvm
from tvm import relax
from tvm.s_tir import Schedule, meta_schedule

import tvm_vx

random = np.random.default_rng(0)
weights = random.normal(0, 0.1, (96, 40)).astype(np.float32)
builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((12, 96), "float32"))
with builder.function("main", [x]):
    with builder.dataflow():
        output = builder.emit_output(relax.op.matmul(x, relax.const(weights)))
    builder.emit_func_output(output)

print(*tvm_vx.tune(builder.get(), "llvm", "records", trials=12, threads=1).lines(), sep="\n")

database = meta_schedule.database.JSONDatabase(work_dir="records", allow_missing=False)
layers = [each for each in database.get_all_tuning_records() if "tvm_vx.layer" in each.workload.mod["main"].attrs]
fastest = min(layers, key=lambda record: float(record.run_secs[0]))
fastest.trace.apply_to_schedule(schedule := Schedule(fastest.workload.mod), remove_postproc=False)
print(schedule.mod)

sample = random.normal(0, 1, (12, 96)).astype(np.float32)
arrays = sample, weights.T.copy(), np.zeros(40, np.float32), np.zeros((12, 40), np.float32)
tvm.compile(schedule.mod, "llvm")["main"](*(tensors := [tvm.runtime.tensor(each) for each in arrays]))
np.testing.assert_allclose(tensors[-1].numpy(), sample @ weights, atol=1e-4)
