"""The commands and flags of `vxc`. Defaults come from the Python calls."""

from __future__ import annotations

import argparse
from importlib import metadata
from typing import Any

from tvm_vx.cli.values import frame_size, listed, numbers, numbers_or_file, stft
from tvm_vx.options import CALIBRATION_METHODS, PRECISIONS, TASKS, Options
from tvm_vx.package.cameras import CAMERAS
from tvm_vx.package.decoders.results import MIN_SCORE
from tvm_vx.package.preprocessing import CHANNEL_ORDERS, FITS, PAD_VALUE
from tvm_vx.package.sound import WINDOWS

_DEVICES = ("cpu", "sim", "npu")
_INPUTS_HELP = "an .npz keyed by input name, a lone .npy, a photo, a sound, a folder of one kind, or a list of photos"
_EXAMPLES = {
    "compile": """
vxc compile model.onnx --target imx8mp --calibration cal.npz -o model.tar
vxc compile yolo.onnx --target imx8mp --calibration photos/ --std 255 --fit letterbox -o yolo.tar
vxc compile vad.onnx --target a733 --input-shapes "input:[1,576] state:[2,1,128]" \\
    --freeze sr=16000 --state stateN=state --calibration cal.npz -o vad.tar""",
    "run": """
vxc run model.tar --device sim -i in.npz -o out.npz
vxc run yolo.tar -i photos/ --json --draw drawn
vxc run denoiser.tar -i noisy.wav -o clean.wav
vxc run model.tar --fill-mode random --print-time --repeat 100""",
    "selftest": "\nvxc selftest model.tar\nvxc selftest model.tflite --device sim",
    "verify": "\nvxc verify model.onnx model.tar -i test.npz --device sim --per-layer",
    "inspect": "\nvxc inspect model.tar\nvxc inspect model.tar --sort time\nvxc inspect model.tar --html report.html",
    "tune": "\nvxc tune model.onnx --target imx8mp --calibration cal.npz -o records --trials 48",
    "sdk": '\nvxc sdk install\neval "$(vxc sdk env --target imx8mp)"',
    "runtime": "\nvxc runtime -o wheels",
    "targets": "\nvxc targets",
    "ops": "\nvxc ops",
}


def _version() -> str:
    found = (each for name in ("tvm-vx", "tvm-vx-runtime") for each in metadata.distributions(name=name))
    return next(f"{each.metadata['Name']} {each.version}" for each in found)


def _positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 1 or more")
    return int(text)


def _task_flags(command: argparse.ArgumentParser) -> None:
    tasks = f"{', '.join(TASKS[1:])}; by default, told from the graph where that is plain"
    command.add_argument("--task", default="auto", metavar="KIND", help=f"what the model is for: {tasks}")
    kinds = "yolov5, yolov8, yolox, ssd or none; by default, told from the outputs' shape"
    command.add_argument("--detections", default="auto", metavar="KIND", help=f"judge by what is detected: {kinds}")


def _force_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument("--force", action="store_true", help="replace files that you changed, or that are not results")


def _model_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="an ONNX file, a TFLite file or a PyTorch .pt2 archive")
    add("--target", required=True, help='a chip, llvm, or both: "imx8mp, llvm -mtriple=aarch64-linux-gnu"')
    shapes = 'fixes open dimensions: "x:[1,3,224,224] h:[2,1,128]"; repeat it for a package of several shapes'
    add("--input-shapes", action="append", default=[], metavar="TEXT", help=shapes)
    add("--state", action="append", default=[], metavar="OUT=IN", help="this output is that input's next value")
    add("--freeze", action="append", default=[], metavar="NAME=VALUE", help="make an input constant")
    add("--model-format", choices=("onnx", "tflite", "pytorch"), help="by default, told from the file")
    add("--signature", metavar="KEY", help="which signature of a TFLite file that has several")
    add("--cut-before", action="append", default=[], metavar="TENSOR", help="make this tensor an input; repeatable")
    add("--cut-after", action="append", default=[], metavar="TENSOR", help="make this tensor an output; repeatable")
    add(
        "--calibration",
        metavar="PATH",
        help="sample inputs: .npz or .npy files, photos, sounds, a folder, or a list of photos",
    )
    add("--mean", type=numbers, metavar="A[,B,C]", help="the model's input is (pixel - mean) / std")
    add(
        "--std",
        type=numbers,
        metavar="A[,B,C]",
        help="pixels run from 0 to 255, so 255 gives 0 to 1, and 1 leaves them",
    )
    add(
        "--channel-order", choices=CHANNEL_ORDERS, help="what the model expects (default: rgb, or gray for one channel)"
    )
    add("--fit", choices=FITS, help="how a photo gets the model's size (default: stretch)")
    add("--pad-value", type=int, metavar="N", help=f"letterbox fill (default: {PAD_VALUE})")
    add("--camera", choices=CAMERAS, help="the package takes these bytes, and the NPU preprocesses them")
    add("--camera-size", type=frame_size, metavar="WxH", help="the frames' own size; the package then fits them")
    add("--sample-rate", type=_positive, metavar="HZ", help="the model's; WAV and FLAC files then serve as samples")
    windows = ", ".join(WINDOWS)
    add(
        "--stft",
        type=stft,
        metavar="SIZE,HOP[,WINDOW]",
        help=f"the host makes frames and spectra; {windows} (default: hann)",
    )
    _task_flags(command)
    add("--names", metavar="FILE", help="class names, one to a line (default: from the model's metadata)")
    add("--anchors", type=numbers_or_file, metavar="W,H,...", help="of a raw YOLOv5 head, or an .npy of a raw SSD's")
    add(
        "--calibration-method",
        choices=CALIBRATION_METHODS,
        default=Options.calibration_method,
        help="how ranges are chosen",
    )
    add(
        "--precision",
        choices=PRECISIONS,
        default=Options.precision,
        help="auto finds the cheapest mix that reaches --min-sqnr",
    )
    add(
        "--min-sqnr",
        type=float,
        default=Options.min_sqnr,
        metavar="DB",
        help="the accuracy target (default: %(default)g)",
    )
    add("--keep-numbers", action="store_true", help="never requantize a quantized model's weights")
    add("--quantization", metavar="FILE", help="use a saved plan instead of calibrating")
    add(
        "-O",
        "--opt-level",
        type=int,
        choices=range(4),
        default=Options.opt_level,
        help="0 maps each node directly (default: %(default)s)",
    )
    add("--disabled-pass", type=listed, default=[], metavar="A,B", help="passes to leave out")
    add("--cross-compiler", metavar="CXX", help="the board's C++ compiler; without it the board links")
    add("--cross-compiler-options", default="", metavar="TEXT", help="flags for it")
    add("--sysroot", metavar="FOLDER", help="the board's file system; with TIM-VX in it, regions are linked too")


