"""A recurrent layer as one operator, which every importer and builder makes and `UnrollRNN` expands."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

from tvm_vx import limits
from tvm_vx.errors import InputError
from tvm_vx.formats import Format, Shape
from tvm_vx.ir.activations import Activation
from tvm_vx.ir.builder import Builder
from tvm_vx.ir.graph import Node
from tvm_vx.ir.relax.opaque import items, tuple_node


@dataclass(frozen=True)
class Cell:
    """What one direction computes at each step."""

    gates: str
    """One letter for each block of weight rows. "ifoc" is an LSTM; "ioc" and "foc" couple the missing gate
    to the other one; "zrh" is a GRU, and "h" a plain RNN."""
    activations: tuple[Activation, ...]
    """For an LSTM: of the gates, the candidate and the cell. For a GRU: of the gates and the candidate."""
    reverse: bool = False
    gate_clip: float | None = None
    cell_clip: float | None = None
    projection_clip: float | None = None
    linear_before_reset: bool = False
    hidden_format: Format | None = None
    cell_format: Format | None = None

    @property
    def is_lstm(self) -> bool:
        return "c" in self.gates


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
    described = [json.dumps(asdict(cell)) for cell, _ in directions]
    attrs = {"operands": tuple(given), "cells": tuple(described)}
    return items(tuple_node("recurrent", [*given.values()], results, build.origin, **attrs))


def unpack(layer: Node) -> tuple[Node, list[Direction], Node | None]:
    """The arguments that `recurrent_layer` was given."""
    operands = dict(zip(layer["operands"], layer.args))
    directions = []
    for index, text in enumerate(layer["cells"]):
        described = json.loads(text)
        described["activations"] = tuple(Activation(**each) for each in described["activations"])
        for name in ("hidden_format", "cell_format"):
            if stored := described[name]:
                described[name] = Format.of(stored["dtype"], stored["scales"], stored["zero_points"])
        own = {name.split(".")[0]: node for name, node in operands.items() if name.endswith(f".{index}")}
        directions.append((Cell(**described), Weights(**own)))
    return operands["x"], directions, operands.get("lengths")
