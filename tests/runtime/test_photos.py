"""Photos as inputs, their preprocessing, and cameras."""

import json

import numpy as np
import pytest
from PIL import Image

import tvm_vx
from scripts.common.tflite_graphs import Flat
from tests.support import saved, saved_flat
from tvm_vx.export.stored_graphs import npu_graphs
from tvm_vx.formats import sqnr_db
from tvm_vx.verification.sources.runtimes import source_runtime

MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])


def smooth_pixels(seed, width=16, height=12):
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for at in range(16):
        Image.fromarray(smooth_pixels(at)).save(folder / f"{at}.png")
    return folder


def echo(net, *shape, dtype="float32", **options):
    """A package that gives back its input."""
    return tvm_vx.compile(saved(net, net.Identity(net.input(*shape, dtype=dtype))), "llvm", **options)


def echoed(package, data):
    (values,) = tvm_vx.run(package, data).values()
    return values


def test_normalisation_order_and_layout_are_recorded(net, photos):
    package = echo(net, 1, 3, 12, 16, mean=MEAN, std=STD, channel_order="bgr")
    expected = ((smooth_pixels(3)[..., ::-1] - MEAN) / STD).transpose(2, 0, 1)[None]
    reopened = tvm_vx.Package.from_bytes(package.to_bytes())
    np.testing.assert_allclose(echoed(reopened, photos / "3.png"), expected, atol=1e-5)
    np.testing.assert_allclose(echoed(reopened, photos)[3], expected, atol=1e-5)


@pytest.mark.parametrize(("dtype", "shift"), [("uint8", 0), ("int8", 128)])
def test_integer_inputs_take_the_pixels(net, photos, dtype, shift):
    values = echoed(echo(net, 1, 12, 16, 3, dtype=dtype), photos / "1.png")
    np.testing.assert_array_equal(values[0], smooth_pixels(1).astype(int) - shift)


def test_letterbox_and_crop_are_centred(photos):
    from scripts.common.onnx_graphs import Net

    boxed = echoed(echo(Net(), 1, 16, 16, 3, std=1, fit="letterbox", pad_value=7), photos / "0.png")[0]
    np.testing.assert_array_equal(boxed, np.pad(smooth_pixels(0), [(2, 2), (0, 0), (0, 0)], constant_values=7))
    cropped = echoed(echo(Net(), 1, 12, 12, 3, std=1, fit="crop"), photos / "0.png")[0]
    np.testing.assert_array_equal(cropped, smooth_pixels(0)[:, 2:14])


def test_an_ordinary_folder(net, tmp_path, caplog):
    photo, turned = Image.fromarray(smooth_pixels(0)), Image.Exif()
    turned[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "1.PNG", exif=turned)
    photo.convert("RGBA").save(tmp_path / "2.png")
    photo.convert("CMYK").save(tmp_path / "3.TIF")
    photo.convert("P", palette=Image.Palette.ADAPTIVE).save(tmp_path / "4.gif")
    photo.resize((64, 48)).save(tmp_path / "5.JPG", quality=98, subsampling=0)
    photo.convert("L").save(tmp_path / "6.bmp")
    Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257).save(tmp_path / "10.png")
    for stray in ("Thumbs.db", "._1.jpg", "notes.txt"):
        (tmp_path / stray).write_text("x")
    with caplog.at_level("INFO"):
        values = echoed(echo(net, 1, 12, 16, 3, std=1), tmp_path)[:, 0]
    assert "Skipped 2 file(s)" in caplog.text
    assert np.abs(values[:5] - smooth_pixels(0)).mean((1, 2, 3)).max() < 4
    np.testing.assert_array_equal(
        values[5:], np.broadcast_to(np.asarray(photo.convert("L"))[..., None], (2, 12, 16, 3))
    )


def test_a_list_saved_on_windows(net, photos):
    (listed := photos.parent / "set.TXT").write_bytes(
        '\r\n.\\photos\\2.png\r\n\r\n"photos/0.png" 17 \r\n'.encode("utf-8-sig")
    )
    np.testing.assert_array_equal(
        echoed(echo(net, 1, 12, 16, 3, std=1), listed)[:, 0], [smooth_pixels(2), smooth_pixels(0)]
    )


def test_bad_photos_and_flags_are_named(net, photos, vxc):
    model = saved(net, net.Relu(net.input(1, 3, 12, 16)))
    compiling = ("compile", model, "--target", "imx8mp", "--std", "255", "--calibration")
    (photos / "7.png").write_bytes((photos / "7.png").read_bytes()[:90])
    (listed := photos / "list.txt").write_text("0.png\ngone.png\n")
    for arguments, complaint in (
        ([photos], "7.png"),
        ([listed], "Line 2"),
        ([photos / "0.png", "--mean", "1,2"], "one for each"),
        ([photos / "0.png", "--std", "0"], "zero"),
        ([photos / "0.png", "--channel-order", "gray"], "3 channel"),
    ):
        code, _, said = vxc(*compiling, *arguments)
        assert (code, complaint in said) == (2, True), said


