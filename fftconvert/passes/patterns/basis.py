"""Matches a windowed DFT stored as constant weights, in one node or in one node per part."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from ...graph.index_map import is_view
from ...graph.ir import (
    Array,
    Node,
    Value,
    get_constant,
    get_dtype,
    get_other_input,
    get_rank,
    peek_constant,
)
from ...graph.labeled_value import BIN, PART, SAMPLE, LabeledValue
from ...graph.protos import GENERATED_PREFIX, get_display_name
from ..heuristics import MAX_BASIS_ERROR, MIN_BASIS_BINS, MIN_BASIS_TAPS
from ..matches import IstftSpec, StftSpec, TransformCorrection, TransformMatch
from .basis_fit import Basis, fit_basis, get_candidate_lengths, has_common_window
from .cursor import Cursor
from .framing import match_framing
from .linear import AxisSplits, LinearForm, iterate_linear_forms
from .registry import MatchRegistry

type _RowIndex = tuple[slice | int, ...]
_TOLERANCES: dict[int, float] = {
    TensorProto.FLOAT: 1e-6,
    TensorProto.DOUBLE: 1e-6,
    TensorProto.FLOAT16: 1e-3,
}
"""By weight type, a few units of rounding. Training changes weights by much more."""


@dataclass(frozen=True)
class _Part:
    """The weight rows of the real or the imaginary part, and the graph's factor on them."""

    form: LinearForm
    rows: _RowIndex
    factor: float

    def select_rows(self, weights: Array) -> Array:
        return self.form.arrange_weights(weights)[self.rows]


@dataclass(frozen=True)
class _Layout:
    """A candidate assignment of weight rows to parts, with the tensors that it implies."""

    parts: tuple[_Part, _Part]
    spectra: tuple[LabeledValue, ...]
    signal: LabeledValue
    nodes: tuple[Node, ...]


def _has_dft_size(form: LinearForm, bin_count: int) -> bool:
    is_large = bin_count >= MIN_BASIS_BINS and form.tap_count >= MIN_BASIS_TAPS
    return is_large and bool(get_candidate_lengths(bin_count, form.tap_count))


def _iterate_single_node_layouts(form: LinearForm) -> Iterator[_Layout]:
    """Yield the layouts with both parts in `form`: stacked, interleaved, or on a separate axis."""
    options: list[tuple[AxisSplits, _RowIndex, _RowIndex]] = []
    match list(form.channels.items()):
        case [(axis, row_count)] if row_count % 2 == 0:
            bin_count = row_count // 2
            options = [
                ({axis: {PART: 2, BIN: bin_count}}, (np.s_[:bin_count],), (np.s_[bin_count:],)),
                ({axis: {BIN: bin_count, PART: 2}}, (np.s_[::2],), (np.s_[1::2],)),
            ]
        case [(part_axis, 2), (axis, bin_count)]:
            options = [({part_axis: {PART: 2}, axis: {BIN: bin_count}}, np.s_[0, :], np.s_[1, :])]
        case [(axis, bin_count), (part_axis, 2)]:
            options = [({part_axis: {PART: 2}, axis: {BIN: bin_count}}, np.s_[:, 0], np.s_[:, 1])]
    for splits, first_rows, second_rows in options:
        if _has_dft_size(form, bin_count):
            parts = _Part(form, first_rows, form.factor), _Part(form, second_rows, form.factor)
            yield _Layout(parts, (form.label_spectrum(splits),), form.label_signal(), (form.node,))


def _find_signal(form: LinearForm, registry: MatchRegistry) -> Cursor:
    """Return a cursor at the signal, beyond adjacent views and, for a synthesis, scalar factors."""
    cursor = Cursor(registry, form.label_signal(), (form.node,))
    return (
        cursor.extend_forward() if form.is_synthesis else cursor.extend_backward(over_scales=False)
    )


