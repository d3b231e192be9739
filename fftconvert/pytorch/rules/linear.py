"""Operators that treat both parts alike: creation, layout, indexing, assignment and sums."""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from ..complex_tensor import (
    ComplexTensor,
    cast_operand,
    get_parts,
    is_same_shape,
    map_components,
    to_complex,
)
from .nodes import annotate_shape
from .table import Call, UnsupportedCallError, register_rule

_DATA_ARGUMENTS = {
    "self",
    "input",
    "tensors",
    "src",
    "source",
    "values",
    "other",
    "value",
    "fill_value",
    "s",
}
"""The names of arguments that hold elements, as opposed to indices or masks."""
_OPEN_END = 2**62
_AXIS_ARGUMENTS = "dim", "dims", "dim0", "dim1"


def _get_data_arguments(call: Call) -> dict[str, Any]:
    """Return the arguments that hold elements, promoted to the result's dtype."""

    def promote_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [promote_value(item) for item in value]
        return (
            to_complex(cast_operand(value, call.dtype))
            if isinstance(value, ComplexTensor | Tensor)
            else value
        )

    return {
        name: promote_value(value)
        for name, value in call.arguments.items()
        if name in _DATA_ARGUMENTS
    }


def _wrap_results(*results: Any) -> Any:
    if isinstance(results[0], Tensor):
        return ComplexTensor(*results)
    return [ComplexTensor(*item) for item in zip(*results, strict=True)]


@register_rule(
    """diag_embed diagonal diagonal_scatter gather index_add index_copy
    index_fill _unsafe_index_put masked_fill masked_scatter masked_select scatter.src
    scatter.value scatter_add t take tril triu unfold where.self
    full nan_to_num scalar_tensor
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d col2im im2col pixel_shuffle pixel_unshuffle"""
)
def _apply_to_parts(call: Call) -> Any:
    """Call the operator twice: on the real parts, and on the imaginary parts."""

    def get_part(value: Any, index: int) -> Any:
        if isinstance(value, list):
            return [get_part(item, index) for item in value]
        return None if value is None else get_parts(value)[index]

    if isinstance(call.arguments.get("alpha"), complex):
        raise UnsupportedCallError("its alpha is complex")
    data = _get_data_arguments(call)
    return _wrap_results(
        *(call.invoke(**{k: get_part(v, i) for k, v in data.items()}) for i in (0, 1))
    )


@register_rule(
    """cat cumsum expand flip index.Tensor _unsafe_index index_select mean permute repeat select
    slice sum transpose unbind unsqueeze"""
)
def _apply_to_pairs(call: Call) -> Any:
    """Call the operator once, on the pairs, so that it can fuse with an adjacent transform."""
    ((name, data),) = _get_data_arguments(call).items()
    operands = data if isinstance(data, list) else [data]
    rank = max(z.ndim for z in operands) + (1 if call.name == "unsqueeze" else 0)
    axes = {key: call[key] for key in _AXIS_ARGUMENTS if key in call.arguments}
    takes_all_axes = call.name in ("sum", "mean") and not axes.get("dim")
    if takes_all_axes or not rank or not any(z.is_paired for z in operands):
        result = _apply_to_parts(call)
    else:
        changes: dict[str, Any] = {
            key: axis % rank if isinstance(axis, int) else [item % rank for item in axis]
            for key, axis in axes.items()
        }
        if call.name == "cat":
            # PyTorch concatenates an empty vector with tensors of any rank.
            changes[name] = [z.pairs for z in operands if z.ndim == rank]
        else:
            changes[name] = data.pairs
        # An argument with an entry for each axis needs one more, for the axis of the parts.
        if call.name == "permute":
            changes["dims"] = [*changes["dims"], rank]
        elif call.name == "expand":
            changes["size"] = [*call["size"], 2]
        elif call.name == "repeat":
            changes["repeats"] = [*call["repeats"], 1]
        result = _wrap_results(call.invoke(**changes))
    if isinstance(result, ComplexTensor):
        result.is_zero = call.name != "mean" and all(z.is_zero for z in operands)
    return result


@register_rule("view.default _unsafe_view", applies_to_real=True)
def _lower_view(call: Call) -> Any:
    """Use `reshape`, since `view` depends on strides and the rules do not preserve them."""
    x, size = call.positional
    if isinstance(x, Tensor):
        return x.reshape(size)
    return x.map(lambda tensor: tensor.reshape([*size, 2] if x.is_paired else size))


