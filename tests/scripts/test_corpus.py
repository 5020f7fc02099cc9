"""A quick slice of the corpus. `make corpus` runs all of it."""

import pytest

import tvm_vx

RECURRENT = ["dtln1", "dtln_lstm_int8", "mnist_lstm_float", "mnist_lstm_int8", "microwakeword_int8", "lstm", "gru"]


def verified(entry, package, **options):
    return tvm_vx.verify(entry.path, package, entry.samples(4), reset_state=not entry.in_order, **options)


@pytest.mark.parametrize("name", [*RECURRENT, "silero_vad", "kws_dscnn_hybrid", "mnist_cnn", "decoder_grouped"])
def test_on_llvm(entry, name):
    found = entry(name)
    floor = {None: 60, "int8": 15}.get(found.facts["quantized"], 30)
    assert verified(found, tvm_vx.compile(found.path, "llvm", **found.load_options), min_sqnr=floor).passed


@pytest.mark.sim
@pytest.mark.long
@pytest.mark.parametrize("name", ["dtln1", "lstm", "mlp_b16", "decoder_grouped"])
def test_on_the_simulator_in_fewer_cycles_than_the_vendor_tool(entry, name):
    found = entry(name)
    package = tvm_vx.compile(found.path, "imx8mp", calibration=found.calibration, **found.load_options)
    report = tvm_vx.inspect(package)
    assert (report.fallbacks, report.products_on_shader, report.software_ops) == ([], 0, 0)
    assert report.total_cycles < found.vendor["cycles"]
    assert verified(found, package, device="sim", min_sqnr=25).passed
