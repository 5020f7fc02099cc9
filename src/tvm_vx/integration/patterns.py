"""The patterns that Relax's registry holds under `vx.`. A match counts only if the NPU can lower it."""

from typing import Any

from tvm.relax.dpl import is_const, is_op, wildcard

_LAYERS = ("matmul", "nn.conv1d", "nn.conv2d", "nn.conv1d_transpose", "nn.conv2d_transpose")
_BY_OPERANDS = {
    1: """abs astype concat erf exp expand_dims flatten flip floor log max mean min negative permute_dims rsqrt sigmoid
        sin sqrt square squeeze stack sum tanh tile nn.adaptive_avg_pool2d nn.avg_pool1d nn.avg_pool2d nn.batch_flatten
        nn.gelu nn.gelu_tanh nn.leakyrelu nn.max_pool1d nn.max_pool2d nn.pad nn.relu nn.silu nn.softmax nn.softplus
        cumsum einsum std variance nn.adaptive_avg_pool1d nn.log_softmax""",
    2: """add broadcast_to divide matmul maximum minimum multiply power reshape subtract take image.resize2d nn.prelu
        nn.rms_norm""",
    3: "clip dequantize quantize nn.group_norm nn.instance_norm nn.layer_norm",
    4: "strided_slice",
    5: "strided_slice",
}


def _is_supported(match: Any) -> bool:
    from tvm_vx.byoc import supports

    return supports(match)


def patterns() -> list[Any]:
    """The least preferred first, as the registry takes them."""

    def call(name: str, *operands: Any) -> Any:
        return is_op(f"relax.{name}")(*operands)

    def coding(name: str, operand: Any) -> Any:
        return call(name, operand, is_const(), is_const())

    stored = is_const() | coding("dequantize", is_const())
    weights = stored | call("permute_dims", stored)
    found: dict[str, Any] = {}
    for count, names in _BY_OPERANDS.items():
        for name in names.split():
            each = call(name, *(wildcard() for _ in range(count)))
            found[name] = found[name] | each if name in found else each
    found |= {f"{name}_constant": call(name, wildcard(), weights) for name in _LAYERS}
    found["rounding"] = coding("dequantize", coding("quantize", wildcard()))
    return [(f"vx.{name.split('.')[-1]}", each, {}, _is_supported) for name, each in found.items()]
