"""Tensors as functions of a stage's iteration domain, and layout operations on them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fftconvert_plugins.ir.stages import Domain, Stage
from fftconvert_plugins.symbolic.integers import (
    Int,
    make_and,
    make_equal,
    make_in_range,
    make_or,
    make_select,
    to_int,
)
from fftconvert_plugins.symbolic.node import FALSE, Expr

from ...graph.ir import Node, Value
from .operators import get_reduced_axes
from .shape_map import SymbolicShapeMap, reshape_index


@dataclass(frozen=True)
class PredicatedElement:
    """At each point of a stage's domain where `condition` holds, `index` has this `value`."""

    condition: Expr
    index: tuple[Int, ...]
    value: Expr

    def replace_position(self, axis: int, position: Int) -> PredicatedElement:
        return replace(self, index=(*self.index[:axis], position, *self.index[axis + 1 :]))


type Elements = list[PredicatedElement]
"""Together they define each element of one tensor exactly once."""


@dataclass(frozen=True)
class StageInput:
    """A value that is computed from the result of the last of `stages`, which has this `domain`."""

    shapes: SymbolicShapeMap
    stages: list[Stage]
    domain: Domain
    elements: Elements


@dataclass(frozen=True)
class StageGroup:
    """Stages to append, and the elements of the values that the last of them produces."""

    stages: list[Stage]
    results: dict[Value, Elements]


def reshape_elements(elements: Elements, source_shape: Domain, target_shape: Domain) -> Elements:
    return [
        replace(element, index=tuple(reshape_index(element.index, source_shape, target_shape)))
        for element in elements
    ]


def reshape_reduced_elements(shapes: SymbolicShapeMap, node: Node, elements: Elements) -> Elements:
    """Return the output of the reduction `node`, from `elements` that keep its reduced axes."""
    axes = get_reduced_axes(node)
    sizes = enumerate(shapes.get_shape(node.inputs[0]))
    keepdims_shape = tuple(to_int(1) if axis in axes else size for axis, size in sizes)
    return reshape_elements(elements, keepdims_shape, shapes.get_shape(node.outputs[0]))


def slice_elements(elements: Elements, axis: int, start: Int, step: int, count: Int) -> Elements:
    """Return the `count` positions of `axis` from `start` on, which are `step` apart."""
    sliced = []
    stride = abs(step)
    for element in elements:
        distance = (element.index[axis] - start) * (step // stride)
        # The remainder is defined wherever `distance` is in range, and so not negative.
        is_selected = make_and(
            make_in_range(distance, 0, count * stride), make_equal(distance % stride, 0)
        )
        if (condition := make_and(element.condition, is_selected)) != FALSE:
            position = to_int(0) if count.static_value == 1 else distance // stride
            sliced.append(replace(element, condition=condition).replace_position(axis, position))
    return sliced


def merge_disjoint_elements(elements: Elements) -> Elements:
    """Merge disjoint elements of equal value, so that a roll and its inverse can cancel."""
    merged: Elements = []
    for element in elements:
        for other in merged:
            if (
                other.value == element.value
                and make_and(other.condition, element.condition) == FALSE
            ):
                merged.remove(other)
                pairs = zip(other.index, element.index, strict=True)
                index = tuple(make_select(other.condition, *pair) for pair in pairs)
                condition = make_or(other.condition, element.condition)
                element = PredicatedElement(condition, index, element.value)
                break
        merged.append(element)
    return merged
