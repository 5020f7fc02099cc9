"""Single kernels, and the pace of the thread pool."""

import platform
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import tvm
import tvm_ffi

from tests.support import ROOT
from tvm_vx.codegen.cpu.build import TIR_PIPELINE
from tvm_vx.codegen.cpu.fusion import Layout, alone
from tvm_vx.codegen.cpu.kernels import make_kernel
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.cpu.schedules import Schedule, options
from tvm_vx.codegen.cpu.sums import integers_of
from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const, parameter
from tvm_vx.runtime import cpu as pool
from tvm_vx.target import parse_target

ARM64 = "llvm -mtriple=aarch64-linux-gnu -mcpu="
X86 = "llvm -mtriple=x86_64-linux-gnu -mcpu="
LAYERS = [
    (ops.Dense(), (3, 21), (19, 21)),
    (ops.Conv2d(), (1, 7, 3, 5), (10, 7, 1, 1)),
    (ops.Conv2d((1, 2), (1, 2, 0, 0), (2, 1), 2), (2, 6, 7, 21), (10, 3, 2, 3)),
    (ops.Conv2d((1, 1), (1, 1, 1, 1), (1, 1), 6), (1, 6, 5, 3), (6, 1, 3, 3)),
]


def quantized_layer(random, operator, x_shape, weight_shape, per_channel):
    """Its codes span all 8 bits, where an instruction that saturates would show."""
    outputs = weight_shape[0]
    stored = (
        Format.of("int8", random.uniform(0.01, 0.02, outputs), 0, 0) if per_channel else Format.of("uint8", 0.01, 31)
    )
    given = Format.of("int8", 0.05, -100) if per_channel else Format.of("uint8", 0.05, 7)
    x, weights = (
        each.decode(random.integers(0, 256, shape).astype(each.dtype))
        for each, shape in ((given, x_shape), (stored, weight_shape))
    )
    source = Builder().op(ops.Dequantize(given), parameter("x", x_shape, given.dtype))
    return Builder().op(operator, source, const(weights, stored), const(np.float32(random.normal(0, 1, outputs)))), x


def built(target, cases, in_integers=True):
    """A module with a kernel for each layer and schedule, and each one's operands. Every other input is in NHWC."""
    machine, functions, operands = machine_for(parse_target(target).host), {}, []
    for at, (layer, x, schedule) in enumerate(cases):
        integers = integers_of(layer, machine.dot)
        assert integers
        given = Layout(at % 2 == 1 and x.ndim == 4 and x.shape[1] > 1, integers.x if at % 3 == 0 else None)
        group = replace(alone(layer), layouts={layer.args[0]: given})
        kernel = make_kernel(group, schedule, machine.lanes, integers if in_integers else None)
        functions[f"kernel{at}"] = kernel.function.with_attr("global_symbol", f"kernel{at}")
        stored = (given.codes.encode(x) if given.codes else x).transpose(given.ordered(range(x.ndim))).copy()
        operands.append([each.table(layer) if each.table else stored for each in kernel.operands])
    return tvm.tirx.build(tvm.IRModule(functions), machine.target, pipeline=TIR_PIPELINE), operands


def every_case():
    random = np.random.default_rng(0)
    schedules = Schedule("pixels", 3, 2, 4, planes=4), Schedule("channels", 2, 2, 2, True)
    return [
        (*quantized_layer(random, *layer, per_channel), schedule)
        for layer in LAYERS
        for per_channel in (False, True)
        for schedule in schedules[:: -1 if per_channel else 1]
    ]


def message(arrays):
    parts = [np.int64(len(arrays))]
    for each in arrays:
        parts += [np.int64(["iuf".index(each.dtype.kind), 8 * each.itemsize, each.ndim, *each.shape]), each]
    return b"".join(part.tobytes() for part in parts)


@pytest.mark.parametrize(
    ("target", "prefix", "emulator", "instruction"),
    [
        ("llvm", "", "", ""),
        (X86 + "x86-64", "", "", "pmaddwd"),
        (ARM64 + "cortex-a53", "aarch64-linux-gnu", "qemu-aarch64 -cpu cortex-a53", "smlal"),
        (ARM64 + "cortex-a55", "aarch64-linux-gnu", "qemu-aarch64 -cpu cortex-a76", "sdot"),
        ("llvm -mtriple=armv7-linux-gnueabihf -mcpu=cortex-a7", "arm-linux-gnueabihf", "qemu-arm", "vmlal.s16"),
    ],
)
def test_integer_kernels_give_the_exact_sums(needs, tmp_path, target, prefix, emulator, instruction):
    if target.startswith(X86) and platform.machine() != "x86_64":
        pytest.skip("this is no x86-64 machine")
    needs(compiler := f"{prefix}-g++".lstrip("-"), *emulator.split()[:1])
    module, operands = built(target, cases := every_case())
    assert instruction in module.inspect_source("s")
    module.write_to_file(str(tmp_path / "kernels.o"))
    caller = [f"-I{tvm_ffi.__path__[0]}/include", ROOT / "tests" / "fixtures" / "call_kernels.cc", "-rdynamic", "-ldl"]
    for arguments in (["-shared", "kernels.o", "-o", "kernels.so"], caller):
        subprocess.run([compiler, *arguments], cwd=tmp_path, check=True)
    given = b"".join(message([*each, np.zeros(case[0].shape, np.float32)]) for each, case in zip(operands, cases))
    command = [*emulator.split(), *(["-L", f"/usr/{prefix}"] if prefix else []), "./a.out", "./kernels.so"]
    printed = subprocess.run(command, cwd=tmp_path, input=given, capture_output=True, check=True).stdout
    expected = [
        layer.operator.evaluate([np.float64(each) for each in (x, layer.args[1].value, layer.args[2].value)]).ravel()
        for layer, x, _ in cases
    ]
    # One wrong product is at least 0.0005.
    np.testing.assert_allclose(np.frombuffer(printed, np.float32), np.concatenate(expected), rtol=3e-7, atol=3e-5)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (X86 + "haswell", "vpmaddwd"),
        (X86 + "cascadelake", "vpdpbusd"),
        (ARM64 + "cortex-a73", "smlal"),
    ],
)
def test_each_cpu_gets_its_own_instruction(target, instruction):
    assert instruction in built(target, every_case()[2:3])[0].inspect_source("s")


