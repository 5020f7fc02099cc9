"""tvm-vx inside TVM: the Relax pipeline, the BYOC patterns and the code generator."""
