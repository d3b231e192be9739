"""Decides whether an inexact constant-weight DFT can be replaced by an exact transform.

The two differ in every bin by a small fraction of the largest bin, which can exceed a small bin's
own value. The replacement is allowed only if every consumer, up to the model's outputs, provably
keeps the difference at that fraction. Any operator without a rule here counts as amplifying.
"""

from collections.abc import Mapping
from dataclasses import replace
from enum import IntEnum

import numpy as np

from ...graph.dtypes import FLOAT_DTYPES
from ...graph.einsum import get_product_subscripts
from ...graph.ir import (
    Node,
    Scope,
    Value,
    get_constant,
    get_dtype,
    get_op_type,
    get_optional_input,
    get_shape,
)
from ...graph.op_traits import Trait, get_op_types
from ...graph.protos import get_display_name
from ...graph.scale import get_scalar_constant
from ..dataflow import get_subgraph_outputs, iterate_topologically
from ..heuristics import MAX_EXPONENT, MAX_GAIN_RATIO
from ..matches import DftSpec, IstftSpec, StftSpec, TransformMatch
from .registry import MatchRegistry

_MIN_INACTIVE_CEILING = 1e30
"""Exporters write the largest float for a Clip that has no upper bound."""

_SELECTING_TRAITS = Trait.LAYOUT | Trait.GATHER | Trait.SCATTER | Trait.CAST
_SELECTING_OPS = {"Col2Im", "If", "Where", *get_op_types(_SELECTING_TRAITS)}
_ACCUMULATING_OPS = set(
    """Add AveragePool GlobalAveragePool GlobalMaxPool Max MaxPool Mean ReduceMax ReduceMean
    ReduceSum Sum""".split()
)
_LIPSCHITZ_OPS = {"Abs", "LeakyRelu", "Neg", "ReduceL1", "ReduceL2", "Relu", "Sub"}
_PRODUCT_OPS = {"Mul", "Div", *get_op_types(Trait.MATRIX_PRODUCT | Trait.CONVOLUTION)}


class Dependence(IntEnum):
    """How a value depends on the inexact transform's result."""

    WAVEFORM = 0
    """Lipschitz, in the time domain. The error follows the local amplitude, so any gain is safe."""
    SPECTRUM = 1
    """Lipschitz, in the frequency domain."""
    POWER = 2
    """A sum of squares of Lipschitz values, so its square root is Lipschitz again."""
    POLYNOMIAL = 3
    """Any other product. A root of it amplifies an error near zero."""


def _is_non_negative(value: Value) -> bool:
    array = get_constant(value)
    # A filter bank computed in float32 may contain tiny negative weights.
    return array is not None and bool((array >= -1e-6 * array.max(initial=0)).all())


def _has_uniform_gain(node: Node, factor: Value) -> bool:
    """Whether the operand `factor` scales all outputs of `node` by similar amounts."""
    if (array := get_constant(factor)) is None:
        extents = get_shape(factor)
        return extents is not None and all(extent == 1 for extent in extents)
    summed_axes: list[int] = []
    if node.op in ("Conv", "ConvTranspose"):
        summed_axes = [axis for axis in range(array.ndim) if axis != int(node.op != "Conv")]
    elif node.op not in ("Mul", "Div"):
        if (subscripts := get_product_subscripts(node)) is None:
            return False
        factor_axes = subscripts[node.inputs.index(factor)]
        summed_axes = [axis for axis, key in enumerate(factor_axes) if key not in subscripts[2]]
    gains = np.abs(array.astype(np.float64)).sum(tuple(summed_axes))
    return bool(gains.max(initial=0) <= MAX_GAIN_RATIO * gains[gains > 0].min(initial=np.inf))


def _propagate_product(node: Node, known: Mapping[Value, Dependence]) -> Dependence | None:
    if node.op == "Einsum" and len(node.inputs) != 2:
        return None
    left, right = node.inputs[:2]
    bias = get_optional_input(node, 2)
    if bias in known or (node.op == "Div" and right in known):
        return None
    if left in known and right in known:
        is_square = node.op == "Mul" and left is right and known[left] < Dependence.POWER
        return Dependence.POWER if is_square else Dependence.POLYNOMIAL
    data, factor = (left, right) if left in known else (right, left)
    # A matrix may itself be a transform, so its result counts as a spectrum.
    is_windowing = known[data] is Dependence.WAVEFORM and node.op in ("Mul", "Div")
    if is_windowing:
        return Dependence.WAVEFORM
    if not _has_uniform_gain(node, factor):
        return None
    if known[data] is Dependence.POWER and (bias or not _is_non_negative(factor)):
        return Dependence.POLYNOMIAL
    return max(known[data], Dependence.SPECTRUM)