def _iterate_consumers_through_views(value: Value) -> Iterator[Node]:
    pending = value.outputs[::-1]
    while pending:
        if is_view(node := pending.pop()):
            pending += node.outputs[0].outputs[::-1]
        else:
            yield node


def _has_same_layout(first: LabeledValue, second: LabeledValue) -> bool:
    """Compare labels and static extents. Dynamic extents may come from two different inputs."""
    shapes = {tuple(d if isinstance(d, int) else None for d in t.shape) for t in (first, second)}
    return first.labels == second.labels and len(shapes) == 1


def _find_sibling_nodes(form: LinearForm, signal: Cursor, join: Node | None) -> list[Node]:
    """Return the consumers of `signal`, or for a synthesis the other producer that `join` reads."""
    if not form.is_synthesis:
        return list(_iterate_consumers_through_views(signal.value))
    if join is None or signal.scale.powers:
        return []
    if get_rank(value := get_other_input(join, signal.value)) != len(signal.tensor.shape):
        return []
    node = (
        Cursor(signal.registry, signal.tensor.replace_value(value)).extend_backward().get_producer()
    )
    return [node] if node else []


def _make_whole_part(form: LinearForm, signal: Cursor, join: Node | None) -> _Part:
    is_subtracted = join and join.op == "Sub" and signal.value is join.inputs[1]
    return _Part(form, (), form.factor * signal.scale.factor * (-1 if is_subtracted else 1))


def _iterate_two_node_layouts(form: LinearForm, registry: MatchRegistry) -> Iterator[_Layout]:
    """Yield the layouts whose two nodes read one signal, or whose outputs meet in an Add or Sub."""
    (axis, bin_count), *other_channels = form.channels.items()
    if other_channels or not _has_dft_size(form, bin_count):
        return
    first = _find_signal(form, registry)
    join = first.get_consumer("Add", "Sub") if form.is_synthesis else None
    for node in _find_sibling_nodes(form, first, join):
        if node is form.node or node.scope is not form.node.scope or node in registry.nodes:
            continue
        if not (sibling := next((f for f in iterate_linear_forms(node) if f == form), None)):
            continue
        second = _find_signal(sibling, registry)
        is_joined = second.get_consumer() is join if join else second.value is first.value
        if (
            not is_joined
            or not _has_same_layout(first.tensor, second.tensor)
            or second.scale.powers
        ):
            continue
        spectra = tuple(f.label_spectrum({axis: {BIN: bin_count}}) for f in (form, sibling))
        if _has_same_layout(*spectra):
            parts = _make_whole_part(form, first, join), _make_whole_part(sibling, second, join)
            signal = first.tensor.replace_value(join.outputs[0]) if join else first.tensor
            nodes = (*first.nodes, *second.nodes, *([join] if join else []))
            yield _Layout(parts, spectra, signal, nodes)


def _may_be_basis(layout: _Layout) -> bool:
    """Test a few rows, which rejects most learned weights without reading them entirely."""
    first, second = layout.parts
    first_weights = peek_constant(first.form.weights)
    is_shared = second.form.weights is first.form.weights
    second_weights = first_weights if is_shared else peek_constant(second.form.weights)
    if first_weights is None or second_weights is None:
        return False
    return has_common_window(first.select_rows(first_weights), second.select_rows(second_weights))


def _fit_layout(layout: _Layout) -> tuple[Basis, bool] | None:
    """Return the basis that fits `layout`, and whether its imaginary part comes first."""
    if not _may_be_basis(layout):
        return None
    matrices = []
    for part in layout.parts:
        if (weights := get_constant(part.form.weights)) is None:
            return None
        matrices.append(part.select_rows(weights).astype(np.float64) * part.factor)
    form = layout.parts[0].form
    tolerance = _TOLERANCES[get_dtype(form.weights)]
    for is_swapped, (real, imaginary) in ((False, matrices), (True, matrices[::-1])):
        if basis := fit_basis(real + 1j * imaginary, tolerance, is_synthesis=form.is_synthesis):
            return basis, is_swapped
    return None


