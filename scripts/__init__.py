"""Tools for work on tvm-vx. Run those in folders as modules: `python -m scripts.benchmarks.npu`."""