def _propagate_power(base: Dependence, exponent: float | None) -> Dependence | None:
    if exponent is None or not (0.5 if base is Dependence.POWER else 1) <= exponent <= MAX_EXPONENT:
        return None
    if base is Dependence.POWER and exponent == 0.5:
        return Dependence.SPECTRUM
    if base < Dependence.POWER and exponent == 2:
        return Dependence.POWER
    return base if exponent == 1 else Dependence.POLYNOMIAL


def _propagate_node(node: Node, known: Mapping[Value, Dependence]) -> Dependence | None:
    """Return the dependence of `node`'s outputs, or None if the node may amplify the error."""
    op_type = get_op_type(node)
    operands = [*node.inputs, *get_subgraph_outputs(node)]
    dependences = {known[value] for value in operands if value in known}
    # The square root of a power plus a magnitude is not Lipschitz.
    is_mixed = Dependence.POWER in dependences and len(dependences) > 1
    joined = Dependence.POLYNOMIAL if is_mixed else max(dependences)
    signed = Dependence.POLYNOMIAL if joined is Dependence.POWER else joined
    if any(get_dtype(value) not in FLOAT_DTYPES for value in node.outputs):
        return None
    if op_type in _SELECTING_OPS:
        return joined
    if (
        op_type == "Clip"
    ):  # A ceiling compresses the large bins, relative to which the error is small.
        ceiling = (
            get_scalar_constant(node.inputs[2])
            if get_optional_input(node, 2)
            else node.attrs.get("max", np.inf)
        )
        return joined if (ceiling or 0) >= _MIN_INACTIVE_CEILING else None
    if op_type in _ACCUMULATING_OPS:
        offsets = (
            value
            for value in node.inputs
            if value not in known and get_dtype(value) in FLOAT_DTYPES
        )
        return joined if all(map(_is_non_negative, offsets)) else signed
    if op_type in _LIPSCHITZ_OPS:
        return signed
    if op_type in _PRODUCT_OPS:
        return _propagate_product(node, known)
    if op_type == "Pow":
        return _propagate_power(joined, get_scalar_constant(node.inputs[1]))
    exponents = {"Sqrt": 0.5, "ReduceSumSquare": 2}
    return _propagate_power(joined, exponents.get(op_type))


def _get_result_dependence(match: TransformMatch, source: Dependence) -> Dependence:
    """Return the dependence of a linear transform's result, given that of its source."""
    spec = match.transform
    if source >= Dependence.POWER:
        return Dependence.POLYNOMIAL
    if isinstance(spec, StftSpec) or (isinstance(spec, DftSpec) and not spec.inverse):
        return Dependence.SPECTRUM
    return Dependence.WAVEFORM if isinstance(spec, DftSpec | IstftSpec) else source


def find_amplifying_consumer(
    match: TransformMatch, main: Scope, registry: MatchRegistry
) -> Node | None:
    """Return the first node after `match` that is not known to preserve the size of its error."""
    initial = _get_result_dependence(match, Dependence.WAVEFORM)
    known = {result.value: initial for result in match.results}
    for node in iterate_topologically(main):
        read = node.inputs[:1] if node.op == "CastLike" else node.inputs
        inputs = [known[v] for v in (*read, *get_subgraph_outputs(node)) if v in known]
        if not inputs or get_op_type(node) in ("Shape", "Size"):
            continue
        dependence: Dependence | None = max(inputs)
        if later_match := registry.results.get(node.outputs[0]):
            dependence = _get_result_dependence(later_match, max(inputs))
        elif node not in registry.nodes:
            dependence = _propagate_node(node, known)
        if dependence is None:
            return node
        known |= dict.fromkeys(node.outputs, dependence)
    return None


def skip_if_amplified(
    match: TransformMatch, main: Scope, registry: MatchRegistry
) -> TransformMatch:
    """Return `match`, with a `skip_reason` if its weights are inexact and that error may matter."""
    if not match.weight_error or (node := find_amplifying_consumer(match, main, registry)) is None:
        return match
    reason = (
        f"its {match.weight_type} weights miss the true transform by {match.weight_error:.1e}, "
        f"which {node.op} '{get_display_name(node.proto)}' may amplify; "
        "--lift-float32-bases replaces them"
    )
    return replace(match, skip_reason=reason)
