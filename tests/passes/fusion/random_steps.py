"""Random element-wise steps, layouts and reductions, for fixed and dynamic shapes."""

import random
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from benchmarks.graphs import Graph

SLICE_END = 2**62
TOTAL_FUNCTIONS = """Neg Abs Sin Cos Tanh Atan Erf Sigmoid Softplus Softsign Relu LeakyRelu Elu
Selu Gelu HardSigmoid HardSwish Mish Floor Ceil Round Sign Identity""".split()
"""Operators whose result is finite for every finite argument."""


def make_extent(n):
    return np.array([n, n])


def is_static(n):
    return n[0] == n[1]


@dataclass
class Value:
    name: str
    shape: list
    """Each extent is a pair, with its value in each of the model's two input shapes."""

    def resize_axis(self, name, axis, n):
        return Value(name, [*self.shape[:axis], n + make_extent(0), *self.shape[axis + 1 :]])

    @property
    def is_complex(self):
        return len(self.shape) > 1 and (self.shape[-1] == 2).all()


class RandomSteps:
    """Each `add_` step takes a Value and returns its result, or None if it does not apply to it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.array_rng = np.random.default_rng(seed)
        self.graph = Graph()
        self.inputs = {}
        self.values = []

    def draw_bool(self, probability):
        return self.random.random() < probability

    def draw_int(self, low, high):
        return self.random.randint(low, high)

    def draw_choice(self, *choices):
        return self.random.choice(choices)

    def draw_axis(self, x, predicate=lambda n: True, rank=None):
        axes = [axis for axis, n in enumerate(x.shape[:rank]) if np.all(predicate(n))]
        return self.random.choice(axes) if axes else None

    def add_steps(self, x, kinds, count):
        while count:
            if (y := getattr(self, f"add_{self.random.choice(kinds.split())}")(x)) is not None:
                self.values.append(x := y)
                count -= 1
        return x

    def add_input(self, shape, dtype=None):
        dtype = dtype or self.draw_choice(*[np.float32] * 6, np.float16)
        self.inputs[name := f"x{len(self.inputs)}"] = shape, dtype
        declared = [int(n[0]) if is_static(n) else f"n{n[0]}_{n[1]}" for n in shape]
        self.graph.input(name, declared, dtype)
        return Value(self.graph.Cast(name, to=1) if dtype is np.float16 else name, shape)

    def add_output(self, name):
        if self.draw_bool(0.1):
            return self.graph.Greater(name, 0.3), bool
        if self.draw_bool(0.1):
            return self.graph.Cast(name, to=TensorProto.FLOAT16), np.float16
        return name

    def make_feeds(self, shape_index, special_values=()):
        """Return noise of the shape `shape_index`, with each of `special_values` in every input."""
        feeds = {}
        for name, (shape, dtype) in self.inputs.items():
            x = self.array_rng.standard_normal([n[shape_index] for n in shape])
            x.flat[self.array_rng.integers(x.size, size=len(special_values))] = special_values
            feeds[name] = np.asarray(x > 0 if dtype is bool else x, dtype)
        return feeds

    def draw_array(self, *shape):
        return self.array_rng.standard_normal(shape)

    def draw_broadcast_shape(self, x):
        shape = [n if self.draw_bool(0.7) else make_extent(1) for n in x.shape]
        return shape[self.draw_int(0, len(shape) - 1) :]

    def draw_same_shape(self, x):
        """Return the name of an earlier value or a new input with the shape of `x`."""
        candidates = [
            candidate for candidate in self.values if np.array_equal(candidate.shape, x.shape)
        ]
        return (
            self.random.choice(candidates)
            if candidates and self.draw_bool(0.7)
            else self.add_input(x.shape)
        ).name

    def draw_operand(self, x):
        match self.draw_int(0, 4):
            case 0:
                return self.draw_choice(0.0, 1.0, -1.0, 0.5, 3.0)
            case 1:
                table = self.draw_array(
                    *(n[0] if is_static(n) else 1 for n in self.draw_broadcast_shape(x))
                )
                return np.where(abs(table) > self.draw_choice(0, 0.5), table, 0.0)
            case 2:
                return self.add_input(self.draw_broadcast_shape(x)).name
        return self.draw_same_shape(x)

    def add_unary(self, x):
        return Value(getattr(self.graph, self.draw_choice(*TOTAL_FUNCTIONS))(x.name), x.shape)

    def add_partial_function(self, x):
        """Add a function that is not finite everywhere, usually with an argument in its domain."""
        graph = self.graph
        y = x.name
        if self.draw_bool(0.8):
            y = graph.Add(graph.Abs(y), self.draw_choice(0.0, 0.1, 0.1, 1.0))
        match self.draw_choice("Log", "Sqrt", "Reciprocal", "Pow", "Pow", "Exp"):
            case "Pow":
                y = graph.Pow(y, self.draw_choice(0.0, 1.0, 2.0, 3.0, 0.5, -0.5, 0.3, -1.0, 1.5))
            case "Exp":
                y = graph.Exp(graph.Clip(x.name, self.draw_choice("", -1.0), 3.0))
            case name:
                y = getattr(graph, name)(y)
        return Value(y, x.shape)

    def add_binary(self, x):
        operands = [x.name, self.draw_operand(x)][:: self.draw_choice(1, -1)]
        name = self.draw_choice(
            "Add", "Sub", "Mul", "Mul", "Mul", "Div", "Max", "Min", "Sum", "Mean"
        )
        return Value(getattr(self.graph, name)(*operands), x.shape)

    def add_condition(self, x):
        graph = self.graph
        match self.draw_int(0, 7):
            case 0:
                return self.add_input(self.draw_broadcast_shape(x), bool).name
            case 1:
                return graph.Not(self.add_condition(x))
            case 2:
                name = self.draw_choice("And", "Or", "Xor")
                return getattr(graph, name)(self.add_condition(x), self.add_condition(x))
            case 3:
                return getattr(graph, self.draw_choice("IsNaN", "IsInf"))(self.draw_same_shape(x))
        name = self.draw_choice("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal")
        return getattr(graph, name)(x.name, self.draw_operand(x))

    def add_select(self, x):
        if self.draw_bool(0.3):
            return Value(
                self.graph.Mul(x.name, self.graph.Cast(self.add_condition(x), to=1)), x.shape
            )
        branches = [x.name, self.draw_operand(x)][:: self.draw_choice(1, -1)]
        return Value(self.graph.Where(self.add_condition(x), *branches), x.shape)

    def add_half_cast(self, x):
        half_type = self.draw_choice(TensorProto.FLOAT16, TensorProto.BFLOAT16)
        y = self.graph.Cast(x.name, to=half_type)
        y = self.graph.Add(y, y) if half_type == TensorProto.FLOAT16 and self.draw_bool(0.5) else y
        return Value(self.graph.Cast(y, to=1), x.shape) if self.draw_bool(0.4) else None

    def add_transpose(self, x):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        return Value(self.graph.Transpose(x.name, perm=order), [x.shape[axis] for axis in order])

    def add_reshape(self, x):
        axis = self.draw_axis(x)
        graph = self.graph
        before = x.shape[:axis]
        (n, *after) = x.shape[axis:]
        if after and len(x.shape) > 2 and self.draw_bool(0.5):
            middle = [n * after[0]]
            after = after[1:]
            target_extents = [-1]
        elif len(x.shape) < 4:
            factor = self.draw_choice(*(k for k in (1, 2, 3, 4, 5) if not (n % k).any()))
            order = self.draw_choice(1, -1)
            middle = [make_extent(factor), n // factor][::order]
            target_extents = [factor, -1][::order]
        else:
            return None
        rest = graph.Shape(x.name, start=len(x.shape) - len(after))
        target = graph.Concat([0] * axis + target_extents, rest, axis=0)
        return Value(graph.Reshape(x.name, target), [*before, *middle, *after])

    def add_slice(self, x):
        axis = self.draw_axis(x)
        step = self.draw_choice(1, 1, 1, 2, 3, -1, -2)
        start = self.draw_choice(0, 0, 1, 2, -3, -1)
        stop = self.draw_choice(SLICE_END, SLICE_END, -1, -2, 2, 5)
        start, stop = (
            (start, stop)
            if step > 0
            else (self.draw_choice(-1, -2, 4), self.draw_choice(-SLICE_END, 0, 1))
        )
        counts = np.array([len(range(n)[start:stop:step]) for n in x.shape[axis]])
        if counts.all() and min(x.shape[axis]) > 1:
            return x.resize_axis(
                self.graph.Slice(x.name, [start], [stop], [axis], [step]), axis, counts
            )

    def add_split(self, x):
        if (axis := self.draw_axis(x, lambda n: n % 2 == 0)) is not None:
            halves = self.graph.Split(x.name, axis=axis, num_outputs=2, outputs=2)
            self.values += (pair := [x.resize_axis(y, axis, x.shape[axis] // 2) for y in halves])
            return self.draw_choice(*pair)

    def add_concat(self, x):
        axis = self.draw_axis(x)
        parts = [x.name, self.draw_same_shape(x)]
        if self.draw_bool(0.3):
            parts[1] = self.graph.Expand(self.draw_choice(0.0, 0.0, 2.0), self.graph.Shape(x.name))
        y = self.graph.Concat(*parts[:: self.draw_choice(1, -1)], axis=axis)
        return x.resize_axis(y, axis, 2 * x.shape[axis])

    def add_pad(self, x):
        axis = self.draw_axis(x)
        mode = self.draw_choice("constant", "constant", "reflect", "edge", "wrap")
        pads = [self.draw_int(0, 4 if mode == "constant" else min(x.shape[axis]) - 1) for _ in "ab"]
        if mode == "constant" and min(x.shape[axis]) > 1 and self.draw_bool(0.2):
            pads[self.draw_int(0, 1)] = -1
        y = self.graph.Pad(x.name, pads, self.draw_choice("", "", 1.5), [axis], mode=mode)
        return x.resize_axis(y, axis, x.shape[axis] + sum(pads))

    def add_roll(self, x):
        if (axis := self.draw_axis(x, lambda n: n > 1)) is not None:
            split_index = [self.draw_int(1, min(x.shape[axis]) - 1) * self.draw_choice(1, -1)]
            if self.draw_bool(0.4):
                split_index = self.graph.Div(
                    self.graph.Shape(x.name, start=axis, end=axis + 1), [2]
                )
            parts = (
                self.graph.Slice(x.name, *bounds, [axis])
                for bounds in ((split_index, [SLICE_END]), ([0], split_index))
            )
            return Value(self.graph.Concat(*parts, axis=axis), x.shape)

    def add_gather(self, x):
        n = min(x.shape[axis := self.draw_axis(x)])
        index = self.draw_choice(
            self.array_rng.integers(-n, n, self.draw_choice((), (3,))),
            np.arange(0, n - n // 2 + 1, 2)[:, None] + np.arange(n // 2),
        )
        shape = [*x.shape[:axis], *map(make_extent, np.shape(index)), *x.shape[axis + 1 :]]
        if np.size(index) and 0 < len(shape) < 5:
            return Value(self.graph.Gather(x.name, index, axis=axis), shape)

    def add_repeat(self, x):
        axis = self.draw_axis(x)
        counts = [1 + (index == axis) for index in range(len(x.shape))]
        repeat = self.graph.Expand if (x.shape[axis] == 1).all() else self.graph.Tile
        return x.resize_axis(repeat(x.name, counts), axis, 2 * x.shape[axis])

    def add_scatter(self, x):
        """Scatter `x` into zeros along the first axis."""
        if is_static(n := x.shape[0]):
            graph = self.graph
            size = int(n[0]) + self.draw_int(0, 3)
            rows = self.draw_choice(
                np.arange(n[0]), np.arange(-n[0], 0), self.array_rng.permutation(size)
            )
            zeros = graph.ConstantOfShape(
                graph.Concat([size], graph.Shape(x.name, start=1), axis=0)
            )
            return x.resize_axis(graph.ScatterND(zeros, rows[: n[0], None], x.name), 0, size)

    def add_reduction(self, x):
        axis = self.draw_axis(x)
        name = self.draw_choice("Sum", "Mean", "Mean", "SumSquare", "L2", "Max", "Min")
        keeps_dims = len(x.shape) < 3 or self.draw_bool(0.5)
        y = getattr(self.graph, f"Reduce{name}")(x.name, [axis], keepdims=int(keeps_dims))
        if keeps_dims and self.draw_bool(0.7):
            return Value(self.graph.Sub(x.name, y), x.shape)
        return Value(y, [*x.shape[:axis], *[make_extent(1)] * keeps_dims, *x.shape[axis + 1 :]])

    def add_power(self, x):
        if x.is_complex:
            name = self.draw_choice("ReduceSumSquare", "ReduceL2")
            return Value(getattr(self.graph, name)(x.name, [-1], keepdims=0), x.shape[:-1])

    def add_complex_product(self, x):
        if x.is_complex:
            table = self.draw_array(*(n[0] if is_static(n) else 1 for n in x.shape))
            return Value(
                self.graph.product(x.name, self.draw_choice(table, self.draw_same_shape(x))),
                x.shape,
            )

    def add_filter_bank(self, x):
        axis = len(x.shape) - self.draw_int(1, min(2, len(x.shape)))
        if is_static(x.shape[axis]):
            n = x.shape[axis][0]
            filters = self.draw_int(1, 6)
            is_in_band = abs(np.linspace(0, n, filters)[:, None] - np.arange(n)) < self.draw_choice(
                2, 4, 99
            )
            table = self.draw_array(filters, n) * is_in_band
            operands = (x.name, table.T) if axis == len(x.shape) - 1 else (table, x.name)
            return x.resize_axis(self.graph.MatMul(*operands), axis, filters)

    def add_mode_mixing(self, x):
        """Multiply each mode by a small matrix, as a neural operator does."""
        if 2 < len(x.shape) < 6 and all(map(is_static, x.shape[1:])):
            (channels, *modes) = [n[0] for n in x.shape[1:]]
            output_channels = self.draw_int(1, 4)
            equation = "bi{0},io{0}->bo{0}".format("xyz"[: len(modes)])
            y = self.graph.Einsum(
                x.name, self.draw_array(channels, output_channels, *modes), equation=equation
            )
            return x.resize_axis(y, 1, output_channels)

    def add_normalization(self, x):
        graph = self.graph
        axes = list(range(self.draw_int(0, len(x.shape) - 1), len(x.shape)))
        if self.draw_bool(0.3):
            inner = graph.ReduceMax(x.name, axes[-1:]) if self.draw_bool(0.5) else x.name
            floor = graph.Sub(graph.ReduceMax(inner, axes), 1.0)
            return Value(graph.Max(x.name, floor), x.shape)
        y = graph.Sub(x.name, graph.ReduceMean(x.name, axes))
        deviation = graph.Sqrt(graph.ReduceMean(graph.Mul(y, y), axes))
        return Value(graph.Div(y, graph.Add(deviation, 0.1)) if self.draw_bool(0.5) else y, x.shape)

    def add_preemphasis(self, x):
        if (axis := self.draw_axis(x, lambda n: n > 1)) is not None:
            bounds = (0, 1), (0, -1)
            parts = (self.graph.Slice(x.name, [start], [stop], [axis]) for start, stop in bounds)
            previous = self.graph.Mul(self.graph.Concat(*parts, axis=axis), 0.97)
            return Value(self.graph.Sub(x.name, previous), x.shape)

    def add_short_filter(self, x):
        taps = self.draw_int(1, 4)
        stride = self.draw_choice(1, 1, 2)
        dilation = self.draw_choice(1, 1, 2)
        pads = [self.draw_int(0, 2), self.draw_int(0, 2)]
        count = (x.shape[-1] + sum(pads) - (taps - 1) * dilation - 1) // stride + 1
        if len(x.shape) == 2 and min(count) > 0:
            rows = self.graph.Unsqueeze(x.name, [1])
            weights = self.draw_array(1, 1, taps)
            y = self.graph.Conv(rows, weights, pads=pads, strides=[stride], dilations=[dilation])
            return x.resize_axis(self.graph.Squeeze(y, [1]), 1, count)

    def add_positions(self, x, axis, margin=0, step=1):
        stop = self.graph.Sub(self.graph.Gather(self.graph.Shape(x.name), axis), margin)
        return self.graph.Range(0, stop, step)

    def add_ramp(self, x):
        """Apply a mask or a gain that is computed from the indices along an axis."""
        graph = self.graph
        axis = self.draw_axis(x)
        positions = graph.Reshape(
            self.add_positions(x, axis), [-1] + [1] * (len(x.shape) - 1 - axis)
        )
        positions = self.draw_choice(
            positions, graph.Mod(positions, 3), graph.Div(positions, 2), graph.Sub(4, positions)
        )
        if self.draw_bool(0.5):
            return Value(graph.Mul(x.name, graph.Cast(positions, to=1)), x.shape)
        return Value(graph.Where(graph.Less(positions, 2), x.name, self.draw_operand(x)), x.shape)

    def add_unfold(self, x):
        if len(x.shape) < 4 and (axis := self.draw_axis(x, lambda n: n > 3)) is not None:
            n = self.draw_int(2, min(x.shape[axis]))
            hop = self.draw_int(1, 4)
            remainder = self.graph.Sub(self.graph.Gather(self.graph.Shape(x.name), axis), n)
            frame_indices = self.graph.Range(
                0, self.graph.Add(self.graph.Div(remainder, hop), 1), 1
            )
            starts = self.draw_choice(
                self.graph.Mul(frame_indices, hop), self.add_positions(x, axis, n - 1, hop)
            )
            starts = self.graph.Unsqueeze(starts, [1])
            y = self.graph.Gather(x.name, self.graph.Add(starts, np.arange(n)), axis=axis)
            frames = (x.shape[axis] - n) // hop + 1
            return Value(y, [*x.shape[:axis], frames, make_extent(n), *x.shape[axis + 1 :]])