def _make_correction(basis: Basis, layout: _Layout, is_swapped: bool) -> TransformCorrection | None:
    """Return None if `basis` is a plain STFT or inverse STFT."""
    form = layout.parts[0].form
    gains = basis.gains / basis.compute_standard_gains(is_synthesis=form.is_synthesis)
    bin_counts = [basis.length // 2 + 1, *([] if form.is_synthesis else [basis.length])]
    has_all_bins = not basis.first_bin and len(gains) in bin_counts
    # A dense inverse is canonicalized too, so that it can merge with a following overlap-add.
    is_direct = not form.is_synthesis or (form.hop and len({t.shape for t in layout.spectra}) == 1)
    if has_all_bins and is_direct and (gains == 1).all() and not is_swapped:
        return None
    return TransformCorrection(None, gains, basis.first_bin, is_swapped, basis.dc_nyquist_terms)


def _make_spec(basis: Basis, form: LinearForm) -> StftSpec | IstftSpec:
    zero_count = basis.length - form.tap_count
    window = np.pad(basis.window, (0, zero_count))
    hop = form.hop or basis.length
    padding = form.pads[0], form.pads[1] + zero_count
    if form.is_synthesis:
        return IstftSpec(window, hop, basis.is_conjugate, padding)
    is_onesided = basis.first_bin + len(basis.gains) <= basis.length // 2 + 1
    return StftSpec(basis.length, hop, window, is_onesided, basis.is_conjugate, padding=padding)


def _make_match(
    layout: _Layout, basis: Basis, is_swapped: bool, registry: MatchRegistry
) -> TransformMatch:
    form = layout.parts[0].form
    spectra = layout.spectra
    if len(spectra) == 2:  # Each tensor holds one part, so their order expresses a swap.
        real, imaginary = spectra[::-1] if is_swapped else spectra
        spectra = replace(real, crop={PART: (0, 1)}), replace(imaginary, crop={PART: (1, 2)})
        is_swapped = False
    spec = _make_spec(basis, form)
    if form.is_synthesis:
        match = TransformMatch(spec, form.node, spectra, (layout.signal,), layout.nodes)
    else:
        before = Cursor(registry, layout.signal, layout.nodes).extend_backward(over_scales=False)
        match = TransformMatch(spec, form.node, (before.tensor,), spectra, before.nodes)
    match = replace(match, is_optional=True, correction=_make_correction(basis, layout, is_swapped))
    if not basis.is_within_rounding:
        skip_reason = (
            f"The weights of {form.node.op} '{get_display_name(form.node.proto)}' are near a DFT "
            f"of length {basis.length}, but differ by {basis.error:.1e} of their peak; that "
            f"exceeds their rounding error or the limit of {MAX_BASIS_ERROR:g}, so they stay."
        )
        return replace(match, skip_reason=skip_reason, is_near_miss=True)
    if basis.error > _TOLERANCES[TensorProto.FLOAT]:
        match = replace(match, weight_error=basis.error)
    if form.hop or form.is_synthesis:
        return match
    return match_framing(match, SAMPLE, registry) or match


def match_basis(node: Node, registry: MatchRegistry) -> TransformMatch | None:
    """Return the first interpretation of the weights as a DFT, or else the first near miss."""
    if node.name.startswith(GENERATED_PREFIX):
        return None
    near_miss = None
    for form in iterate_linear_forms(node):
        if get_dtype(form.weights) not in _TOLERANCES:
            continue
        layouts = *_iterate_single_node_layouts(form), *_iterate_two_node_layouts(form, registry)
        for layout in layouts:
            if fitted := _fit_layout(layout):
                match = _make_match(layout, *fitted, registry)
                if not match.is_near_miss:
                    return match
                near_miss = near_miss or match
    return near_miss
