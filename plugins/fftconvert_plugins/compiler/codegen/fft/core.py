"""Emits a transform of any kind and length between a loader and a storer."""

from __future__ import annotations

from dataclasses import replace

from ....ir.fft_spec import Fft1dSpec, FftKind
from ...factor import make_bluestein_tables
from ...planning.layout import count_io_threads
from ...planning.plan import Plan
from ..index import Index
from ..values import Complex, select_complex
from ..writer import KernelWriter
from .accessors import Filter, Loader, Read, Storer, Write, allocate_shared_rows
from .radix_passes import RadixPasses
from .spectrum import mix_bins_on_load
from .sweep import copy_rows


def emit_fft(
    code: KernelWriter,
    spec: Fft1dSpec,
    plan: Plan,
    loader: Loader,
    storer: Storer,
    bin_filter: Filter | None = None,
) -> None:
    """Transforms a block's rows, unscaled. If `storer` is shared, a barrier follows its writes."""
    load_threads, store_threads = count_io_threads(spec, plan.radices)
    if plan.copies_output:
        results = allocate_shared_rows(code, plan, spec.output_count, threads_per_row=store_threads)
        emit_fft(
            code,
            spec,
            replace(plan, copies_output=False),
            loader,
            results.make_storer(),
            bin_filter,
        )
        return copy_rows(code, plan.rows, spec.output_count, results.make_loader(), storer)
    if plan.stages_input:
        staged = allocate_shared_rows(code, plan, spec.input_count, threads_per_row=load_threads)
        copy_rows(code, plan.rows, spec.input_count, loader, staged.make_storer())
        loader = staged.make_loader()
    if spec.kind is FftKind.R2C and spec.inverse:
        storer = storer.map_values(lambda index, value: value.conjugate())
    if spec.kind is FftKind.C2R and not spec.is_packed:
        # The signal is the real part of the transform of DC and twice the other one-sided bins.
        loader = loader.map_values(
            lambda i, v: select_complex(i.is_equal_to(0), Complex.from_real(v.re), v * 2)
        )
    passes = RadixPasses(code, plan, loader, storer, is_packed=spec.is_packed)
    if bin_filter:
        passes.emit_convolution(bin_filter)
    elif plan.point_count == spec.point_count:
        (passes.emit_synthesis if spec.kind is FftKind.C2R else passes.emit_analysis)(spec.sign)
    elif not spec.is_packed:
        _emit_bluestein(code, spec, plan, loader, storer)
    elif spec.kind is FftKind.C2R:
        _emit_bluestein(
            code, spec, plan, mix_bins_on_load(code, loader, spec.point_count, 1), storer
        )
    else:
        packed = allocate_shared_rows(code, plan, spec.point_count)
        _emit_bluestein(code, spec, plan, loader, packed.make_storer())
        bins = mix_bins_on_load(code, packed.make_loader(), spec.point_count, -1)
        copy_rows(code, plan.rows, spec.output_count, bins, storer)


def _emit_bluestein(
    code: KernelWriter, spec: Fft1dSpec, plan: Plan, loader: Loader, storer: Storer
) -> None:
    """Computes a length that has a large prime factor as a convolution of a smooth length."""
    input_count, output_count = spec.chirp_extents
    tables = make_bluestein_tables(
        spec.point_count, input_count, output_count, plan.point_count, spec.sign
    )
    chirp, spectrum = map(code.add_table, tables)

    def open_input(row: Index) -> Read:
        read = loader.open_row(row)

        def read_element(index: Index) -> Complex:
            if (index >= input_count) is True:
                return code.zero
            clamped = code.define_index(index.clamp_to(input_count - 1))
            value = read([clamped])[0] * code.load_complex(chirp, clamped)
            return select_complex(index >= input_count, code.zero, value)

        return lambda indices: list(map(read_element, indices))

    def open_output(row: Index) -> Write:
        write = storer.open_row(row)

        def write_element(index: Index, value: Complex) -> None:
            with code.open_if(index < output_count):
                index = index.narrow_bounds(0, output_count - 1)
                write(index, value * code.load_complex(chirp, index))

        return write_element

    passes = RadixPasses(
        code,
        plan,
        replace(loader, open_row=open_input),
        replace(storer, open_row=open_output),
        is_packed=False,
    )
    passes.emit_convolution(
        Filter(
            lambda row: lambda i, value: value * code.load_complex(spectrum, i), loader.interleaved
        )
    )
