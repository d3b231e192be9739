"""Maps a graph's dims to index expressions, and then to the extents of a fused node's inputs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from fftconvert_plugins.ir.stages import Domain
from fftconvert_plugins.symbolic.evaluation import evaluate
from fftconvert_plugins.symbolic.indexing import flatten_index, unflatten_offset
from fftconvert_plugins.symbolic.integers import (
    Int,
    Symbol,
    make_equal,
    make_extent,
    make_max,
    make_min,
    make_or,
    multiply_all,
    to_int,
)
from fftconvert_plugins.symbolic.node import CONSTRUCTORS, FALSE, TRUE, Expr, Op, find_nodes
from fftconvert_plugins.symbolic.substitution import Substitution

from ...graph.dims import Dim, Shape, to_expression
from ...graph.index_map import SliceMap
from ...graph.ir import Scope, Value, get_producer, get_shape
from ..heuristics import MAX_EXPRESSION_DEPTH, MAX_TABULATED_EXTENT
from .budget import BudgetExceededError, ExpressionMeter, UnfusableError, require_within_budget


def _divide_toward_zero(dividend: Int, divisor: Int) -> Int:
    """Return ONNX's integer Div, which truncates. The dividend of a frame count may be negative."""
    if divisor.bounds[0] < 1:
        raise UnfusableError("a size is divided by one that may not be positive")
    positive_part, negative_part = (
        make_max(value, to_int(0)) for value in (dividend, 0 - dividend)
    )
    return positive_part // divisor - negative_part // divisor


def _is_never_one(size: Int, min_extents: Mapping[Int, Dim]) -> bool:
    """Whether `size` differs from 1 wherever each leaf is at least its entry in `min_extents`."""
    shifts = {leaf: leaf + (n - 1) for leaf, n in min_extents.items() if isinstance(n, int) and n}
    step = math.gcd(*(coefficient for atoms, coefficient in size.terms.items() if atoms))
    skips_one = step > 1 and (size.constant_term - 1) % step != 0
    return skips_one or (Substitution(shifts)(size) >= 2) == TRUE


