"""Random graphs as users have them: with state, counters and comparisons, or quantized by another tool."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnxruntime import quantization

from scripts.common.onnx_graphs import Net
from scripts.fuzz.recipe import Recipe
from scripts.fuzz.steps import STEPS, Made, Maker
from tvm_vx.formats import Array, Shape

MODES = ("streamed", "streamed", "compared", "plain", "quantized", "quantized")
_LEVELS = (1, 1, 1, 0.5, 2, 4, 30, 0.1, 0.01)
_CALIBRATION_SAMPLES, _TEST_SAMPLES, _TEST_FRAMES = 16, 6, 24
COUNTER = "count"
_LATE_COUNTS = (3_000, 20_000, 1_000_000)


class UseMaker(Maker):
    def _state(self, shape: Shape, dtype: str = "float32", name: str | None = None) -> str:
        return self.net.input(*shape, dtype=dtype, name=name or f"state{len(self.net.inputs)}")

    def remembering(self, x: str, shape: Shape) -> Made:
        net, state = self.net, self._state(shape)
        kind = self._pick(["average", "cell", "peak", "delay"])
        if kind == "average":
            made = net.Add(net.Mul(state, keeps := self._pick([0.5, 0.9, 0.99])), net.Mul(x, 1 - keeps))
        elif kind == "cell":
            made = net.Tanh(net.Add(net.MatMul(state, net.weights(shape[-1], shape[-1]) / 2), x))
        else:
            made = net.Max(net.Mul(state, 0.9), x) if kind == "peak" else net.Identity(x)
        net.state[made] = state
        return net.Add(x, state if kind == "delay" else made), shape

    def counting(self, x: str, shape: Shape) -> Made:
        if COUNTER in self.net.inputs:
            return None
        net, dtype = self.net, self._pick(["int64", "int32", "float32"])
        count = self._state((1,), dtype, COUNTER)
        net.state[following := net.Add(count, np.ones(1, dtype))] = count
        frames = net.Cast(following, to=1)
        kind = self._pick(["mean", "mean", "fading", "position"])
        if kind == "fading":
            return net.Mul(x, net.Reciprocal(self._pick([frames, net.Sqrt(frames)]))), shape
        if kind == "position":
            return net.Add(x, net.Mul(net.Sin(net.Mul(frames, 2.0**-7)), self.unit)), shape
        mean = self._state(shape)
        total = net.Add(net.Mul(mean, net.Sub(frames, 1.0)), x)
        made = net.Div(total, frames) if self._int(0, 1) else net.Mul(total, net.Reciprocal(frames))
        net.state[made] = mean
        return net.Add(x, made), shape

    def comparing(self, x: str, shape: Shape) -> Made:
        net, kind = self.net, self._pick(["Greater", "Less", "GreaterOrEqual"])
        other = self._pick([*(name for name, each in self.values if each == shape and name != x), 0.3 * self.unit])
        passes = net.node(kind, x, other)
        return (net.Where(passes, x, net.Mul(x, 0.1)) if self._int(0, 1) else net.Mul(x, net.Cast(passes, to=1))), shape


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, samples: dict[str, Array]) -> None:
        self._rows = (dict(zip(samples, values)) for values in zip(*samples.values()))

    def get_next(self) -> dict[str, Array] | None:
        return next(self._rows, None)


@dataclass(frozen=True)
class Use(Recipe):
    """It is compiled with default flags, and run on other samples than it was calibrated on."""

    level: float = 1
    """Of the test samples, beside calibration's."""
    maker = UseMaker

    @staticmethod
    def drawn(seed: int, chip: str) -> "Use":
        plain, random = Recipe.random(seed, chip=chip), np.random.default_rng([seed, 3])
        mode = str(random.choice(MODES))
        added = {"streamed": ["remembering", "counting", random.choice(STEPS)], "compared": ["comparing"]}
        steps = list(plain.steps[:5])
        for kind in random.choice(added[mode], 2) if mode in added else ():
            steps.insert(int(random.integers(len(steps) + 1)), (str(kind), int(random.integers(1 << 30))))
        scale = 1.0 if random.random() < 0.7 else plain.scale
        made = Use(**vars(plain), level=float(random.choice(_LEVELS)))
        return replace(made, steps=tuple(steps), mode=mode, opt_level=2, scale=scale, unit=scale)

    def data(self, net: Net) -> tuple[dict[str, Array], list[dict[str, Array]]]:
        """The calibration samples, and each test sample. A stream's count leaps ahead halfway."""
        mean, count = net.random.choice([0, 0, 1.5]), _TEST_FRAMES if net.state else _TEST_SAMPLES
        drawn = {
            name: ((values + mean) * self.scale).astype(np.float32)
            for name, values in net.samples(_CALIBRATION_SAMPLES + count).items()
            if name not in net.state.values()
        }
        tests = [{name: np.float32(self.level) * each[-at - 1] for name, each in drawn.items()} for at in range(count)]
        if COUNTER in net.inputs:
            tests[count // 2][COUNTER] = np.array([net.random.choice(_LATE_COUNTS)], net.inputs[COUNTER][1])
        return {name: each[:_CALIBRATION_SAMPLES] for name, each in drawn.items()}, tests

    def quantized(self, path: Path, samples: dict[str, Array]) -> Path:
        """By onnxruntime's own tool."""
        kinds = quantization.QuantType
        quantization.quantize_static(
            path,
            result := path.with_name("quantized.onnx"),
            _Reader(samples),
            per_channel=self.seed % 3 == 0,
            activation_type=kinds.QUInt8 if self.seed % 2 else kinds.QInt8,
        )
        return result

    def __str__(self) -> str:
        return f"{super().__str__()} state {self.net()[0].state} at level {self.level:g}"
