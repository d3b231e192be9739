"""The fused operators of fftconvert 0.1.0. Each is migrated to a FusedSpectral on load."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, override

import numpy as np

from ..ir import signals
from ..ir.expr import RESULT, ZERO, apply_op, make_table, make_where, multiply_complex
from ..ir.fft_spec import FftKind, StoredRange
from ..ir.stages import (
    Domain,
    FilterBank,
    OverlapAdd,
    Requirement,
    Stage,
    Tensor,
    Transform,
    make_dense_loads,
    make_dense_stores,
    replace_extent,
)
from ..symbolic.indexing import make_coordinates
from ..symbolic.integers import (
    Int,
    make_and,
    make_equal,
    make_in_range,
    make_or,
    make_select,
    to_int,
)
from ..symbolic.node import TRUE, Expr, Op
from .base import AttributeOp, make_input_shapes, require
from .fused import FusedSpectral

_PAD_MODES = ("constant", "reflect", "edge")
_SPECTRUM, _MAGNITUDE, _POWER = range(3)
type _ShiftedRanges = Mapping[int, tuple[StoredRange, int]]


def _make_field_types(integers: str, floats: str) -> dict[str, Any]:
    return dict.fromkeys(integers.split(), np.int32) | dict.fromkeys(floats.split(), np.float32)


def _make_node(
    dtype: str,
    inputs: Sequence[Domain],
    output: Sequence[Int | int],
    domain: Domain,
    stages: Sequence[Stage],
    *requirements: Requirement,
) -> FusedSpectral:
    outputs = (Tensor(dtype, tuple(map(to_int, output))),)
    return FusedSpectral(
        tuple(Tensor(dtype, shape) for shape in inputs),
        outputs,
        domain,
        tuple(stages),
        requirements,
    )


def _locate_element(
    index: Sequence[Int], shape: Domain, ranges: _ShiftedRanges
) -> tuple[list[Int], Domain, Expr]:
    """Returns an element's index in memory, the shape in memory, and whether it is stored."""
    stored_index = list(index)
    is_stored = TRUE
    for axis, (stored, shift) in ranges.items():
        rolled = index[axis] + shift
        rolled = make_select(index[axis] < stored.length - shift, rolled, rolled - stored.length)
        in_range, stored_index[axis] = signals.locate_stored_index(rolled, stored)
        shape = replace_extent(shape, axis, stored.count)
        is_stored = make_and(is_stored, in_range)
    return stored_index, shape, is_stored


