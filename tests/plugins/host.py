"""Runs a node's schedule on the CPU, from the same source that NVRTC compiles."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import lru_cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fftconvert_plugins.compiler.architectures import LIMITS
from fftconvert_plugins.compiler.scheduling.schedule import CodegenOptions, KernelCall
from fftconvert_plugins.compiler.signature import PROCESSOR_COUNT, ExtentRange, Signature
from fftconvert_plugins.compiler.variants import iterate_schedulers, list_variants
from fftconvert_plugins.ir.dtypes import DType
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ops.base import bind_extents, to_complex, to_pairs
from fftconvert_plugins.symbolic.evaluation import evaluate_integer

HOPPER = LIMITS[90]
GUARD_BYTES = 4096
SHIM = Path(__file__).with_name("shim.h").read_text()


@lru_cache(maxsize=16)
def compile_kernel(source):
    if not shutil.which("g++"):
        pytest.skip("running a kernel on the CPU needs g++")
    with tempfile.TemporaryDirectory() as directory:
        library = f"{directory}/kernel.so"
        flags = "-x c++ -std=c++17 -O0 -w -shared -fPIC -fsanitize=alignment"
        command = ["g++", *flags.split(), "-fsanitize-undefined-trap-on-error", "-", "-o", library]
        subprocess.run(command, input=SHIM.replace("KERNEL", source), text=True, check=True)
        return ctypes.CDLL(library)


class GuardedBuffer:
    """Bytes between two guard bands of NaN, which expose an out-of-bounds read or write."""

    def __init__(self, nbytes, content=None):
        self.memory = np.full(nbytes + 2 * GUARD_BYTES, 0xFF, np.uint8)
        self.data = self.memory[GUARD_BYTES : GUARD_BYTES + nbytes]
        if content is not None:
            self.data[:] = np.frombuffer(content, np.uint8)
        self.pointer = self.memory.ctypes.data + GUARD_BYTES

    def assert_guards_intact(self):
        assert (self.memory[:GUARD_BYTES] == 0xFF).all()
        assert (self.memory[-GUARD_BYTES:] == 0xFF).all()


def launch_kernel(step, buffers, reverse_threads, evaluate):
    kernel = step.kernel
    shared = GuardedBuffer(kernel.shared_bytes)
    table = GuardedBuffer(len(kernel.table), kernel.table)
    arguments = [buffers[index].pointer + evaluate(offset) for index, offset in step.buffers]
    arguments += [table.pointer, *(evaluate(step.scalars[name]) for name in kernel.scalars)]
    has_divergent_barrier = compile_kernel(kernel.source).launch(
        evaluate(step.blocks),
        kernel.threads,
        ctypes.c_void_p(shared.pointer),
        kernel.shared_bytes,
        (ctypes.c_uint64 * len(arguments))(*arguments),
        reverse_threads,
    )
    assert not has_divergent_barrier
    shared.assert_guards_intact()


def emulate_cufft(step, buffers, evaluate):
    """Enforces what cuFFT's documentation requires, and destroys the input of a C2R."""
    source, target = (buffers[index].data[evaluate(offset) :] for index, offset in step.buffers)
    lengths = tuple(map(evaluate, step.lengths))
    axes = tuple(range(1, len(lengths) + 1))
    signal_shape = (evaluate(step.batch), *lengths)
    one_sided_shape = (*signal_shape[:-1], lengths[-1] // 2 + 1, 2)
    shape = {
        FftKind.C2C: (*signal_shape, 2),
        FftKind.R2C: signal_shape,
        FftKind.C2R: one_sided_shape,
    }[step.kind]
    x = source[: 4 * np.prod(shape)].view(np.float32).reshape(shape)
    if step.kind is FftKind.C2R:
        result = np.fft.irfftn(to_complex(x), lengths, axes, norm="forward")
        hermitian = np.fft.rfftn(result, axes=axes, norm="forward")
        if np.isfinite(hermitian).all():
            assert np.allclose(
                hermitian, to_complex(x), atol=1e-5 * np.abs(hermitian).max(initial=1)
            )
        x[...] = np.nan
    elif step.kind is FftKind.R2C:
        result = to_pairs(np.fft.rfftn(x.astype(float), axes=axes))
    elif step.inverse:
        result = to_pairs(np.fft.ifftn(to_complex(x), axes=axes, norm="forward"))
    else:
        result = to_pairs(np.fft.fftn(to_complex(x), axes=axes))
    target[: 4 * result.size] = np.frombuffer(result.astype(np.float32).tobytes(), np.uint8)


def make_evaluator(shapes, length, signature=None):
    """With a `signature`, it also evaluates the symbols that stand for dynamic extents."""
    extents = {leaf: value.static_value for leaf, value in bind_extents(shapes, length).items()}
    if signature:
        extents |= {symbol: extents[leaf] for leaf, symbol in signature.extents.items()}
    return lambda value: evaluate_integer(value, extents | {PROCESSOR_COUNT: 132})


def run_schedule(schedule, op, inputs, length=None, limits=HOPPER):
    """Returns the outputs, which must not depend on the order of the threads."""
    shapes = [array.shape for array in inputs]
    output_shapes = op.validate_shapes(shapes, length)
    dtypes = [
        np.dtype(getattr(ml_dtypes, name, name))
        for name in op.infer_output_types(inputs[0].dtype.name)
    ]
    evaluate_value = make_evaluator(shapes, length)
    results = []
    for reverse_threads in (False, True):
        sources = [GuardedBuffer(array.nbytes, array.tobytes()) for array in inputs]
        targets = [
            GuardedBuffer(int(np.prod(s)) * t.itemsize)
            for s, t in zip(output_shapes, dtypes, strict=True)
        ]
        buffers = [*sources, *targets, GuardedBuffer(evaluate_value(schedule.workspace))]
        for step in schedule.steps:
            if not isinstance(step, KernelCall):
                emulate_cufft(step, buffers, evaluate_value)
            elif evaluate_value(step.blocks):
                assert step.kernel.shared_bytes <= limits.shared_per_block
                launch_kernel(step, buffers, reverse_threads, evaluate_value)
        for buffer, array in zip(sources, inputs, strict=True):
            assert buffer.data.tobytes() == array.tobytes(), "an input was overwritten"
        for buffer in buffers:
            buffer.assert_guards_intact()
        results.append([buffer.data.tobytes() for buffer in targets])
    assert results[0] == results[1], "the threads have a data race"
    return [
        b.data.view(t).reshape(s) for b, t, s in zip(targets, dtypes, output_shapes, strict=True)
    ]


def run_on_cpu(
    op, inputs, length=None, limits=HOPPER, fixed=False, lengths_vary=False, margin=None, **options
):
    """Unless the shapes are `fixed`, each extent is dynamic: unbounded, or within `margin`."""
    shapes = [array.shape for array in inputs]

    def make_dimension(extent):
        if margin:
            return ExtentRange(extent - margin, None, extent + margin)
        return extent if fixed else ExtentRange(opt=None if lengths_vary else extent)

    ranges = tuple(tuple(map(make_dimension, shape)) for shape in shapes)
    signature = Signature(
        op, DType.from_name(inputs[0].dtype.name), ranges, length and make_dimension(length)
    )
    evaluate_value = make_evaluator(shapes, length)
    scheduler = next(s for guard, s in iterate_schedulers(signature) if evaluate_value(guard))
    return run_schedule(scheduler(CodegenOptions(limits, **options)), op, inputs, length, limits)


def run_in_profile(signature, inputs, length=None, limits=HOPPER):
    """Runs the variant that a program for `signature` selects. Returns it and the outputs."""
    evaluate_value = make_evaluator([array.shape for array in inputs], length, signature)
    variants = list_variants(signature, CodegenOptions(limits))
    schedule = next(variant for variant in variants if evaluate_value(variant.guard))
    return schedule, run_schedule(schedule, signature.op, inputs, length, limits)


def measure_error(case, **options):
    """Returns the largest relative L2 error among the outputs of `case`."""
    pairs = zip(
        run_on_cpu(case.op, case.inputs, case.length, **options),
        case.compute_expected(),
        strict=True,
    )
    return np.max([np.linalg.norm(a.astype(np.float64) - b) / np.linalg.norm(b) for a, b in pairs])
