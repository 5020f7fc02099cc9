"""Exported programs, against PyTorch."""

import subprocess
import sys

import numpy as np
import pytest

import tvm_vx
from tvm_vx.export.stored_graphs import npu_graphs
from tvm_vx.formats import sqnr_db

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
COMPILE_AND_TELL = """
import sys
from tvm_vx.cli import main
print(f"exit {main()}, PyTorch {'torch' in sys.modules}")
"""


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def exported(module, *shapes, count=2, **options):
    torch.manual_seed(0)
    examples = [torch.randn(count, *shape) for shape in shapes]
    program = torch.export.export(module.eval(), tuple(each[0] for each in examples), **options)
    return program, dict(zip(program.graph_signature.user_inputs, (each.numpy() for each in examples)))


def odd_operators(norm, pool, x):
    x = pool(norm(x).add_(x, alpha=2).relu_())
    rest = torch.cat([x[:, 1:3].flip(1), functional.interpolate(x, scale_factor=2.0)[:, :2, ::2, 1::2]], 1)
    return {"a": functional.mish(rest).amax(1), "b": functional.log_softmax(x.flatten(2), -1) + torch.arange(9)}


def spectra(x):
    window = torch.hann_window(24)
    frames = torch.stft(x, 32, 10, 24, window, normalized=True, return_complex=True).transpose(1, 2)
    bins = torch.fft.rfft(x.unfold(1, 16, 8), 20, norm="ortho")
    turned = bins * torch.polar(torch.ones(11), torch.arange(11.0)) * x[0, :11] - 2j * bins
    whole = torch.fft.ifft(torch.fft.fft(torch.complex(x, x * x), dim=1, norm="forward")[:, :7], 9)
    plain = torch.stft(x[0], 16, window=window[:16], center=False, onesided=False, return_complex=True)
    return frames.abs(), frames.real - frames.imag, torch.fft.irfft(turned), *map(torch.view_as_real, (whole, plain))


def faint_norms(group, instance, running, x):
    return group(x / 100), instance(x / 100), running(x), functional.normalize(x / 100, eps=0.03)


def computed_indices(x):
    picks = (x[0] > 0).long().cumsum(0) % 3
    return torch.arange(12).expand(2, 12).gather(1, picks[None]) + x[:, picks - 2]


def image_operators(x):
    grid = torch.linspace(-1.2, 1.1, 24).view(1, 3, 4, 2)
    sizes = [("nearest", (13, 7)), ("nearest", (12, 12)), ("nearest-exact", (9, 4)), ("bicubic", (8, 9)), ("area", 4)]
    return (
        *(functional.interpolate(x, size, mode=mode) for mode, size in sizes),
        *(functional.grid_sample(x, grid, "bilinear", outside, False) for outside in ("zeros", "reflection")),
        functional.adaptive_max_pool2d(x, (1, 3)),
        functional.unfold(x, 2, stride=2),
        functional.pad(x, (1, 2, 2, 0), "circular"),
        x[:, [2, 0, -1]],
    )


def sequence_operators(x):
    products = torch.einsum("bid,bjd->bij", x, x.cumsum(1))
    return products.log_softmax(-1), x.std(1), *x.max(2), *x.min(1), functional.adaptive_avg_pool1d(x, 1)


NORMS = (
    nn.GroupNorm(2, 4, 1e-3),
    nn.InstanceNorm1d(4, 1e-4, affine=True),
    nn.InstanceNorm1d(4, track_running_stats=True),
)
CASES = {
    "spectra": lambda: (Function(spectra), (2, 100)),
    "norms": lambda: (Function(faint_norms, *NORMS), (2, 4, 6)),
    "images": lambda: (Function(image_operators), (1, 3, 6, 6)),
    "sequences": lambda: (Function(sequence_operators), (2, 5, 7)),
    "indices": lambda: (Function(computed_indices), (2, 7)),
    "operators": lambda: (Function(odd_operators, nn.BatchNorm2d(4), nn.AvgPool2d(3, 2, ceil_mode=True)), (1, 4, 6, 6)),
    "lstm": lambda: (nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True, proj_size=3), (2, 4, 5)),
    "gru": lambda: (nn.GRU(5, 6), (4, 1, 5), (1, 1, 6)),
    "encoder": lambda: (nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True), (1, 6, 16)),
}