@dataclass(frozen=True)
class LegacyFft(AttributeOp):
    """A transform of any axes. A span is three numbers for each axis: head, tail and shift."""

    NAME: ClassVar[str] = "FusedFFT"
    LIST_FIELDS: ClassVar[tuple[str, ...]] = ("axes", "lengths", "input_spans", "output_spans")
    FIELD_TYPES: ClassVar[dict[str, Any]] = _make_field_types(
        "kind axes lengths inverse full input_spans output_spans", "scale"
    )

    kind: int
    axes: tuple[int, ...]
    lengths: tuple[int, ...]
    inverse: int = 0
    full: int = 0
    """Whether a real input's spectrum is completed by symmetry."""
    scale: float = 1.0
    input_spans: tuple[int, ...] = ()
    output_spans: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.require_booleans("inverse", "full")
        count = len(self.axes)
        require(self.kind in FftKind, f"'kind' must be 0, 1 or 2, not {self.kind}")
        require(
            count == len(set(self.axes)) > 0 <= min(self.axes),
            f"'axes' {self.axes} must be distinct and nonnegative",
        )
        require(
            len(self.lengths) == count and min(self.lengths) > 0,
            f"'lengths' {self.lengths} must be {count} positive numbers",
        )
        require(self.kind != FftKind.C2R or self.inverse, "'kind' 2 needs 'inverse' 1")
        require(
            not self.full or (self.kind == FftKind.R2C and not self.output_spans),
            "'full' needs 'kind' 1 and no 'output_spans'",
        )
        for spans, one_sided_kind in (
            (self.input_spans, FftKind.C2R),
            (self.output_spans, FftKind.R2C),
        ):
            require(
                len(spans) in (0, 3 * count) and min(spans, default=0) >= 0,
                f"the spans {spans} must be {3 * count} nonnegative numbers",
            )
            for stored, shift in self._parse_spans(spans, one_sided_kind).values():
                require(
                    shift < stored.length and 0 < stored.count <= stored.length,
                    f"the spans {spans} do not fit their axes",
                )

    def _parse_spans(self, spans: Sequence[int], one_sided_kind: FftKind) -> _ShiftedRanges:
        lengths = list(self.lengths)
        if self.kind == one_sided_kind and not self.full:
            lengths[-1] = lengths[-1] // 2 + 1
        spans = spans or [number for length in lengths for number in (length, 0, 0)]
        return {
            axis: (StoredRange(length, spans[3 * i], spans[3 * i + 1]), spans[3 * i + 2])
            for i, (axis, length) in enumerate(zip(self.axes, lengths, strict=True))
        }

    @override
    def lower(
        self, ranks: Sequence[int], dtype: str = "float32", *, has_length: bool = False
    ) -> FusedSpectral:
        input_parts = 1 if self.kind == FftKind.R2C else 2
        domain = make_input_shapes(ranks)[0][: ranks[0] + 1 - input_parts]
        require(
            max(self.axes) < len(domain), f"'axes' {self.axes} exceed the input's rank {ranks[0]}"
        )
        input_ranges = self._parse_spans(self.input_spans, FftKind.C2R)
        output_ranges = self._parse_spans(self.output_spans, FftKind.R2C)
        for axis, (stored, _) in input_ranges.items():
            domain = replace_extent(domain, axis, stored.length)
        index, shape, is_stored = _locate_element(make_coordinates(domain), domain, input_ranges)
        input_shape = (*shape, to_int(2)) if input_parts == 2 else shape
        values = tuple(
            make_where(is_stored, part, ZERO)
            for part in make_dense_loads(0, index, shape, input_parts)
        )
        lengths = tuple(map(to_int, self.lengths))
        stage = Transform(values, int(self.kind), self.inverse, self.axes, lengths)
        bins = make_coordinates(stage.get_result_domain(domain))
        results = [
            apply_op(Op.MUL, part, self.scale) for part in RESULT[: 1 + (self.kind != FftKind.C2R)]
        ]
        index, shape, is_stored = _locate_element(bins, domain, output_ranges)
        stores = make_dense_stores(1, index, shape, results, is_stored)
        if self.full:
            exists, index = signals.locate_conjugate_bin(
                bins, dict(zip(self.axes, lengths, strict=True))
            )
            stores += make_dense_stores(
                1, index, shape, (results[0], apply_op(Op.NEG, results[1])), exists
            )
        output_shape = (*shape, to_int(2)) if len(results) == 2 else shape
        return _make_node(
            dtype, [input_shape], output_shape, domain, [replace(stage, stores=stores)]
        )


