"""The C++ and the Python launcher make the same calls to a fake driver."""

import os
import re
import zlib
from dataclasses import replace

import numpy as np
import pytest

from fftconvert_plugins.compiler.linker import compile_program
from fftconvert_plugins.compiler.signature import ExtentRange, Signature
from fftconvert_plugins.ir.dtypes import DType
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ops import FftOp
from fftconvert_plugins.ops.legacy_v1 import LegacyFft, LegacyStft
from fftconvert_plugins.runtime.program import deserialize_program, serialize_program

from ..plugins import cases

STREAM, CAPTURING = 0x10, 0x20
STFT = Signature(
    LegacyStft((1.0,) * 16, 4).lower([2]),
    DType.FLOAT32,
    ((ExtentRange(1, 2, 9), ExtentRange(16, 99, 99999)),),
)
DYNAMIC_LENGTH = Signature(FftOp(0, 1), DType.FLOAT32, ((3, ExtentRange()),))


def compile_fake_program(signature, architectures=(90,), **options):
    """Compiles a program whose kernel images are the text that the fake driver expects."""

    def make_image(source, architecture, ptx):
        parameter_count = re.search(r"fftconvert_kernel\((.*)\)", source)[1].count(",") + 1
        kind = "compute" if ptx else "sm"
        return f"{parameter_count} {kind}_{architecture} {zlib.crc32(source.encode())}".encode()

    def map_jobs(_, jobs):
        return [make_image(*job) for job in jobs]

    return serialize_program(
        compile_program(signature, architectures, map_function=map_jobs, **options)
    )


def format_shapes(signature, *inputs, length=None):
    shapes = *inputs, *signature.op.infer_output_shapes(inputs, length)
    return "shapes " + " ".join(str(n) for shape in shapes for n in (len(shape), *shape))


def draw_commands(seed):
    rng = np.random.default_rng(seed)
    dtype = cases.choose_item(rng, list(DType)[:3])
    if seed % 5 < len(cases.FUSED_GENERATORS):
        case = cases.FUSED_GENERATORS[seed % 5](rng, dtype.numpy_name)
    else:
        lengths = [cases.choose_item(rng, cases.LENGTHS) for _ in range(rng.integers(1, 4))]
        case = cases.make_fft_case(rng, cases.choose_item(rng, list(FftKind)), lengths, 2)
    ranges = tuple(tuple(ExtentRange(1, extent) for extent in shape) for shape in case.shapes)
    signature = Signature(
        case.op, dtype, ranges, case.length and ExtentRange(1, case.length), seed % 3 == 0
    )
    yield compile_fake_program(signature, ptx=False)
    for _ in range(40):
        first = list(case.shapes[0])
        first[rng.integers(len(first))] = (
            int(2 ** rng.uniform(0, cases.choose_item(rng, [8, 33]))) - 1
        )
        length = case.length and 2 * first[-2] - int(rng.integers(1, 3))
        yield format_shapes(signature, first, *case.shapes[1:], length=length)
        yield f"enqueue {cases.choose_item(rng, [STREAM, STREAM, CAPTURING])} 0"
    yield "close"


def test_both_readers_make_the_same_calls(replay):
    commands = [command for seed in range(25) for command in draw_commands(seed)]
    cpp_calls, python_calls = replay("c++", *commands), replay("python", *commands)
    for command, cpp, python in zip(commands, cpp_calls, python_calls, strict=True):
        assert cpp == python or (command == "close" and sorted(cpp) == sorted(python)), command
        assert command != "close" or cpp[-1] == "live 0"
    calls = [line.split()[0] for lines in cpp_calls for line in lines]
    assert min(map(calls.count, ("launch", "execute", "error"))) > 50


def test_a_new_shape_only_launches(replay, reader):
    node = Signature(
        LegacyFft(FftKind.R2C, (1, 2), (200, 300)).lower([3]),
        DType.FLOAT32,
        ((ExtentRange(1, 2, 99), 200, 300),),
    )
    for item in (node, replace(node, own_workspace=True)):
        commands = [
            c
            for n in range(1, 100)
            for c in (format_shapes(item, (n, 200, 300)), f"enqueue {STREAM} 0")
        ]
        _, *rest = replay(reader, compile_fake_program(item), *commands)
        assert {line.split()[0] for lines in rest for line in lines} == {"workspace", "launch"}
        assert (rest[-2] == ["workspace 0"]) == item.own_workspace