def random_case(random):
    """A convolution, mostly a pointwise or a depthwise one, with any schedule that tuning may choose."""
    groups, inputs, outputs = (int(random.choice(each)) for each in ([1, 1, 3, 5], [1, 2, 5, 8], [1, 3, 9, 20]))
    kernel, strides, pads = (1, 1), (1, 1), (0, 0, 0, 0)
    if random.random() < 0.6:
        kernel, strides, pads = (random.integers(*each).tolist() for each in ((1, 4, 2), (1, 4, 2), (0, 3, 4)))
        strides = (1, 1) if random.random() < 0.5 else strides
    if random.random() < 0.25:
        groups, inputs, outputs = int(random.choice([3, 16, 21, 40])), 1, 1
    shape = (int(random.integers(1, 3)), groups * inputs, int(random.integers(3, 12)), int(random.integers(3, 45)))
    operator = ops.Conv2d(strides, pads, (1, 1), groups)
    layer, x = quantized_layer(random, operator, shape, (groups * outputs, inputs, *kernel), random.random() < 0.5)
    chosen = {name: offered[random.integers(len(offered))] for name, offered in options(layer).items()}
    return layer, x, Schedule(**chosen | {"rows": min(chosen["rows"], 4), "vectors": min(chosen["vectors"], 6)})


def check_kernels(cases, in_integers, tolerance):
    """`tolerance` is a share of the largest result."""
    module, operands = built("llvm", cases, in_integers)
    for at, (layer, x, schedule) in enumerate(cases):
        tensors = [tvm.runtime.tensor(each) for each in (*operands[at], np.full(layer.shape, np.nan, np.float32))]
        module[f"kernel{at}"](*tensors)
        expected = layer.operator.evaluate([np.float64(x), layer.args[1].value, layer.args[2].value])
        margin = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(tensors[-1].numpy(), expected, rtol=0, atol=margin, err_msg=f"{layer} {schedule}")


@pytest.mark.parametrize("in_integers", [False, True])
def test_any_schedule_gives_the_right_answer(in_integers, seed=0):
    random = np.random.default_rng([seed, in_integers])
    check_kernels([random_case(random) for _ in range(20)], in_integers, 1e-6 if in_integers else 1e-5)


@pytest.mark.parametrize("lanes", ["pixels", "channels"])
def test_winograd_bands_give_the_right_answer(lanes):
    random, cases = np.random.default_rng(0), []
    for rows, band, height in [(2, 6, 13), (3, 2, 4), (3, 4, 11), (3, 6, 7), (5, 3, 9), (5, 4, 6), (7, 2, 8)]:
        operator = ops.Conv2d(padding=(rows // 2, 1, rows - 1, 2), dilation=(1, 1 + band % 2), groups=1 + rows // 5)
        layer, x = quantized_layer(random, operator, (2, 6, height, 19), (22, 6 // operator.groups, rows, 2), False)
        assert band in options(layer)["band"]
        cases.append((layer, x, Schedule(lanes, 3, 2, parallel=band > 3, strip=rows % 3, band=band)))
    check_kernels(cases, in_integers=False, tolerance=1e-5)


def test_sums_that_could_pass_32_bits_stay_in_float():
    given, stored, inputs = Format.of("uint8", 1, 0), Format.of("uint8", 1, 0), 34_000
    source = Builder().op(ops.Dequantize(given), parameter("x", (1, inputs), "uint8"))
    layers = [
        Builder().op(ops.Dense(), source, const(np.full((1, inputs), code, np.float32), stored), const(np.float32([0])))
        for code in (240, 255)
    ]
    assert [bool(integers_of(each, machine_for(parse_target("llvm").host).dot)) for each in layers] == [True, False]


def paced_seconds(monkeypatch, seconds_together, runs):
    """The time of each run on a made-up machine, where one thread takes a millisecond."""
    size, taken = [], []
    monkeypatch.setattr(pool, "_resize_pool", size.append)
    paced = pool.AdaptiveThreads(2, lambda: sum(taken))
    for at in range(runs):
        paced(lambda at: taken.append(1e-3 if size[-1] == 1 else seconds_together(at)), at)
    return taken


def test_threads_are_given_up_while_the_machine_is_busy_and_taken_up_again(monkeypatch):
    taken = paced_seconds(monkeypatch, lambda at: 0.12 if 100 <= at < 5000 else 6e-4, 9000)
    assert np.mean(taken[100:5000]) < 1.1e-3
    assert set(taken[2:100]) == set(taken[-1000:]) == {6e-4}