@register_rule("squeeze", applies_to_real=True)
def _lower_squeeze(call: Call) -> Any:
    """Name the axes explicitly, so that the result's rank is static."""
    x = call.first
    requested = call.arguments.get("dim", range(x.ndim))
    axes = [
        axis % x.ndim
        for axis in ([requested] if isinstance(requested, int) else requested)
        if x.ndim
    ]
    for axis in sorted(axes, reverse=True):
        if is_same_shape([x.shape[axis]], [1]):
            x = map_components(x, partial(torch.squeeze, dim=axis))
    return x


@register_rule("chunk split split_with_sizes unsafe_chunk unsafe_split", applies_to_real=True)
def _lower_split(call: Call) -> Any:
    """Use slices on a dynamic axis, where PyTorch's exporter emits sequence operators."""
    x, sizes, axis = call.positional
    axis %= x.ndim
    extent = x.shape[axis]
    if all(isinstance(n, int) for n in pytree.tree_leaves([extent, sizes])):
        return call.invoke() if isinstance(x, Tensor) else _apply_to_pairs(call)
    count = len(call.result)
    if isinstance(sizes, list):
        starts = [0, *itertools.accumulate(sizes[:-1])]
    else:
        step = (extent + sizes - 1) // sizes if "chunk" in call.name else sizes
        starts = [k * step for k in range(count)]
    return [
        map_components(x, partial(take_range, axis=axis, start=start, end=end))
        for start, end in itertools.pairwise([*starts, extent])
    ]


def take_range(x: Tensor, axis: int, start: Any, end: Any) -> Tensor:
    """Slice `x` at bounds that lie within `axis`, so that the result's extent is simple."""
    axis %= x.ndim
    shape = [*x.shape[:axis], end - start, *x.shape[axis + 1 :]]
    return annotate_shape(torch.ops.aten.slice(x, axis, start, end), shape)


@register_rule("constant_pad_nd")
def _lower_pad(call: Call) -> Any:
    z, amounts, value = call.positional
    if value != 0 or not z.is_paired:
        return _apply_to_parts(call)
    return ComplexTensor(functional.pad(z.pairs, [0, 0, *amounts]))


def _splice_slice(
    base: Tensor, source: Tensor, axis: int, start: Any, end: Any, *, is_zero: bool
) -> Tensor:
    """Lower `base[start:end] = source` to a Pad or a Concat, which fuse and need no indices."""
    end = None if isinstance(end, int) and end >= _OPEN_END else end
    if is_same_shape(source.shape, base.shape) or (is_same_shape([start], [0]) and end is None):
        return source
    if is_same_shape([source.shape[axis]], [0]):
        return base
    take_slice = torch.ops.aten.slice
    before = take_slice(base, axis, 0, start)
    if isinstance(start, int) and isinstance(end, int) and (start < 0) != (end < 0) and start:
        end = before.shape[axis] + source.shape[axis]  # `start > end` at some lengths.
    after = take_slice(base, axis, *((0, 0) if end is None else (end, None)))
    if is_zero:
        amounts = [0, 0] * (base.ndim - 1 - axis) + [before.shape[axis], after.shape[axis]]
        result = functional.pad(source, amounts)
    else:
        segments = before, source, after
        result = torch.cat([x for x in segments if not is_same_shape([x.shape[axis]], [0])], axis)
    return annotate_shape(result, base.shape)


@register_rule("slice_scatter", applies_to_real=True)
def _lower_slice_scatter(call: Call) -> Any:
    axis = call["dim"] % call.first.ndim
    bounds = call["start"] or 0, call["end"]
    if isinstance(base := call.first, Tensor):
        if call["step"] != 1 or any(isinstance(item, torch.SymInt) for item in bounds):
            return call.invoke()
        return _splice_slice(base, call["src"].to(base.dtype), axis, *bounds, is_zero=False)
    if call["step"] != 1:
        return _apply_to_parts(call)
    base, source = _get_data_arguments(call).values()
    return ComplexTensor(
        _splice_slice(base.pairs, source.pairs, axis, *bounds, is_zero=base.is_zero)
    )


@register_rule("select_scatter", applies_to_real=True)
def _lower_select_scatter(call: Call) -> Any:
    base, source, axis, index = call.positional
    if not isinstance(index, int):
        return call.invoke() if isinstance(base, Tensor) else _apply_to_parts(call)
    axis %= base.ndim
    bounds = index, index + 1 or None
    if isinstance(base, Tensor):
        return _splice_slice(
            base, source.to(base.dtype).unsqueeze(axis), axis, *bounds, is_zero=False
        )
    base, source = _get_data_arguments(call).values()
    rows = source.pairs.unsqueeze(axis)
    return ComplexTensor(_splice_slice(base.pairs, rows, axis, *bounds, is_zero=base.is_zero))


