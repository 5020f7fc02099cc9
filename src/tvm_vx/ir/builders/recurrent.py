"""Making the one operator of a recurrent layer from its weights, and taking it apart again."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from tvm_vx import limits
from tvm_vx.errors import InputError
from tvm_vx.formats import Shape
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.cells import Cell
from tvm_vx.ir.graph import Node, items, tuple_node


@dataclass(frozen=True)
class Weights:
    """One direction's operands, for G gates, H cells, I inputs, P outputs and a batch of B."""

    input: Node  # [G * H, I]
    recurrent: Node  # [G * H, P]
    bias: Node | None = None  # [G * H]
    recurrent_bias: Node | None = None  # [G * H]
    peepholes: Node | None = None  # [(G - 1) * H]
    norm: Node | None = None  # [G * H]; the bias is then added after normalizing
    projection: Node | None = None  # [P, H]
    projection_bias: Node | None = None  # [P]
    initial_hidden: Node | None = None  # [B, P]
    initial_cell: Node | None = None  # [B, H]


Direction = tuple[Cell, Weights]


def reorder_gates(build: Builder, rows: Node, stored: str, wanted: str) -> Node:
    if not rows.rank or rows.shape[0] % len(stored):
        raise InputError(f"weights of {list(rows.shape)} do not divide into {len(stored)} gates")
    blocks = dict(zip(stored, build.split(rows, 0, len(stored))))
    return build.concat([blocks[gate] for gate in wanted], 0)


def _check(x: Node, cell: Cell, weights: Weights) -> tuple[int, int]:
    """The number of cells and of outputs."""
    if weights.input.rank != 2 or weights.input.shape[0] % len(cell.gates):
        raise InputError(f"input weights of {list(weights.input.shape)} do not hold {len(cell.gates)} gates")
    rows, (_, batch, features) = weights.input.shape[0], x.shape
    cells = rows // len(cell.gates)
    outputs = weights.projection.shape[0] if weights.projection else cells
    expected: dict[str, Shape] = {
        "input": (rows, features),
        "recurrent": (rows, outputs),
        "peepholes": (rows - cells,),
        "projection": (outputs, cells),
        "projection_bias": (outputs,),
        "initial_hidden": (batch, outputs),
        "initial_cell": (batch, cells),
    }
    for field in fields(weights):
        operand, shape = getattr(weights, field.name), expected.get(field.name, (rows,))
        if operand is not None and operand.shape != shape:
            name = field.name.replace("_", " ") + (" weights" if field.name in ("input", "recurrent") else "")
            raise InputError(
                f"the shape of the {name} is {list(operand.shape)}, but a batch of {batch} with {features} "
                f"features and {cells} hidden units needs {list(shape)}"
            )
    return cells, outputs


def recurrent_layer(
    build: Builder, x: Node, directions: Sequence[Direction], lengths: Node | None = None
) -> list[Node]:
    """For `x` of [steps, B, I]: every output as [steps, D, B, P], the last as [D, B, P], an LSTM's last cell."""
    if x.rank != 3 or not x.is_real or not x.size:
        raise InputError(f"the input is {x.dtype} {list(x.shape)}, not real numbers of [steps, batch, features]")
    steps, batch, _ = x.shape
    limits.check_steps(steps)
    sizes = [_check(x, *direction) for direction in directions]
    if len(set(sizes)) != 1:
        raise InputError(f"the directions have {sizes[0][0]} and {sizes[-1][0]} hidden units")
    if lengths is not None and lengths.shape != (batch,):
        raise InputError(f"there are {list(lengths.shape)} sequence lengths for a batch of {batch}")
    operands = {"x": x, "lengths": lengths}
    for index, (_, weights) in enumerate(directions):
        operands |= {f"{field.name}.{index}": getattr(weights, field.name) for field in fields(weights)}
    given = {name: node for name, node in operands.items() if node is not None}
    count, (cells, outputs) = len(directions), sizes[0]
    shapes = [(steps, count, batch, outputs), (count, batch, outputs), (count, batch, cells)]
    limits.check_shape(shapes[0], "its result")
    results = [(shape, "float32") for shape in shapes[: 2 + directions[0][0].is_lstm]]
    operator = ops.Recurrent(results, tuple(given), [cell for cell, _ in directions])
    return items(tuple_node(operator, [*given.values()], build.origin))


def unpack(layer: Node) -> tuple[Node, list[Direction], Node | None]:
    """The arguments that `recurrent_layer` was given."""
    recurrent = layer.as_(ops.Recurrent)
    operands, directions = dict(zip(recurrent.operands, layer.args)), []
    for index, cell in enumerate(recurrent.cells):
        own = {name.split(".")[0]: node for name, node in operands.items() if name.endswith(f".{index}")}
        directions.append((cell, Weights(**own)))
    return operands["x"], directions, operands.get("lengths")
