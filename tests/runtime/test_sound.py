"""Sound from files to files, in Python and in C."""

import json

import numpy as np
import pytest
import scipy.signal
import soundfile

import tvm_vx
from scripts.common import c_projects
from tests.support import saved
from tvm_vx.formats import sqnr_db

RATE, GAINS = 16_000, np.float32(np.linspace(1, 0.1, 31))


def speech(seconds=0.3, rate=RATE, seed=0):
    """Tones below 4 kHz that swell and fade, so that any rate holds them."""
    times, random = np.arange(round(seconds * rate)) / rate, np.random.default_rng(seed)
    tones = np.sin(2 * np.pi * np.outer(times, random.uniform(100, 3500, 12)) + random.uniform(0, 6, 12))
    return 0.05 * tones.sum(1) * np.sin(np.pi * times / seconds) ** 2


def filtered(samples, window="hann"):
    """By SciPy's own transform and its inverse."""
    weights = scipy.signal.get_window("hann", 60) ** (1 if window == "hann" else 0.5)
    transform = scipy.signal.ShortTimeFFT(weights, 15, RATE)
    return transform.istft(transform.stft(samples) * GAINS[:, None], k1=len(samples))


MODELS = {
    "complex": lambda net: net.Mul(net.input(1, 31, 1, 2), GAINS[:, None, None]),
    "magnitudes": lambda net: net.Mul(net.input(1, 3, 31), GAINS),
    "mask": lambda net: net.Sigmoid(
        net.Add(net.Mul(net.input(1, 31), 0.0 + 1e-9), np.log(GAINS / (1.0000001 - GAINS)))
    ),
}


def compiled(net, kind="complex", window="hann", **options):
    path = saved(net, MODELS[kind](net))
    return path, tvm_vx.compile(path, "imx8mp", sample_rate=RATE, stft=(60, 15, window), **options)


@pytest.mark.parametrize(("kind", "window"), [("complex", "sqrt-hann"), ("magnitudes", "hann"), ("mask", "hann")])
def test_a_result_is_aligned_with_what_went_in(net, vxc, kind, window):
    compiled(net, kind, window)[1].save("m.tar")
    soundfile.write("in.wav", speech(), RATE, "FLOAT")
    assert vxc("run", "m.tar", "-i", "in.wav", "-o", "out.wav")[0] == 0
    assert sqnr_db(filtered(speech(), window), soundfile.read("out.wav")[0]) > 60


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [("a.FLAC", 44_100, "PCM_24", 2), ("b.wav", 8_000, "PCM_16", 1), ("c.wav", 48_000, "DOUBLE", 3)],
)
def test_any_rate_depth_and_channels(net, vxc, name, rate, subtype, channels):
    compiled(net)[1].save("m.tar")
    soundfile.write(name, np.tile(speech(rate=rate)[:, None], channels), rate, subtype)
    assert vxc("run", "m.tar", "-i", name, "-o", "out.wav")[0] == 0
    made, own_rate = soundfile.read("out.wav")
    assert (own_rate, len(made)) == (rate, len(speech(rate=rate)))
    assert sqnr_db(filtered(speech()), scipy.signal.resample(made, len(speech()))) > 35


def test_a_folder_calibrates_verifies_and_feeds_the_next_model(net, vxc, tmp_path):
    (folder := tmp_path / "speech").mkdir()
    for seed in range(3):
        soundfile.write(folder / f"{seed}.wav", speech(seed=seed), RATE)
    path, package = compiled(net, calibration=folder)
    package.save("m.tar")
    code, printed, _ = vxc("verify", path, "m.tar", "-i", folder, "--json", "--html", "page.html")
    found = json.loads(printed)
    assert (code, found["task"]["name"], found["agreement"]) == (0, "sound", None)
    assert [part["name"] for part in found["outputs"][0]["parts"]] == ["sound", "sound 30 dB quieter"]
    assert (tmp_path / "page.html").read_text().count("<audio") == 8

    assert vxc("run", "m.tar", "-i", folder, "-o", "clean")[0] == 0
    assert sqnr_db(filtered(speech(seed=2)), soundfile.read("clean/2.wav")[0]) > 30
    assert vxc("run", "m.tar", "-i", folder, "-o", folder)[0] == 2

    second = type(net)()
    quarter, flags = (
        saved(second, second.Mul(second.input(1, 60), 0.25)),
        ("--sample-rate", RATE, "--stft", "60,15,none"),
    )
    assert vxc("run", "m.tar", "-i", folder / "0.wav", "-o", "middle.npz")[0] == 0
    assert vxc("compile", quarter, "--target", "imx8mp", *flags, "--calibration", "middle.npz", "-o", "n.tar")[0] == 0
    assert vxc("run", "n.tar", "-i", "middle.npz", "-o", "end.wav")[0] == 0
    assert sqnr_db(filtered(speech()) / 2, soundfile.read("end.wav")[0][: len(speech())]) > 20


