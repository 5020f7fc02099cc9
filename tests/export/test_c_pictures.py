"""The C runtime fits frames and decodes objects as Python does."""

import itertools
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tvm_vx
from scripts.boards.link_for_boards import Model
from scripts.common import c_projects
from tests.support import heads, saved
from tests.support.detector import blob_detector, write_blob_photos
from tvm_vx.package import cameras
from tvm_vx.package.ports import Port
from tvm_vx.package.preprocessing import FITS, Preprocessing
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.inputs.photos import fitted

pytestmark = pytest.mark.sim
SOURCES = Path(__file__).parents[1] / "support" / "c"
NO_LEAK_CHECK = {"ASAN_OPTIONS": "detect_leaks=0:protect_shadow_gap=0"}  # The vendor's driver leaks.


def linked(project, source):
    """A program of ours on the project's library."""
    libraries = sdk.require().root / "lib"
    command = ["cc", *c_projects.SANITIZED.split(), f"-I{project}", source, project / "build" / "libvx_model.a"]
    command += [f"-L{libraries}", "-lOpenVX", "-Wl,--allow-shlib-undefined", f"-Wl,-rpath,{libraries}", "-lm"]
    subprocess.run([*command, "-o", project / source.stem], check=True)
    return project / source.stem


def exported(model, folder, **options):
    package = tvm_vx.compile(model, "imx8mp", folder / "project", output_format="c", **options)
    package.save(folder / "m.tar")
    return package, c_projects.build(folder / "project", flags=c_projects.SANITIZED, optimized=False)


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    net, folder = heads.Net(), tmp_path_factory.mktemp("blobs")
    write_blob_photos(folder / "photos", net.random)
    options = {"calibration": folder / "photos", "std": 255, "fit": "letterbox", "names": ["r\\ed", 'gr"ün', "*/ %s"]}
    return folder, *exported(net.save(blob_detector(net), folder / "m.onnx"), folder, **options)


def assert_same_objects(vxc, package, main, *arguments):
    """The last argument is the picture."""
    *flags, picture = map(str, arguments)
    code, printed, said = vxc("run", main.parents[2] / "m.tar", "--device", "sim", "--json", *flags, "-i", picture)
    result = c_projects.simulated(main, package, "--json", *flags, picture, **NO_LEAK_CHECK)
    assert (code, result.returncode) == (0, 0), (said, result.stderr)
    ours, theirs = [*map(json.loads, result.stdout.splitlines())], json.loads(printed)["results"]
    assert (ours, any(each["objects"] for each in theirs)) == (theirs, True)


def _fit_case(random, kind, canvas, dtype, fit):
    width, height = 2 * random.integers(1, 30, 2)
    size, is_photo = (2 * random.integers(2, 14, 2)).tolist(), kind == "photo"
    camera, order = (canvas, "rgb") if dtype is None else (None, canvas.split()[0])
    shape = (1, 1 if order == "gray" else 3, *size[::-1]) if "planar" in canvas else (1, *size[::-1], 3)
    photos = Preprocessing.of([Port("x", shape, dtype or "uint8")], -3, 2, order, fit, 37, camera)
    pixels = "rgb" if is_photo else kind
    row = int(np.prod(cameras.frame_shape(pixels, height, width)[2:]))
    frame = cameras.Frame(None, pixels, int(width), int(height), row + (0 if is_photo else int(random.integers(0, 9))))
    data = random.integers(0, 256, frame.byte_count, np.uint8)
    ends = [*random.integers(-6, [width, height]), width + random.integers(0, 9), height + random.integers(0, 9)]
    region = ends if random.integers(2) else None
    picture = (
        Image.fromarray(data.reshape(height, width, 3))
        if is_photo
        else cameras.Frame(data, *[*vars(frame).values()][1:])
    )
    expected = fitted(picture, photos, region)[0].tobytes()
    levels = photos.values_of(np.arange(256, dtype=np.uint8)[:, None].repeat(3, 1)).T[:: -1 if order == "bgr" else 1]
    table = b"" if camera else levels.tobytes()
    numbers = [cameras.CAMERAS.index(camera or order), *size, "planar" in canvas, FITS.index(fit), 37]
    numbers += [1 if camera else levels.itemsize, cameras.CAMERAS.index(pixels), width, height, frame.stride]
    numbers += [*(region or [0] * 4), is_photo, 0, len(table), len(data), len(expected)]
    return np.array(numbers, np.int32).tobytes() + table + data.tobytes(), expected