@register_rule("index_put", applies_to_real=True)
def _lower_index_put(call: Call) -> Any:
    """Convert masks to indices, since PyTorch's exporter supports masks only on leading axes."""
    indices = list(call["indices"])
    if any(item is None for item in indices):
        groups = (
            item.nonzero().unbind(1) if getattr(item, "dtype", None) == torch.bool else [item]
            for item in indices
        )
        call = replace(
            call, arguments=call.arguments | {"indices": [x for group in groups for x in group]}
        )
    return call.invoke() if isinstance(call.first, Tensor) else _apply_to_parts(call)


def roll_tensor(x: Tensor, shifts: list[Any], axes: list[int]) -> Tensor:
    for shift, axis in zip(shifts, axes, strict=True):
        split = (-shift) % x.shape[axis]
        if not is_same_shape([split], [0]):
            take_slice = torch.ops.aten.slice
            x = annotate_shape(
                torch.cat([take_slice(x, axis, split), take_slice(x, axis, 0, split)], axis),
                x.shape,
            )
    return x


@register_rule("roll")
def _lower_roll(call: Call) -> Any:
    z, shifts, axes = call.positional
    if not axes:
        return _apply_to_parts(call)
    return z.map(lambda x: roll_tensor(x, shifts, [axis % z.ndim for axis in axes]))


@register_rule("alias clone detach lift_fresh_copy resolve_conj resolve_neg positive")
def _lower_identity(call: Call) -> Any:
    return call.first


def _convert_dtype(value: Any, result: Tensor) -> Any:
    if result.is_complex():
        return to_complex(cast_operand(value, result.dtype.to_real()))
    if result.dtype == torch.bool:
        return (value.real != 0) | (value.imag != 0)
    return cast_operand(value.real, result.dtype)


@register_rule("_to_copy")
def _lower_to_copy(call: Call) -> Any:
    return _convert_dtype(call.first, call.result)


@register_rule("copy")
def _lower_copy(call: Call) -> Any:
    target = call["self"]
    source = _convert_dtype(call["src"], call.result)
    if is_same_shape(source.shape, target.shape):
        return source
    if isinstance(source, Tensor):
        return source.expand(target.shape)
    return source.map(lambda x: x.expand([*target.shape, 2] if source.is_paired else target.shape))


@register_rule(
    """empty empty_like empty_permuted empty_strided fill full_like new_empty new_empty_strided
    new_full new_ones new_zeros ones ones_like zero zeros zeros_like"""
)
def _lower_fill(call: Call) -> Any:
    arguments = call.arguments
    shape: Any = arguments.get("size", getattr(call.first, "shape", None))
    value = arguments.get("fill_value", arguments.get("value", int("ones" in call.name)))
    if isinstance(value, ComplexTensor | Tensor):
        return _lower_copy(Call(call.operator, {"self": call.first, "src": value}, call.result))
    if not call.result.is_complex():
        return torch.full(shape, value, dtype=call.dtype)
    if isinstance(value, int | float | complex) and value == 0:
        return ComplexTensor(torch.zeros([*shape, 2], dtype=call.dtype), is_zero=True)
    return ComplexTensor(*(torch.full(shape, part, dtype=call.dtype) for part in get_parts(value)))


@register_rule("embedding")
def _lower_embedding(call: Call) -> Any:
    return call["weight"].map(lambda x: x[call["indices"]])


@register_rule("eye")
def _lower_eye(call: Call) -> Any:
    return to_complex(call.invoke())


@register_rule("view_as_real")
def _lower_view_as_real(call: Call) -> Any:
    return call.first.pairs


@register_rule("view_as_complex")
def _lower_view_as_complex(call: Call) -> Any:
    return ComplexTensor(call.first)


@register_rule("view.dtype")
def _lower_view_dtype(call: Call) -> Any:
    x = call.first
    if x.dtype != call.dtype:
        raise UnsupportedCallError("it reads the bits of one floating-point type as another")
    if isinstance(x, Tensor):
        return ComplexTensor(x.unflatten(-1, (-1, 2)))
    return x if call.result.is_complex() else x.pairs.flatten(-2)


@register_rule("sym_size.int")
def _lower_size(call: Call) -> Any:
    return call.first.shape[call["dim"]]


@register_rule("sym_numel")
def _lower_numel(call: Call) -> Any:
    return math.prod(call.first.shape)


@register_rule("_assert_tensor_metadata", applies_to_real=True)
def _drop_assertion(call: Call) -> None:
    """The assertion may check strides, which the rules do not preserve."""
