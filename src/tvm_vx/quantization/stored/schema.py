"""What a plan's file may hold. msgspec checks it against these types."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Number = Annotated[float, Meta(gt=-1e30, lt=1e30)]
Positive = Annotated[float, Meta(gt=0, lt=1e30)]
Correlation = Annotated[float, Meta(ge=0, lt=1)]
Count = Annotated[int, Meta(ge=0)]
Digits = Annotated[str, Meta(pattern=r"\A[0-9]+\Z")]


class _Table(Struct, forbid_unknown_fields=True):
    """A misspelt key is an error, never skipped."""


class Tensor(_Table):
    precision: str
    range: tuple[Number, Number] | None = None


class Layer(Tensor):
    weight_levels: int = 255
    input_correlation: tuple[Correlation, Correlation] = (0, 0)


class Model(_Table):
    name: str
    checksums: tuple[str, ...]
    inputs: dict[str, list[int]]
    state: dict[str, str]
    names: tuple[str, ...] = ()
    anchors: tuple[Number, ...] = ()


class Photos(_Table, omit_defaults=True):
    mean: Number | list[Number] | None = None
    std: Number | list[Number] | None = None
    channel_order: str | None = None
    fit: str | None = None
    pad_value: int | None = None
    camera: str | None = None
    camera_size: tuple[int, int] | None = None
    sample_rate: int | None = None
    stft: tuple[int, int, str] | None = None


class Graph(_Table):
    keeps_composites: bool
    compresses_embeddings: bool
    fuses_cells: bool
    is_a_decoder: bool = False
    parts_directions_once: bool = False
    directions: dict[str, Literal["apart", "joined"]] = {}
    folds: dict[str, dict[str, str]] = {}
    onnx_forms: dict[str, Literal["definition", "relax"]] = {}
    import_version: Literal[1, 2] = 1


class File(_Table):
    """Tables by name are checked an entry at a time, so that an error can give the name."""

    format_version: int
    task: str | None = None
    detector: str | None = None
    whole_layers: tuple[str, ...] = ()
    model: Model | None = None
    preprocessing: Photos | None = None
    graph: Graph | None = None
    tensors: dict[str, Any] = {}
    layers: dict[str, Any] = {}
    per_channel: dict[str, Any] = {}
    input_levels: dict[str, Any] = {}
    bias_corrections: dict[str, Any] = {}
    channel_factors: dict[str, Any] = {}
    channel_groups: dict[str, Any] = {}
    channel_orders: dict[str, Any] = {}
    channel_runs: dict[str, Any] = {}
    rounding: dict[str, Any] = {}
    # Only earlier versions have these.
    graph_version: Literal[1, 2] = 1
    input_means: dict[str, Any] = {}
    unreached_clips: tuple[str, ...] = ()
