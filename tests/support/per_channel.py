"""A convolution that arrives quantized, with a scale for each channel."""

import numpy as np


def per_channel_conv(net, outputs):
    scales, grid = net.random.uniform(0.0003, 0.004, outputs).astype(np.float32), (np.float32(0.04), np.int8(-11))
    codes = net.random.integers(-127, 128, (outputs, 3, 2, 1)).astype(np.int8)
    weights = net.DequantizeLinear(codes, scales, np.zeros(outputs, np.int8), axis=0)
    return net.QuantizeLinear(
        net.Conv(net.DequantizeLinear(net.input(1, 3, 4, 3, dtype="int8"), *grid), weights), *grid
    ), scales
