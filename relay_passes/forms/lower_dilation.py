"""Fold a dilation along one axis into the image's shape, where the driver would take the layer off the NN engine.

conv(x[1, length], w[1, taps], dilation d)      becomes      conv(x as [length / d, d], w as [taps, 1])

Values that are d apart then lie below each other. For a signal with one row, that only reshapes it.
"""

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.weights import rearranged
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.target import Chip


def _turned(build: Builder, image: Node) -> Node:
    """With rows and columns exchanged."""
    batch, channels, rows, columns = image.shape
    if 1 in (rows, columns):
        return build.reshape(image, (batch, channels, columns, rows))
    return build.transpose(image, (0, 1, 3, 2))


def _folded(layer: Node, x: Node, weights: Node, padding: tuple[int, ...], step: int) -> Node:
    """The layer on an image whose rows are dilated by `step`. Each `step` rows become one."""
    build, (top, left, bottom, right) = Builder(layer.origin), padding
    taps_down, taps_across = weights.shape[2:]
    rows = top + x.shape[2] + bottom - (taps_down - 1) * step
    columns = left + x.shape[3] + right - (taps_across - 1)
    # The convolution pads whole folded rows itself. The rest, and the zeros between joined rows, are written out.
    rows_above, first = divmod(top, step)
    last = -(first + x.shape[2]) % step
    rows_below = max(-(-(bottom - last) // step), 0)
    if x.shape[3] == 1 and not (left or right):
        # A column is padded and cut as a row, which the NPU copies in one piece and not value by value.
        padded = _turned(build, build.pad(_turned(build, x), (0, 0, 0, first), (0, 0, 0, last)))
    else:
        padded = build.pad(x, (0, 0, first, left), (0, 0, last, right))
    batch, channels, height, width = padded.shape
    image = build.reshape(padded, (batch, channels, height // step, step * width))
    conv = ops.Conv2d((1, 1), (rows_above, 0, rows_below, taps_across - 1), (1, 1), layer.as_(ops.Conv2d).groups)
    sums = build.like(layer, image, weights, layer.args[2], operator=conv)
    unfolded = build.reshape(sums, (batch, layer.shape[1], -1, width))
    if width == 1:
        return _turned(build, build.slice(_turned(build, unfolded), 3, 0, rows))
    return build.slice(build.slice(unfolded, 2, 0, rows), 3, 0, columns)


def _lowered(layer: Node, chip: Chip) -> Node | None:
    conv, (x, weights, _) = layer.as_(ops.Conv2d), layer.args
    dilated = [axis for axis in (0, 1) if conv.dilation[axis] > 1 and weights.shape[2 + axis] > 1]
    if len(dilated) != 1 or max(conv.strides) > 1 or x.format is None or x.format.is_float:
        return None
    (axis,) = dilated
    step = conv.dilation[axis]
    if (weights.shape[2 + axis] - 1) * step + 1 <= chip.kernel_limit:
        return None  # The driver fills the gaps with zeros, and has a plain kernel.
    if axis == 0:
        return _folded(layer, x, weights, tuple(conv.padding), step)
    build, (top, left, bottom, right) = Builder(layer.origin), conv.padding
    filters = rearranged(weights, weights.value.swapaxes(2, 3))
    return _turned(build, _folded(layer, _turned(build, x), filters, (left, top, right, bottom), step))


def lower_dilation(graph: Graph, chip: Chip) -> Graph:
    if not chip.has_fault("one-axis-dilation"):
        return graph
    return graph.rewrite(lambda node, _: _lowered(node, chip) if node.is_a(ops.Conv2d) else None)


def LowerDilation(chip: Chip) -> GraphPass:
    return GraphPass("LowerDilation", lambda graph: lower_dilation(graph, chip))