def test_frames_and_photos_are_fitted_to_the_same_bytes(blobs):
    """Python resizes photos with Pillow."""
    folder, package, _ = blobs
    canvases = [(camera, None) for camera in cameras.CAMERAS]
    canvases += [("rgb planar", "uint8"), ("bgr planar", "float16"), ("bgr", "float32"), ("gray planar", "int16")]
    random, kinds = np.random.default_rng(0), [*itertools.product((*cameras.CAMERAS, "photo"), canvases, FITS)] * 4
    cases = [_fit_case(random, kind, *canvas, fit) for kind, canvas, fit in kinds]
    program, environment = (
        linked(folder / "project", SOURCES / "fit.c"),
        sdk.require().environment(package.manifest.simulator_id),
    )
    given = b"".join(each for each, _ in cases)
    got = subprocess.run([program], input=given, stdout=subprocess.PIPE, check=True, env=environment).stdout
    ends = np.cumsum([len(expected) for _, expected in cases])
    assert [kind for kind, (_, x), end in zip(kinds, cases, ends) if got[end - len(x) : end] != x] == []


def test_the_demo_prints_what_run_does(blobs, vxc, tmp_path):
    folder, package, main = blobs
    photo = Image.open(folder / "photos" / "0.png").resize((150, 100))
    photo.save(tmp_path / "wide.ppm")
    assert_same_objects(vxc, package, main, "--min-score", 0.001, "--region", "10,5,170,120", tmp_path / "wide.ppm")
    frames = [cameras.to_frame("nv12", np.asarray(each))[0] for each in (photo, photo.rotate(180))]
    np.pad(frames, ((0, 0), (0, 0), (0, 10))).tofile(tmp_path / "padded.nv12")
    assert_same_objects(vxc, package, main, "--camera-size", "150x100", "--stride", 160, tmp_path / "padded.nv12")
    (tmp_path / "short.ppm").write_bytes(b"P6 # A comment\n9 9 255\n")
    for wrong, cause in ((["short.ppm"], "truncated"), (["--camera-size", "150x100", "padded.nv12"], "whole number")):
        result = c_projects.simulated(main, package, *wrong[:-1], str(tmp_path / wrong[-1]), **NO_LEAK_CHECK)
        assert (result.returncode, cause in result.stderr) == (2, True)


@pytest.mark.skipif(not Path("/usr/include/jpeglib.h").exists(), reason="libjpeg's headers are not installed")
def test_the_demo_turns_a_jpeg_upright(blobs, vxc, tmp_path):
    folder, package, main = blobs
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x112] = orientation
        Image.open(folder / "photos" / "1.png").resize((150, 100)).save(tmp_path / f"{orientation}.jpg", exif=exif)
    printed = vxc("run", folder / "m.tar", "--device", "sim", "--json", "-i", tmp_path)[1]
    result = c_projects.simulated(main, package, "--json", *map(str, sorted(tmp_path.iterdir())), **NO_LEAK_CHECK)
    assert [*map(json.loads, result.stdout.splitlines())] == json.loads(printed)["results"]


def test_a_run_in_steps_gives_the_same_objects(blobs, tmp_path):
    folder, package, _ = blobs
    frames = [np.asarray(Image.open(folder / "photos" / f"{at}.png").resize((96, 64))) for at in range(3)]
    np.stack(frames).tofile(tmp_path / "frames")
    program = linked(folder / "project", SOURCES / "in_steps.c")
    result = c_projects.simulated(program, package, str(tmp_path / "frames"), **NO_LEAK_CHECK)
    with tvm_vx.Runner(package, "sim") as runner:
        lines = [
            f"{at} {x.class_id} {x.score:.4f} {x.box[0]:.2f}"
            for at, each in enumerate(frames)
            for x in runner.find(each)[:8]
        ]
    assert (result.returncode, len(lines) > 3) == (0, True), result.stdout + result.stderr
    assert result.stdout.splitlines() == [f"{way} {line}" for way in ("overlapped", "find") for line in lines]


