"""What `vxc run` keeps of each sample's outputs, and how it prints that."""

from __future__ import annotations

import json
import statistics
from argparse import Namespace
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tvm_vx.destinations import Destinations
from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.formats import Array
from tvm_vx.package.archive import Package
from tvm_vx.package.decoders.results import MIN_SCORE, Object, Thresholds
from tvm_vx.package.ports import Port
from tvm_vx.runtime import finding, timing
from tvm_vx.runtime.inputs.frames import Frames
from tvm_vx.runtime.inputs.photos import Photos
from tvm_vx.runtime.inputs.samples import Batch, Sample, npz_of
from tvm_vx.runtime.waveforms import FRAMES, Waveforms, sound_files
from tvm_vx.terminal import printable


def _shape(port: Port, values: Array, batch: Batch) -> list[int | None]:
    """None stands for a length that differs from sample to sample."""
    if not batch.stacked:
        return list(values.shape)
    return [batch.count, *(None if port.length and port.length[0] == at else n for at, n in enumerate(port.shape))]


def _in_words(found: Object) -> str:
    return f"{found.label} {found.score:.2f}" + (
        " at ({:.0f}, {:.0f}, {:.0f}, {:.0f})".format(*found.box) if found.box else ""
    )


class Results:
    def __init__(self, package: Package, batch: Batch, arguments: Namespace, destinations: Destinations) -> None:
        self._package, self._batch, self._arguments, self._destinations = package, batch, arguments, destinations
        for flag in ("min_score", "max_overlap", "draw"):
            if getattr(arguments, flag) is not None:
                finding.task_of(package, f"--{flag.replace('_', '-')}")
        self._wanted = Thresholds(
            MIN_SCORE if arguments.min_score is None else arguments.min_score, arguments.max_overlap
        )
        sound, output = package.manifest.sound, arguments.outputs
        self.sound_files = sound_files(output, sound, batch, destinations) if output else []
        self.keeps_arrays = bool(output) and not self.sound_files
        self._waveforms, self._frames = Waveforms.of(sound, batch) if output else None, list[Array]()
        self._top: list[list[dict[str, float]]] = []
        self._entries: list[dict[str, Any]] = []
        self._lines: list[str] = []
        if arguments.draw is not None:
            if not isinstance(batch, Photos):
                raise InputError("--draw needs photos or a camera's frames. Give them with -i.")
            from tvm_vx.runtime import drawing

            self._files = drawing.claimed_files(arguments.draw, batch, destinations)

    def _source_of(self, at: int) -> dict[str, Any]:
        batch = self._batch
        if isinstance(batch, Photos) and not (isinstance(batch, Frames) and batch.stacked):
            return {"photo": str(batch.paths[at])}
        return {"photo": self._arguments.inputs, "frame": at}

    def _draw(self, at: int, objects: list[Object]) -> None:
        from tvm_vx.runtime import drawing

        assert isinstance(self._batch, Photos)
        picture = drawing.with_objects(drawing.as_image(self._batch.picture(at)), objects)
        self._destinations.write({self._files[at]: drawing.jpeg(picture)})

    def _add_objects(self, at: int, outputs: Sample) -> None:
        arguments, source = self._arguments, self._source_of(at)
        find = partial(finding.objects_at, self._package, outputs, finding.placement_of(self._package, self._batch, at))
        prints_the_best = arguments.print_top and not arguments.json
        objects = find(self._wanted) if arguments.draw is not None or not prints_the_best else []
        if arguments.draw is not None:
            self._draw(at, objects)
        if arguments.json:
            self._entries.append({**source, "objects": [each.to_json() for each in objects]})
            return
        if prints_the_best:
            objects = find(replace(self._wanted, min_score=arguments.min_score or 0, max_objects=arguments.print_top))
        name = f"sample {at}" if "frame" in source else source["photo"]
        self._lines.append(f"{name}: {'; '.join(map(_in_words, objects)) or 'nothing'}")

    def add(self, at: int, outputs: Sample) -> None:
        port, count, has_a_task = self._package.outputs[0], self._arguments.print_top, self._package.manifest.task
        if self._waveforms:
            self._waveforms.add(at, outputs)
            if self.keeps_arrays and self._waveforms.has_frames_of_its_own:
                self._frames.append(self._waveforms.synthesis.frames.astype(np.float32))
        if count:
            row = port.real(outputs[port.name]).ravel().astype(np.float64)
            self._top.append(
                [{"index": int(k), "value": float(row[k])} for k in np.argsort(-row, kind="stable")[:count]]
            )
        if has_a_task and (self._arguments.inputs is not None or count):
            self._add_objects(at, outputs)
        elif count:
            self._lines.append(f"sample {at}: " + ", ".join(f"{x['index']} ({x['value']:.4g})" for x in self._top[-1]))

    def files(self, outputs: Sample) -> dict[PathLike, bytes]:
        """What --outputs asks for."""
        if self._waveforms and (sound := self._package.manifest.sound) and self.sound_files:
            streams = zip(self.sound_files, self._waveforms.aligned())
            return {file: given.content_of(made, sound.rate, file.suffix.lower()) for file, (given, made) in streams}
        if self._arguments.output_keys == "index":
            outputs = {f"output_{at}": outputs[port.name] for at, port in enumerate(self._package.outputs)}
        return {self._arguments.outputs: npz_of(({FRAMES: np.stack(self._frames)} if self._frames else {}) | outputs)}

    def _print_times(self, times_ms: list[float]) -> None:
        figures = statistics.mean(times_ms), statistics.median(times_ms), min(times_ms), max(times_ms)
        print("Time in ms: mean {:.4g}, median {:.4g}, min {:.4g}, max {:.4g}".format(*figures))
        if self._arguments.device == "sim":
            print("That is the simulator's wall time, not an NPU's latency; `vxc inspect` estimates that.")
        elif self._arguments.device == "npu":
            print(timing.comparison(self._package, times_ms))

    def show(self, outputs: Sample, times_ms: list[float]) -> None:
        described = [
            {"name": port.name, "shape": _shape(port, outputs[port.name], self._batch), "dtype": port.dtype}
            for port in self._package.outputs
        ]
        if self._arguments.json:
            estimate = self._package.manifest.estimate
            whole = {
                "device": self._arguments.device,
                "samples": self._batch.count,
                "outputs": described,
                "times_ms": times_ms,
                "estimated_ms": estimate["latency_ms"] if estimate else None,
                "top": self._top or None,
                "results": self._entries or None,
            }
            print(json.dumps(whole))
            return
        for line in (*(f"{each['name']}: {each['dtype']} {each['shape']}" for each in described), *self._lines):
            print(printable(line))
        if times_ms:
            self._print_times(times_ms)
