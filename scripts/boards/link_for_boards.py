"""Cross-compile a C export against boards' own libraries, and run its VIPLite path through an adapter.

The project holds no vendor file, so each library is a folder from a board's SDK, with its headers:

    python -m scripts.boards.link_for_boards --openvx a311d=FOLDER --viplite t527=FOLDER --viplite v853=FOLDER

Linking shows that the calls exist as we make them. Under qemu-user, with no NPU, the self-test has to name the missing
device node. The adapter, `viplite_adapter.c`, puts VIPLite's calls onto the simulator's OpenVX: it is not VIPLite.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tvm_vx
from scripts.common import c_projects
from scripts.common.onnx_graphs import Net
from tvm_vx.runtime.driver import sdk

_ADAPTER = Path(__file__).with_name("viplite_adapter.c")
_ELF_CLASS, _64_BITS = 4, 2
_CALLS_THAT_MATTER = {
    "flush": (r"vip_flush_buffer\([^;]*?_FLUSH\)", "VIP_SUCCESS"),
    "invalidation": (r"vip_flush_buffer\([^;?]*?_INVALIDATE\)", "VIP_SUCCESS"),
    "rebinding": (r"bind\(graph, first\) \|\| bind\(graph, second\)", "0"),
}


class Model:
    """A small recurrent step, whose state lives in two buffers that change places."""

    def __init__(self, folder: Path) -> None:
        net = Net()
        x, h = net.input(1, 8, name="x"), net.input(1, 8, name="h")
        state = net.Tanh(net.MatMul(net.Concat(x, h, axis=1), net.weights(16, 8, scale=0.5)))
        self.path = net.save([net.MatMul(state, net.weights(8, 8)), state], folder / "step.onnx")
        self.samples, self.state = {"x": net.samples(16)["x"]}, {state: "h"}

    def export(self, chip: str, api: str, nbg_version: str | None = None) -> tuple[Path, tvm_vx.Package]:
        project = Path(tempfile.mkdtemp(dir=self.path.parent))
        options = {"calibration": self.samples, "state": self.state, "board_api": api, "nbg_version": nbg_version}
        return project, tvm_vx.compile(self.path, chip, project, output_format="c", **options)


def linked(model: Model, chip: str, api: str, folder: Path) -> tuple[str, bool]:
    library = next(path for name in ("OpenVX", "NBGlinker", "VIPlite") for path in folder.rglob(f"lib{name}.so"))
    is_64 = library.read_bytes()[_ELF_CLASS] == _64_BITS
    triple = "aarch64-linux-gnu" if is_64 else "arm-linux-gnueabihf"
    project, _ = model.export(chip, api)
    main = c_projects.build(project, f"-DCMAKE_TOOLCHAIN_FILE=toolchains/{triple}.cmake", f"-DNPU_SDK={folder}")
    if not is_64:  # The V853's libraries need its own musl, which the cross compiler does not have.
        return f"links for {triple}", True
    command = ["qemu-aarch64", "-L", f"/usr/{triple}", "-E", f"LD_LIBRARY_PATH={library.parent}", main, "--self-test"]
    said = subprocess.run(command, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"})
    is_named = bool(re.search(r"device node /dev/\w+ is missing", said.stdout))
    outcome = "names the missing device node" if is_named else f"said: {said.stdout}{said.stderr}"
    return f"links for {triple}, and under qemu {outcome}", is_named


def _adapter(header: Path, folder: Path) -> Path:
    """A folder like an SDK's, with the adapter as its library."""
    shutil.copytree(header.parent, folder, ignore=shutil.ignore_patterns("*.so", "*.a"))
    simulator = sdk.require()
    is_early = not re.search(r"vip_init\(\s*void", header.read_text(errors="replace"))
    command = [
        "cc",
        "-shared",
        "-fPIC",
        "-Wall",
        *["-DVIPLITE_1_8"] * is_early,
        f"-I{folder}",
        *simulator.compile_flags,
    ]
    libraries = [f"-L{simulator.lib}", "-lOpenVX"]
    subprocess.run([*command, _ADAPTER, "-o", folder / "libVIPlite.so", *libraries], check=True)
    return folder


def adapted(model: Model, chip: str, folder: Path) -> Iterator[tuple[str, bool]]:
    # The simulator misreads the earlier versions as VIPLite has them.
    project, package = model.export(chip, "viplite", "0x1001E")
    stand_in = f"-DNPU_SDK={_adapter(next(folder.rglob('vip_lite.h')), project / 'adapter')}"
    main = c_projects.build(project, stand_in)
    tested = c_projects.simulated(main, package, "--self-test")
    got, expected = (
        c_projects.outputs_of(main, package, model.samples),
        tvm_vx.run(package, model.samples, device="sim"),
    )
    is_right = not tested.returncode and all(np.array_equal(got[name], expected[name]) for name in expected)
    counts = tested.stderr.strip().splitlines()[-1]
    yield f"{'equals' if is_right else 'DIFFERS FROM'} --device sim through the adapter ({counts})", is_right
    whole = (source := project / "vx_board_viplite.c").read_text()
    for name, (call, instead) in _CALLS_THAT_MATTER.items():
        source.write_text(re.sub(call, instead, whole))
        is_noticed = c_projects.simulated(c_projects.build(project, stand_in), package, "--self-test").returncode == 1
        yield f"with no {name}, its self-test {'fails' if is_noticed else 'DOES NOT FAIL'}", is_noticed
    source.write_text(whole)
    shares = c_projects.shares_its_buffers(project, package, stand_in)
    yield f"its own buffers give {'the same' if shares else 'ANOTHER'} result", shares


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for api in ("openvx", "viplite"):
        parser.add_argument(f"--{api}", action="append", default=[], metavar="CHIP=FOLDER")
    jobs = [(api, *each.split("=", 1)) for api, given in vars(parser.parse_args()).items() for each in given]
    if not jobs or any(len(job) != 3 or not Path(job[2]).is_dir() for job in jobs):
        parser.error("give at least one CHIP=FOLDER, with a folder that exists")
    failures = 0
    with tempfile.TemporaryDirectory(prefix="vxc-") as scratch:
        model = Model(Path(scratch))
        for api, chip, name in jobs:
            folder = Path(name).absolute()
            for text, passed in (
                linked(model, chip, api, folder),
                *(adapted(model, chip, folder) if api == "viplite" else ()),
            ):
                print(f"{chip}, {api}: {text}")
                failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