@dataclass(frozen=True)
class LegacyStft(AttributeOp):
    """[..., samples] to [..., frames, bins], with a last axis of 2 for a complex spectrum."""

    NAME: ClassVar[str] = "FusedSTFT"
    LIST_FIELDS: ClassVar[tuple[str, ...]] = ("window", "bank")
    FIELD_TYPES: ClassVar[dict[str, Any]] = _make_field_types(
        "hop pad_begin pad_end pad_mode drop_frames measure frames_last",
        "window scale power_offset bank offset floor ceiling log_scale",
    )

    window: tuple[float, ...]
    hop: int
    pad_begin: int = 0
    pad_end: int = 0
    pad_mode: int = 0
    drop_frames: int = 0
    scale: float = 1.0
    measure: int = _SPECTRUM
    power_offset: float = 0.0
    """Added to the power before the square root of a magnitude."""
    bank: tuple[float, ...] = ()
    """A [filters, bins] matrix."""
    offset: float = 0.0
    floor: float = -math.inf
    ceiling: float = math.inf
    log_scale: float = 0.0
    """The factor on the natural logarithm, or 0 for no logarithm."""
    frames_last: int = 0

    def __post_init__(self) -> None:
        self.require_booleans("frames_last")
        require(self.window and self.hop > 0, "an STFT needs a 'window' and a positive 'hop'")
        counts = self.pad_begin, self.pad_end, self.drop_frames
        require(
            min(counts) >= 0,
            f"'pad_begin', 'pad_end' and 'drop_frames' {counts} must be nonnegative",
        )
        require(0 <= self.pad_mode < len(_PAD_MODES), f"'pad_mode' {self.pad_mode} is unknown")
        require(_SPECTRUM <= self.measure <= _POWER, f"'measure' {self.measure} is unknown")
        require(
            len(self.bank) % self.bin_count == 0,
            f"the size of 'bank' is not a multiple of {self.bin_count} bins",
        )
        is_clipped = (self.floor, self.ceiling) != (-math.inf, math.inf)
        has_later_steps = self.bank or self.offset or is_clipped or self.log_scale
        require(self.measure or not has_later_steps, "steps after the transform need a 'measure'")

    @property
    def bin_count(self) -> int:
        return len(self.window) // 2 + 1

    @override
    def lower(
        self, ranks: Sequence[int], dtype: str = "float32", *, has_length: bool = False
    ) -> FusedSpectral:
        require(ranks[0], "an STFT's signal needs at least one axis")
        (shape,) = make_input_shapes(ranks)
        *batch, sample_count = shape
        length = to_int(len(self.window))
        frame_count = (
            (sample_count + self.pad_begin + self.pad_end - length) // self.hop
            + 1
            - self.drop_frames
        )
        domain = (*batch, frame_count, length)
        axis = len(domain) - 1
        *clip, frame, position = make_coordinates(domain)
        sample = signals.read_padded(
            lambda index: make_dense_loads(0, [*clip, index], shape, 1)[0],
            frame * self.hop + position - self.pad_begin,
            sample_count,
            _PAD_MODES[self.pad_mode],
        )
        windowed = signals.apply_window(sample, position, np.multiply(self.window, self.scale))
        stages: list[Stage] = [Transform((windowed,), int(FftKind.R2C), 0, (axis,), (length,))]
        feature_count = len(self.bank) // self.bin_count or self.bin_count
        parts: tuple[Expr, ...] = RESULT
        if self.measure:
            value = apply_op(Op.ADD, *(apply_op(Op.MUL, part, part) for part in RESULT))
            if self.measure == _MAGNITUDE:
                value = apply_op(Op.SQRT, apply_op(Op.ADD, value, self.power_offset))
            if self.bank:
                stages.append(FilterBank((value,), axis, feature_count, make_table(self.bank)))
                value = RESULT[0]
            value = apply_op(Op.ADD, value, self.offset)
            for op, bound in ((Op.MAX, self.floor), (Op.MIN, self.ceiling)):
                value = apply_op(op, value, bound) if math.isfinite(bound) else value
            parts = (
                apply_op(Op.MUL, apply_op(Op.LOG, value), self.log_scale)
                if self.log_scale
                else value,
            )
        result_domain = replace_extent(domain, axis, feature_count)
        step = -1 if self.frames_last else 1
        output = (*batch, *result_domain[-2:][::step])
        index = [*clip, *make_coordinates(result_domain)[-2:][::step]]
        stages[-1] = replace(stages[-1], stores=make_dense_stores(1, index, output, parts))
        reflected = (
            max(self.pad_begin, self.pad_end) if _PAD_MODES[self.pad_mode] == "reflect" else 0
        )
        requirement = Requirement(
            sample_count >= reflected + 1, f"the signal is too short to reflect {reflected} samples"
        )
        return _make_node(
            dtype, [shape], output if self.measure else (*output, 2), domain, stages, requirement
        )