@pytest.mark.parametrize("on_the_npu", [False, True])
def test_a_cameras_frames_are_fitted_on_either_side(net, vxc, tmp_path, monkeypatch, on_the_npu):
    monkeypatch.setattr("tvm_vx.codegen.partition.frame_fit.is_sooner_on_the_npu", lambda *_: on_the_npu)
    write_blob_photos(tmp_path / "photos", net.random)
    options = {"calibration": tmp_path / "photos", "std": 255, "fit": "letterbox", "camera_size": (160, 100)}
    package, main = exported(model := saved(net, blob_detector(net)), tmp_path, camera="nv12", **options)
    pixels = np.zeros((100, 160, 3), np.uint8)
    pixels[30:50, 40:60, 1] = 255
    (frame := cameras.to_frame("nv12", pixels)).tofile(tmp_path / "frame.nv12")
    (found,) = tvm_vx.find(package, tvm_vx.Frame(frame.tobytes(), "nv12", 160, 100), device="sim")
    assert (found.class_id, found.box) == (1, pytest.approx((40, 30, 60, 50), abs=4))
    assert_same_objects(vxc, package, main, tmp_path / "frame.nv12")
    (expected,) = tvm_vx.run(package, {"x": frame}, device="sim").values()
    np.testing.assert_array_equal(
        *c_projects.outputs_of(main, package, {"x": frame}, **NO_LEAK_CHECK).values(), [expected]
    )
    assert tvm_vx.verify(model, package, {"x": frame}, task="detect").detections.kept == 1


@pytest.mark.parametrize("kind", ["c", pytest.param("cpp", marks=pytest.mark.long)])
def test_a_model_with_state_runs_in_its_own_buffers(kind, tmp_path):
    model, project = Model(tmp_path), tmp_path / "project"
    package = tvm_vx.compile(
        model.path, "imx8mp", project, output_format=kind, calibration=model.samples, state=model.state
    )
    assert c_projects.shares_its_buffers(project, package)


@pytest.mark.long
def test_a_frame_that_saturates_is_an_error(net, vxc, tmp_path):
    Image.fromarray(net.random.integers(0, 256, (64, 64, 3), np.uint8)).save(tmp_path / "bright.ppm")
    model = saved(net, net.Flatten(net.GlobalMaxPool(net.Conv(net.input(1, 3, 64, 64), net.weights(4, 3, 3, 3)))))
    package, main = exported(
        model, tmp_path, calibration=net.random.uniform(0, 0.05, (16, 1, 3, 64, 64)), std=255, task="classify"
    )
    result = c_projects.simulated(main, package, str(tmp_path / "bright.ppm"), **NO_LEAK_CHECK)
    assert (result.returncode, "saturates" in result.stderr, vxc("run", "m.tar", "-i", "bright.ppm")[0]) == (1, True, 1)


@pytest.mark.long
@pytest.mark.parametrize("camera", ["nv12", "yuyv"])
def test_a_bare_graph_fits_its_frames_itself(net, tmp_path, camera):
    write_blob_photos(tmp_path / "photos", net.random)
    options = {"calibration": tmp_path / "photos", "std": 255, "camera": camera, "camera_size": (160, 100)}
    tvm_vx.compile(saved(net, blob_detector(net)), "imx8mp", tmp_path / "m.nb", output_format="nbg", **options)
    (described,) = json.loads((tmp_path / "m.json").read_text())["inputs"]
    assert np.prod(described["shape"]) == 160 * 100 * {"nv12": 1.5, "yuyv": 2}[camera]
    assert tvm_vx.selftest(tmp_path / "m.nb", device="sim").passed


TASKS = {
    **{name: (outputs, heads.OPTIONS.get(name, {})) for name, outputs in heads.DETECTORS.items()},
    **{f"{name} pose": (outputs, {}) for name, outputs in heads.POSES.items()},
    **{f"{name} segment": (outputs, {}) for name, outputs in heads.SEGMENTERS.items()},
    "movenet": ([np.random.default_rng(0).uniform(0, 1, (1, 1, 17, 3))], {}),
    "hand": ([[[2.0]], np.arange(63.0)[None]], {"task": "pose"}),
    "mask": ([heads.class_map(1)], {"task": "mask"}),
    "class map": ([heads.class_map(3)], {"task": "mask"}),
    "classify": ([np.log([[2, 5, 3]])], {"task": "classify"}),
    "text": ([heads.steps_of([0, 1, 1, 0, 1, 5, 2, 0, 0])], {"task": "text", "names": list("aé汉d")}),
}
QUICK = ("raw segment", "movenet", "class map", "text")


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.long) for x in TASKS])
def test_each_decoder_gives_the_same_in_c(name, vxc, tmp_path):
    outputs, options = TASKS[name]
    package, main = exported(heads.giving(outputs, tmp_path / "m.onnx"), tmp_path, std=255, fit="letterbox", **options)
    Image.new("RGB", (150, 100)).save(tmp_path / "photo.ppm")
    assert_same_objects(vxc, package, main, tmp_path / "photo.ppm")
