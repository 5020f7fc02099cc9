"""One shape of a package, open on a device: its conversions, its state and its checks."""

from __future__ import annotations

import importlib
import time
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package import input_limits
from tvm_vx.package.archive import RANGE_GRAPH, Package
from tvm_vx.package.ports import Port
from tvm_vx.runtime.backends import Backend
from tvm_vx.runtime.driver.slots import SetOnce
from tvm_vx.runtime.inputs.samples import Sample


def _carried(given: Port, made: Port, stored: Any) -> Any:
    """What lies in the driver stays there."""
    return np.array(given.carried_from(made, stored)) if isinstance(stored, np.ndarray) else stored


class Entry:
    def __init__(self, package: Package, backend: Backend, device: str) -> None:
        self.package, self.backend, feeds = package, backend, package.manifest.feeds
        self._carried = {port.name: (port, feeds[port.name]) for port in package.all_inputs if port.name in feeds}
        self._starts = {name: port.to_stored(port.start()) for name, (port, _) in self._carried.items()}
        self.state: Mapping[str, Any] = self._starts
        """In the compiled code's formats."""
        self.noise_inputs = [port for port in package.inputs if port.noise]
        self._stored: dict[str, tuple[Array, Array]] = {}
        self._checks_saturation = device != "npu" and RANGE_GRAPH in package.files and bool(find_spec("tvm"))
        self._saturation: Any = None
        self.seconds, self.results = 0.0, list[Any]()

    def reset(self) -> None:
        self.state = self._starts
        if self._saturation:
            self._saturation.reset()

    def take_state(self, other: Entry) -> None:
        """From the same model in another shape."""
        self.state = {
            name: port.carried_from(other._carried[name][0], np.asarray(other.state[name]))
            if name in other._carried and other._carried[name][0].shape == port.shape
            else self.state[name]
            for name, (port, _) in self._carried.items()
        }
        self._saturation = other._saturation and self._check().continuing(other._saturation)

    def _check(self) -> Any:
        if self._checks_saturation and self._saturation is None:
            # By name, because it needs the compiler's kernels, and a board has neither those nor a twin.
            module = importlib.import_module("tvm_vx.quantization.evaluation.saturation")
            self._saturation = module.SaturationCheck(self.package)
        return self._saturation

    def complaint(self, sample: Sample, set_once: Sample) -> str | None:
        """Call it after every sample. Inputs that are set once were checked then."""
        of_inputs = input_limits.complaint(sample, self.package.input_limits)
        is_followed = self._check() and not input_limits.with_nan(sample, self.package.input_limits)
        of_layers = self._saturation.complaint(set_once | sample) if is_followed else None
        return of_inputs or of_layers

    def _converted_once(self, port: Port, given: Array) -> Array:
        if port.name not in self._stored or self._stored[port.name][0] is not given:
            self._stored[port.name] = given, np.asarray(port.to_stored(given)).view(SetOnce)
        return self._stored[port.name][1]

    def run(self, sample: Sample, set_once: Sample) -> None:
        started, outputs = time.perf_counter(), self.package.all_outputs
        stored = [
            port.to_stored(sample[port.name])
            if port.name in sample
            else self._converted_once(port, set_once[port.name])
            if port.name in set_once
            else self.state[port.name]
            for port in self.package.all_inputs
        ]
        self.results = results = self.backend.run(stored)
        self.state = {name: _carried(port, outputs[at], results[at]) for name, (port, at) in self._carried.items()}
        self.seconds = time.perf_counter() - started

    def outputs(self) -> Sample:
        """Of the latest run, as users get them."""
        started, results = time.perf_counter(), [*zip(self.package.all_outputs, self.results)]
        outputs = {port.name: port.from_stored(np.asarray(x)) for port, x in results if not port.internal}
        for port, _ in results:
            if port.length:
                (length,) = (x for other, x in results if other.name == port.length[1])
                outputs[port.name] = outputs[port.name].take(range(int(length.item())), port.length[0])
        self.seconds += time.perf_counter() - started
        return outputs
