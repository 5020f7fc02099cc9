"""Changes to a model or its options, each with the time that the estimator says it would save."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tvm_vx.package.manifest import Manifest
from tvm_vx.target.cost import graph as graphs
from tvm_vx.target.cost.estimate import Estimate
from tvm_vx.target.cost.graph import Call
from tvm_vx.target.cost.work import Work, total

_SMALLEST_SHARE_WORTH_SAYING = 0.03


@dataclass(frozen=True)
class _Change:
    subject: str
    remedy: str
    calls: list[Call]
    instead: Work
    """What the changed model does in place of those calls."""


def _in_uint8(estimate: Estimate, call: Call) -> Work:
    work, width = estimate.calls[call], call.inputs[0].byte_size / call.inputs[0].size
    starts = work.get("shader_start", 0) + work.get("operation_start", 0)
    runs = next(estimate.runs[name] for name, graph in estimate.graphs.items() if call in graph.operations)
    return {
        "operation_start": starts,
        "nn_pass": runs * graphs.products(call) / estimate.chip.macs_per_cycle,
        "nn_element": runs * call.outputs[0].size,
        "ddr_byte": work.get("ddr_byte", 0) / width,
    }


def _as_nearest(work: Work, call: Call) -> Work:
    """A gather along each axis."""
    x, result, runs = call.inputs[0], call.outputs[0], work.get("shader_start", 0)
    halfway = result.size * x.shape[-1] / result.shape[-1]
    return work | {"shader_start": 2 * runs, "shader_element": runs * (halfway + result.size)}


def _puts_channels_first(call: Call, owner: graphs.Tensor | None, inputs: set[graphs.Tensor]) -> bool:
    """A strided layer transposes its input too, into blocks, whatever the input's layout."""
    first = next((extent for extent in call.outputs[0].shape if extent > 1), 1)
    return owner is not None and owner in inputs and owner.shape[-1] == call.inputs[0].shape[-1] == first


def _changes(estimate: Estimate, manifest: Manifest) -> Iterator[_Change]:
    calls, ops = estimate.calls, {layer.name: layer.op.upper() for layer in manifest.layers}
    owners = {tensor: owner for graph in estimate.graphs.values() for tensor, owner in graphs.buffers(graph).items()}
    inputs = {tensor for graph in estimate.graphs.values() for tensor in graph.inputs}
    outputs = {owners.get(tensor) for graph in estimate.graphs.values() for tensor in graph.outputs}
    convolutions = [call for call in calls if call.call in graphs.CONVOLUTIONS]
    sums: dict[graphs.Tensor, str] = {
        call.outputs[0]: call.source for call in convolutions if call.outputs[0].dtype != "uint8"
    }

    def named(name: str) -> list[Call]:
        return [call for call in calls if call.call == name]

    floats = [call for call in convolutions if "float" in call.inputs[0].dtype]
    wide = [call for call in convolutions if call.inputs[0].dtype == "int16"]
    ports = [tensor for graph in estimate.graphs.values() for tensor in (*graph.inputs, *graph.outputs)]
    converting: Work = {"converted_element": sum(port.size for port in ports if port.dtype == "float32")}
    for subject, remedy, chosen, added in (
        ("Floating-point products on the shader", "uint8, with --calibration,", floats, converting),
        ("Products in int16", "uint8, by a lower --min-sqnr,", wide, {}),
    ):
        yield _Change(subject, remedy, chosen, total([added, *(_in_uint8(estimate, call) for call in chosen)]))
    rescales = [
        call
        for call in named("Multiply")
        if call.inputs[1].data is not None and sums.get(owners.get(call.inputs[0], call.inputs[0])) == call.source
    ]
    yield _Change("Rescales for per-channel weights", "Weights quantized per tensor", rescales, {})
    yield _Change("PReLUs", "ReLU in their place", [call for call in calls if ops.get(call.source) == "PRELU"], {})
    nearest = total(_as_nearest(calls[call], call) for call in named("Resize"))
    yield _Change("Bilinear resizes", "Nearest", named("Resize"), nearest)
    if not manifest.program.functions:  # Otherwise a graph's ports need not be the model's.
        last = [call for call in named("Softmax") if call.outputs[0] in outputs]
        yield _Change("Final softmaxes", "The top class needs none. Leaving them out", last, {})
        turned = [call for call in named("Transpose") if _puts_channels_first(call, owners.get(call.inputs[0]), inputs)]
        yield _Change("Transposes of the input", "An input with its channels first", turned, {})


def _entry(
    estimate: Estimate, subject: str, remedy: str, layers: list[str], ms: float, saving: float
) -> dict[str, Any]:
    text = (
        f"{subject} take {ms / estimate.ms:.0%} of the time, in {len(layers)} layer(s). "
        f"{remedy[0].upper()}{remedy[1:]} would save about {saving:.2g} ms ({saving / estimate.ms:.0%})."
    )
    return {"text": text, "layers": layers, "ms": ms, "saving_ms": saving}


def _entries(estimate: Estimate, manifest: Manifest) -> Iterator[dict[str, Any]]:
    price = estimate.board.milliseconds
    for change in _changes(estimate, manifest):
        if change.calls:
            ms = price(total(estimate.calls[call] for call in change.calls))
            layers = list(dict.fromkeys(call.source for call in change.calls))
            yield _entry(estimate, change.subject, change.remedy, layers, ms, ms - price(change.instead))
    if (on_cpu := estimate.cpu_layers) and estimate.graphs:
        work = total([*on_cpu.values(), {"graph_run": len(estimate.graphs) - 1}])
        on_shader = {"shader_start": len(on_cpu), "shader_element": work["cpu_element"]}
        saving = price(work) - price(on_shader | {"nn_pass": work["cpu_mac"] / estimate.chip.macs_per_cycle})
        subject = "CPU fallbacks and the graph runs that they add"
        yield _entry(estimate, subject, "Operators that the NPU has", list(on_cpu), price(work), saving)


def advice_on(estimate: Estimate, manifest: Manifest) -> list[dict[str, Any]]:
    """The largest saving first."""
    least = _SMALLEST_SHARE_WORTH_SAYING * estimate.ms
    worthwhile = (each for each in _entries(estimate, manifest) if each["saving_ms"] > least)
    return sorted(worthwhile, key=lambda each: -each["saving_ms"])
