"""Values with labeled axes, whose labels follow them through Transpose, Squeeze and Reshape."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .dims import Dim, Shape
from .index_map import ReshapeMap, TransposeMap, get_index_map, is_view
from .ir import Node, Value, get_known_shape

PART = -1
"""The label of the axis of real and imaginary parts. Axes without a role are labeled from 0 up."""
FRAME = -2
BIN = -3
"""The label of the axis within a frame, which holds either samples or frequencies."""
SAMPLE = -4

type Label = int | None
"""None marks an axis of extent 1 that has no meaning."""


@dataclass(frozen=True, eq=False)
class LabeledValue:
    """A value with a label for each axis. A label that is absent has extent 1."""

    value: Value
    labels: tuple[Label, ...]
    shape: Shape
    """The shape of `value`, or a reshape of it that splits an axis."""
    crop: Mapping[int, tuple[Dim, Dim]] = field(default_factory=dict)
    """For the result of a match, the index range of each label that `value` holds only in part."""

    @staticmethod
    def from_labels(value: Value, labels: Iterable[Label]) -> LabeledValue:
        return LabeledValue(value, tuple(labels), get_known_shape(value))

    @staticmethod
    def from_axis_indices(value: Value) -> LabeledValue:
        """Label each axis of `value` with its own index."""
        return LabeledValue.from_labels(value, range(len(get_known_shape(value))))

    @property
    def order(self) -> list[int]:
        """The labels in storage order, without the unlabeled axes."""
        return [label for label in self.labels if label is not None]

    @property
    def has_value_shape(self) -> bool:
        """Whether `shape` is the value's own."""
        return self.shape == self.value.info.shape

    def get_extent(self, label: int) -> Dim:
        return self.shape[self.labels.index(label)] if label in self.labels else 1

    def replace_value(self, value: Value) -> LabeledValue:
        """Return `value` with the same labels."""
        return replace(self, value=value, shape=get_known_shape(value))

    def relabel_axes(self, mapping: Mapping[int, Label]) -> LabeledValue:
        labels = (label if label is None else mapping.get(label, label) for label in self.labels)
        return replace(self, labels=tuple(labels))

    def split_axis(self, label: int, extents: Mapping[int, Dim]) -> LabeledValue:
        """Split the axis `label` into `extents`, which are keyed by label from the outermost."""
        axis = self.labels.index(label)
        labels = (*self.labels[:axis], *extents, *self.labels[axis + 1 :])
        shape = (*self.shape[:axis], *extents.values(), *self.shape[axis + 1 :])
        return LabeledValue(self.value, labels, shape)

    def map_labels_to(self, other: LabeledValue) -> dict[int, Label]:
        """Map each label to the label that `other` has on the same axis."""
        pairs = zip(self.labels, other.labels, strict=True)
        return {label: other_label for label, other_label in pairs if label is not None}

    def follow_view(self, node: Node, *, forward: bool) -> LabeledValue | None:
        """Return the output (if `forward`) or the input of the view `node`, with labels."""
        other = node.outputs[0] if forward else node.inputs[0]
        shape = other.info.shape
        if shape is None or (forward and node.inputs[0] is not self.value) or not is_view(node):
            return None
        labels: Sequence[Label] | None
        match get_index_map(node):
            case TransposeMap() as transpose:
                reorder = transpose.permute if forward else transpose.unpermute
                labels = reorder(self.labels) if self.has_value_shape else None
            case ReshapeMap(unit_axes=axes) if axes and self.has_value_shape:
                labels = self._change_unit_axes(set(axes), len(shape))
            case _:
                labels = self._align_labels(shape)
        return None if labels is None else LabeledValue(other, tuple(labels), shape, self.crop)

    def _change_unit_axes(self, axes: set[int], new_rank: int) -> list[Label] | None:
        """Return the labels after inserting or removing `axes`, whichever `new_rank` implies."""
        if new_rank >= len(self.shape):
            labels = iter(self.labels)
            return [None if axis in axes else next(labels) for axis in range(new_rank)]
        if any(self.shape[axis] != 1 for axis in axes):
            return None
        return [label for axis, label in enumerate(self.labels) if axis not in axes]

    def _align_labels(self, shape: Shape) -> list[Label] | None:
        """Return the labels for a `shape` that differs only by axes of extent 1."""
        if [dim for dim in self.shape if dim != 1] != [dim for dim in shape if dim != 1]:
            return None
        stack = list(zip(self.shape, self.labels, strict=True))[::-1]
        labels: list[Label] = []
        for dim in shape:
            # Unit axes are dropped, except for a labeled one where `shape` has a unit axis too.
            while stack and stack[-1][0] == 1 and (dim != 1 or stack[-1][1] is None):
                stack.pop()
            labels.append(stack.pop()[1] if stack and stack[-1][0] == dim else None)
        return labels
