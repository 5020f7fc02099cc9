"""A package's source model, run on the package's samples."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.formats import Array
from tvm_vx.frontend.cutting import Cuts
from tvm_vx.package.archive import Package
from tvm_vx.package.noise import Noise
from tvm_vx.package.state import State
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.runtime.inputs.samples import Batch, Sample
from tvm_vx.verification.measure.readings import Ranking
from tvm_vx.verification.rebuilt import Rebuilt
from tvm_vx.verification.sources.runtimes import OnnxRuntime, SourceRuntime, failures_of, source_runtime


def for_the_source(package: Package, sample: Sample) -> Sample:
    """With the frozen inputs, and with a camera's frame preprocessed on the host."""
    if (photos := package.manifest.preprocessing) and photos.camera:
        sample = sample | {photos.port.name: photos.for_source(sample[photos.port.name])}
    return package.frozen_inputs | sample


@dataclass
class Source:
    path: PathLike
    package: Package
    batch: Batch
    reset_state: bool
    program: Any = None
    """A PyTorch model's, where it is already loaded."""
    seed: int = 0

    def starts_afresh(self, at: int) -> bool:
        return self.reset_state or at in self.batch.stream_starts

    @property
    def _noise_inputs(self) -> list[str]:
        return [port.name for port in self.package.inputs if port.noise]

    def samples(self) -> Iterator[Sample]:
        """With the same noise each time."""
        noise = Noise(self.seed)
        return (noise.draw(self.package.inputs) | sample for sample in self.batch)

    def first_state(self) -> State:
        return State.of(self.package.inputs, {given: made for made, given in self.package.manifest.state.items()})

    def runtime(self, **settings: Any) -> Any:
        if self.program is not None:
            from tvm_vx.verification.sources.pytorch import PyTorch

            return PyTorch(self.program)
        manifest = self.package.manifest
        cuts = Cuts((*manifest.cut_before, *self._noise_inputs), manifest.cut_after)
        return source_runtime(self.path, cuts=cuts, signature=manifest.signature, **settings)

    def _visible(self, outputs: Sample) -> list[Array]:
        for port in self.package.outputs:
            shape = list(outputs[port.name].shape) if port.name in outputs else None
            if shape and port.length and len(shape) == len(port.shape):
                shape[port.length[0]] = port.shape[port.length[0]]
            if shape != list(port.shape):
                found = {name: list(array.shape) for name, array in outputs.items()}
                raise InputError(
                    f"The package gives '{port.name}' as {list(port.shape)}, but '{self.path}' gives {found}. "
                    "Give the model that it was compiled from."
                )
        return [outputs[port.name] for port in self.package.outputs]

    def _each(self, runtime: SourceRuntime) -> Iterator[list[Array]]:
        package = self.package
        own, has_noise = {*package.frozen_inputs, *(port.name for port in package.inputs)}, self._noise_inputs
        # An input that only gives noise its shape is gone from a source whose noise is given.
        if not (own.issuperset(runtime.inputs) if has_noise else own == set(runtime.inputs)):
            raise InputError(
                f"'{self.path}' has the inputs {runtime.inputs}, which are not the package's. Give "
                "the model that it was compiled from."
            )
        state = self.first_state()
        for at, sample in enumerate(self.samples()):
            with failures_of(runtime.name, self.path):
                if self.starts_afresh(at):
                    state.reset()
                    runtime.reset()
                given = state.completed(for_the_source(package, sample))
                outputs = runtime.run({name: given[name] for name in runtime.inputs})
                state.advance(outputs)
            yield self._visible(outputs)

    def run(self, runtime: SourceRuntime) -> Iterator[list[Array]]:
        """For each sample, the outputs that users see. A model that does not fit the package is refused at once."""
        outputs = self._each(runtime)
        return itertools.chain([next(outputs)], outputs)

    def other_kernel_sets(self, runtime: SourceRuntime) -> list[Iterator[list[Array]]]:
        found = []
        for kernels in runtime.KERNEL_SETS:
            with contextlib.suppress(InputError):  # Not every set has every operator.
                found.append(self.run(self.runtime(kernels=kernels)))
        return found

    def unrounded(self, runtime: SourceRuntime) -> Iterator[list[Array]] | None:
        """Of a dynamically quantized model."""
        if isinstance(runtime, OnnxRuntime) and runtime.rounds_dynamically:
            with contextlib.suppress(InputError):  # It is then judged as any other model.
                return self.run(self.runtime(kernels=runtime.UNROUNDED))
        return None

    def rankings(self, rebuilt: Rebuilt) -> Iterator[dict[int, Array]]:
        """The source runtime gives only an ArgMax's choice, so our float graph tells how near each tie was."""
        graph, model = rebuilt.planned.graph, rebuilt.imported.model
        visible = graph.outputs[: len(self.package.outputs)]
        if not (found := {at: ranking for at, node in enumerate(visible) if (ranking := Ranking.of(node))}):
            yield from itertools.repeat({})
        reference = Interpreter(graph, rebuilt.kernels)
        state = State.of(model.inputs, model.feeds)
        for number, sample in enumerate(self.samples()):
            if self.starts_afresh(number):
                state.reset()
            state.advance(reference.run(state.completed(self.package.fitted(sample))))
            yield {at: ranking.rows(reference[ranking.values]) for at, ranking in found.items()}
