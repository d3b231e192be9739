"""Transposes, slices, pads and scales tensors by axis label, with as few nodes as possible."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from ...graph.dims import Dim, Shape, get_dim_lower_bound, make_max_dim, to_static_shape
from ...graph.ir import Array, Scope, Value, get_dtype, get_known_shape
from ...graph.labeled_value import PART, LabeledValue
from ...graph.scale import ONE, Scale
from .node_emitter import NodeEmitter

CONJUGATE_SIGNS = np.array([1.0, -1.0])
_INT64_MAX = 2**63 - 1


def get_batch_labels(tensor: LabeledValue, *labels: int) -> list[int]:
    """Return the labels of `tensor` in storage order, without `labels` and PART."""
    return [label for label in tensor.order if label not in (*labels, PART)]


def _find_unit_axes(longer: Shape, shorter: Shape) -> list[Dim] | None:
    """Return the axes of extent 1 whose removal turns `longer` into `shorter`, if there are any."""
    axes: list[Dim] = []
    for axis, dim in enumerate(longer):
        matched_count = axis - len(axes)
        if matched_count >= len(shorter) or shorter[matched_count] != dim:
            if dim != 1:
                return None
            axes.append(axis)
    return axes if len(longer) - len(axes) == len(shorter) else None


def _replace_extent(tensor: LabeledValue, label: int, extent: Dim) -> Shape:
    axes = zip(tensor.labels, tensor.shape, strict=True)
    return tuple(extent if axis_label == label else dim for axis_label, dim in axes)


def _get_trailing_ones(tensor: LabeledValue, label: int) -> list[int]:
    """Return the unit extents to append to a vector, so that it broadcasts along `label`."""
    return [1] * tensor.labels[::-1].index(label)


class Emitter(NodeEmitter):
    """A NodeEmitter that also operates on tensors with labeled axes."""

    def __init__(self, scope: Scope, name_prefixes: Iterator[str]) -> None:
        super().__init__(scope, name_prefixes)
        self._replaced_results: dict[Value, tuple[LabeledValue, LabeledValue]] = {}
        """By replaced value: its labels, and the same data before its layout was restored."""

    def reshape_value(self, value: Value, shape: Shape) -> Value:
        """Emit `value` with `shape`. Reshapes that were emitted earlier are bypassed."""
        while get_known_shape(value) != shape and (node := self.get_new_producer(value)):
            if node.op not in ("Reshape", "Squeeze", "Unsqueeze"):
                break
            value = node.inputs[0]
        if (old_shape := get_known_shape(value)) == shape:
            return value
        if axes := _find_unit_axes(old_shape, shape):
            return self.emit_op("Squeeze", value, axes, shape=shape)
        if axes := _find_unit_axes(shape, old_shape):
            return self.emit_op("Unsqueeze", value, axes, shape=shape)
        # Reshape's 0 and -1 need no Shape node, but neither can be combined with an empty axis.
        dynamic_axes = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
        target = [
            0 if axis in dynamic_axes and old_shape[axis : axis + 1] == (dim,) else dim
            for axis, dim in enumerate(shape)
        ]
        if 0 not in shape and to_static_shape(target) is not None:
            return self.emit_op("Reshape", value, target, shape=shape)
        if 0 not in shape and len(dynamic_axes) == 1:
            target[dynamic_axes[0]] = -1
            return self.emit_op("Reshape", value, target, shape=shape)
        return self.emit_op("Reshape", value, list(shape), allowzero=1, shape=shape)

    def _bypass_restored_layout(self, tensor: LabeledValue) -> LabeledValue:
        """Return an earlier result as it was before `replace_result`, so that transposes cancel."""
        restored, computed = self._replaced_results.get(tensor.value, (None, tensor))
        if restored is None or restored.shape != tensor.shape:
            return tensor
        new_labels = restored.map_labels_to(tensor)
        return computed.relabel_axes({label: new_labels.get(label) for label in computed.order})

    def arrange_value(
        self, tensor: LabeledValue, order: Sequence[int], shape: Shape | None = None
    ) -> Value:
        """Emit `tensor` with its axes in the label order `order`, and then reshaped to `shape`."""
        tensor = self._bypass_restored_layout(tensor)
        value = tensor.value
        non_unit_labels = [label for label in order if tensor.get_extent(label) != 1]
        if non_unit_labels != [label for label in tensor.order if label in non_unit_labels]:
            axes = [tensor.labels.index(label) for label in order if label in tensor.labels]
            perm = [axis for axis in range(len(tensor.labels)) if axis not in axes] + axes
            value = self.reshape_value(value, tensor.shape)
            transposed_shape = tuple(tensor.shape[axis] for axis in perm)
            value = self.emit_op("Transpose", value, perm=perm, shape=transposed_shape)
        shape = tuple(map(tensor.get_extent, order)) if shape is None else shape
        return self.reshape_value(value, shape)

    def arrange_axes(self, tensor: LabeledValue, order: Sequence[int]) -> LabeledValue:
        return LabeledValue.from_labels(self.arrange_value(tensor, order), order)

    def _materialize_axis(self, tensor: LabeledValue, label: int) -> LabeledValue:
        """Return `tensor` with a value that has one axis per label, including `label`."""
        if label not in tensor.labels:
            return self.arrange_axes(tensor, [*tensor.order, label])
        return tensor if tensor.has_value_shape else self.arrange_axes(tensor, tensor.order)

    def slice_axis(
        self, tensor: LabeledValue, label: int, start: Dim, stop: Dim, step: int = 1
    ) -> LabeledValue:
        """`start` and `stop` must lie within the axis, and `step` must be 1 or -1."""
        extent = tensor.get_extent(label)
        if (start, stop, step) == (0, extent, 1):
            return tensor
        tensor = self._materialize_axis(tensor, label)
        end = stop
        if isinstance(relative_stop := stop - extent, int) and not isinstance(stop, int):
            end = relative_stop or _INT64_MAX  # An index from the end needs no Shape node.
        bounds = [[start], [end], [tensor.labels.index(label)], *([[step]] if step != 1 else [])]
        shape = _replace_extent(tensor, label, (stop - start) * step)
        return tensor.replace_value(self.emit_op("Slice", tensor.value, *bounds, shape=shape))

    def pad_axis(
        self, tensor: LabeledValue, label: int, begin: Dim, end: Dim, mode: str = "constant"
    ) -> LabeledValue:
        if (begin, end) == (0, 0):
            return tensor
        tensor = self._materialize_axis(tensor, label)
        pads = [size if axis == label else 0 for size in (begin, end) for axis in tensor.labels]
        shape = _replace_extent(tensor, label, tensor.get_extent(label) + begin + end)
        return tensor.replace_value(self.emit_op("Pad", tensor.value, pads, mode=mode, shape=shape))

    def resize_axis(self, tensor: LabeledValue, label: int, extent: Dim) -> LabeledValue:
        """Truncate or zero-pad the end of the axis `label` to `extent`."""
        missing = extent - tensor.get_extent(label)
        if get_dim_lower_bound(missing) >= 0:
            return self.pad_axis(tensor, label, 0, missing)
        padded = self.pad_axis(tensor, label, 0, make_max_dim(missing, 0))
        return self.slice_axis(padded, label, 0, extent)

    def concat_tensors(self, tensors: Sequence[LabeledValue], label: int) -> LabeledValue:
        tensors = [tensor for tensor in tensors if tensor.get_extent(label) != 0]
        if len(tensors) == 1:
            return tensors[0]
        if any(
            not tensor.has_value_shape or tensor.labels != tensors[0].labels for tensor in tensors
        ):
            tensors = [self.arrange_axes(tensor, tensors[0].order) for tensor in tensors]
        axis = tensors[0].labels.index(label)
        shape = _replace_extent(
            tensors[0], label, sum(tensor.get_extent(label) for tensor in tensors)
        )
        values = (tensor.value for tensor in tensors)
        return tensors[0].replace_value(self.emit_op("Concat", *values, axis=axis, shape=shape))

    def join_parts(self, parts: Sequence[LabeledValue]) -> LabeledValue:
        """Emit a complex tensor from one real or complex tensor, or from its two parts."""
        if len(parts) == 1:
            return self.resize_axis(parts[0], PART, 2)
        order = [*get_batch_labels(parts[0]), PART]
        return self.concat_tensors([self.arrange_axes(part, order) for part in parts], PART)

    def cast_tensor(self, tensor: LabeledValue, elem_type: int = TensorProto.FLOAT) -> LabeledValue:
        return replace(tensor, value=self.cast_value(tensor.value, elem_type))

    def emit_scale(self, scale: Scale, elem_type: int, weights: Array | float = 1.0) -> Value:
        """Emit `weights` times `scale`. A scale that depends on extents is computed in fp32."""
        if not scale.powers:
            return self.emit_constant(weights * scale.factor, elem_type)
        value = self.emit_constant(weights * scale.factor, TensorProto.FLOAT)
        for extent, power in scale.powers:
            term = self.cast_value(self.emit_scalar(extent), TensorProto.FLOAT)
            if abs(power) == 0.5:
                term = self.emit_op("Sqrt", term)
            elif abs(power) != 1:
                term = self.emit_op("Pow", term, abs(power))
            value = self.emit_op("Mul" if power > 0 else "Div", value, term)
        return self.cast_value(value, elem_type)

    def scale_tensor(
        self, tensor: LabeledValue, scale: Scale = ONE, *, conjugate: bool = False
    ) -> LabeledValue:
        if scale == ONE and not conjugate:
            return tensor
        signs: Array | float = 1.0
        if conjugate:
            tensor = self._materialize_axis(tensor, PART)
            signs = CONJUGATE_SIGNS.reshape(-1, *_get_trailing_ones(tensor, PART))
        factor = self.emit_scale(scale, get_dtype(tensor.value), signs)
        product = self.emit_op("Mul", tensor.value, factor, shape=get_known_shape(tensor.value))
        return replace(tensor, value=product)

    def multiply_axis(
        self, tensor: LabeledValue, label: int, weights: Value | Array
    ) -> LabeledValue:
        """Multiply `tensor` by the vector `weights` along the axis `label`."""
        tensor = self._materialize_axis(tensor, label)
        ones = _get_trailing_ones(tensor, label)
        if isinstance(weights, np.ndarray):
            weights = weights.reshape(-1, *ones)
        else:
            weights = self.reshape_value(weights, (tensor.get_extent(label), *ones))
        return tensor.replace_value(self.emit_op("Mul", tensor.value, weights, shape=tensor.shape))

    def multiply_complex(
        self, tensor: LabeledValue, factor: Value | Array, rotated: Value | Array
    ) -> LabeledValue:
        """Multiply `tensor` by `factor`, (re, im) along PART. `rotated` is i times `factor`."""
        terms = [
            self.emit_op("Mul", self.slice_axis(tensor, PART, part, part + 1).value, operand)
            for part, operand in enumerate((factor, rotated))
        ]
        return tensor.replace_value(self.emit_op("Add", *terms))

    def replace_result(self, original: LabeledValue, result: LabeledValue) -> None:
        """Replace the value of `original` by `result`, cropped and transposed to its layout."""
        for label, (start, stop) in original.crop.items():
            result = self.slice_axis(result, label, start, stop)
        shape = tuple(1 if label is None else result.get_extent(label) for label in original.labels)
        if any(new == 1 != old for new, old in zip(shape, original.shape, strict=True)):
            value = self.arrange_value(result, original.order, shape)
            value = self.emit_op("Expand", value, list(original.shape))
        else:
            if shape == original.shape or not original.has_value_shape:
                shape = get_known_shape(original.value)
            value = self.arrange_value(result, original.order, shape)
            if get_dtype(value) == get_dtype(original.value):
                self._replaced_results[original.value] = original, result
        self.replace_value(original.value, self.cast_value(value, get_dtype(original.value)))
