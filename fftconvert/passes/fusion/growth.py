"""Chooses which producers and consumers of a match its fused node contains."""

from collections.abc import Callable
from dataclasses import replace

from fftconvert_plugins.compiler.factor import find_prime_factors
from fftconvert_plugins.compiler.planning.plan import MAX_MULTI_AXIS_POINTS
from fftconvert_plugins.compiler.planning.search import MAX_PRIME_RADIX
from fftconvert_plugins.ir.fft_spec import FftKind

from ...graph.dims import make_max_dim
from ...graph.dtypes import has_index_dtype
from ...graph.ir import Node, get_op_type, get_shape
from ...graph.labeled_value import FRAME, PART, SAMPLE
from ..heuristics import MAX_UNROLLED_EXTENT
from ..matches import DftSpec, StftSpec, TransformMatch
from .budget import UnfusableError
from .elementwise import REDUCTION_OPERATORS, VALUE_TYPES
from .fusion_graph import FusionGraph, PlannedNode
from .operators import FUSABLE_OP_TYPES, get_reduced_axes, get_short_filter_taps, is_mode_product
from .region import Region


def _is_row_reduction(node: Node, match: TransformMatch) -> bool:
    """Whether `node` reduces within one transformed row, as the mean of a frame does."""
    source = match.sources[0]
    match match.transform:
        case DftSpec(axes=(axis,), lengths=(int(length),)):
            rows = [source.get_extent(label) for label in source.order if label not in (axis, PART)]
        case StftSpec(length=int(length)):
            rows = [
                source.get_extent(label) for label in source.order if label not in (SAMPLE, PART)
            ]
            rows.append(make_max_dim(match.results[0].get_extent(FRAME), 0))
        case _:
            return False
    *row_sizes, reduced_size = get_shape(node.inputs[0]) or ()
    # A longer transform takes several kernels, each of which would repeat the reduction.
    max_size = 2 * length if length <= MAX_MULTI_AXIS_POINTS else 0
    return (
        isinstance(reduced_size, int)
        and reduced_size <= max_size
        and get_reduced_axes(node) == [len(row_sizes)]
        and [size for size in row_sizes if size != 1] == [size for size in rows if size != 1]
    )


def _is_prologue_candidate(node: Node, match: TransformMatch) -> bool:
    """Whether the producer `node` is cheap to compute while the transform loads its input."""
    if get_op_type(node) not in REDUCTION_OPERATORS:
        return (
            get_op_type(node) in FUSABLE_OP_TYPES
            or is_mode_product(node)
            or bool(get_short_filter_taps(node))
        )
    try:
        sizes = [(get_shape(node.inputs[0]) or ())[axis] for axis in get_reduced_axes(node)]
    except UnfusableError:
        return False
    is_short = len(sizes) == 1 and sizes[0] in range(MAX_UNROLLED_EXTENT + 1)
    return is_short or _is_row_reduction(node, match)


def _make_complex_match(match: TransformMatch) -> TransformMatch:
    """Return a two-sided real transform as a complex one, so that an inverse can follow it.

    Other matches are returned as they are. So is a length that needs cuFFT or Bluestein's
    algorithm, where the doubled arithmetic costs more than fusion saves.
    """
    if not (isinstance(spec := match.transform, DftSpec) and spec.is_twosided):
        return match
    if all(
        isinstance(n, int) and max(find_prime_factors(n), default=1) <= MAX_PRIME_RADIX
        for n in spec.lengths
    ):
        return replace(match, transform=replace(spec, kind=FftKind.C2C, is_twosided=False))
    return match


def grow_fused_node(graph: FusionGraph, match: TransformMatch) -> PlannedNode:
    """Return the fused node that starts at `match`.

    The region grows forward first, because that determines which producers only it uses.
    """
    if match.dtype not in VALUE_TYPES:
        raise UnfusableError("its type is fp64")
    complex_match = _make_complex_match(match)

    def grow_region(may_fuse: Callable[[Node], bool], *, is_complex: bool) -> Region:
        region = Region(graph, complex_match if is_complex else match, may_fuse)
        region.matches[0] = match
        region.grow_forward(adds_parts=is_complex)
        return region

    # Complex arithmetic on real values pays off only if it fuses more pairs of transforms.
    is_complex = False
    region = grow_region(graph.is_cheap_to_recompute, is_complex=False)
    if complex_match is not match or any(node.op in ("Concat", "Pad") for node in region.stops):
        complex_region = grow_region(graph.is_cheap_to_recompute, is_complex=True)
        is_complex = complex_region.transform_pair_count > region.transform_pair_count
        region = complex_region if is_complex else region
    prologue = graph.find_private_producers(
        region.members, lambda node: _is_prologue_candidate(node, match)
    )
    try:
        if not prologue.issubset(region.backward.nodes):
            region = grow_region(
                lambda node: node in prologue or graph.is_cheap_to_recompute(node),
                is_complex=is_complex,
            )
        return region.plan_node()
    except UnfusableError as error:
        bare_region = Region(graph, match, lambda node: False)
        bare_region.add_stores()
        planned = bare_region.plan_node()
        nodes = (region.members | prologue) - planned.replaced
        excluded = sorted(nodes, key=lambda n: (has_index_dtype(n.outputs[0]), n.position))
        return replace(planned, stops=dict.fromkeys(excluded[:1], str(error)))
