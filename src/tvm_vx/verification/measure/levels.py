"""How loud samples are. The quiet ones are judged apart, since the loud ones' signal would drown their noise."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.ports import Port
from tvm_vx.verification.measure.columns import UNLIKE

_BANDS = 4
_LEAST_VALUES = 8
# A pause between words is no quiet recording, so a stream is as loud as the loudest of this many frames.
_FRAMES = 64
_LOUD_PERCENTILE = 90


def level_of(values: Array) -> float:
    """The root mean square of the finite values."""
    flat = values[np.isfinite(values)].astype(np.float64)
    return math.sqrt(float(flat @ flat) / max(flat.size, 1))


class Levels:
    """Of a model's largest real input, sample after sample."""

    def __init__(self, ports: Sequence[Port], state: Sequence[str]) -> None:
        real = [port for port in ports if (port.format or "float" in port.dtype) and port.name not in state]
        large = [port for port in real if math.prod(port.shape) >= _LEAST_VALUES]
        self._port = max(large, key=lambda port: math.prod(port.shape), default=None)
        self._latest: deque[float] = deque(maxlen=_FRAMES if state else 1)
        self._seen: list[float] = []

    def start_a_stream(self) -> None:
        self._latest.clear()

    def add(self, sample: Mapping[str, Array]) -> float:
        self._latest.append(level_of(self._port.real(sample[self._port.name])) if self._port else 0.0)
        self._seen.append(max(self._latest))
        return self._seen[-1]

    def bands(self, levels: Sequence[float] | None = None) -> list[int]:
        """0 for the loud samples and for silence, and 1 more for each 18 dB under them. By default, of all added."""
        heard = [level for level in self._seen if level > 0]
        loud = float(np.percentile(heard, _LOUD_PERCENTILE, method="higher")) if heard else 0.0
        given = self._seen if levels is None else levels
        return [min(int(math.log(loud / level, UNLIKE)), _BANDS - 1) if 0 < level < loud else 0 for level in given]


def band_name(band: int) -> str:
    return f"on samples {20 * math.log10(UNLIKE) * band:.0f} dB quieter"
