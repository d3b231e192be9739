"""Scalar factors, which exporters often compute from extents."""

from __future__ import annotations

from dataclasses import dataclass

from .dims import Dim, SymbolicDim, get_dim_lower_bound
from .dtypes import has_index_dtype, is_lossless_cast, is_wide_float
from .ir import Value, get_constant, get_elements, get_op_type, get_producer, get_shape
from .op_traits import Trait, has_trait

# Exporters round factors such as sqrt(n) to fp32, so a product that should be 1 is only near it.
_UNITY_TOLERANCE = 2.5e-7


@dataclass(frozen=True)
class Scale:
    """`factor` times the product of each extent in `powers`, raised to its exponent."""

    factor: float = 1.0
    powers: tuple[tuple[SymbolicDim, float], ...] = ()

    @staticmethod
    def from_extent(extent: Dim) -> Scale:
        return Scale(extent) if isinstance(extent, int) else Scale(1.0, ((extent, 1.0),))

    def __mul__(self, other: Scale) -> Scale:
        exponents = dict(self.powers)
        for extent, exponent in other.powers:
            exponents[extent] = exponents.get(extent, 0) + exponent
        factor = self.factor * other.factor
        powers = tuple((extent, exponent) for extent, exponent in exponents.items() if exponent)
        return Scale(1.0 if abs(factor - 1) < _UNITY_TOLERANCE else factor, powers)

    def __pow__(self, exponent: float) -> Scale:
        return Scale(self.factor**exponent, tuple((e, p * exponent) for e, p in self.powers))


ONE = Scale()


def get_scalar_constant(value: Value | None) -> float | None:
    """Return the content of `value`, if it is a real constant with one element."""
    extents = None if value is None else get_shape(value)
    array = None if extents is None or any(dim != 1 for dim in extents) else get_constant(value)
    return None if array is None or array.dtype.kind in "cOSU" else float(array.item())


def match_scale(value: Value, max_depth: int = 16) -> Scale | None:
    """Return the scalar `value` as a Scale, if it is a nonzero product of constants and extents."""
    if (factor := get_scalar_constant(value)) is not None:
        return Scale(factor) if 1e-30 < abs(factor) < 1e30 else None
    if has_index_dtype(value):
        dims = get_elements(value) or []
        return (
            Scale.from_extent(dims[0])
            if len(dims) == 1 and get_dim_lower_bound(dims[0]) >= 0
            else None
        )
    node = get_producer(value)
    if node is None or not is_wide_float(value) or not max_depth:
        return None
    op_type = get_op_type(node)
    is_identity = is_lossless_cast(node) or has_trait(op_type, Trait.RESHAPE)
    if not (is_identity or op_type in ("Sqrt", "Reciprocal", "Mul", "Div")):
        return None
    if (first := match_scale(node.inputs[0], max_depth - 1)) is None:
        return None
    if op_type in ("Mul", "Div"):
        # Halving the depth keeps the recursion polynomial when both operands share a producer.
        second = match_scale(node.inputs[1], max_depth // 2)
        return second and first * second ** (1 if op_type == "Mul" else -1)
    if op_type == "Sqrt":
        return first**0.5 if first.factor > 0 else None
    return first**-1 if op_type == "Reciprocal" else first
