"""A circular convolution of any length n as one of a static length m, if m is large enough.

Let the signal be zero from index s on, and let only the first o outputs be stored. Then only the
filter's lags from 1 - s to o - 1 matter, and any m >= s + o - 1 holds them without overlap. If the
filter is also zero from f on and s + f - 1 <= n, no negative lag is nonzero: the convolution is
linear, and m >= max(s + f - 1, o) suffices.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...ir.expr import RESULT, ZERO, apply_op, make_where, multiply_complex
from ...ir.stages import (
    Convolution,
    Domain,
    Transform,
    bind_stores,
    make_dense_loads,
    make_dense_stores,
    replace_extent,
)
from ...ir.support import find_head_and_tail, infer_support
from ...symbolic.indexing import bind_axis, make_coordinates
from ...symbolic.integers import (
    Int,
    is_never_positive,
    make_coordinate,
    make_max,
    make_min,
    make_or,
    to_int,
)
from ...symbolic.node import FALSE, Expr, Op
from ...symbolic.substitution import Substitution
from .ladder import make_bounded_less


@dataclass(frozen=True)
class PaddedConvolution:
    stage: Convolution
    domain: Domain
    signal_count: Int
    output_count: Int
    linear_filter_count: Int | None
    """The extent of the filter's support, if the convolution is provably linear."""

    @staticmethod
    def from_stage(
        stage: Convolution, domain: Domain, estimate_value: Callable[[Int], int]
    ) -> PaddedConvolution:
        """`estimate_value` selects among bounds that are all valid."""
        length = domain[stage.axis]

        def count_leading(*conditions: Expr) -> Int:
            coordinate = make_coordinate(stage.axis, length)
            head, tail = find_head_and_tail(make_or(*conditions), coordinate, estimate_value)
            if coordinate.static_value == 0 or not is_never_positive(tail):
                return length
            return make_max(make_min(head, length), to_int(1))

        signal_count = count_leading(*map(infer_support, stage.signal))
        filter_count = count_leading(*map(infer_support, stage.filter))
        output_count = count_leading(*(store.condition for store in stage.stores))
        is_linear = is_never_positive(signal_count + filter_count - 1 - length)
        is_shorter = estimate_value(filter_count) <= estimate_value(output_count)
        linear_filter_count = filter_count if is_linear and is_shorter else None
        return PaddedConvolution(stage, domain, signal_count, output_count, linear_filter_count)

    @property
    def min_length(self) -> Int:
        if self.linear_filter_count is None:
            return self.signal_count + self.output_count - 1
        return make_max(self.signal_count + self.linear_filter_count - 1, self.output_count)

    def get_spectrum_domain(self, length: Int) -> Domain:
        """Returns the domain of the filter's spectrum."""
        bin_count = length // 2 + 1 if len(self.stage.signal) == 1 else length
        return replace_extent(self.stage.get_filter_domain(self.domain), self.stage.axis, bin_count)

    def _bind_index(self, index: Int) -> Substitution:
        return Substitution(bind_axis(self.stage.axis, self.domain[self.stage.axis], index))

    def _is_below(self, index: Int, count: Int, lengths: range) -> Expr:
        """Returns `index < count`, given that `min_length` is in `lengths`.

        If `count` is half of that, static bounds let the condition fold for most points.
        """
        is_at_most_half = is_never_positive(2 * count - 1 - self.min_length)
        most = (lengths[-1] + 1) // 2 if is_at_most_half else lengths[-1]
        fewest = lengths[0] // 2 if is_never_positive(self.min_length - 2 * count) else 0
        return make_bounded_less(index, count, fewest, most)

    def make_filter_stage(self, lengths: range, buffer: int) -> Transform:
        """Returns the stage that stores the filter's spectrum at the last of `lengths`."""
        length = to_int(lengths[-1])
        index = make_coordinate(self.stage.axis, length)
        is_linear = self.linear_filter_count is not None
        is_negative_lag = FALSE if is_linear else index >= length - self.signal_count + 1
        is_positive_lag = self._is_below(
            index, self.linear_filter_count or self.output_count, lengths
        )
        wrapped = index - length + self.domain[self.stage.axis]
        values = [
            make_where(
                is_negative_lag,
                self._bind_index(wrapped)(part),
                make_where(is_positive_lag, self._bind_index(index)(part), ZERO),
            )
            for part in self.stage.filter
        ]
        shape = self.get_spectrum_domain(length)
        scaled = [apply_op(Op.DIV, part, lengths[-1]) for part in RESULT]
        stores = make_dense_stores(buffer, make_coordinates(shape), shape, scaled)
        return self.stage.make_transform(values, length, inverse=0, stores=stores)

    def make_stages(self, lengths: range, buffer: int) -> tuple[Transform, Transform]:
        """Returns the round trip at the last of `lengths`. `buffer` has the filter's spectrum."""
        length = to_int(lengths[-1])
        index = make_coordinate(self.stage.axis, length)
        substitute = self._bind_index(index)
        is_signal, is_output = (
            self._is_below(index, count, lengths)
            for count in (self.signal_count, self.output_count)
        )
        values = [make_where(is_signal, substitute(part), ZERO) for part in self.stage.signal]
        shape = self.get_spectrum_domain(length)
        spectrum = make_dense_loads(buffer, make_coordinates(shape), shape, 2)
        stores = bind_stores(self.stage.stores, substitute, is_output)
        return (
            self.stage.make_transform(values, length, inverse=0),
            self.stage.make_transform(
                multiply_complex(RESULT, spectrum), length, inverse=1, stores=stores
            ),
        )