@dataclass(frozen=True)
class LegacyInverseStft(AttributeOp):
    """[..., frames, bins, 2] to [..., samples]. The transform is unscaled; `window` scales it."""

    NAME: ClassVar[str] = "FusedISTFT"
    LIST_FIELDS: ClassVar[tuple[str, ...]] = ("window", "envelope")
    FIELD_TYPES: ClassVar[dict[str, Any]] = _make_field_types(
        "hop crop_begin crop_end frames_last", "window envelope"
    )

    window: tuple[float, ...]
    hop: int
    envelope: tuple[float, ...] = ()
    """A frame of weights whose overlap-add divides the result."""
    crop_begin: int = 0
    crop_end: int = 0
    frames_last: int = 0

    def __post_init__(self) -> None:
        self.require_booleans("frames_last")
        length = len(self.window)
        require(0 < self.hop <= length, f"'hop' must be 1 to the window's {length}, not {self.hop}")
        require(len(self.envelope) in (0, length), "'envelope' must be as long as 'window'")
        require(
            min(self.crop_begin, self.crop_end) >= 0,
            "'crop_begin' and 'crop_end' must be nonnegative",
        )

    @override
    def lower(
        self, ranks: Sequence[int], dtype: str = "float32", *, has_length: bool = False
    ) -> FusedSpectral:
        require(ranks[0] >= 3, f"an inverse STFT takes [..., frames, bins, 2], not rank {ranks[0]}")
        length = len(self.window)
        batch_rank = ranks[0] - 3
        frame_axis = batch_rank + self.frames_last
        axis = batch_rank + 1 - self.frames_last
        domain = replace_extent(make_input_shapes(ranks)[0][:-1], axis, length // 2 + 1)
        bins = make_dense_loads(0, make_coordinates(domain), domain, 2)
        inverse = Transform(bins, int(FftKind.C2R), 1, (axis,), (to_int(length),))
        frame_domain = inverse.get_result_domain(domain)
        windowed = signals.apply_window(
            RESULT[0], make_coordinates(frame_domain)[axis], self.window
        )
        overlap_add = OverlapAdd((windowed,), frame_axis, axis, self.hop)
        signal_domain = overlap_add.get_result_domain(frame_domain)
        index = make_coordinates(signal_domain)
        value = RESULT[0]
        if self.envelope:
            envelope = signals.make_envelope(
                self.envelope, self.hop, index[axis], domain[frame_axis], -1
            )
            value = apply_op(Op.DIV, value, envelope)
        output = (*domain[:batch_rank], signal_domain[axis] - self.crop_begin - self.crop_end)
        sample = index[axis] - self.crop_begin
        stores = make_dense_stores(
            1, [*index[:batch_rank], sample], output, [value], make_in_range(sample, 0, output[-1])
        )
        stages: list[Stage] = [inverse, replace(overlap_add, stores=stores)]
        requirement = Requirement(output[-1] >= 0, "the frames are too few for the crop")
        return _make_node(dtype, [(*domain, to_int(2))], output, domain, stages, requirement)


@dataclass(frozen=True)
class LegacyConvolution(AttributeOp):
    """irfft(rfft(signal) * filter) along `axis`, unscaled. The filter is a complex spectrum."""

    NAME: ClassVar[str] = "FusedFFTConv"
    FIELD_TYPES: ClassVar[dict[str, Any]] = _make_field_types(
        "axis length samples crop_begin crop_count", "scale"
    )

    axis: int
    length: int
    samples: int
    """The signal's extent, which is padded with zeros to `length`."""
    crop_begin: int
    crop_count: int
    scale: float = 1.0

    def __post_init__(self) -> None:
        require(self.axis >= 0, f"'axis' must be nonnegative, not {self.axis}")
        require(self.length % 2 == 0, f"'length' must be even, not {self.length}")
        require(
            0 < self.samples <= self.length,
            f"'samples' must be 1 to {self.length}, not {self.samples}",
        )
        crop_end = self.crop_begin + self.crop_count
        require(
            0 <= self.crop_begin < crop_end <= self.length,
            f"the crop must lie within {self.length} samples",
        )

    @property
    @override
    def input_count(self) -> int:
        return 2

    @override
    def lower(
        self, ranks: Sequence[int], dtype: str = "float32", *, has_length: bool = False
    ) -> FusedSpectral:
        require(
            self.axis < ranks[0] and 0 < ranks[1] <= ranks[0] + 1,
            f"the ranks {ranks} do not fit 'axis' {self.axis}",
        )
        signal_shape, (*filter_shape, _) = make_input_shapes(ranks)
        signal_shape = replace_extent(signal_shape, self.axis, self.samples)
        domain = replace_extent(signal_shape, self.axis, self.length)
        index = make_coordinates(domain)
        (sample,) = make_dense_loads(0, index, signal_shape, 1)
        padded = make_where(index[self.axis] < self.samples, sample, ZERO)
        forward = Transform((padded,), int(FftKind.R2C), 0, (self.axis,), (to_int(self.length),))
        spectrum_domain = forward.get_result_domain(domain)
        first_axis = len(domain) - len(filter_shape)
        bins = map(
            signals.broadcast_index, make_coordinates(spectrum_domain)[first_axis:], filter_shape
        )
        product = multiply_complex(RESULT, make_dense_loads(1, list(bins), tuple(filter_shape), 2))
        output = replace_extent(domain, self.axis, self.crop_count)
        index[self.axis] -= self.crop_begin
        in_crop = make_in_range(index[self.axis], 0, self.crop_count)
        stores = make_dense_stores(
            2, index, output, [apply_op(Op.MUL, RESULT[0], self.scale)], in_crop
        )
        inverse = replace(forward, values=product, kind=int(FftKind.C2R), inverse=1, stores=stores)
        pairs = zip(filter_shape, spectrum_domain[first_axis:], strict=True)
        broadcasts = make_and(
            *(make_or(make_equal(own, 1), make_equal(own, full)) for own, full in pairs)
        )
        requirement = Requirement(broadcasts, "the filter does not broadcast to the spectrum")
        inputs = signal_shape, (*filter_shape, to_int(2))
        return _make_node(dtype, inputs, output, domain, [forward, inverse], requirement)


LEGACY_OPS = LegacyFft, LegacyStft, LegacyInverseStft, LegacyConvolution
