"""From samples to a result, with the Fourier transform on the NPU."""

import numpy as np
import pytest

import tvm_vx
from scripts.common.onnx_graphs import Net
from scripts.common.tflite_graphs import Flat
from scripts.common.trial import Trial, worst_db
from tests.support import check_simulated, on_cpu, saved, saved_flat
from tvm_vx.quantization.rounding.weights import is_integer


def sounds(count, length, seed):
    """Gliding tones over noise, at different levels."""
    random, time = np.random.default_rng(seed), np.arange(length) / 16000
    pitch, glide = (random.uniform(*bounds, (count, 4, 1)) for bounds in ((100, 4000), (-900, 900)))
    tones = np.sin(2 * np.pi * (pitch + glide * time) * time).mean(1)
    return ((tones + random.normal(0, 0.1, tones.shape)) * random.uniform(0.1, 0.8, (count, 1))).astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "step", "length", "onesided"),
    [((2, 101, 1), 7, 20, 1), ((1, 96, 1), 32, 15, 0), ((1, 40, 2), 1, 8, 0), ((1, 64), 16, 64, 1)],
)
def test_stft(net, shape, step, length, onesided):
    # onnxruntime puts a window on the wrong samples of a complex signal.
    window = None if shape[-1] == 2 else net.HannWindow(np.int64(length))
    on_cpu(net, net.STFT(net.input(*shape), np.int64(step), window, np.int64(length), onesided=onesided))


def test_stft_with_a_window_that_is_an_input(net):
    on_cpu(net, net.STFT(net.input(1, 50, 1), np.int64(6), net.input(16)))


@pytest.mark.parametrize("length", [7, 10, 16])
@pytest.mark.parametrize(
    ("parts", "flags", "formula"),
    [
        (1, {"onesided": 1}, np.fft.rfft),
        (2, {}, np.fft.fft),
        (2, {"inverse": 1}, np.fft.ifft),
        (2, {"inverse": 1, "onesided": 1}, np.fft.irfft),
    ],
)
def test_dft(net, parts, flags, formula, length):
    y, values = (
        net.DFT(net.input(2, 10, 3, parts), np.int64(length), np.int64(1), **flags),
        net.weights(2, 10, 3, parts),
    )
    wanted = formula(values[..., 0] + (1j * values[..., 1] if parts == 2 else 0), length, 1)
    (got,) = Trial(saved(net, y), {"x": values[None]}).twin()
    np.testing.assert_allclose(got[0], np.stack([wanted.real, wanted.imag], -1)[..., : got.shape[-1]], atol=1e-5)


@pytest.mark.parametrize("settings", [(40, 512, 16000), (64, 128, 8000)])
def test_mel_filters(net, settings):
    filters = net.MelWeightMatrix(*map(np.int64, settings), 20.0, 3800.0)
    on_cpu(net, net.MatMul(net.input(3, settings[1] // 2 + 1), filters))


def keyword_model(length):
    net = Net()
    bins = net.STFT(net.input(1, length, 1), np.int64(160), net.HannWindow(np.int64(400)))
    filters = net.MelWeightMatrix(*map(np.int64, (20, 400, 16000)), 100.0, 7600.0)
    bands = net.Log(net.Add(net.MatMul(net.ReduceSumSquare(bins, [3], keepdims=0), filters), 1e-6))
    hidden = net.Relu(net.Conv(net.Transpose(bands, perm=[0, 2, 1]), net.weights(16, 20, 3)))
    return saved(net, [net.MatMul(net.ReduceMean(hidden, [2], keepdims=0), net.weights(16, 6)), bands])


@pytest.mark.sim
@pytest.mark.long
def test_a_keyword_model_is_one_region_from_its_samples_on():
    calibration, samples = ({"x": sounds(count, 4000, count)[:, None, :, None]} for count in (24, 3))
    trial = Trial(keyword_model(4000), samples, "imx8mp", {"calibration": calibration})
    assert (trial.fallbacks, len(trial.lowered.npu_graphs)) == ([], 1)
    assert worst_db(trial.expected(), trial.simulated()) > 25
    (transform,) = (node for node in trial.quantized.graph.nodes if node.products and node.origin.op_type == "STFT")
    assert all(is_integer(operand.format) for operand in transform.args[:2])


def spectrum(flat, shape, lengths):
    bins = (*shape[:-2], lengths[0], lengths[1] // 2 + 1)
    return flat.op("RFFT2D", [flat.input(shape), flat.ints(lengths)], flat.tensor(bins, "complex64")), bins


@pytest.mark.parametrize(("shape", "lengths"), [((3, 1, 20), [1, 32]), ((2, 6, 20), [4, 16]), ((3, 8), [8, 8])])
def test_rfft2d(shape, lengths):
    flat = Flat()
    bins, shape = spectrum(flat, shape, lengths)
    rows = flat.op(
        "RESHAPE", [bins, flat.ints(shape := (np.prod(shape[:-1]), shape[-1]))], flat.tensor(shape, "complex64")
    )
    outputs = [flat.op(name, [rows], flat.tensor(shape)) for name in ("REAL", "IMAG", "COMPLEX_ABS")]
    trial = Trial(saved_flat(flat, [*outputs, flat.op("SQUARE", outputs[-1:], flat.tensor(shape))]), flat.samples(2))
    assert worst_db(trial.expected(), trial.twin()) > 100


@pytest.mark.sim
@pytest.mark.long
def test_a_tflite_spectrogram_is_one_region():
    flat = Flat()
    bins, shape = spectrum(flat, (10, 1, 200), [1, 256])
    path = saved_flat(flat, flat.op("COMPLEX_ABS", [bins], flat.tensor(shape)))
    calibration, samples = ({"t0": sounds(count, 2000, count).reshape(-1, 10, 1, 200)} for count in (24, 3))
    check_simulated(Trial(path, samples, "imx8mp", {"calibration": calibration}), 25)


def test_a_complex_output_is_refused():
    flat = Flat()
    with pytest.raises(tvm_vx.UnsupportedError, match=r"output 't2' is complex.*real and imaginary"):
        tvm_vx.load(saved_flat(flat, spectrum(flat, (1, 8), [1, 8])[0]))