def _remote_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--threads", type=_positive, metavar="N", help="CPU threads (default: every core)")
    command.add_argument("--rpc-tracker", metavar="HOST:PORT", help="work on a board behind this TVM tracker")
    command.add_argument("--rpc-key", metavar="KEY", help="the board's key at the tracker")


def _running_flags(command: argparse.ArgumentParser, inputs_required: bool) -> None:
    add = command.add_argument
    add("package", metavar="PACKAGE", help="or an exported .tflite file")
    add("-i", "--inputs", required=inputs_required, metavar="PATH", help=_INPUTS_HELP)
    add("--device", choices=_DEVICES, default="cpu", help="the twin, the vendor's simulator, or this board's NPU")
    add("--target", help="refuse a package that was compiled for another chip")
    add("--entry-point", metavar="NAME", help="of a package with several shapes (default: the one that suits the data)")
    add("--reset-state", action="store_true", help="start each sample from the first state")
    add("--seed", type=int, default=0, metavar="N", help="for a model's random operators (default: 0)")
    add("--driver-log", metavar="FILE", help="keep the driver's own output, with its cycle blocks")
    add("--json", action="store_true", help="print the results as JSON")
    _force_flag(command)
    _remote_flags(command)


def parser() -> argparse.ArgumentParser:
    verbose = argparse.ArgumentParser(add_help=False)
    verbose.add_argument(
        "-v", "--verbose", action="store_true", default=argparse.SUPPRESS, help="show tracebacks, and TVM's own log"
    )
    shared: dict[str, Any] = {"parents": [verbose], "formatter_class": argparse.RawDescriptionHelpFormatter}
    first = [text.strip().splitlines()[0] for text in _EXAMPLES.values()]
    top = argparse.ArgumentParser(
        "vxc",
        description="Compile ONNX, TFLite and PyTorch models for VeriSilicon NPUs.",
        epilog="\n  ".join(["examples:", *first[:7]]),
        **shared,
    )
    top.add_argument("--version", action="version", version=_version())
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        examples = "examples:" + _EXAMPLES[name].replace("\n", "\n  ")
        return commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=examples, **shared
        )

    _model_flags(compiling := command("compile", "compile a model into a package"))
    add = compiling.add_argument
    add("-o", "--output", metavar="PATH", help="default: module.tar, module.nb, module.tflite or module")
    add(
        "-f",
        "--output-format",
        choices=("tar", "c", "cpp", "nbg", "tflite"),
        default="tar",
        help="a package, a C or C++ project, a precompiled graph (NBG), or a TFLite file of builtin operators",
    )
    add("--delegate", choices=("vx", "teflon"), help="what runs a tflite export on the board (default: vx)")
    add(
        "--board-api",
        choices=("openvx", "viplite"),
        help="the library that loads a c or nbg export (default: the chip's)",
    )
    add(
        "--name",
        help="the prefix of a c or cpp project's symbols, header and CMake targets (default: from the model)",
    )
    add("--nbg-version", metavar="HEX", help="such as 0x10014 (default: what the chip's stock library accepts)")
    add(
        "--precompile",
        action=argparse.BooleanOptionalAction,
        help="store NBGs in a package (default: if a board's CPU is named) or beside a TFLite file (if it is faster)",
    )
    add("--tuning-records", metavar="PATH", help="what `vxc tune` wrote")
    add("--save-quantization", metavar="FILE", help="write the plan as text, for editing and --quantization")
    add("--dump-code", type=listed, default=[], metavar="relax,cpp,ll", help="write these beside the output")
    add("--print-pass-times", action="store_true", help="print the seconds of each pass")
    _force_flag(compiling)

    _running_flags(running := command("run", "run a package"), inputs_required=False)
    add = running.add_argument
    add("-o", "--outputs", metavar="FILE", help="an .npz to write; for sound, also a .wav, a .flac or a folder")
    add("--output-keys", choices=("name", "index"), default="name", help="index gives tvmc's output_0, output_1, ...")
    add("--fill-mode", choices=("zeros", "ones", "random"), help="make up the inputs that -i does not give")
    add("--print-time", action="store_true", help="print timing statistics; on a board, beside the estimate")
    add("--save-timing", metavar="FILE", help="on a board, write the times and what is needed to refit the estimates")
    add("--repeat", type=_positive, default=1, metavar="N", help="timed runs, after a warm-up")
    add("--print-top", type=_positive, metavar="N", help="print the N best objects, or the N largest values")
    add("--min-score", type=float, metavar="S", help=f"leave out objects that score less (default: {MIN_SCORE})")
    add("--max-overlap", type=float, metavar="IOU", help="where a weaker box is dropped (default: the model's usual)")
    add("--draw", metavar="FOLDER", help="write each photo with its objects")
    add("--region", type=numbers, metavar="X0,Y0,X1,Y1", help="look only at this part of each photo")
    add("--camera", choices=CAMERAS, help="-i is a file of raw frames of this kind (default: the package's)")
    add("--camera-size", type=frame_size, metavar="WxH", help="their size (default: the package's)")
    add("--stride", type=_positive, metavar="BYTES", help="from one of their rows to the next, if rows are padded")

    add = command(
        "selftest", "run a stored input, and report the chip, the driver, the result and the time"
    ).add_argument
    add("package", metavar="FILE", help="a package, or an exported .nb or .tflite file")
    add("--device", choices=_DEVICES, help="default: npu, or cpu for a package without one")

    verifying = command("verify", "compare a package with its source model")
    verifying.add_argument("model", metavar="MODEL")
    _running_flags(verifying, inputs_required=True)
    add = verifying.add_argument
    add("--labels", metavar="PATH", help="the true results: class numbers, COCO's JSON, YOLO's text files, and others")
    _task_flags(verifying)
    add("--draw", metavar="FOLDER", help="write each photo with the source's boxes or mask, and ours")
    add("--html", metavar="FILE", help="write a page with the verdict, and the worst photos or sounds")
    add("--per-layer", action="store_true", help="show each layer's own and accumulated error")
    add(
        "--min-sqnr",
        type=float,
        default=argparse.SUPPRESS,
        metavar="DB",
        help="what every output has to reach (default: 20)",
    )

    inspecting = command("inspect", "show a package's layers, fallbacks, and estimated time and memory")
    add = inspecting.add_argument
    add("package", metavar="PACKAGE", help="or an exported .tflite file")
    add("--entry-point", metavar="NAME", help="of a package with several shapes (default: main)")
    add("--sort", choices=("model", "time"), default="model", help="time puts the costliest layer first")
    add("--json", action="store_true", help="print everything as JSON")
    add("--csv", metavar="FILE", help="write the layer table")
    add("--html", metavar="FILE", help="write a self-contained page")
    _force_flag(inspecting)

    _model_flags(tuning := command("tune", "search for faster NPU choices and CPU schedules"))
    tuning.add_argument(
        "-o", "--output", required=True, metavar="PATH", help="a folder of records; a second run resumes"
    )
    tuning.add_argument(
        "--trials",
        type=_positive,
        default=argparse.SUPPRESS,
        metavar="N",
        help="in all, resumed ones included (default: 48)",
    )
    _remote_flags(tuning)

    add = command("sdk", "install or check the vendor's SDK").add_argument
    add("action", choices=("install", "status", "env"))
    add("--from", dest="source", metavar="PATH", help="install from this wheel, or use this SDK folder")
    add("--target", default="imx8mp", help="the chip for status and env (default: %(default)s)")

    runtime = command("runtime", "write the light runtime, a wheel for boards that needs only NumPy")
    runtime.add_argument("-o", "--output", default=".", metavar="FOLDER", help="default: this folder")
    _force_flag(runtime)
    command("targets", "list the chips").add_argument(
        "--faults", action="store_true", help="print the manual's page on the driver's faults"
    )
    command("ops", "list the supported operators").add_argument(
        "--markdown", action="store_true", help="print the manual's page"
    )
    return top
