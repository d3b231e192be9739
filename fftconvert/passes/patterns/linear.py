"""Interprets a node with constant weights as a matrix between samples and channels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ...graph.dims import Dim, to_static_shape
from ...graph.dtypes import FLOAT_DTYPES
from ...graph.einsum import Subscripts, get_product_subscripts
from ...graph.ir import (
    Array,
    Node,
    Value,
    get_constant,
    get_dtype,
    get_known_shape,
    get_op_type,
    get_optional_input,
    get_shape,
    peek_constant,
)
from ...graph.labeled_value import FRAME, SAMPLE, Label, LabeledValue
from ...graph.op_traits import Trait, has_trait

_CHANNEL = 1000
"""The subscript of a convolution's channel axis."""
_UNIT = 1001
"""The subscript of the single channel on the signal side of a convolution."""

type AxisSplits = Mapping[int, Mapping[int, int]]
"""By subscript, the labels and extents into which that axis is split, outermost first."""


@dataclass(frozen=True)
class LinearForm:
    """A node as a matrix between `tap_count` samples and its channels, in Einsum subscripts.

    Two forms are equal if they differ only in their operands.
    """

    node: Node = field(compare=False)
    weights: Value = field(compare=False)
    data: Value = field(compare=False)
    is_synthesis: bool
    """Whether the node maps channels to samples."""
    weight_axes: Subscripts
    data_axes: Subscripts
    result_axes: Subscripts
    channels: dict[int, int]
    """The extent of each channel axis, by subscript."""
    sample_axis: int
    tap_count: int
    hop: int | None = None
    """The stride of a convolution along a signal; None for a dense product."""
    pads: tuple[int, int] = (0, 0)

    @property
    def factor(self) -> float:
        return float(self.node.attrs.get("alpha", 1))

    def arrange_weights(self, weights: Array) -> Array:
        """Return a view of `weights` as [*channels, taps]."""
        axes = [self.weight_axes.index(axis) for axis in (*self.channels, self.sample_axis)]
        return np.moveaxis(weights, axes, range(len(axes))).squeeze(
            tuple(range(len(axes), weights.ndim))
        )

    def _label_axes(self, splits: AxisSplits, *, is_result: bool) -> LabeledValue:
        value = self.node.outputs[0] if is_result else self.data
        batch_axes = {*self.data_axes} & {*self.result_axes} - {*self.channels, self.sample_axis}
        axes: list[tuple[Label, Dim]] = []
        subscripts = self.result_axes if is_result else self.data_axes
        for axis, extent in zip(subscripts, get_known_shape(value), strict=True):
            label = axis if axis in (FRAME, SAMPLE, *batch_axes) else None
            axes += splits[axis].items() if axis in splits else [(label, extent)]
        return LabeledValue(
            value, tuple(label for label, _ in axes), tuple(extent for _, extent in axes)
        )

    def label_spectrum(self, splits: AxisSplits) -> LabeledValue:
        return self._label_axes(splits, is_result=not self.is_synthesis)

    def label_signal(self) -> LabeledValue:
        splits = {} if self.hop else {self.sample_axis: {SAMPLE: self.tap_count}}
        return self._label_axes(splits, is_result=self.is_synthesis)

    def get_diagonal(self) -> Array | None:
        """Return the weight of each tap, if this is a convolution that maps tap i to channel i."""
        if not self.hop or list(self.channels.values()) != [self.tap_count]:
            return None
        weights = peek_constant(self.weights)
        if weights is None or self.arrange_weights(weights)[0, 1:].any():
            return None
        if (weights := get_constant(self.weights)) is None:
            return None
        diagonal = np.diagonal(matrix := self.arrange_weights(weights)).astype(np.float64)
        return diagonal if 0 < np.count_nonzero(diagonal) == np.count_nonzero(matrix) else None


def _iterate_dense_forms(node: Node, weights_index: int, *axes: Subscripts) -> Iterator[LinearForm]:
    """Yield the forms of a product. `axes` holds the subscripts of weights, data and result."""
    weight_axes, data_axes, result_axes = axes
    weights = node.inputs[weights_index]
    data = node.inputs[1 - weights_index]
    weight_extents = dict(
        zip(weight_axes, to_static_shape(get_known_shape(weights)) or (), strict=True)
    )
    extents = dict(zip(data_axes, get_known_shape(data), strict=True))
    summed = {a: n for a, n in weight_extents.items() if n != 1 and a not in result_axes}
    added = {a: n for a, n in weight_extents.items() if n != 1 and a in result_axes}
    adds_new_axes = all(extents.get(axis, 1) == 1 for axis in added)
    pairs = [(extents.get(axis, 1), extent) for axis, extent in summed.items()]
    sums_equal_extents = all(dim == extent or not isinstance(dim, int) for dim, extent in pairs)
    sums_no_other_axis = all(n == 1 or a in (*result_axes, *summed) for a, n in extents.items())
    if not (adds_new_axes and sums_equal_extents and sums_no_other_axis):
        return
    for is_synthesis, samples, channels in ((False, summed, added), (True, added, summed)):
        if len(samples) == 1 and channels:
            subscripts = weight_axes, data_axes, result_axes
            (sample_axis,) = samples.items()
            yield LinearForm(node, weights, data, is_synthesis, *subscripts, channels, *sample_axis)


