"""Lowers a transform match to stages, either as a node's first or after an earlier transform."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fftconvert_plugins.ir.expr import RESULT, ZERO, apply_op, make_constant, make_where, to_real
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ir.signals import apply_window, locate_conjugate_bin
from fftconvert_plugins.ir.stages import Domain, OverlapAdd, Transform
from fftconvert_plugins.symbolic.indexing import make_coordinates
from fftconvert_plugins.symbolic.integers import Int, make_and, make_in_range, to_int
from fftconvert_plugins.symbolic.node import FALSE, TRUE, Expr, Op

from ...graph.ir import Value
from ...graph.labeled_value import BIN, FRAME, PART, SAMPLE, LabeledValue
from ...graph.scale import ONE, Scale
from ..matches import DftSpec, IstftSpec, OverlapAddSpec, StftSpec, TransformMatch
from .backward import BackwardTracer, get_port_index
from .budget import UnfusableError
from .elements import Elements, PredicatedElement, StageGroup, StageInput, reshape_elements
from .shape_map import SymbolicShapeMap

type _Image = tuple[Expr, Sequence[Int], Sequence[Expr]]
"""A condition, an index in a stage's domain, and the complex parts that belong at that index."""


@dataclass
class _StageBuilder:
    """Makes the stages of a match whose input has this `domain` and whose outputs are `results`."""

    shapes: SymbolicShapeMap
    results: Sequence[LabeledValue]
    domain: Domain
    axes: dict[int, int]
    """The axis of `domain` for each axis label of the match."""

    @property
    def positions(self) -> dict[int, Int]:
        points = make_coordinates(self.domain)
        return {label: points[axis] for label, axis in self.axes.items()}

    def scale_parts(self, parts: Sequence[Expr], scale: Scale, conjugate: bool) -> tuple[Expr, ...]:
        factor: Expr = make_constant(scale.factor)
        for dim, power in scale.powers:
            factor = apply_op(
                Op.MUL, apply_op(Op.POW, to_real(self.shapes.convert_dim(dim)), power), factor
            )
        factors = factor, apply_op(Op.MUL, factor, -1.0 if conjugate else 1.0)
        return tuple(apply_op(Op.MUL, *pair) for pair in zip(parts, factors, strict=False))

    def _iterate_elements(self, port: LabeledValue, image: _Image) -> Iterator[PredicatedElement]:
        condition, index, parts = image
        for part, value in enumerate(parts):
            positions = {label: index[axis] for label, axis in self.axes.items()}
            positions[PART] = to_int(part)
            is_kept = condition
            for label, bounds in port.crop.items():
                start, stop = self.shapes.convert_shape(bounds)
                is_kept = make_and(is_kept, make_in_range(positions[label], start, stop))
                positions[label] -= start
            if any(n != 1 and port.labels[i] not in positions for i, n in enumerate(port.shape)):
                raise UnfusableError("its result is broadcast")
            if is_kept != FALSE:
                yield PredicatedElement(is_kept, get_port_index(port, positions), value)

    def _make_results(self, images: Sequence[_Image]) -> dict[Value, Elements]:
        results = {}
        for port in self.results:
            elements = [item for image in images for item in self._iterate_elements(port, image)]
            shapes = self.shapes.convert_shape(port.shape), self.shapes.get_shape(port.value)
            results[port.value] = reshape_elements(elements, *shapes)
        return results

    def make_transform(
        self, dft: DftSpec, parts: Sequence[Expr], conjugate: bool = False
    ) -> StageGroup:
        """The scale is applied on the side where a cuFFT fallback needs a copy kernel anyway."""
        is_real = dft.kind is FftKind.C2R
        values = self.scale_parts(parts, dft.scale if is_real else ONE, conjugate=False)
        axes = tuple(self.axes[label] for label in dft.axes)
        lengths = self.shapes.convert_shape(dft.lengths)
        stage = Transform(values, int(dft.kind), int(dft.inverse), axes, lengths)
        index = make_coordinates(stage.get_result_domain(self.domain))
        parts = RESULT[:1] if is_real else self.scale_parts(RESULT, dft.scale, conjugate)
        images: list[_Image] = [(TRUE, index, parts)]
        if dft.is_twosided:
            mirror = locate_conjugate_bin(index, dict(zip(axes, lengths, strict=True)))
            images.append((*mirror, (parts[0], apply_op(Op.NEG, parts[1]))))
        return StageGroup([stage], self._make_results(images))

    def make_overlap_add(self, spec: OverlapAddSpec, value: Expr) -> StageGroup:
        axis = self.axes[SAMPLE] = self.axes[BIN]
        stage = OverlapAdd((value,), self.axes[FRAME], axis, spec.hop)
        domain = stage.get_result_domain(self.domain)
        count = self.shapes.convert_dim(spec.sample_count)
        if (
            spec.hop > self.domain[axis].constant_term
            or (domain[axis] >= count + spec.begin) != TRUE
        ):
            raise UnfusableError("its frames leave gaps")
        index = make_coordinates(domain)
        index[axis] -= spec.begin
        image = make_in_range(index[axis], 0, count), index, RESULT[:1]
        return StageGroup([stage], self._make_results([image]))


