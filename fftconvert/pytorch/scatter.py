"""Lowers a scatter-add at constant indices, which TensorRT lacks, to a Gather and a sum."""

import graphlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from .complex_tensor import ComplexTensor, is_same_shape

_aten = torch.ops.aten
_REPEATING_OPERATORS = (
    _aten.expand.default,
    _aten.repeat.default,
    _aten.view.default,
    _aten._unsafe_view.default,
)
"""These take a dynamic size as an argument, on which their element values do not depend."""
_MAX_TABLE_GROWTH = 16
"""The maximum ratio of the table size to the index count."""


def _list_constant_operands(node: fx.Node) -> list[fx.Node]:
    """Return the inputs of `node` on which its elements depend."""
    return [
        operand
        for operand in node.all_input_nodes
        if not (
            isinstance(operand.meta.get("val"), torch.SymInt)
            and node.target in _REPEATING_OPERATORS
        )
    ]


def _fold_constant(root: fx.Node, weights: Mapping[fx.Node, Tensor]) -> Tensor | None:
    """Return the value of `root` at the example's shape, if it depends on no input."""
    dependencies: dict[fx.Node, list[fx.Node]] = {}
    pending = [root]
    while pending:
        if (node := pending.pop()) in dependencies:
            continue
        is_computed = node.op == "call_function" and isinstance(node.meta.get("val"), Tensor)
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random or not (is_computed or node in weights):
            return None
        dependencies[node] = _list_constant_operands(node)
        pending += dependencies[node]
    values: dict[fx.Node, Tensor] = {}
    for node in graphlib.TopologicalSorter(dependencies).static_order():
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs),
            lambda operand: values[operand] if operand in values else operand.meta["val"].node.hint,
        )
        values[node] = weights[node] if node in weights else node.target(*args, **kwargs)
    return values[root]


def make_gather_table(node: fx.Node, weights: Mapping[fx.Node, Tensor]) -> Tensor | None:
    """Return the source rows that are added to each result row, or None if `node` is unsuitable.

    Shorter lists are padded with the index after the last source row, which selects zeros.
    """
    if node.target not in (_aten.scatter_add.default, _aten.index_add.default) or node.kwargs:
        return None
    base, index, source = (node.args[i].meta["val"] for i in (0, 2, 3))
    axis = node.args[1] % max(base.ndim, 1)
    other_dims = [(*x.shape[:axis], *x.shape[axis + 1 :]) for x in (base, source)]
    covers_source = node.target is _aten.index_add.default or is_same_shape(
        index.shape, source.shape
    )
    if not (base.ndim and covers_source and is_same_shape(*other_dims)):
        return None
    row_count = base.shape[axis]
    source_count = source.shape[axis]
    indices = _fold_constant(node.args[2], weights)
    if indices is None or not (
        isinstance(row_count, int) and isinstance(source_count, int) and indices.numel()
    ):
        return None
    indices = (
        indices.cpu().long().movedim(axis if indices.ndim > 1 else 0, 0).reshape(source_count, -1)
    )
    if (indices != indices[:, :1]).any():
        return None
    targets, order = indices[:, 0].sort(stable=True)
    # The k-th source of a row goes in column k.
    columns = torch.arange(source_count) - torch.searchsorted(targets, targets)
    column_count = int(columns.max()) + 1
    if row_count * column_count > _MAX_TABLE_GROWTH * max(source_count, row_count):
        return None
    return torch.full((row_count, column_count), source_count).index_put((targets, columns), order)


def emit_gathered_sum(base: Any, axis: int, table: Tensor, source: Any) -> Any:
    axis %= base.ndim

    def sum_rows(x: Tensor) -> Tensor:
        padded = functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [0, 1])
        return padded.index_select(axis, table.flatten()).unflatten(axis, table.shape).sum(axis + 1)

    return base + (
        source.map(sum_rows)
        if isinstance(source, ComplexTensor)
        else sum_rows(source).to(base.dtype)
    )
