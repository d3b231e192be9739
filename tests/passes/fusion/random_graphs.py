"""Random models: one to three transforms among random steps."""

import numpy as np

from .random_steps import RandomSteps, Value, is_static, make_extent

NEIGHBOR_STEPS = """
unary unary partial_function partial_function binary binary binary select half_cast transpose
transpose reshape reshape slice slice split concat pad pad roll gather repeat scatter reduction
power power complex_product complex_product filter_bank mode_mixing normalization preemphasis
short_filter ramp unfold
"""
TRANSFORM_STEPS = """
real_dft real_dft complex_dft inverse_real_dft inverse_real_dft stft stft istft istft istft
round_trip features features two_sided_round_trip real_spectrum
"""
"""The names of steps. A name is repeated to raise its probability."""


class RandomModel(RandomSteps):
    def __init__(self, seed):
        super().__init__(seed)
        self.is_dynamic = self.draw_bool(0.5)
        shape = [make_extent(self.draw_int(1, 5)) for _ in range(self.draw_int(1, 2))]
        shape.insert(
            self.draw_int(1, len(shape)),
            make_extent(self.draw_choice(8, 9, 12, 15, 16, 22, 32, 40)),
        )
        for n in shape if self.is_dynamic else ():
            n[1] += self.draw_int(1, 5) * self.draw_bool(0.5)
        x = self.add_steps(self.add_input(shape), NEIGHBOR_STEPS, self.draw_int(0, 3))
        for _ in range(self.draw_choice(1, 1, 2, 2, 3)):
            x = self.add_steps(
                self.add_steps(x, TRANSFORM_STEPS, 1), NEIGHBOR_STEPS, self.draw_int(0, 4)
            )
        extra_outputs = {
            candidate.name
            for candidate in self.random.choices(self.values, k=self.draw_choice(0, 0, 1, 2))
        }
        self.model = self.graph.model(
            *map(self.add_output, sorted((extra_outputs - set(self.inputs)) | {x.name}))
        )

    def add_round_trip(self, x):
        """Add a transform and its inverse along the same axes, with element-wise steps between."""
        if len(x.shape) < 5:
            real, *others = self.random.sample(range(len(x.shape)), self.draw_int(1, len(x.shape)))[
                :3
            ]
            operand, n = self.draw_length(x.shape[real])
            operand = operand or self.graph.Gather(self.graph.Shape(x.name), real)
            y = self.graph.rfft(x.name, real, operand)
            for axis in others:
                y = self.graph.DFT(y, "", axis)
            z = Value(y, [*x.shape, make_extent(2)]).resize_axis(y, real, n // 2 + 1)
            y = self.add_steps(
                z, "complex_product complex_product binary unary ramp roll", self.draw_int(0, 2)
            ).name
            for axis in others:
                y = self.graph.DFT(y, "", axis, inverse=1)
            return x.resize_axis(self.graph.irfft(y, real, operand), real, n)

    def add_two_sided_round_trip(self, x):
        if len(x.shape) < 5:
            axes = self.random.sample(range(len(x.shape)), self.draw_int(1, len(x.shape)))[:3]
            y = self.graph.Unsqueeze(x.name, [-1])
            for axis in axes:
                y = self.graph.DFT(y, "", axis)
            z = Value(y, [*x.shape, make_extent(2)])
            y = self.add_steps(
                z, "complex_product binary unary ramp roll", self.draw_int(0, 2)
            ).name
            for axis in axes:
                y = self.graph.DFT(y, "", axis, inverse=1)
            return Value(y, z.shape)

    def add_real_spectrum(self, x):
        """Add the inverse transform of a magnitude, as in a cepstrum or an autocorrelation."""
        if len(x.shape) < 5 and (axis := self.draw_axis(x, lambda n: n > 3)) is not None:
            graph = self.graph
            bins = x.shape[axis] // 2 + 1
            y = graph.ReduceL2(graph.rfft(x.name, axis), [-1])
            z = Value(y, [*x.shape, make_extent(1)]).resize_axis(y, axis, bins)
            if self.draw_bool(0.5):
                y = graph.Pad(
                    y,
                    self.draw_choice([0, 1], [0, 1], [1, 0]),
                    self.draw_choice("", 0.0, 2.0),
                    [-1],
                )
            else:
                y = graph.Concat(*self.random.sample([y, self.draw_same_shape(z)], 2), axis=-1)
            return x.resize_axis(graph.irfft(y, axis), axis, 2 * bins - 2)

    def make_complex(self, x):
        if x.is_complex:
            return x
        parts = (self.graph.Unsqueeze(name, [-1]) for name in (x.name, self.draw_same_shape(x)))
        return Value(self.graph.Concat(*parts, axis=-1), [*x.shape, make_extent(2)])

    def draw_length(self, n):
        """Return a transform's length, as an operand and as an extent."""
        length = self.draw_choice(self.draw_int(2, 20), 2 * int(n[0]), 16)
        return (length, make_extent(length)) if self.draw_bool(0.3) else ("", n)

    def add_real_dft(self, x):
        if len(x.shape) < 5:
            axis = self.draw_axis(x)
            onesided = self.draw_choice(1, 1, 1, 0)
            operand, n = self.draw_length(x.shape[axis])
            y = self.graph.DFT(self.graph.Unsqueeze(x.name, [-1]), operand, axis, onesided=onesided)
            z = Value(y, [*x.shape, make_extent(2)]).resize_axis(
                y, axis, n // 2 + 1 if onesided else n
            )
            return self.add_steps(z, "complex_dft", self.draw_choice(0, 0, 1, 2))

    def add_complex_dft(self, x):
        z = self.make_complex(x)
        axis = self.draw_axis(z, rank=-1)
        operand, n = self.draw_length(z.shape[axis])
        return z.resize_axis(
            self.graph.DFT(z.name, operand, axis, inverse=self.draw_int(0, 1)), axis, n
        )

    def add_inverse_real_dft(self, x):
        z = self.make_complex(x)
        if (axis := self.draw_axis(z, lambda n: n > 1, -1)) is not None:
            operand, n = self.draw_length(2 * z.shape[axis] - 2)
            if self.draw_bool(0.2):
                bins = self.graph.Gather(self.graph.Shape(z.name), axis)
                operand = self.graph.Sub(self.graph.Mul(bins, 2), 1)
                n = 2 * z.shape[axis] - 1
            y = self.graph.irfft(z.name, axis, operand)
            return Value(y, z.shape[:-1]).resize_axis(y, axis, n)

    def add_stft(self, x):
        if (max_length := min(x.shape[-1])) >= 4:
            graph = self.graph
            n = self.draw_int(3, min(max_length, 16))
            hop = self.draw_int(1, n + 1)
            onesided = self.draw_choice(1, 1, 1, 0)
            rows = graph.Concat([-1], graph.Shape(x.name, start=-1), [1], axis=0)
            window = self.draw_choice(np.hanning(n + 1)[:-1], self.draw_array(n), np.ones(n))
            y = graph.STFT(graph.Reshape(x.name, rows), hop, window, n, onesided=onesided)
            batch = np.prod([make_extent(1), *x.shape[:-1]], 0)
            frames = (x.shape[-1] - n) // hop + 1
            return Value(
                y, [batch, frames, make_extent(n // 2 + 1 if onesided else n), make_extent(2)]
            )

    def add_features(self, x):
        """Add a filter bank on a spectrogram, optionally clamped by its own extremum."""
        if (z := self.add_stft(x)) is None:
            return None
        graph = self.graph
        filters = self.draw_int(2, 6)
        y = graph.MatMul(
            graph.ReduceSumSquare(z.name, [-1], keepdims=0), self.draw_array(z.shape[2][0], filters)
        )
        y = Value(y, [*z.shape[:2], make_extent(filters)])
        y = self.add_steps(y, "unary binary slice transpose filter_bank", self.draw_int(0, 2))
        if self.draw_bool(0.3):
            return y
        axes = self.random.sample(range(len(y.shape)), self.draw_int(1, len(y.shape)))
        limit = graph.Mul(self.draw_choice(graph.ReduceMax, graph.ReduceMin)(y.name, axes), 0.5)
        return Value(self.draw_choice(graph.Max, graph.Min, graph.Sub)(y.name, limit), y.shape)

    def add_istft(self, x):
        if not (len(x.shape) == 4 and x.is_complex and is_static(x.shape[2]) and x.shape[2][0] > 1):
            return None
        graph = self.graph
        n = 2 * int(x.shape[2][0]) - self.draw_int(1, 2)
        hop = self.draw_int(1, n)
        y = graph.irfft(graph.Transpose(x.name, perm=[0, 2, 1, 3]), 1, n)
        y = graph.Mul(y, self.draw_array(n, 1)) if self.draw_bool(0.8) else y
        samples = graph.Add(graph.Mul(graph.Shape(x.name, start=1, end=2), hop), n - hop)
        y = graph.Col2Im(y, graph.Concat([1], samples, axis=0), [1, n], strides=[1, hop])
        return Value(graph.Squeeze(y, [1, 2]), [x.shape[0], (x.shape[1] - 1) * hop + n])
