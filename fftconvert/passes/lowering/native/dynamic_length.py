"""Emits a DFT whose length is known only at run time, on [rows, samples, parts].

The graph computes the DFT matrix. Samples are processed in chunks that share one matrix and differ
by a twiddle factor, which keeps the matrix small and its sums short.
"""

import math

from onnx import TensorProto

from fftconvert_plugins.ir.fft_spec import FftKind

from ....graph.dims import Dim, make_min_dim
from ....graph.ir import Value
from ....graph.labeled_value import BIN, PART, LabeledValue
from ....graph.scale import ONE
from ...heuristics import DYNAMIC_DFT_CHUNK_SIZE as CHUNK_SIZE
from ..emitter import CONJUGATE_SIGNS, Emitter
from ..symmetry import emit_bin_weights
from .matmul import MatmulEmitter


def _emit_roots(
    emitter: Emitter, row_count: Dim, stride: Dim, bin_count: Dim, length: Dim, sign: int
) -> tuple[Value, Value]:
    """Emit w and i w as [rows, bins, 2], with w[j, k] = exp(sign 2 pi i j stride k / length)."""
    emit_op = emitter.emit_op
    rows = emit_op("Mul", emitter.emit_range(row_count), [stride])
    rows = emitter.reshape_value(rows, (row_count, 1, 1))
    bins = emitter.reshape_value(emitter.emit_range(bin_count), (bin_count, 1))
    exponents = emit_op("Mul", rows, bins)
    # Reduce modulo the length in integers: an fp32 angle of thousands of cycles is inaccurate.
    multiples = emit_op("Mul", emit_op("Div", exponents, [length]), [length])
    fraction = emit_op("Sub", exponents, multiples), emitter.emit_vector([length])
    cycles = emit_op("Div", *(emitter.cast_value(value, TensorProto.FLOAT) for value in fraction))
    angles = emit_op("Mul", cycles, sign * 2 * math.pi)
    cosines, sines = (emit_op(op_type, angles) for op_type in ("Cos", "Sin"))
    rotated = emit_op("Mul", emit_op("Concat", sines, cosines, axis=2), -CONJUGATE_SIGNS)
    return emit_op("Concat", cosines, sines, axis=2), rotated


def emit_dynamic_dft(
    matmul: MatmulEmitter, rows: LabeledValue, kind: FftKind, length: Dim, *, inverse: bool
) -> LabeledValue:
    """`rows` has the labels (0, BIN, PART), and exactly the samples that the transform reads."""
    emitter = matmul.emitter
    row_count, input_count, part_count = rows.shape
    output_count = length // 2 + 1 if kind is FftKind.R2C else length
    sign = 1 if inverse else -1
    if kind is FftKind.C2R:
        weights = emit_bin_weights(emitter, length, ONE, TensorProto.FLOAT, inner_weight=2)
        rows = rows.replace_value(emitter.emit_op("Mul", rows.value, weights, shape=rows.shape))
    width = make_min_dim(input_count, CHUNK_SIZE)
    chunk_count = (input_count + CHUNK_SIZE - 1) // CHUNK_SIZE
    padded = emitter.resize_axis(rows, BIN, chunk_count * width)
    chunks = emitter.reshape_value(padded.value, (row_count * chunk_count, width * part_count))
    basis = _emit_roots(emitter, width, 1, output_count, length, sign)
    matrix = basis[0] if part_count == 1 else emitter.emit_op("Concat", *basis, axis=1)
    matrix = emitter.reshape_value(matrix, (width * part_count, output_count * 2))
    sums = matmul.multiply_right(chunks, matrix)
    sums = emitter.reshape_value(sums, (row_count, chunk_count, output_count, 2))
    twiddles = _emit_roots(emitter, chunk_count, width, output_count, length, sign)
    terms = emitter.multiply_complex(
        LabeledValue.from_labels(sums, (0, 1, BIN, PART)), *twiddles
    ).value
    total = emitter.emit_op("ReduceSum", terms, [1], keepdims=0, shape=(row_count, output_count, 2))
    return emitter.slice_axis(rows.replace_value(total), PART, 0, 1 if kind is FftKind.C2R else 2)
