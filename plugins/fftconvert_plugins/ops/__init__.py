"""The plugin operators: their attributes, their shapes, and their results in float64."""

from .base import OpDefinition
from .fft import FftOp
from .fused import FusedSpectral
from .legacy_v1 import LEGACY_OPS

OP_DEFINITIONS: dict[str, type[OpDefinition]] = {
    definition.NAME: definition for definition in (FftOp, FusedSpectral, *LEGACY_OPS)
}

__all__ = ["OP_DEFINITIONS", "FftOp", "FusedSpectral", "OpDefinition"]
