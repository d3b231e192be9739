"""Rewrites a DFT that is factored into matrix products as one DFT node."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ...graph.dims import to_static_shape
from ...graph.ir import get_known_shape
from ...graph.labeled_value import BIN, PART, LabeledValue
from ...graph.protos import get_display_name
from ..analysis import ModelAnalysis
from ..heuristics import MAX_FACTORED_DFT_ERROR
from ..lowering.edits import Edit, make_shape_edits
from ..lowering.emitter import Emitter
from ..patterns.error_amplification import find_amplifying_consumer
from ..patterns.factored_dft import FactoredDft, find_factored_dfts
from ..patterns.linear_probe import PRODUCT_OP_TYPES
from .standard_ops import emit_dft_node

_FIRST_BATCH_LABEL = 100
"""The lower labels are those of the digits of an index."""


def _emit_transform(found: FactoredDft, name: str, emitter: Emitter) -> None:
    emitter.register_shape_sources(found.sources)
    shape = get_known_shape(found.sources[0])
    batch_shape = shape[: found.batch_rank]
    length = math.prod(to_static_shape(shape[found.batch_rank :]) or ())
    digits = sorted(found.digits)
    batch = [_FIRST_BATCH_LABEL + axis for axis in range(found.batch_rank)]
    parts = [LabeledValue.from_labels(x, [*batch, *found.digits]) for x in found.sources]
    rows = [emitter.arrange_value(x, [*batch, *digits], (*batch_shape, length, 1)) for x in parts]
    signal = emitter.emit_op("Concat", *rows, axis=-1) if rows[1:] else rows[0]
    value = emit_dft_node(
        emitter, signal, len(batch), length, inverse=found.is_inverse, onesided=False
    )
    value.inputs[0].name = name
    spectrum = LabeledValue.from_labels(value, [*batch, BIN, PART])
    for result in found.results:
        extents = {label: extent for label, extent in sorted(result.axes) if label != PART}
        tensor = emitter.slice_axis(spectrum, PART, result.parts.start, result.parts.stop)
        tensor = emitter.slice_axis(tensor, BIN, 0, math.prod(extents.values()))
        # An inverse DFT node divides by the length.
        gains = result.gains * (length if found.is_inverse else 1)
        if (gains != 1).any():
            tensor = emitter.multiply_axis(tensor, PART, gains)
        order = [*batch, *(label for label, _ in result.axes)]
        shape = get_known_shape(result.value)
        arranged = emitter.arrange_value(tensor.split_axis(BIN, extents), order, shape)
        emitter.replace_value(result.value, arranged)


def _is_replaceable(analysis: ModelAnalysis, found: FactoredDft) -> bool:
    """An inexact transform follows the rule for constant-weight DFTs, if its stages are such."""
    if (error := max(result.error for result in found.results)) < MAX_FACTORED_DFT_ERROR:
        return True
    stages = [match for match in analysis.matches if match.root in found.nodes]
    if error > MAX_FACTORED_DFT_ERROR + 2 * sum(match.weight_error for match in stages):
        return False
    results = tuple(LabeledValue.from_axis_indices(result.value) for result in found.results)
    whole = replace(stages[0], results=results)
    is_lifted = analysis.options.lift_float32_bases
    return is_lifted or not find_amplifying_consumer(whole, analysis.main, analysis.registry)


def rewrite_factored_dfts(analysis: ModelAnalysis) -> Iterator[Edit]:
    for found in filter(partial(_is_replaceable, analysis), find_factored_dfts(analysis.main)):
        products = sorted(
            (x for x in found.nodes if x.op in PRODUCT_OP_TYPES), key=lambda x: x.position
        )
        name = get_display_name(products[0].proto)
        results = [result.value for result in found.results]
        first = min((value.inputs[0] for value in results), key=lambda node: node.position)
        repair = f"read the {len(products)} matrix products from '{name}' on as one factored DFT"
        yield Edit(first, partial(_emit_transform, found, name), repair)
        yield from make_shape_edits(y for x in found.nodes for y in x.outputs if y not in results)