def first_layers(net, kind):
    x = net.input(1, 1 if kind == "gray" else 3, 12, 16)
    if kind == "focus":
        corners = [net.Slice(x, [row, column], [99, 99], [2, 3], [2, 2]) for row in (0, 1) for column in (0, 1)]
        return net.Conv(net.Concat(*corners, axis=1), net.weights(8, 12, 3, 3), pads=[1] * 4)
    return net.Conv(x, net.weights(8, 1 if kind == "gray" else 3, 3, 3), pads=[int(kind != "valid")] * 4)


def nv12_and_its_rgb(rgb):
    """By the usual integer formulas for BT.601."""
    y, u, v = np.moveaxis(
        rgb @ np.array([[66, -38, 112], [129, -74, -94], [25, 112, -18]]) / 256 + [16, 128, 128], 2, 0
    )
    y, u, v = np.rint(y), np.rint(u[::2, ::2]), np.rint(v[::2, ::2])
    frame = np.vstack([y, np.dstack([u, v]).reshape(-1, y.shape[1])]).astype(np.uint8)
    c, d, e = y - 16, *(np.kron(each, np.ones((2, 2))) - 128 for each in (u, v))
    decoded = np.dstack([298 * c + 409 * e, 298 * c - 100 * d - 208 * e, 298 * c + 516 * d]) / 256
    return frame, np.clip(np.rint(decoded), 0, 255)


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.sim)])
@pytest.mark.parametrize(
    ("camera", "kind", "order", "mean", "std", "convolutions"),
    [
        ("rgb", "padded", "bgr", 128, 64, 1),
        ("rgb", "valid", "rgb", MEAN, STD, 1),
        ("bgr", "padded", "rgb", MEAN, STD, 2),
        ("rgb", "focus", "bgr", 0, 255, 1),
        ("nv12", "padded", "bgr", 0, 255, 2),
        ("nv12", "padded", "rgb", MEAN, STD, 3),
        ("rgb", "gray", "gray", 0, 255, 1),
    ],
)
def test_a_camera_is_preprocessed_on_the_npu(net, photos, device, camera, kind, order, mean, std, convolutions):
    model, settings = saved(net, first_layers(net, kind)), {"mean": mean, "std": std, "channel_order": order}
    package = tvm_vx.compile(model, "imx8mp", calibration=photos, camera=camera, **settings)
    rgb = smooth_pixels(99)
    frame, rgb = nv12_and_its_rgb(rgb) if camera == "nv12" else (rgb[..., :: 1 if camera == "rgb" else -1], rgb)
    pixels = {"rgb": rgb, "bgr": rgb[..., ::-1], "gray": rgb @ [[0.299], [0.587], [0.114]]}[order]
    given = ((pixels - np.float32(mean)) / std).transpose(2, 0, 1)[None].astype(np.float32)
    (expected,), (port,) = source_runtime(model).run({"x": given}).values(), package.inputs
    (got,) = tvm_vx.run(package, {"x": frame[None]}, device=device).values()
    assert (port.name, port.shape, port.dtype, port.stored) == ("x", (1, *frame.shape), "uint8", None)
    assert package.manifest.program is not None
    assert sqnr_db(expected, got) >= 30
    (graph,) = npu_graphs(package).values()
    assert sum(call.call == "Conv2d" for call in graph.operations) == convolutions
    assert device == "sim" or tvm_vx.verify(model, package, photos).passed


@pytest.mark.parametrize(("camera", "convolutions"), [("rgb", 1), ("bgr", 1), ("nv12", 2)])
def test_a_camera_before_a_quantized_model(photos, camera, convolutions):
    flat = Flat()
    x, weights = flat.input((1, 12, 16, 3), "int8", 1 / 128), flat.codes((4, 3, 3, 3), 0.004)
    bias, y = flat.codes((4,), 0.004 / 128, "int32"), flat.tensor((1, 12, 16, 4), "int8", 0.03)
    model = saved_flat(flat, flat.op("CONV_2D", [x, weights, bias], y, "Conv2D", strideW=1, strideH=1))
    package = tvm_vx.compile(model, "imx8mp", camera=camera)
    (graph,) = npu_graphs(package).values()
    assert sum(call.call == "Conv2d" for call in graph.operations) == convolutions
    assert tvm_vx.verify(model, package, photos).sqnr_db >= 35