def test_a_new_length_launches_only_its_own_rung(replay, reader):
    node = Signature(FftOp(0, 1), DType.FLOAT32, ((3, ExtentRange(40, None, 70)),))
    commands = [
        command
        for n in range(40, 71)
        for command in (format_shapes(node, (3, n)), f"enqueue {STREAM} 0")
    ]
    _, *calls = replay(reader, compile_fake_program(node, ptx=False), *commands)
    assert calls[::2] == [["workspace 0"]] * 31
    assert [[line.split()[0] for line in lines] for lines in calls[1::2]] == [["launch"]] * 31


def test_plans_are_bounded_but_captured_ones_stay(replay, reader):
    commands = [
        command
        for n in range(2, 100)
        for command in (
            format_shapes(DYNAMIC_LENGTH, (3, n)),
            f"enqueue {CAPTURING if n == 5 else STREAM} 0",
        )
    ]
    *before, again, closing = replay(
        reader,
        compile_fake_program(DYNAMIC_LENGTH),
        *commands,
        format_shapes(DYNAMIC_LENGTH, (3, 5)),
        "close",
    )
    destroyed = [line for lines in before for line in lines if line.startswith("destroy")]
    assert len(destroyed) == 98 - 16 - 1 and "destroy 4" not in destroyed
    assert not any(line.startswith("plan") for line in again)
    assert "destroy 4" in closing and closing[-1] == "live 0"


@pytest.mark.parametrize(
    ("architecture", "image"),
    [(80, "sm_80"), (89, "sm_86"), (87, "compute_80"), (90, "compute_80"), (121, "sm_120")],
)
def test_each_architecture_gets_compatible_code(replay, reader, architecture, image):
    (lines,) = replay(reader, compile_fake_program(STFT, (80, 86, 120)), card=architecture)
    assert {line.split()[2] for line in lines if line.startswith("load")} == {image}


def test_each_failure_is_named(replay, reader):
    data = compile_fake_program(STFT)
    for damaged in (b"", data[:11], data[:-1], data[:99] + b"?" + data[100:], b"text" * 9):
        assert replay(reader, damaged) == [["error node 'n': the program is damaged"]]
    assert "has format 3" in replay(reader, data[:4] + b"\3" + data[5:])[0][0]
    assert "compile it for sm_86" in replay(reader, data, card=86)[0][0]
    assert "driver is too old" in replay(reader, data, driver=11080)[0][0]
    valid, run = format_shapes(STFT, (2, 99)), f"enqueue {STREAM} 0"
    expected = {
        format_shapes(STFT, (2, 11)): "too short, at [2, 11] -> [2, -1, 9, 2]",
        format_shapes(STFT, (2, 2**31)): "outside the program's profile",
        "shapes 1 99 3 21 9 2": "other ranks",
        valid[:-1] + "3": "other shapes",
    }
    for command, message in expected.items():
        *_, refused, launched = replay(reader, data, valid, command, run)
        assert message in refused[0] and "successful change of shape" in launched[0]
    assert (
        "input 0 at address 0x10000000004 is not aligned to 8 bytes"
        in replay(reader, data, valid, f"enqueue {STREAM} 4")[-1][0]
    )


@pytest.mark.parametrize("node", [STFT, DYNAMIC_LENGTH])
def test_contexts_run_on_many_threads_and_gpus(replay, node):
    first = format_shapes(node, (3, 99))
    *_, ran, closed = replay(
        "c++", compile_fake_program(node), first, "threads 8 0", "close", quiet=1
    )
    assert (ran, closed) == ([], ["live 0"])


@pytest.mark.parametrize(
    "node", [STFT, replace(DYNAMIC_LENGTH, dtype=DType.FLOAT16, own_workspace=True)]
)
def test_a_fuzzed_program_never_crashes_the_parser(replay, node):
    program, count = (
        deserialize_program(compile_fake_program(node)),
        int(os.environ.get("FFTCONVERT_FUZZ", 2000)),
    )
    # With 8-byte strings and blobs, every mutation is aligned with an integer of the format.
    preconditions = [replace(item, message="unsound!") for item in program.preconditions]
    data = serialize_program(
        replace(program, blobs=(bytes(8),) * len(program.blobs), preconditions=preconditions)
    )
    _, _, (accepted,), closed = replay(
        "c++", data, format_shapes(node, (3, 99)), f"fuzz 0 {count}", "close", quiet=1
    )
    assert count / 50 < int(accepted.split()[1]) < count and closed == ["live 0"]
