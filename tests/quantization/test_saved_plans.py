"""A plan knows its model and its pixels."""

import numpy as np
import onnx
import pytest
from PIL import Image

import tvm_vx
from scripts.common.onnx_graphs import Net
from tests.support import DIGITS_MODEL, DIGITS_TEST, ROOT, saved
from tvm_vx.quantization.stored.reading import parse_plan

FIXTURES = ROOT / "tests" / "fixtures"
PIXELS = {"channel_order": "bgr", "std": 255, "fit": "letterbox"}


def convolution(gain=1.0):
    net = Net()
    return saved(net, net.Conv(net.input(1, 3, "side", "side"), net.weights(4, 3, 3, 3) * np.float32(gain)))


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("plan"), np.random.default_rng(0)
    (folder / "photos").mkdir()
    for at in range(8):
        Image.fromarray(random.integers(0, 256, (10, 16, 3), np.uint8)).save(folder / "photos" / f"{at}.png")
    given = {"calibration": folder / "photos", "save_quantization": folder / "plan.toml"}
    return folder, tvm_vx.compile(convolution(), "imx8mp", input_shapes={"x": [1, 3, 12, 12]}, **given, **PIXELS)


def from_plan(planned, model, side=12, **options):
    shapes = {"x": [1, 3, side, side]}
    return tvm_vx.compile(model, "imx8mp", input_shapes=shapes, quantization=planned[0] / "plan.toml", **options)


def test_a_plan_brings_its_preprocessing_to_the_same_model_in_another_file(planned, tmp_path):
    model = onnx.load(convolution())
    model.doc_string = "Exported again"
    onnx.save(model, path := tmp_path / "other.onnx", save_as_external_data=True, size_threshold=0)
    again = from_plan(planned, path, std=255)
    assert again.preprocessing == planned[1].preprocessing
    assert again.folder("regions") == planned[1].folder("regions")
    assert from_plan(planned, path, fit="stretch").preprocessing.fit == "stretch"


@pytest.mark.parametrize(
    ("gain", "options", "cause"),
    [
        (2, {}, "other weights"),
        (1, {"side": 24}, r"'x' of \[1, 3, 12, 12\]"),
        (1, {"std": 1}, "--std 255,255,255, and not 1"),
        (1, {"channel_order": "rgb"}, "--channel-order bgr"),
    ],
)
def test_a_plan_is_refused_for_anything_else(planned, gain, options, cause):
    with pytest.raises(tvm_vx.InputError, match=cause):
        from_plan(planned, convolution(gain), **options)


@pytest.mark.parametrize("name", ["digits-v1.toml", "digits-v2.toml"])
def test_an_earlier_plan_loses_its_means_and_keeps_its_numbers(name, tmp_path):
    package = tvm_vx.compile(DIGITS_MODEL, "imx8mp", quantization=FIXTURES / name, save_quantization=tmp_path / "new")
    old, new = (parse_plan(path.read_text()) for path in (FIXTURES / name, tmp_path / "new"))
    assert (new.plan.tensors, new.input_means) == (old.plan.tensors, {})
    assert {name for name, layer in new.plan.layers.items() if layer.corrections} == set(old.input_means) != set()
    again = tvm_vx.compile(DIGITS_MODEL, "imx8mp", quantization=tmp_path / "new")
    assert again.folder("regions") == package.folder("regions")
    assert tvm_vx.verify(DIGITS_MODEL, package, DIGITS_TEST).passed


def test_a_version_2_plan_is_refused_for_retrained_weights(tmp_path):
    model = onnx.load(DIGITS_MODEL)
    for tensor in (each for each in model.graph.initializer if len(each.dims) > 1):
        weights = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(weights[..., ::-1].copy(), tensor.name))
    onnx.save(model, tmp_path / "retrained.onnx")
    with pytest.raises(tvm_vx.InputError, match="learned for other weights"):
        tvm_vx.compile(tmp_path / "retrained.onnx", "imx8mp", quantization=FIXTURES / "digits-v2.toml")


@pytest.mark.parametrize("stored", [False, True])
def test_a_cell_is_clipped_at_every_step_though_calibration_never_reached_the_clip(stored):
    """The cell of this LSTM adds up its input, and is clipped at 10."""
    model, random = FIXTURES / "clipped-v2.tflite", np.random.default_rng(0)
    swinging = np.where(np.arange(32) % 8 < 4, 1, -1)[:, None] * random.uniform(0.2, 1, (32, 1, 32, 4))
    climbing = np.where(np.arange(32) < 20, 0.9, -0.9)[None, :, None] * np.float32([1, -1, 0, 0])
    signs = random.choice([-1, 1], (32, 1, 1, 4))
    options = {"quantization": FIXTURES / "clipped-v2.toml"} if stored else {"calibration": swinging * signs}
    assert tvm_vx.verify(model, tvm_vx.compile(model, "imx8mp", **options), climbing).sqnr_db > 25
