"""Linear systems of small static size, unrolled into element-wise operators.

A matrix here is a real Tensor, or a ComplexTensor stored as parts, so negative axes suit both.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from ..complex_tensor import ComplexTensor, is_same_shape, map_components
from .elementwise import compute_magnitude
from .linear import take_range
from .nodes import annotate_shape
from .table import Call, UnsupportedCallError, register_rule

MAX_MATRIX_SIZE = 16
"""The node count grows with the size, by about 50 for each row of a complex matrix."""

type Matrix = Any


def _to_parts(x: Matrix) -> Matrix:
    return x if isinstance(x, Tensor) else ComplexTensor(x.real, x.imag)


def _read_square_matrix(x: Matrix) -> Matrix:
    size = x.shape[-1]
    if not (statically_known_true(size <= MAX_MATRIX_SIZE) and size > 0):
        description = size if isinstance(size, int) else "dynamic"
        raise UnsupportedCallError(
            f"the matrix size is {description}, and must be static and 1 to {MAX_MATRIX_SIZE}"
        )
    # A slice of a dynamic axis has a size such as min(n, 4), which a guard makes static.
    shape = [*x.shape[:-2], int(size), int(size)]
    return map_components(_to_parts(x), lambda part: annotate_shape(part, shape))


def _get_components(x: Matrix) -> Sequence[Tensor]:
    return [x] if isinstance(x, Tensor) else x.components


def _combine(function: Any, *matrices: Matrix) -> Matrix:
    """Apply `function` to the real parts of `matrices`, and to their imaginary parts."""
    parts = [function(*group) for group in zip(*map(_get_components, matrices), strict=True)]
    return parts[0] if len(parts) == 1 else ComplexTensor(*parts)


def _concatenate(matrices: Sequence[Matrix], axis: int) -> Matrix:
    return _combine(lambda *parts: torch.cat(parts, axis), *matrices)


def _split(x: Matrix, index: int, axis: int) -> tuple[Matrix, Matrix]:
    """Return the elements of `axis` before `index`, and the rest."""
    return (
        map_components(x, lambda part: take_range(part, axis, 0, index)),
        map_components(x, lambda part: take_range(part, axis, index, part.shape[axis])),
    )


def _transpose(x: Matrix) -> Matrix:
    return map_components(x, lambda part: part.transpose(-1, -2))


def _conjugate_transpose(x: Matrix) -> Matrix:
    return _transpose(x if isinstance(x, Tensor) else x.conj())


def _make_identity(like: Matrix) -> Matrix:
    identity = torch.eye(like.shape[-1], dtype=like.dtype)
    return identity if isinstance(like, Tensor) else ComplexTensor.from_parts(identity, 0)


def _take_triangle(x: Matrix, *, is_upper: bool, offset: int = 0) -> Matrix:
    """Zero the other triangle. `offset` 1 zeroes the diagonal too."""
    indices = torch.arange(x.shape[-1])
    distances = indices - indices[:, None]
    mask = (distances if is_upper else -distances) >= offset
    return map_components(x, lambda part: torch.where(mask, part, part.new_zeros(())))


def _select_pivot(rows: Matrix) -> tuple[Matrix, Matrix, Tensor]:
    """Swap the row whose first element is largest with row 0.

    Returns that row, the other rows, and its index before the swap.
    """
    sizes = functools.reduce(operator.add, map(torch.abs, _get_components(_split(rows, 1, -1)[0])))
    index = sizes.argmax(-2, keepdim=True)
    is_pivot = index == torch.arange(1, rows.shape[-2])[:, None]
    indices = index.expand(*rows.shape[:-2], 1, rows.shape[-1])
    pivot_row = map_components(rows, lambda x: x.gather(-2, indices))
    others = map_components(rows, lambda x: torch.where(is_pivot, x[..., :1, :], x[..., 1:, :]))
    return pivot_row, others, index


def _subtract_row(rows: Matrix, row: Matrix) -> Matrix:
    """Eliminate and drop the first column of `rows`, given `row` without its leading 1."""
    factors, remainder = _split(rows, 1, -1)
    return remainder - factors * row


def _solve(a: Matrix, b: Matrix, *, use_pivoting: bool = True) -> Matrix:
    """Solve `a @ x = b` by Gauss-Jordan elimination. A triangular `a` needs no pivoting."""
    if not is_same_shape(a.shape[:-2], b.shape[:-2]):
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (map_components(x, lambda part: part.expand(*batch, -1, -1)) for x in (a, b))
    size = a.shape[-1]
    rows = _concatenate([a, b], -1)
    solved = None
    for row_count in range(size, 0, -1):
        row, rows = (
            _select_pivot(rows)[:2] if use_pivoting and row_count > 1 else _split(rows, 1, -2)
        )
        pivot, row = _split(row, 1, -1)
        row = row / pivot
        rows = _subtract_row(rows, row) if row_count > 1 else None
        solved = row if solved is None else _concatenate([_subtract_row(solved, row), row], -2)
    return solved


def _solve_either_side(call: Call, a: Matrix, b: Matrix, *, use_pivoting: bool = True) -> Matrix:
    if call.arguments.get("left", True):
        return _solve(a, b, use_pivoting=use_pivoting)
    return _transpose(_solve(_transpose(a), _transpose(b), use_pivoting=use_pivoting))


def _append_status(call: Call, result: Matrix, is_failed: Tensor) -> Any:
    """Add the `info` of an `_ex` operator, which is 0 on success."""
    if isinstance(call.result, Tensor):
        return result
    return result, is_failed.to(torch.int32)


def _has_nonfinite(x: Matrix, axes: Sequence[int]) -> Tensor:
    return (_get_components(x)[0] * 0).sum(axes) != 0


@register_rule("linalg_solve linalg_solve_ex", applies_to_real=True)
def _lower_solve(call: Call) -> Any:
    a, b = _read_square_matrix(call["A"]), _to_parts(call["B"])
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    if is_vector:
        b = map_components(b, lambda part: part.unsqueeze(-1))
    x = _solve_either_side(call, a, b)
    result = map_components(x, lambda part: part.squeeze(-1)) if is_vector else x
    return _append_status(call, result, _has_nonfinite(x, (-2, -1)))


@register_rule("inverse linalg_inv linalg_inv_ex", applies_to_real=True)
def _lower_inverse(call: Call) -> Any:
    a = _read_square_matrix(call.first)
    x = _solve(a, _make_identity(a))
    return _append_status(call, x, _has_nonfinite(x, (-2, -1)))


@register_rule("linalg_solve_triangular", applies_to_real=True)
def _lower_solve_triangular(call: Call) -> Matrix:
    is_unit = call["unitriangular"]
    a = _take_triangle(_read_square_matrix(call.first), is_upper=call["upper"], offset=is_unit)
    a = a + _make_identity(a) if is_unit else a
    return _solve_either_side(call, a, _to_parts(call["B"]), use_pivoting=False)


@register_rule("cholesky_inverse cholesky_solve", applies_to_real=True)
def _lower_cholesky_solve(call: Call) -> Matrix:
    factor = _read_square_matrix(call.arguments.get("input2", call.first))
    factor = _take_triangle(factor, is_upper=call["upper"])
    lower = _conjugate_transpose(factor) if call["upper"] else factor
    b = _to_parts(call.first) if call.name == "cholesky_solve" else _make_identity(lower)
    y = _solve(lower, b, use_pivoting=False)
    return _solve(_conjugate_transpose(lower), y, use_pivoting=False)


@register_rule("cholesky linalg_cholesky linalg_cholesky_ex", applies_to_real=True)
def _lower_cholesky(call: Call) -> Any:
    """Reads one triangle, as LAPACK does. `info` is the order of the first indefinite minor."""
    rest = _read_square_matrix(call.first)
    rest = _conjugate_transpose(rest) if call["upper"] else rest
    size = rest.shape[-1]
    columns = []
    for index in range(size):
        column, rest = _split(rest, 1, -1)
        column = column / _get_components(column)[0][..., :1, :].sqrt()
        pad_column = functools.partial(functional.pad, pad=[0, 0, index, 0])
        columns.append(map_components(column, pad_column))
        if index < size - 1:
            below = _split(column, 1, -2)[1]
            rest = _split(rest, 1, -2)[1] - below * _conjugate_transpose(below)
    lower = _concatenate(columns, -1)
    if isinstance(lower, ComplexTensor):  # LAPACK ignores the imaginary part of the diagonal.
        lower = ComplexTensor(lower.real, _take_triangle(lower.imag, is_upper=False, offset=1))
    failure_count = _has_nonfinite(lower, [-2]).sum(-1)
    status = (size + 1 - failure_count) % (size + 1)
    return _append_status(call, _conjugate_transpose(lower) if call["upper"] else lower, status)


def _list_signed_pivots(rows: Matrix) -> list[Matrix]:
    """Return factors whose product is the determinant of `rows`."""
    pivots = []
    while rows.shape[-1] > 1:
        row, rows, index = _select_pivot(rows)
        pivot, row = _split(row, 1, -1)
        pivots.append(pivot * (2 * (index == 0).to(pivot.dtype) - 1))
        # Below a pivot of 0 the column is 0, and stays so with a divisor of 1.
        is_zero = functools.reduce(operator.and_, (x == 0 for x in _get_components(pivot)))
        rows = _subtract_row(rows, row / (pivot + is_zero.to(pivot.dtype)))
    return [map_components(x, lambda part: part[..., 0, 0]) for x in (*pivots, rows)]


@register_rule("det linalg_det linalg_slogdet slogdet", applies_to_real=True)
def _lower_determinant(call: Call) -> Any:
    matrix = call.first
    is_supported = statically_known_true(matrix.shape[-1] <= MAX_MATRIX_SIZE)
    if isinstance(matrix, Tensor) and not is_supported:
        return call.invoke()  # ONNX has a real Det, though TensorRT does not.
    pivots = _list_signed_pivots(_read_square_matrix(matrix))
    if "slogdet" not in call.name:
        return functools.reduce(operator.mul, pivots)
    moduli = [x.abs() if isinstance(x, Tensor) else compute_magnitude(x) for x in pivots]
    signs = (x / (modulus + (modulus == 0)) for x, modulus in zip(pivots, moduli, strict=True))
    return functools.reduce(operator.mul, signs), sum(modulus.log() for modulus in moduli)
