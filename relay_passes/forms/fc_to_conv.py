"""Turn each dense layer into a convolution, which runs on the NN engine.

    dense([M, K], [N, K])      becomes      conv2d([1, K / n, n, M], [N, K / n, n, 1])

The batch goes on the width axis. The transposes that this takes cancel between layers, so that a ReLU stays
next to its convolution and fuses with it.
"""

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.convert_layout import convert_layout

_MOST_CHANNELS = 8192


def default_kernel(inputs: int, batch: int) -> tuple[int, int]:
    """ovxlib's rule for the kernel's height and width."""
    side = max(n for n in range(1, 9) if inputs % (n * n) == 0)
    if batch == 1 and side > 1:
        return side, side
    return max(n for n in range(1, 8) if inputs % n == 0), 1


def _kernels(inputs: int, batch: int) -> list[tuple[int, int]]:
    others = [(1, 1), (2, 1), (3, 1), (4, 1), (8, 1), *([(2, 2), (4, 4)] if batch == 1 else [])]
    fitting = [kernel for kernel in others if inputs % (kernel[0] * kernel[1]) == 0]
    return list(dict.fromkeys([default_kernel(inputs, batch), *fitting]))


def fc_to_conv(graph: Graph, choices: Choices | None = None, pointwise: bool = False) -> Graph:
    filters: dict[tuple[Node, int, int], Node] = {}

    def rule(node: Node, _: Node) -> Node | None:
        if not node.is_a(ops.Dense):
            return None
        build, (x, weights, bias) = Builder(node.origin), node.args
        (batch, inputs), outputs = x.shape, weights.shape[0]
        options = [f"{height}x{width}" for height, width in _kernels(inputs, batch)]
        default = "1x1" if pointwise and inputs <= _MOST_CHANNELS else options[0]
        height, width = map(int, (choices or Choices()).pick("fc_kernel", node, options, default).split("x"))
        if (key := (weights, height, width)) not in filters:
            filters[key] = build.reshape(weights, (outputs, -1, height, width))
        image = build.reshape(build.transpose(x, (1, 0)), (1, -1, height, width * batch))
        result = build.op(ops.Conv2d(), image, filters[key], bias).with_format(node.format)
        return build.transpose(build.reshape(result, (outputs, batch)), (1, 0))

    converted = graph.rewrite(rule)
    return graph if converted is graph else convert_layout(converted)


def FCToConv(choices: Choices | None = None, opt_level: int = 0, pointwise: bool = False) -> GraphPass:
    """With `pointwise` the default kernel is 1x1 instead of `default_kernel`."""
    return GraphPass("FCToConv", lambda graph: fc_to_conv(graph, choices, pointwise), opt_level)