def _make_builder(
    shapes: SymbolicShapeMap, match: TransformMatch, sizes: Mapping[int, Int]
) -> _StageBuilder:
    """Return a builder whose domain has the source's axes, with `sizes` for some labels."""
    source = match.sources[0]
    labels = [label for label in source.order if label not in (PART, SAMPLE)]
    labels += [label for label in sizes if label not in labels]
    domain = tuple(
        sizes.get(label) or shapes.convert_dim(source.get_extent(label)) for label in labels
    )
    return _StageBuilder(
        shapes, match.results, domain, {label: i for i, label in enumerate(labels)}
    )


def _trace_parts(
    backward: BackwardTracer, match: TransformMatch, positions: dict[int, Int], count: int
) -> list[Expr]:
    """Return `count` complex parts from one or two sources. Missing elements and parts are zero."""
    parts = [ZERO] * count
    is_split = len(match.sources) > 1
    for part in range(count if is_split or match.sources[0].get_extent(PART) == 2 else 1):
        port = match.sources[part if is_split else 0]
        sizes = backward.shapes.convert_shape(map(port.get_extent, positions))
        is_inside = make_and(*map(Int.__lt__, positions.values(), sizes))
        parts[part] = make_where(
            is_inside, backward.trace_port(port, positions | {PART: to_int(part)}), ZERO
        )
    return parts


