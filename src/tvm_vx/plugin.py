"""What `import tvm` calls through the `tvm.backends` entry point. It stays light: the rest loads on first use."""

from typing import Any


def _generate(*arguments: Any) -> Any:
    from tvm_vx.byoc import generate

    return generate(*arguments)


def _pipeline(**options: Any) -> Any:
    from tvm_vx.integration.relax_api import relax_pipeline

    return relax_pipeline(**options)


def _serve() -> Any:
    from tvm_vx.runtime.rpc import serve

    return serve()


def register() -> None:
    import tvm
    import tvm_ffi

    tvm_ffi.register_global_func("relax.ext.vx", _generate, override=True)
    tvm_ffi.register_global_func("tvm_vx.serve", _serve, override=True)
    if tvm_ffi.get_global_func("target.TargetTagAddTag", allow_missing=True) is not None:  # Not in runtime-only mode.
        from tvm.relax import pipeline
        from tvm.relax.backend import pattern_registry

        from tvm_vx.integration.patterns import patterns
        from tvm_vx.target import TAG_PREFIX, chips

        if "vx" not in pipeline.PIPELINE_MAP:
            pipeline.register_pipeline("vx")(_pipeline)
            # As tuples, which the registry removes before Python exits.
            pattern_registry.register_patterns(patterns())
        for name in chips():
            tvm.target.tag.register_tag(TAG_PREFIX + name, {"kind": "llvm", "model": name}, override=True)
