"""What a package says of itself. The fields are the keys of `manifest.json`, which users' scripts may read."""

from dataclasses import dataclass, field
from typing import Any, Optional, TypedDict

import numpy as np

from tvm_vx.formats import Array, Format
from tvm_vx.package.decoders.task import StoredTask
from tvm_vx.package.ports import Port
from tvm_vx.package.preprocessing import Preprocessing
from tvm_vx.package.program import Program
from tvm_vx.package.sound import Sound
from tvm_vx.package.state import feeds_of

FORMAT_VERSION = 5
MAIN = "main"


@dataclass(frozen=True)
class SourceModel:
    name: str
    format: str


@dataclass(frozen=True)
class CompileOptions:
    precision: str = "auto"
    opt_level: int = 2
    disabled_pass: tuple[str, ...] = ()
    task: str = "auto"
    anchors: tuple[float, ...] = ()


@dataclass(frozen=True)
class FrozenInput:
    dtype: str
    value: Any

    @property
    def array(self) -> Array:
        return np.array(self.value, self.dtype)


@dataclass(frozen=True)
class Build:
    """CPU code for one kind of machine."""

    folder: str
    triple: str
    cpu: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class RegionTensor:
    shape: tuple[int, ...]
    dtype: str
    npu_format: Optional[Format]


@dataclass(frozen=True)
class Region:
    name: str
    runs: int
    """In one inference."""
    memory: int
    inputs: list[RegionTensor]
    outputs: list[RegionTensor]


@dataclass(frozen=True)
class KeptState:
    """State that one call of one region alone reads and makes, so that it can stay in two of that graph's buffers."""

    output: int
    region: str
    input_slot: int
    output_slot: int


@dataclass(frozen=True)
class Layer:
    """A node of the source model."""

    name: str
    op: str
    device: str
    format: str
    macs: int
    cpu_macs: int
    cpu_elements: int
    steps: Optional[int]
    inputs: list[str]
    sqnr_db: Optional[float] = None


@dataclass(frozen=True)
class Fallback:
    node: str
    op: str
    reason: str
    remedy: str


@dataclass(frozen=True)
class Calibration:
    method: str
    min_sqnr: float
    sqnr_db: float
    reached: bool = True
    worst_part: str = ""
    set_aside: int = 0
    doubt: Optional[str] = None
    detections: Optional[dict[str, Any]] = None
    task_score: Optional[float] = None
    task: Optional[str] = None
    scores: list[dict[str, Any]] = field(default_factory=list)


class StoredEstimate(TypedDict):
    """`inspect --json` has the same keys."""

    latency_ms: dict[str, float]
    latency_basis: str
    latency_scaled: bool
    memory_bytes: int
    work: dict[str, float]


@dataclass(frozen=True)
class NbgBeside:
    """It lies beside a TFLite file, and the VX delegate loads it in place of the file's operators."""

    sha256: str
    stand_in_sha256: Optional[str]
    estimate: StoredEstimate


@dataclass(frozen=True)
class Delegation:
    """The delegate that a TFLite file is for."""

    name: str
    title: str
    library: str
    nbg: Optional[NbgBeside] = None
    channel_orders: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For each source layer whose channels were sorted, the source's channel in each place."""


@dataclass(frozen=True)
class Manifest:
    format_version: int
    producer: str
    model: SourceModel
    target: str
    simulator_id: Optional[str]
    inputs: list[Port]
    outputs: list[Port]
    state: dict[str, str]
    program: Program
    regions: list[Region]
    nbgs_suit_a_board: bool
    simulates_its_nbgs: bool
    kept_state: list[KeptState] = field(default_factory=list)
    called_back: tuple[str, ...] = ()
    """The regions that the CPU code calls by itself, and not the program."""
    builds: list[Build] = field(default_factory=list)
    options: CompileOptions = field(default_factory=CompileOptions)
    frozen: dict[str, FrozenInput] = field(default_factory=dict)
    signature: Optional[str] = None
    cut_before: tuple[str, ...] = ()
    cut_after: tuple[str, ...] = ()
    choices: list[tuple[str, ...]] = field(default_factory=list)
    """What is decided, for which layers, and the option that was taken."""
    layers: list[Layer] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    calibration: Optional[Calibration] = None
    input_ranges: dict[str, tuple[float, ...]] = field(default_factory=dict)
    input_limits: dict[str, list[Any]] = field(default_factory=dict)
    """Infinity is text."""
    preprocessing: Optional[Preprocessing] = None
    task: Optional[StoredTask] = None
    sound: Optional[Sound] = None
    """These three are the host's steps before the program and after it."""
    notes: list[str] = field(default_factory=list)
    estimate: Optional[StoredEstimate] = None
    delegate: Optional[Delegation] = None
    """Only a TFLite file has one. Its regions are then the delegate's partitions, and it has no program."""

    @property
    def feeds(self) -> dict[str, int]:
        return feeds_of(self.state, self.outputs)

    @property
    def estimate_as_deployed(self) -> Optional[StoredEstimate]:
        return self.delegate.nbg.estimate if self.delegate and self.delegate.nbg else self.estimate

    @property
    def chip_model(self) -> str:
        """The simulator id, for a caller that knows there is an NPU."""
        assert self.simulator_id is not None
        return self.simulator_id
