"""A project's part for sound: the steps round the model, and a demo for WAV files."""

from tvm_vx.codegen import templates
from tvm_vx.export.projects.sources import Part, shipped
from tvm_vx.package.archive import Package
from tvm_vx.package.ports import Port
from tvm_vx.package.sound import SoundTensor


def _row(tensor: SoundTensor | None, ports: list[Port]) -> list[object]:
    if tensor is None:
        return ["VX_NO_SOUND", 0, 0, 0, 0]
    position = [port.name for port in ports].index(tensor.port.name)
    return [f"VX_{tensor.form.upper()}", position, tensor.frame_step, tensor.bin_step, tensor.part_step]


def part_of(package: Package) -> Part:
    if (sound := package.manifest.sound) is None:
        return Part({}, {}, ())
    demo = shipped("sound", "wav_files.h", "wav_files.c")
    if sound.input is None:
        return Part({}, demo, ())
    library = shipped("sound", "vx_sound.h", "vx_stream.h", "vx_sound.c", "vx_fourier.c")
    library["vx_stream_layout.c"] = templates.render(
        "sound/vx_stream_layout.c",
        sound=sound,
        input=_row(sound.input, package.all_inputs),
        output=_row(sound.output, package.all_outputs),
        weights={"weights": sound.weights.tolist(), "synthesis_weights": sound.synthesis_weights.tolist()},
    ).encode()
    demo |= shipped("sound", "play_sound.h", "play_sound.c")
    return Part(library, demo, ("the_stream", "fourier", "fourier_turns"), ("HAS_SOUND",))