@pytest.mark.parametrize("case", CASES)
def test_float_results(case):
    program, samples = exported(*CASES[case]())
    model = tvm_vx.load(program)
    assert ("recurrent" in {node.op for node in model.graph.nodes}) == (case in ("lstm", "gru"))
    assert case == "indices" or [node.name for node in model.graph.nodes if node.op == "relax"] == []
    assert tvm_vx.verify(model, tvm_vx.compile(model, "llvm"), samples, min_sqnr=80).passed


def test_an_archive_with_open_shapes_and_a_buffer_as_state(vxc, tmp_path):
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(3))

        def forward(self, x):
            return self.total.add_(x.reshape(x.shape[0] * 2, 3).sum(0)) * 2

    program, samples = exported(Summing(), (4, 6), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(program, tmp_path / "m.pt2")
    np.savez(tmp_path / "in.npz", x=samples["x"][:, :2])
    assert "--input-shapes" in vxc("compile", "m.pt2", "--target", "llvm")[2]
    assert vxc("compile", "m.pt2", "--target", "llvm", "--input-shapes", "x:[2,6]")[0] == 0
    expected = 2 * (1 + samples["x"][:, :2].reshape(2, 4, 3).sum(1).cumsum(0))
    np.testing.assert_allclose(tvm_vx.run("module.tar", "in.npz")["output"], expected, atol=1e-5)
    assert vxc("verify", "m.pt2", "module.tar", "-i", "in.npz")[0] == 0
    (tmp_path / "m.pt2").write_bytes((tmp_path / "m.pt2").read_bytes()[:400])
    assert vxc("compile", "m.pt2", "--target", "llvm")[0] == 2


@pytest.mark.long
def test_the_command_reads_an_archive_in_a_child_process(tmp_path):
    def compile_(name, *flags):
        command = [sys.executable, "-c", COMPILE_AND_TELL, "compile", name, "--target", "llvm", *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    program, samples = exported(*CASES["gru"]())
    torch.export.save(program, tmp_path / "m.pt2")
    assert compile_("m.pt2", "--state", "output_1=hx").stdout.endswith("exit 0, PyTorch False\n")
    first = {name: each[0] for name, each in samples.items()}
    expected = program.module()(*map(torch.from_numpy, first.values()))[0].detach().numpy()
    np.testing.assert_allclose(tvm_vx.run(tmp_path / "module.tar", first)["output_0"], expected, atol=1e-5)
    torch.export.save(exported(Function(torch.linalg.inv), (3, 3))[0], tmp_path / "inv.pt2")
    refused = compile_("inv.pt2")
    assert ("exit 2" in refused.stdout, "linalg_inv" in refused.stderr) == (True, True)


@pytest.mark.long
def test_a_keyword_model_is_one_region_from_its_samples_on():
    def keyword(mel, head, x):
        frames = torch.stft(x, 64, 32, window=torch.hann_window(64), return_complex=True)
        return head(mel(frames.abs().transpose(1, 2)).relu().flatten(1))

    program, samples = exported(Function(keyword, nn.Linear(33, 8), nn.Linear(136, 5)), (1, 512), count=24)
    package = tvm_vx.compile(model := tvm_vx.load(program), "imx8mp", calibration=samples)
    assert (package.manifest.fallbacks, len(npu_graphs(package))) == ([], 1)
    assert tvm_vx.verify(model, package, samples, min_sqnr=28).passed


@pytest.mark.parametrize(
    ("function", "word"),
    [
        (lambda x: torch.linalg.inv(x).relu(), "inv"),
        (lambda x: functional.adaptive_max_pool1d(x[None], 1, return_indices=True)[1], "adaptive_max_pool"),
        (torch.fft.rfft, "view_as_real"),
        (lambda x: torch.fft.rfft(x).angle(), "angle.*complex"),
    ],
)
def test_what_cannot_be_imported_is_named(function, word):
    program, _ = exported(Function(function), (3, 3))
    with pytest.raises(tvm_vx.UnsupportedError, match=word):
        tvm_vx.load(program)


def test_tvms_own_importer_reaches_the_npu_through_the_plugin():
    from tvm.relax.frontend.torch import from_exported_program

    def function(layer, x):
        x = functional.group_norm(x, 2, torch.ones(8), torch.ones(8))
        return functional.gelu(layer(x) + torch.arange(8.0) * torch.full((8,), 0.1))

    program, samples = exported(Function(function, nn.Linear(8, 8)), (4, 8), count=8)
    module = tvm_vx.partition_for_vx(from_exported_program(program), run_codegen=False, calibration=samples)
    left = {str(getattr(each.value, "op", "")) for block in module["main"].body.blocks for each in block.bindings}
    assert not [name for name in left if any(word in name for word in ("gelu", "full", "arange", "matmul", "norm"))]


class Decoder(nn.Module):
    """One token a step, with RMSNorm, rotary positions, a gated MLP and a cache of the last keys and values."""

    WIDTH, HEADS, WINDOW = 32, 2, 16

    def __init__(self):
        super().__init__()
        sizes = [(1, 1)] * 4 + [(1, 2), (1, 2), (2, 1)]
        layers = ([nn.Linear(a * self.WIDTH, b * self.WIDTH) for a, b in sizes] for _ in range(2))
        self.layers, self.norm = nn.ModuleList(map(nn.ModuleList, layers)), nn.RMSNorm(self.WIDTH)

    def forward(self, x, turn, keys, values, filled):
        def heads(y, turned=True):
            y = y.view(self.HEADS, 1, -1)
            return y * turn[0] + torch.cat([-y[..., 8:], y[..., :8]], -1) * turn[1] if turned else y

        filled, caches = torch.cat([filled[1:], torch.ones(1)]), []
        for at, (q, k, v, out, gate, up, down) in enumerate(self.layers):
            y = self.norm(x)
            cache = [
                torch.cat([old[at, :, 1:], new], 1) for old, new in ((keys, heads(k(y))), (values, heads(v(y), False)))
            ]
            seen = functional.scaled_dot_product_attention(heads(q(y)), *cache, (1 - filled[None]) * -1e4)
            x = x + out(seen.reshape(1, -1))
            x = x + down(functional.silu(gate(y := self.norm(x))) * up(y))
            caches.append(cache)
        return x, *map(torch.stack, zip(*caches)), filled


@pytest.mark.sim
@pytest.mark.long
def test_a_causal_decoder_streams_with_its_cache_as_state():
    torch.manual_seed(0)
    module, cache = Decoder(), (2, Decoder.HEADS, Decoder.WINDOW, 16)
    program, _ = exported(module, (1, 32), (2, 16), cache, cache, (Decoder.WINDOW,))
    angles = np.arange(64)[:, None] * np.tile(0.5 ** np.arange(8), 2)
    turn = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
    calibration, test = ({"x": torch.randn(64, 1, 32).numpy(), "turn": turn} for _ in range(2))
    model = tvm_vx.load(program, state={"output_1": "keys", "output_2": "values", "output_3": "filled"})
    package = tvm_vx.compile(model, "imx8mp", calibration=calibration)
    state, expected = [torch.zeros(cache), torch.zeros(cache), torch.zeros(Decoder.WINDOW)], []
    for step in zip(*test.values()):
        y, *state = module(*map(torch.from_numpy, step), *state)
        expected.append(y.detach().numpy())
    assert (package.manifest.fallbacks, len(npu_graphs(package))) == ([], 1)
    assert sqnr_db(np.stack(expected), tvm_vx.run(package, test, device="sim")["output_0"]) >= 25