def _iterate_conv_forms(node: Node) -> Iterator[LinearForm]:
    data, weights = node.inputs[:2]
    channel_count, signal_channel_count, *kernel = to_static_shape(get_known_shape(weights)) or ()
    rank = len(kernel)
    is_conv = node.op == "Conv"
    if (
        node.attrs.get("group", 1) != 1
        or "output_shape" in node.attrs
        or "SAME" in node.attrs.get("auto_pad", "")
        or max(node.attrs.get("dilations", [1])) > 1
        or len(get_known_shape(data)) != rank + 2
    ):
        return
    pads = node.attrs.get("pads", [0] * 2 * rank)
    strides = node.attrs.get("strides", [1] * rank)
    output_padding = node.attrs.get("output_padding", [0] * rank)
    # The other spatial axes pass through unchanged, like the batch axis.
    active_axes = [
        axis
        for axis in range(rank)
        if (kernel[axis], pads[axis], pads[axis + rank], output_padding[axis]) != (1, 0, 0, 0)
        or (strides[axis] != 1 and get_known_shape(data)[2 + axis] != 1)
    ]

    def make_spatial_subscripts(label: int) -> Subscripts:
        return [label if axis in active_axes else 1 + axis for axis in range(rank)]

    is_regular = min(pads) >= 0 and min(strides) > 0 and not any(output_padding)
    if len(active_axes) == 1 and signal_channel_count == 1 and is_regular:
        (axis,) = active_axes
        signal = [0, _UNIT, *make_spatial_subscripts(SAMPLE)]
        spectrum = [0, _CHANNEL, *make_spatial_subscripts(FRAME)]
        yield LinearForm(
            node,
            weights,
            data,
            is_synthesis=not is_conv,
            weight_axes=[_CHANNEL, *signal[1:]],
            data_axes=signal if is_conv else spectrum,
            result_axes=spectrum if is_conv else signal,
            channels={_CHANNEL: channel_count},
            sample_axis=SAMPLE,
            tap_count=kernel[axis],
            hop=strides[axis],
            pads=(pads[axis], pads[axis + rank]),
        )
    if (
        is_conv
        and not any(pads)
        and all(get_known_shape(data)[2 + i] == kernel[i] for i in active_axes)
    ):
        # The kernel covers the whole input, so the Conv is a dense product.
        inner = [_UNIT, *range(1, rank + 1)]
        spatial = (_UNIT + 1 + i if i in active_axes else 1 + i for i in range(rank))
        result_axes = [0, _CHANNEL, *spatial]
        yield from _iterate_dense_forms(node, 1, [_CHANNEL, *inner], [0, *inner], result_axes)


def _has_bias(node: Node) -> bool:
    values = get_constant(bias := get_optional_input(node, 2))
    return bias is not None and (values is None or bool(values.any()))


def _is_weight_tensor(value: Value) -> bool:
    extents = to_static_shape(get_known_shape(value))
    return (
        value.info.is_constant
        and get_dtype(value) in FLOAT_DTYPES
        and extents is not None
        and 0 not in extents
    )


def iterate_linear_forms(node: Node) -> Iterator[LinearForm]:
    """Yield each interpretation of `node` as a constant matrix without a bias."""
    if not has_trait(get_op_type(node), Trait.MATRIX_PRODUCT | Trait.CONVOLUTION):
        return
    values = *node.inputs[:2], node.outputs[0]
    if len(values) < 3 or not all(map(get_shape, values)) or _has_bias(node):
        return
    if has_trait(node.op, Trait.CONVOLUTION):
        if _is_weight_tensor(node.inputs[1]) and len(get_known_shape(node.inputs[1])) > 2:
            yield from _iterate_conv_forms(node)
        return
    for index in (0, 1):
        if _is_weight_tensor(node.inputs[index]) and (axes := get_product_subscripts(node)):
            yield from _iterate_dense_forms(node, index, axes[index], axes[1 - index], axes[2])