class SymbolicShapeMap:
    def __init__(self, scope: Scope, min_shapes: Mapping[str, Shape]) -> None:
        while scope.parent:
            scope = scope.parent
        self._main = scope
        self._min_shapes = min_shapes
        self._atoms: dict[Expr, Any] = {}
        self.origins: dict[Expr, tuple[Value, int]] = {}
        """For each leaf, the value and the axis whose extent it is."""
        self.requirements: dict[Expr, str] = {}
        self.broadcast_sources: dict[Int, set[Int]] = defaultdict(set)
        """For an extent, the operand extents that are broadcast to it."""
        self.meter = ExpressionMeter()

    def convert_dim(self, dim: Dim) -> Int:
        """Return the expression of `dim`, with extent leaves in place of the graph's symbols."""
        return cast(Int, self._convert_node(to_expression(dim), 0))

    def convert_shape(self, dims: Iterable[Dim]) -> Domain:
        return tuple(map(self.convert_dim, dims))

    def convert_slice(self, slice_map: SliceMap) -> list[tuple[int, Int, int]]:
        """Return the axis, the start and the step of each range of `slice_map`."""
        if None in slice_map.ranges.values():
            raise UnfusableError("its bounds are unknown")
        ranges = slice_map.ranges.items()
        return [(axis, self.convert_dim(span.start), span.step) for axis, span in ranges if span]

    def get_shape(self, value: Value) -> Domain:
        if (value_shape := get_shape(value)) is None:
            raise UnfusableError(f"the rank of '{value.name}' is unknown")
        if 0 in value_shape:
            raise UnfusableError(f"'{value.name}' is empty")
        return self.convert_shape(value_shape)

    def detach_deep_sizes(self, value: Value) -> None:
        """Make each extent of `value` whose formula exceeds the budget a leaf of its own."""
        for axis, dim in enumerate(get_shape(value) or ()):
            try:
                self.convert_dim(dim)
            except BudgetExceededError:
                offset = to_expression(dim).constant_term
                if (atom := to_expression(dim - offset)).op == Op.POLYNOMIAL:
                    raise
                leaf = make_extent(atom.key.hex(), 0)
                self.origins[leaf] = value, axis
                self._atoms[atom] = leaf - offset

    def _convert_node(self, node: Expr, depth: int) -> Any:
        if node in self._atoms or not node.leaves:
            return self._atoms.get(node, node)
        require_within_budget(depth, MAX_EXPRESSION_DEPTH // 2, "nested operations in a size")
        if isinstance(node, Symbol):
            if node.name.is_element:
                raise UnfusableError("a size depends on the data")
            result: Expr = make_extent(node.name.name, 0)
            self.origins[result] = node.name.value, node.name.index
        else:
            depth += node.op != Op.POLYNOMIAL
            operands = [self._convert_node(operand, depth) for operand in node.args]
            if node.op == Op.TRUNCATED_QUOTIENT:
                result = _divide_toward_zero(*operands)
            else:
                result = CONSTRUCTORS[node.op](node.attribute, operands)
        self.meter.measure([result])
        if node.op != Op.POLYNOMIAL:  # The conversion of one of its atoms may yet be replaced.
            self._atoms[node] = result
        return result

    @contextmanager
    def undo_on_failure(self) -> Iterator[None]:
        """Forget the requirements and equalities of the block, if it raises UnfusableError."""
        sources = defaultdict(set, {size: {*x} for size, x in self.broadcast_sources.items()})
        state = dict(self._atoms), dict(self.requirements), sources
        try:
            yield
        except UnfusableError:
            self._atoms, self.requirements, self.broadcast_sources = state
            raise

    def require(self, condition: Expr, message: str) -> None:
        if condition == FALSE:
            raise UnfusableError(message)
        if condition != TRUE:
            self.requirements[condition] = message

    def require_broadcastable(self, size: Int, target_size: Int, message: str) -> None:
        self.require(make_or(make_equal(size, 1), make_equal(size, target_size)), message)

    def _unify_named_extents(self, size: Int) -> Int:
        """Return `size` with one leaf for all input axes that are declared with the same name."""
        named_leaves: dict[Expr, Int] = {}
        for leaf in size.leaves:
            value, axis = self.origins[leaf]
            declared = None if get_producer(value) else self._main.declarations.get(value.name)
            dims = declared.type.tensor_type.shape.dim if declared else ()
            if axis < len(dims) and dims[axis].dim_param:
                named_leaves[leaf] = make_extent(dims[axis].dim_param, -1)
        return cast(Int, Substitution(named_leaves)(size))

    def has_equal_names(self, size: Int, other: Int) -> bool:
        """Whether two extents are equal if input axes that have the same name are."""
        return self._unify_named_extents(size) == self._unify_named_extents(other)

    def may_broadcast(self, size: Int, target_size: Int) -> bool:
        """Whether `size` may be 1 while `target_size` is larger, for any input shapes."""
        size, target_size = map(self._unify_named_extents, (size, target_size))
        if size == target_size or _is_never_one(size, {}):
            return False
        leaf, *other_leaves = size.leaves | target_size.leaves
        if other_leaves or not _is_never_one(size, {leaf: MAX_TABULATED_EXTENT}):
            return True
        sizes, targets = evaluate([size, target_size], {leaf: np.arange(1, MAX_TABULATED_EXTENT)})
        return bool(np.any((sizes == 1) & (targets > 1)))

    def is_never_one_in_profile(self, size: Int) -> bool:
        min_extents = {}
        for leaf in size.leaves:
            value, axis = self.origins[leaf]
            if value.name in self._min_shapes and not get_producer(value):
                min_extents[leaf] = self._min_shapes[value.name][axis]
        return _is_never_one(size, min_extents)

    def require_no_broadcast(self, size: Int, target: Dim) -> None:
        """Require that `size` equals `target`, the extent that it is broadcast to."""
        target_size = self.convert_dim(target)
        self.require(
            make_equal(size, target_size), "an operand does not have the transform's shape"
        )
        if target_size.op == Op.INT_MAX:
            self._atoms[to_expression(target)] = size

    def get_output_shape(self, value: Value) -> Domain:
        """Return the shape of `value`, in which a broadcast of the extents 0 and 1 is 0."""
        exact_sizes: dict[Expr, Int] = {}
        for size in find_nodes(Op.INT_MAX, self.get_shape(value)):
            is_broadcast = self.broadcast_sources[size].issuperset(size.args)
            if is_broadcast and self._unify_named_extents(size).op == Op.INT_MAX:
                first, second = map(Substitution(exact_sizes), size.args)
                exact_sizes[size] = make_min(make_max(first, second), first * second)
        return tuple(map(Substitution(exact_sizes), self.get_shape(value)))

    def make_input_substitution(self, inputs: Sequence[Value]) -> Callable[[Expr], Any]:
        """Return a substitution that expresses extents in terms of the shapes of `inputs`."""
        solutions: dict[Expr, Expr] = {}
        solvable = [
            (variable_part, make_extent(input_index, axis) - size.constant_term)
            for input_index, value in enumerate(inputs)
            for axis, size in enumerate(self.get_shape(value))
            if (variable_part := size - size.constant_term).op != Op.POLYNOMIAL
        ]
        for atom, solution in sorted(solvable, key=lambda pair: pair[0].op != Op.EXTENT):
            if not atom.leaves <= solutions.keys():
                solutions.setdefault(atom, solution)
        return Substitution(solutions)


def reshape_index(index: Sequence[Int], source_shape: Domain, target_shape: Domain) -> list[Int]:
    """Return `index` after a reshape. An axis that keeps its extent keeps its index."""
    positions = [i for i, size in zip(index, source_shape, strict=True) if size.static_value != 1]
    source = [size for size in source_shape if size.static_value != 1]
    target = [size for size in target_shape if size.static_value != 1]
    results: list[Int] = []
    while source or target:
        # Take the fewest leading axes on each side that have equal element counts.
        counts = itertools.product(range(1, len(source) + 1), range(1, len(target) + 1))
        equal_counts = (
            (i, j) for i, j in counts if multiply_all(source[:i]) == multiply_all(target[:j])
        )
        i, j = next(equal_counts, (len(source), len(target)))
        results += unflatten_offset(flatten_index(positions[:i], source[:i]), target[:j])
        del positions[:i], source[:i], target[:j]
    return [to_int(0) if size.static_value == 1 else results.pop(0) for size in target_shape]
