"""A quantization plan: the precision and range of each tensor and layer, by a name that lasts."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from tvm_vx.formats import FP16, Format
from tvm_vx.ir.graph import Graph, Node

PRECISIONS = ("uint8", "int16", "fp16", "fp32")
FULL_LEVELS = 255
NARROWER_LEVELS = (208, 170, 140, 114, 93, 76, 62, 50, 41, 33, 27, 22, 18, 15)
"""The fewer steps that the search tries for uint8 weights."""
WIDE_LEVELS = tuple(2**bits - 1 for bits in range(9, 16))
"""int16 weights on so few steps leave their last bits zero, which a package compresses away."""


@dataclass(frozen=True)
class TensorPlan:
    precision: str
    low: float = 0.0
    high: float = 0.0

    @cached_property
    def format(self) -> Format | None:
        if self.precision in ("fp16", "fp32"):
            return FP16 if self.precision == "fp16" else None
        return (Format.uint8 if self.precision == "uint8" else Format.int16)(self.low, self.high)


@dataclass(frozen=True)
class LayerPlan:
    input: TensorPlan
    """The weights get the same precision."""
    levels: int = FULL_LEVELS
    """The steps that uint8 weights spread over. Fewer compress better, and the NPU reads them faster.

    int16 weights heed only `WIDE_LEVELS`.
    """
    corrections: tuple[bytes, ...] = ()
    """With them the bias makes up for the weights' rounding."""
    correlation: tuple[float, float] = (0.0, 0.0)
    """Of neighbouring inputs, down and across; with it the taps of a kernel make up for each other's rounding."""
    rounding_offsets: bytes = b""
    """The learned rounding of the weights, which goes before `correlation`."""


@dataclass(frozen=True)
class Structure:
    """The choices before calibration that shape the graph which a plan names."""

    keeps_composites: bool = False
    """LayerNorm and GELU are one node each, and heads and attention have a layout of their own."""
    compresses_embeddings: bool = False
    """A large table of rows is stored in 8 bits, with a scale for each row."""
    fuses_cells: bool = False
    """A recurrent cell's gates are the driver's own gating calls."""
    is_a_decoder: bool = False
    """Caches are read as they lie. A dense layer in fp32 that has a range gets 8-bit weights, and takes digits."""
    parts_directions_once: bool = False
    """The outputs of two directions that run joined may be parted after the last step, and not in each."""
    directions: dict[str, str] = field(default_factory=dict)
    """For a bidirectional layer, whether its directions run "apart" or "joined"."""
    folds: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each kind of fold, the layers that have one, with its name."""
    onnx_forms: dict[str, str] = field(default_factory=dict)
    """The nodes that are imported by ONNX's "definition" of them or as a "relax" call, and not by our converter."""
    import_version: int = 2
    """Version 1 leaves volumes, computed weights, dynamic quantization and activations' channel scales alone."""


@dataclass(frozen=True)
class Arrangement:
    """How the graph is rearranged before it gets formats."""

    factors: dict[str, tuple[float, ...]] = field(default_factory=dict)
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Both have an entry for each output channel of a layer."""
    whole_layers: tuple[str, ...] = ()
    """Those that are not split themselves: their groups begin after them."""
    orders: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For a delegate: the new order of the channels that a quantized layer makes."""
    runs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For a delegate: how many channels each part of a per-channel layer has."""


@dataclass(frozen=True)
class Provenance:
    """What a plan was made for."""

    model: str
    checksums: tuple[str, ...]
    """A model that has any of these is the same."""
    inputs: dict[str, list[int]]
    state: dict[str, str]
    preprocessing: dict[str, Any]
    names: tuple[str, ...] = ()
    anchors: tuple[float, ...] = ()
    """These two are the user's, and not the model's own."""


@dataclass
class Plan:
    tensors: dict[str, TensorPlan] = field(default_factory=dict)
    layers: dict[str, LayerPlan] = field(default_factory=dict)
    per_channel: dict[str, str] = field(default_factory=dict)
    """For layers of a quantized model that have a scale for each channel, how they reach the NN engine."""
    structure: Structure = field(default_factory=Structure)
    arrangement: Arrangement = field(default_factory=Arrangement)
    input_levels: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The root mean square of each real input, in the quietest calibration sample and in the loudest."""
    task: str | None = field(default=None, compare=False)
    """What it was chosen by."""
    detector: str | None = field(default=None, compare=False)
    """The kind of detector, if the plan was chosen by what that finds."""
    made_for: Provenance | None = field(default=None, compare=False)
    known_as: str | None = field(default=None, compare=False)
    """The text by which tuning records know it, where its fields do not give that."""

    def without_16_bits(self) -> "Plan":
        """With fp32 in their place."""
        exact = TensorPlan("fp32")
        tensors = {name: each if each.precision == "uint8" else exact for name, each in self.tensors.items()}
        layers = {name: x if x.input.precision == "uint8" else LayerPlan(exact) for name, x in self.layers.items()}
        return replace(self, tensors=tensors, layers=layers)


_NAMES: WeakKeyDictionary[Graph, Mapping[Node, str]] = WeakKeyDictionary()


def names(graph: Graph) -> Mapping[Node, str]:
    """A name for each computed tensor. The time steps of an unrolled layer share theirs."""
    if graph not in _NAMES:
        _NAMES[graph] = _new_names(graph)
    return _NAMES[graph]


def _new_names(graph: Graph) -> dict[Node, str]:
    seen: Counter[tuple[str, int | None]] = Counter()
    found = {}
    for node in graph.nodes:
        if not node.is_const:
            name = " | ".join(filter(None, (node.origin.source, node.origin.role, node.op)))
            seen[name, node.origin.step] += 1
            count = seen[name, node.origin.step]
            found[node] = name if count == 1 else f"{name} {count}"
    return found
