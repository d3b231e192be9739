"""Rewrites that precede lowering. Each plans a list of Edits from a ModelAnalysis."""

from ..layout.pointwise_conv import rewrite_pointwise_convs
from . import legalize
from .assignments import rewrite_assignments
from .factored_dft import rewrite_factored_dfts
from .foreign import rewrite_foreign_operators
from .masked_division import rewrite_masked_divisions
from .resize import rewrite_dynamic_resizes
from .standard_ops import expand_corrections
from .zero_guard import guard_zero_bins

REWRITES = (
    rewrite_foreign_operators,
    legalize.add_squeeze_axes,
    rewrite_masked_divisions,
    rewrite_factored_dfts,
    expand_corrections,
    rewrite_assignments,
    legalize.fold_unsupported_constants,
    legalize.remove_scalar_reductions,
    legalize.expand_col2im,
    rewrite_dynamic_resizes,
    rewrite_pointwise_convs,
    guard_zero_bins,
)
"""In priority order: a rewrite runs only when none before it has anything to change."""
