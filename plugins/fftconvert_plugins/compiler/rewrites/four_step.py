"""The four-step FFT: a transform too long for shared memory as two short ones and twiddles.

With n = p * q, a sample is `q * a + b` and a bin is `a + p * b`. A real signal's spectrum is stored
for half of the values of a and all of b, which gives each bin or the conjugate of its mirror.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...errors import NoPlanError
from ...ir.expr import ONE, RESULT, apply_op, make_constant, make_where, multiply_complex, to_real
from ...ir.fft_spec import FftKind
from ...ir.stages import Pipeline, Stage, Store, Transform, map_expressions, replace_extent
from ...ir.verifier import verify_pipeline
from ...symbolic.integers import (
    make_and,
    make_coordinate,
    make_in_range,
    make_not,
    make_or,
    make_select,
    to_int,
)
from ...symbolic.node import FALSE, Expr, Op
from ...symbolic.substitution import Substitution

_MAX_LENGTH = 1 << 22


class _Factorization:
    """`a` runs along the original `axis`, and `b` along `new_axis`."""

    def __init__(self, axis: int, new_axis: int, n: int, *, is_one_sided: bool) -> None:
        divisors = [p for p in range(2, math.isqrt(2 * n) + 1) if n % p == 0]
        if not divisors or n > _MAX_LENGTH:
            raise NoPlanError(f"a transform of length {n} cannot be split")
        self.axis = axis
        self.n = n
        self.is_one_sided = is_one_sided
        # The most balanced split, but an odd p only if no even one is close.
        self.p = min(divisors, key=lambda p: (p % 2 and p * p > n // 64, abs(math.log(p * p / n))))
        self.q = n // self.p
        self.bin_a = make_coordinate(axis, self.p // 2 + 1 if is_one_sided else self.p)
        self.b = make_coordinate(new_axis, self.q)

    def reindex_samples(self, item: Any) -> Any:
        sample = make_coordinate(self.axis, self.p) * self.q + self.b
        return map_expressions(item, Substitution({make_coordinate(self.axis, self.n): sample}))

    def reindex_bins(
        self, values: Sequence[Expr], stores: tuple[Store, ...]
    ) -> tuple[tuple[Expr, ...], tuple[Store, ...]]:
        bin_count = self.n // 2 + 1 if self.is_one_sided else self.n
        index = self.bin_a + self.p * self.b
        is_mirrored = index >= bin_count if self.is_one_sided else FALSE
        sign = make_where(is_mirrored, make_constant(-1), ONE)
        replacements = {
            make_coordinate(self.axis, bin_count): make_select(is_mirrored, self.n - index, index),
            RESULT[1]: apply_op(Op.MUL, RESULT[1], sign),
        }
        values, stores = map_expressions((tuple(values), stores), Substitution(replacements))
        # For a = 0 and a = p / 2 the mirrors are in the same column, and must be stored only once.
        is_unique = make_or(make_not(is_mirrored), make_in_range(self.bin_a, 1, (self.p + 1) // 2))
        return (
            (*values[:1], *(apply_op(Op.MUL, im, sign) for im in values[1:])),
            tuple(
                replace(store, condition=make_and(store.condition, is_unique)) for store in stores
            ),
        )

    def apply_twiddles(self, inverse: int) -> tuple[Expr, ...]:
        angle = apply_op(
            Op.MUL, to_real(self.bin_a * self.b), (2 if inverse else -2) * math.pi / self.n
        )
        return multiply_complex(RESULT, (apply_op(Op.COS, angle), apply_op(Op.SIN, angle)))


def split_long_transforms(pipeline: Pipeline) -> Pipeline:
    """For transforms of one axis and one length, which alternate between samples and bins."""
    transforms = [s for s in pipeline.stages if isinstance(s, Transform) and len(s.axes) == 1]
    if len(transforms) < len(pipeline.stages) or len({(t.axes, t.lengths) for t in transforms}) > 1:
        raise NoPlanError("only long transforms of one axis and one length can be split")
    first = transforms[0]
    new_axis = len(pipeline.domain)
    is_one_sided = first.kind != FftKind.C2C
    factors = _Factorization(
        first.axes[0], new_axis, first.lengths[0].constant_term, is_one_sided=is_one_sided
    )
    reads_bins = first.kind == FftKind.C2R
    domain = replace_extent(
        pipeline.domain, factors.axis, factors.p // 2 + 1 if reads_bins else factors.p
    )
    stages: list[Stage] = []
    for stage in transforms:
        real_kind = FftKind.C2R if reads_bins else FftKind.R2C
        if stage.kind != (real_kind if is_one_sided else FftKind.C2C):
            raise NoPlanError("the long transforms do not alternate between samples and bins")
        twiddled = factors.apply_twiddles(stage.inverse)
        along_a = replace(stage, lengths=(to_int(factors.p),), stores=())
        along_b = Transform((), FftKind.C2C, stage.inverse, (new_axis,), (to_int(factors.q),))
        if reads_bins:
            stages.append(replace(along_b, values=factors.reindex_bins(stage.values, ())[0]))
            stages.append(
                replace(along_a, values=twiddled, stores=factors.reindex_samples(stage.stores))
            )
        else:
            stages.append(replace(along_a, values=factors.reindex_samples(stage.values)))
            stages.append(
                replace(along_b, values=twiddled, stores=factors.reindex_bins((), stage.stores)[1])
            )
        reads_bins = not reads_bins
    return verify_pipeline(
        replace(pipeline, domain=(*domain, to_int(factors.q)), stages=tuple(stages))
    )
