"""Rounding a kernel so that the errors of neighbouring taps cancel on a smooth input.

Each tap is rounded in turn, and the taps after it make up for its error as far as their inputs predict its own.
(The update rule of Frantar et al., "GPTQ", on a first-order model of the input.)
"""

import numpy as np

from tvm_vx.formats import Array, Format

_MOST_TAPS = 81
_DAMPING = 0.02


def shaped_rounding(weights: Array, stored: Format, correlation: tuple[float, float]) -> Array:
    """`correlation` is that of neighbouring inputs, down and across."""
    height, width = weights.shape[2:]
    if not 1 < height * width <= _MOST_TAPS:
        return stored.round(weights)
    rows, columns = (
        rho ** np.abs(np.subtract.outer(range(n), range(n))) for rho, n in zip(correlation, (height, width))
    )
    spread = np.linalg.cholesky(np.linalg.inv(np.kron(rows, columns) + _DAMPING * np.eye(height * width))).T
    taps = weights.reshape(-1, height * width).astype(np.float32)
    for at in range(height * width):
        rounded = stored.round(taps[:, at])
        taps[:, at + 1 :] -= np.outer((taps[:, at] - rounded) / spread[at, at], spread[at, at + 1 :])
        taps[:, at] = rounded
    return taps.reshape(weights.shape)
