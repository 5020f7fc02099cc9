"""Programs from quantization-aware training, volumes, and assignments, against PyTorch."""

import pytest

import tvm_vx
from tests.frontend.test_pytorch import Function, exported, nn, torch
from tvm_vx.export.stored_graphs import npu_graphs

STEP, SCALES = 0.03, torch.tensor([0.002, 0.004, 0.003, 0.005])
ZEROS = torch.zeros(4, dtype=torch.int32)


def faked(layer, x):
    weights = torch.fake_quantize_per_channel_affine(layer.weight, SCALES, ZEROS, 0, -127, 127)
    x = torch.fake_quantize_per_tensor_affine(x, STEP, 128, 0, 255)
    return torch.fake_quantize_per_tensor_affine(torch.conv2d(x, weights, layer.bias), 0.02, 60, 0, 127)


def decomposed(layer, x):
    import torch.ao.quantization.fx._decomposed

    def rounded(x, step, zero):
        settings = step, zero, -128, 127, torch.int8
        return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *settings), *settings)

    operators, settings = torch.ops.quantized_decomposed, (SCALES, ZEROS, 0, -127, 127, torch.int8)
    weights = operators.dequantize_per_channel(operators.quantize_per_channel(layer.weight, *settings), *settings)
    return rounded(torch.conv2d(rounded(x, STEP, 5), weights, layer.bias), 0.02, -3)


@pytest.mark.parametrize("function", [faked, decomposed])
def test_trained_scales_are_kept(function):
    program, samples = exported(Function(function, nn.Conv2d(3, 4, 3)), (1, 3, 6, 6))
    package = tvm_vx.compile(program, "imx8mp")
    assert package.inputs[0].stored.scale == pytest.approx(STEP)
    assert (package.manifest.fallbacks, tvm_vx.verify(program, package, samples).sqnr_db > 35) == ([], True)


def assigned(layer, x):
    y = layer(x)
    y[:, :2] = y[:, :2].sigmoid()
    y[:, 3, 1] = 0.5
    return layer(y)


VOLUMES = {
    "convolution": lambda: nn.Conv3d(4, 6, (3, 2, 3), (2, 1, 1), (1, 0, 1), groups=2),
    "transposed": lambda: nn.ConvTranspose3d(4, 6, 3, 2, 1, 1, groups=2),
    "max pool": lambda: nn.MaxPool3d(2, ceil_mode=True),
    "average pool": lambda: nn.AvgPool3d(3, 2, 1),
    "adaptive pool": lambda: nn.AdaptiveAvgPool3d(1),
    "uneven pool": lambda: nn.AdaptiveAvgPool3d((2, 4, 3)),
    "assignment": lambda: Function(assigned, nn.Conv3d(4, 4, 1)),
}


@pytest.mark.parametrize("name", VOLUMES)
def test_one_region(name):
    program, samples = exported(VOLUMES[name](), (1, 4, 5, 6, 6))
    package = tvm_vx.compile(program, "imx8mp")
    assert (package.manifest.fallbacks, len(npu_graphs(package))) == ([], 1)
    assert tvm_vx.verify(program, package, samples).sqnr_db > 90