def test_each_file_starts_from_the_first_state(net, vxc, tmp_path):
    total = net.Add(net.input(1, 40), net.input(1, 40, name="before"))
    path = saved(net, [net.Mul(total, 0.01), total])
    tvm_vx.compile(path, "llvm", "m.tar", sample_rate=RATE, state={total: "before"})
    (tmp_path / "two").mkdir()
    for name in "ab":
        soundfile.write(f"two/{name}.wav", speech(), RATE, "FLOAT")
    assert vxc("run", "m.tar", "-i", "two", "-o", "made")[0] == 0
    expected = 0.01 * speech().reshape(-1, 40).cumsum(0).ravel()
    assert all(sqnr_db(expected, soundfile.read(f"made/{name}.wav")[0]) > 90 for name in "ab")


def test_a_plan_keeps_the_settings_for_sound(net, tmp_path):
    soundfile.write(tmp_path / "in.wav", speech(), RATE)
    path, package = compiled(net, calibration=tmp_path / "in.wav", save_quantization=(plan := tmp_path / "plan.toml"))
    assert tvm_vx.compile(path, "imx8mp", quantization=plan).manifest.sound == package.manifest.sound
    assert tvm_vx.compile(path, "imx8mp", quantization=plan, sample_rate=RATE, stft=[60, 15]).manifest.sound.hop == 15
    with pytest.raises(tvm_vx.InputError, match="another --stft"):
        tvm_vx.compile(path, "imx8mp", quantization=plan, stft=[60, 30])


def test_mistakes_name_their_remedy(net, vxc, tmp_path):
    path, package = compiled(net)
    package.save("m.tar")
    tvm_vx.compile(path, "llvm", "deaf.tar")
    soundfile.write("in.wav", speech(), RATE)
    (tmp_path / "broken.wav").write_bytes(b"RIFF")
    for arguments, said in (
        (("run", "deaf.tar", "-i", "in.wav"), "Compile with --sample-rate"),
        (("run", "m.tar", "-i", "broken.wav"), "Cannot read the sound 'broken.wav'"),
        (("run", "m.tar", "-i", "in.wav", "-o", "in.wav"), "in.wav"),
        (("compile", path, "--target", "llvm", "--sample-rate", RATE, "--stft", "512,256"), "257 bins"),
    ):
        code, _, complaint = vxc(*arguments)
        assert (code, said in complaint) == (2, True)


@pytest.mark.sim
@pytest.mark.parametrize("kind", MODELS)
def test_the_c_demo_goes_from_wav_to_wav(net, needs, tmp_path, kind):
    needs("cmake")
    _, package = compiled(net, kind, output=tmp_path / "c", output_format="c")
    main, samples = c_projects.build(tmp_path / "c", flags=c_projects.SANITIZED, optimized=False), speech(0.02)
    soundfile.write(tmp_path / "in.wav", np.stack([1.5 * samples, 0.5 * samples], 1), RATE, "PCM_24", format="WAVEX")
    soundfile.write(tmp_path / "fast.wav", samples, 48_000)

    def run(*names):
        return c_projects.simulated(main, package, *(tmp_path / name for name in names), ASAN_OPTIONS="detect_leaks=0")

    assert run("in.wav", "out.wav").returncode == 0
    assert sqnr_db(filtered(samples), soundfile.read(tmp_path / "out.wav")[0]) > 50
    assert "48000 Hz" in run("fast.wav", "out.wav").stderr
    assert "named twice" in run("in.wav", "in.wav").stderr
