"""Draws causal graphs from the streaming rules. Each layer keeps [batch, CHANNELS, time]."""

from fractions import Fraction
from math import lcm

import numpy as np

from .support import END, GraphBuilder, add_istft, add_recurrence, add_stft

CHANNELS = 3


class RandomGraph:
    def __init__(self, seed):
        self.graph = GraphBuilder(["batch", CHANNELS, "time"], seed)
        self.rate = Fraction(1)
        self.chunk_unit = 1
        value = "x"
        for _ in range(self.draw_integer(1, 5)):
            value = self.draw_item([*self.list_same_rate_layers(), *self.list_other_layers()])(
                value
            )
        self.model = self.graph.build_model(value)

    def draw_integer(self, low, high):
        return int(self.graph.rng.integers(low, high + 1))

    def draw_item(self, items):
        return items[self.draw_integer(0, len(items) - 1)]

    def scale_rate(self, factor):
        self.rate *= factor
        self.chunk_unit = lcm(self.chunk_unit, self.rate.denominator)

    def list_same_rate_layers(self):
        """These keep the length too, so that they can be the branches of a sum."""
        return [
            self.add_centered_conv,
            self.add_shift,
            self.add_preemphasis,
            self.add_time_recurrence,
            self.add_cumulative_mean,
            self.add_frame_network,
            self.add_frame_attention,
            self.add_branches,
        ]

    def list_other_layers(self):
        return [
            self.add_pad,
            self.add_slice,
            self.add_prefix,
            self.add_conv,
            self.add_transposed_conv,
            self.add_pool,
            self.add_resize,
            self.add_round_trip,
            self.add_framing,
            self.add_pixel_shuffle,
        ]

    def add_centered_conv(self, x):
        size, dilation = self.draw_integer(1, 4), self.draw_integer(1, 3)
        begin = self.draw_integer(0, total := (size - 1) * dilation)
        weights = self.graph.make_weights(CHANNELS, CHANNELS, size)
        bias = self.graph.make_weights(CHANNELS)
        return self.graph.Conv(x, weights, bias, dilations=[dilation], pads=[begin, total - begin])

    def add_shift(self, x):
        amount = self.draw_integer(-4, 4)
        return self.graph.Pad(x, [0, 0, amount, 0, 0, -amount], self.draw_item([0.0, 0.5]))

    def add_preemphasis(self, x):
        graph = self.graph
        first = self.draw_item(
            [
                lambda: graph.Slice(x, [0], [1], [2]),
                lambda: graph.Unsqueeze(graph.Gather(x, 0, axis=2), [2]),
            ]
        )()
        previous = graph.Mul(graph.Slice(x, [0], [-1], [2]), 0.97)
        return graph.Concat(first, graph.Sub(graph.Slice(x, [1], [END], [2]), previous), axis=2)

    def add_time_recurrence(self, x):
        graph = self.graph
        op_type = self.draw_item(["RNN", "GRU", "LSTM"])
        shape = graph.Concat([1], graph.get_extent(x, 0), [CHANNELS], axis=0)
        initial = [graph.Expand(graph.make_weights(1, 1, CHANNELS), shape)][
            : self.draw_integer(0, 1)
        ]
        sequence = graph.Transpose(x, perm=[2, 0, 1])
        result = add_recurrence(graph, op_type, sequence, CHANNELS, CHANNELS, *initial)
        return graph.Transpose(graph.Squeeze(result, [1]), perm=[1, 2, 0])

    def add_cumulative_mean(self, x):
        graph = self.graph
        length = graph.Squeeze(graph.get_extent(x, 2), [0])
        counts = graph.Cast(graph.Range(1, graph.Add(length, 1), 1), to=1)
        counts = graph.Expand(counts, graph.Shape(x)) if self.draw_integer(0, 1) else counts
        return graph.Div(graph.CumSum(x, 2, exclusive=self.draw_integer(0, 1)), counts)

    def add_frame_network(self, x):
        """Merges time with the batch, in either order, for a bidirectional GRU over channels."""
        graph = self.graph
        perm = self.draw_item([[1, 0, 2], [1, 2, 0]])
        moved = graph.Transpose(x, perm=perm)
        sequence = graph.Reshape(moved, [CHANNELS, -1, 1])
        zeros = graph.ConstantOfShape(graph.Concat([2], graph.get_extent(sequence, 1), [2], axis=0))
        result = add_recurrence(graph, "GRU", sequence, 1, 2, zeros, direction="bidirectional")
        restored = graph.Reshape(graph.ReduceSum(result, [1, 3]), graph.Shape(moved))
        return graph.Transpose(restored, perm=np.argsort(perm).tolist())

    def add_frame_attention(self, x):
        graph = self.graph
        scores = graph.Softmax(graph.Einsum(x, graph.Tanh(x), equation="bit,bjt->btij"))
        return graph.Einsum(scores, x, equation="btij,bjt->bit")

    def add_branches(self, x):
        layers = self.list_same_rate_layers()[:-1]
        return self.graph.Add(self.draw_item(layers)(x), self.graph.Sin(self.draw_item(layers)(x)))

    def add_pad(self, x):
        pads = [0, 0, self.draw_integer(0, 9), 0, 0, self.draw_integer(0, 3)]
        return self.graph.Pad(x, pads, mode=self.draw_item(["constant", "reflect", "edge"]))

    def add_slice(self, x):
        self.scale_rate(Fraction(1, step := self.draw_integer(1, 3)))
        return self.graph.Slice(
            x, [self.draw_integer(0, 5)], [self.draw_item([END, -2])], [2], [step]
        )

    def add_prefix(self, x):
        size = self.draw_integer(1, 6)
        head = self.graph.Slice(self.graph.Slice(x, [1], [1 + size], [2]), [-1], [-END], [2], [-1])
        return self.graph.Concat(head, x, self.graph.Slice(x, [-2], [END], [2]), axis=2)

    def draw_window_attributes(self, size):
        pads = [self.draw_integer(0, size - 1), self.draw_integer(0, size - 1)]
        return {"strides": [self.draw_integer(1, 3)], "pads": pads, "kernel_shape": [size]}

    def add_conv(self, x):
        attributes = self.draw_window_attributes(size := self.draw_integer(1, 5))
        self.scale_rate(Fraction(1, attributes["strides"][0]))
        weights = self.graph.make_weights(CHANNELS, CHANNELS, size)
        return self.graph.Conv(x, weights, dilations=[self.draw_integer(1, 2)], **attributes)

    def add_transposed_conv(self, x):
        attributes = self.draw_window_attributes(size := self.draw_integer(1, 5))
        self.scale_rate(attributes["strides"][0])
        weights = (
            self.graph.make_weights(CHANNELS, CHANNELS, size),
            self.graph.make_weights(CHANNELS),
        )
        return self.graph.ConvTranspose(
            x, *weights, dilations=[self.draw_integer(1, 2)], **attributes
        )

    def add_pool(self, x):
        attributes = self.draw_window_attributes(self.draw_integer(1, 4))
        self.scale_rate(Fraction(1, attributes["strides"][0]))
        if self.draw_integer(0, 1):
            return self.graph.MaxPool(x, **attributes)
        return self.graph.AveragePool(x, count_include_pad=self.draw_integer(0, 1), **attributes)

    def add_resize(self, x):
        self.scale_rate(factor := self.draw_integer(2, 3))
        return self.graph.Resize(x, "", [1.0, 1.0, factor], mode="nearest")

    def add_round_trip(self, x):
        graph = self.graph
        length, hop = self.draw_item([8, 16]), self.draw_integer(2, 8)
        self.scale_rate(Fraction(1, hop))
        self.scale_rate(hop)
        rows = graph.Reshape(x, graph.Concat([-1], graph.get_extent(x, 2), axis=0))
        spectrum = add_stft(graph, rows, length, hop, self.draw_item(["reflect", "constant", None]))
        signal = add_istft(graph, graph.Tanh(spectrum), length, hop, self.draw_integer(0, length))
        return graph.Reshape(
            signal, graph.Concat([-1, CHANNELS], graph.get_extent(signal, 1), axis=0)
        )

    def add_framing(self, x):
        graph = self.graph
        size, hop = self.draw_integer(1, 6), self.draw_integer(1, 3)
        self.scale_rate(Fraction(1, hop))
        limit = graph.Sub(graph.Squeeze(graph.get_extent(x, 2), [0]), size - 1)
        indices = graph.Add(graph.Unsqueeze(graph.Range(0, limit, hop), [1]), list(range(size)))
        return graph.MatMul(graph.Gather(x, indices, axis=2), graph.make_weights(size))

    def add_pixel_shuffle(self, x):
        """Splits samples into frames of one size, and merges frames of another."""
        graph = self.graph
        old_size, new_size = self.draw_integer(1, 3), self.draw_integer(1, 3)
        self.scale_rate(Fraction(1, old_size))
        self.scale_rate(new_size)
        stop = graph.Mul(graph.Div(graph.get_extent(x, 2), [old_size]), [old_size])
        frames = graph.Reshape(graph.Slice(x, [0], stop, [2]), [0, CHANNELS, -1, old_size])
        return graph.Reshape(
            graph.MatMul(frames, graph.make_weights(old_size, new_size)), [0, CHANNELS, -1]
        )