def test_a_row_of_sigmoid_scores_has_no_top_class(net):
    model = saved(net, net.Sigmoid(net.MatMul(net.input(1, 8), net.weights(8, 40))))
    assert tvm_vx.verify(model, tvm_vx.compile(model, "llvm"), net.samples(4)).agreement is None


def test_a_classifier_reports_agreement_and_a_segmenter_its_masks(net, photos, vxc, tmp_path):
    planes = net.Conv(net.input(1, 3, 24, 32), net.weights(10, 3, 1, 1))
    for outputs in (net.Flatten(net.GlobalAveragePool(planes)), planes):
        model = saved(net, outputs)
        assert vxc("compile", model, "--target", "llvm", "--std", "255", "-o", "m.tar")[0] == 0
        code, printed, _ = vxc("verify", model, "m.tar", "-i", photos, "--json", "--draw", "out", "--html", "v.html")
        assert (code, json.loads(printed)["agreement"]) == (0, None if outputs is planes else {"top1": 16, "top5": 16})
    assert Image.open(tmp_path / "out" / "5.jpg").size == (64, 24)
    assert (tmp_path / "v.html").read_text().count("<img") == 8
    assert "[16, 1, 10, 24, 32]" in vxc("run", "m.tar", "-i", photos, "--fill-mode", "zeros")[1]
    assert vxc("verify", model, "m.tar", "-i", photos, "--draw", photos)[0] == 2


GREY = np.arange(256, dtype=np.uint16).reshape(16, 16)
INK = np.dstack([0 * GREY] * 3 + [255 - GREY]).astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "pixels", "refusal"),
    [
        ("deep.pgm", GREY * 257, None),
        ("deep.png", GREY * 257, None),
        ("ink.png", INK, None),
        ("real.tiff", (GREY / 255).astype(np.float32), "floating-point"),
        ("wide.tiff", GREY.astype(np.int32) * 257, "32-bit"),
        ("sensor.png", GREY * 16, "at most 12"),
    ],
)
def test_a_deep_or_transparent_photo_is_read_as_it_looks_or_refused(net, tmp_path, name, pixels, refusal):
    Image.fromarray(pixels).save(tmp_path / name)
    package = echo(net, 1, 1, 16, 16, std=1)
    if refusal:
        with pytest.raises(tvm_vx.InputError, match=refusal):
            echoed(package, tmp_path / name)
    else:
        np.testing.assert_allclose(echoed(package, tmp_path / name)[0, 0], GREY, atol=1)


def test_a_folder_gives_all_its_visible_samples(net, photos, tmp_path):
    for name in ("preview.png", "photos/.ipynb_checkpoints/0.png", "__MACOSX/photos/0.png", "photos/._0.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(smooth_pixels(0)).save(tmp_path / name)
    (photos / "loop").symlink_to(tmp_path)
    np.save(tmp_path / "stray.npy", np.zeros((1, 3, 12, 16)))
    model = saved(net, net.Relu(net.input(1, 3, 12, 16)))
    assert len(echoed(tvm_vx.compile(model, "llvm", std=1), tmp_path)) == 17
    (arrays := tmp_path / "arrays").mkdir()
    np.save(arrays / "s0.npy", net.samples(4)["x"])
    (arrays / "._s0.npy").write_bytes(bytes(64))
    assert tvm_vx.compile(model, "imx8mp", calibration=arrays).manifest.calibration.set_aside == 1


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"fit": "crop"}, "--std 255 for 0 to 1"),
        ({"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}, "--mean 123.675,116.28,103.53 --std 58.395,"),
        ({"mean": 0.5, "std": 0.5}, "mean --mean 127.5 --std 127.5"),
        ({"mean": 0.5, "std": 255}, "mean --mean 127.5 --std 255"),
        ({"mean": 128, "std": 1 / 128}, "mean --mean 128 --std 128"),
    ],
)
def test_pixels_are_never_guessed(net, given, meant):
    with pytest.raises(tvm_vx.InputError, match=meant):
        echo(net, 1, 3, 12, 16, **given)


def test_photos_need_a_package_that_was_told_their_scale(net, photos):
    with pytest.raises(tvm_vx.InputError, match="need --std"):
        echoed(echo(net, 1, 3, 12, 16), photos)


def test_a_model_that_quantizes_its_input_shows_a_wrong_scale(net):
    grid = np.float32(1 / 127.5), np.int8(0)
    model = saved(net, net.Relu(net.DequantizeLinear(net.QuantizeLinear(net.input(1, 3, 12, 16), *grid), *grid)))
    with pytest.raises(tvm_vx.InputError, match=r"probably mean --mean 128 --std 127\.5"):
        tvm_vx.compile(model, "llvm", std=1)
