"""What this machine's CPU offers, and its thread pool."""

import functools
import os
from pathlib import Path

from tvm_vx.errors import InputError

CHECKED_FEATURES = {
    **{
        name: name
        for name in [
            "avx",
            "avx2",
            "avx512f",
            "avx512bw",
            "avx512dq",
            "avx512vl",
            "bmi2",
            "f16c",
            "fma",
            "ssse3",
            "sve",
            "sve2",
        ]
    },
    "avx512vbmi": "avx512vbmi",
    "avx512fp16": "avx512_fp16",
    "bmi": "bmi1",
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
}
"""LLVM's names of the instruction sets that compiled code may use, with Linux's names for them."""


@functools.cache
def present_features() -> frozenset[str] | None:
    """None where the system does not tell."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return None
    flags = {flag for line in lines if line.startswith(("flags", "Features")) for flag in line.split()}
    return frozenset(name for name, flag in CHECKED_FEATURES.items() if flag in flags)


def use_threads(count: int | None) -> None:
    """Set the size of TVM's thread pool for the calling thread. The default is every core that may be used."""
    import tvm

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if count is not None and count < 1:
        raise InputError(f"--threads is {count}. Give 1 or more.")
    # TVM would pin this thread to the first core, and use only half of the cores on x86.
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    limit = int(os.environ.setdefault("TVM_NUM_THREADS", str(cores)))
    tvm.get_global_func("runtime.config_threadpool")(0, min(count or limit, limit))