def _make_stft(
    backward: BackwardTracer, match: TransformMatch, stft: StftSpec
) -> tuple[Domain, StageGroup]:
    shapes = backward.shapes
    signal = match.sources[0]
    length, hop, sample_count = shapes.convert_shape(
        (stft.length, stft.hop, signal.get_extent(SAMPLE))
    )
    padded_count = sample_count + sum(stft.padding)
    length_text = f" of {length.static_value}" if length.static_value else ""
    shapes.require(padded_count >= length, f"the signal is shorter than a frame{length_text}")
    builder = _make_builder(shapes, match, {FRAME: (padded_count - length) // hop + 1, BIN: length})
    positions = builder.positions
    tap = positions.pop(BIN)
    positions[SAMPLE] = positions.pop(FRAME) * hop + tap - stft.padding[0]
    is_inside = make_in_range(positions[SAMPLE], 0, sample_count) if any(stft.padding) else TRUE
    is_complex = signal.get_extent(PART) == 2
    parts = [
        make_where(is_inside, backward.trace_port(signal, positions | {PART: to_int(part)}), ZERO)
        for part in range(1 + is_complex)
    ]
    scale = stft.scale
    if len(match.sources) > 1:
        parts = [
            apply_op(Op.MUL, x, backward.trace_port(match.sources[1], {BIN: tap})) for x in parts
        ]
    elif stft.window is not None:
        parts = [apply_window(x, tap, stft.window * scale.factor) for x in parts]
        scale = replace(scale, factor=1.0)
    if is_complex and stft.onesided:
        crop = {BIN: (0, stft.length // 2 + 1)}
        builder.results = [replace(port, crop={**port.crop, **crop}) for port in match.results]
    kind = FftKind.C2C if is_complex else FftKind.R2C
    dft = DftSpec(
        kind, (BIN,), (stft.length,), is_twosided=not (is_complex or stft.onesided), scale=scale
    )
    return builder.domain, builder.make_transform(dft, parts, stft.conjugate)


def _make_istft(
    backward: BackwardTracer, match: TransformMatch, spec: IstftSpec
) -> tuple[Domain, StageGroup]:
    length = len(spec.window)
    frame_count = match.sources[0].get_extent(FRAME)
    sizes = {FRAME: backward.shapes.convert_dim(frame_count), BIN: to_int(length // 2 + 1)}
    builder = _make_builder(backward.shapes, match, sizes)
    parts = _trace_parts(backward, match, builder.positions, 2)
    values = builder.scale_parts(parts, ONE, spec.conjugate)
    stage = Transform(values, int(FftKind.C2R), 1, (builder.axes[BIN],), (to_int(length),))
    frames = replace(builder, domain=stage.get_result_domain(builder.domain))
    sample_count = (frame_count - 1) * spec.hop + length - sum(spec.crop)
    value = apply_window(RESULT[0], frames.positions[BIN], spec.window)
    group = frames.make_overlap_add(OverlapAddSpec(spec.hop, spec.crop[0], sample_count), value)
    return builder.domain, replace(group, stages=[stage, *group.stages])


def make_first_stages(backward: BackwardTracer, match: TransformMatch) -> tuple[Domain, StageGroup]:
    """Return the domain and the stages of a fused node that starts at `match`."""
    if isinstance(spec := match.transform, StftSpec):
        return _make_stft(backward, match, spec)
    if isinstance(spec, IstftSpec):
        return _make_istft(backward, match, spec)
    assert isinstance(spec, DftSpec)
    sizes = backward.shapes.convert_shape(spec.get_extents(output=False))
    builder = _make_builder(backward.shapes, match, dict(zip(spec.axes, sizes, strict=True)))
    parts = _trace_parts(backward, match, builder.positions, 1 + (spec.kind is not FftKind.R2C))
    return builder.domain, builder.make_transform(spec, parts)


def _match_in_place(port: LabeledValue, source: StageInput) -> tuple[dict[int, int], list[Expr]]:
    """Return the axes and parts of `port`, which must hold the last result in its own order."""
    sizes = source.shapes.convert_shape(port.shape)
    elements = reshape_elements(source.elements, source.shapes.get_shape(port.value), sizes)
    labels = {axis: port.labels[axis] for axis, size in enumerate(sizes) if size.static_value != 1}
    locations = [{label: item.index[axis] for axis, label in labels.items()} for item in elements]
    parts = [location.pop(PART, to_int(0)).static_value for location in locations]
    first = locations[0]
    points = make_coordinates(source.domain)
    axes = {
        label: points.index(i) for label, i in first.items() if label is not None and i in points
    }
    # Each axis of `port` must be one domain axis, and the elements may differ only in their part.
    if not (
        len(set(axes.values())) == len(first) == sum(bool(point.leaves) for point in points)
        and all(element.condition == TRUE for element in elements)
        and all(location == first for location in locations)
        and set(parts) == set(range(len(elements)))
    ):
        raise UnfusableError("its input is the previous transform's result in another order")
    return axes, [elements[parts.index(part)].value for part in range(len(elements))]


def make_next_stages(match: TransformMatch, source: StageInput) -> StageGroup:
    """Return the stages of `match`, whose input `source` is computed inside the fused node."""
    last = source.stages[-1]
    spec = match.transform
    axes, parts = _match_in_place(match.sources[0], source)
    builder = _StageBuilder(source.shapes, match.results, source.domain, axes)
    if isinstance(last, Transform) and isinstance(spec, DftSpec):
        sizes = tuple(source.domain[axes[label]] for label in spec.axes if label in axes)
        if sizes == source.shapes.convert_shape(spec.get_extents(output=False)):
            return builder.make_transform(
                spec, [*parts, ZERO][: 1 + (spec.kind is not FftKind.R2C)]
            )
    if isinstance(last, Transform) and isinstance(spec, OverlapAddSpec):
        is_frame = (
            last.kind != FftKind.R2C
            and last.axes == (axes.get(BIN),)
            and last.lengths[0].static_value
        )
        if is_frame and FRAME in axes and spec.repeat_count is None:
            return builder.make_overlap_add(spec, parts[0])
    raise UnfusableError("it does not continue along the previous transform's axes")
