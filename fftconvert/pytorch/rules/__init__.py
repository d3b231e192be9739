"""The lowering rules. Each expresses one PyTorch operator on complex tensors in real operators."""

# Importing these modules registers their rules.
from . import elementwise, linear, products, reductions, solvers, spectral  # noqa: F401
from .table import Call, UnsupportedCallError, find_rule

__all__ = ["Call", "UnsupportedCallError", "find_rule"]
