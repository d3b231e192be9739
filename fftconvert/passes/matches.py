"""Transform specifications, and the matches that bind them to nodes and values of a graph.

Pattern matching creates them; fusion and lowering consume them. FRAME, BIN, SAMPLE and PART are
axis labels.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from onnx import TensorProto

from fftconvert_plugins.ir.fft_spec import FftKind

from ..graph.dims import Dim, Shape
from ..graph.ir import Array, Node, get_dtype
from ..graph.labeled_value import BIN, LabeledValue
from ..graph.protos import get_display_name
from ..graph.scale import ONE, Scale


def _format_dim(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) else "?"


@dataclass(frozen=True)
class DftSpec:
    """An unnormalized DFT times `scale`. `axes` holds axis labels, with the real axis last.

    The source is truncated or zero-padded to `lengths`.
    """

    kind: FftKind
    axes: tuple[int, ...]
    lengths: Shape
    inverse: bool = False
    is_twosided: bool = False
    """Whether the result is the two-sided spectrum of a real input."""
    scale: Scale = ONE

    def get_extents(self, *, output: bool) -> Shape:
        """Return the extents of the transformed axes in the output, or else in the input."""
        is_onesided = self.kind is (FftKind.R2C if output else FftKind.C2R) and not self.is_twosided
        return (*self.lengths[:-1], self.lengths[-1] // 2 + 1) if is_onesided else self.lengths

    def __str__(self) -> str:
        is_onesided = self.kind is not FftKind.C2C and not self.is_twosided
        name = ("i" if self.inverse else "") + ("rfft" if is_onesided else "fft")
        lengths = "x".join(map(_format_dim, self.lengths))
        return f"{name} {lengths} of real input" if self.is_twosided else f"{name} {lengths}"


@dataclass(frozen=True, eq=False)
class StftSpec:
    """Maps SAMPLE to FRAME and BIN. A non-constant window is the match's second source."""

    length: Dim
    hop: Dim
    window: Array | None = None
    onesided: bool = True
    conjugate: bool = False
    scale: Scale = ONE
    padding: tuple[int, int] = (0, 0)
    """The number of zeros added before and after the signal."""

    def __str__(self) -> str:
        return f"STFT {_format_dim(self.length)}/{_format_dim(self.hop)}"


@dataclass(frozen=True, eq=False)
class OverlapAddSpec:
    """Maps FRAME and BIN to SAMPLE, and keeps `sample_count` samples from index `begin`.

    With `repeat_count`, the result is a window envelope: one frame, added that many times. The
    frame is `frame` if it is constant, and otherwise the match's source.
    """

    hop: int
    begin: int
    sample_count: Dim
    repeat_count: Dim | None = None
    frame: Array | None = None

    def __str__(self) -> str:
        return (
            f"{'overlap-add' if self.repeat_count is None else 'window envelope'}, hop {self.hop}"
        )


@dataclass(frozen=True, eq=False)
class IstftSpec:
    """Maps FRAME and BIN to SAMPLE. The source is complex, or a real and an imaginary tensor."""

    window: Array
    """Includes the transform's scale."""
    hop: int
    conjugate: bool = False
    crop: tuple[int, int] = (0, 0)
    """The number of samples dropped at the start and at the end."""

    def __str__(self) -> str:
        return f"inverse STFT {len(self.window)}/{self.hop}"


@dataclass(frozen=True)
class ComplexProductSpec:
    conjugate: bool

    def __str__(self) -> str:
        return "complex product"


@dataclass(frozen=True, eq=False)
class TableSpec:
    """A constant result: a window, a mel filter bank, or a transform of constants."""

    values: Array
    folded_transform: TransformSpec | None = None

    def __str__(self) -> str:
        if self.folded_transform:
            return f"{self.folded_transform} of a constant"
        return f"table {'x'.join(map(str, self.values.shape))}"


@dataclass(frozen=True)
class CosineWindowSpec:
    """Element i is the sum over k of coefficients[k] * cos(2 pi k i / period)."""

    coefficients: tuple[float, ...]
    size: Dim
    period: Dim

    def __str__(self) -> str:
        return f"window {_format_dim(self.size)}"


type TransformSpec = (
    DftSpec
    | StftSpec
    | OverlapAddSpec
    | IstftSpec
    | ComplexProductSpec
    | TableSpec
    | CosineWindowSpec
)


@dataclass(frozen=True, eq=False)
class TransformCorrection:
    """Steps around a matched transform that no target lowers.

    Canonicalization emits them as standard operators, and the plain transform is matched again.
    """

    sample_range: tuple[int, Dim] | None = None
    """The start and stop of the samples that are framed; None for all samples."""
    gains: Array | None = None
    """One factor for each BIN of the matched value."""
    first_bin: int = 0
    is_swapped: bool = False
    """Whether the imaginary part precedes the real part."""
    dc_nyquist_terms: Array | None = None
    """Complex, [bins, 1 or 2]: the weights by which each bin's parts add to DC and Nyquist."""


@dataclass(frozen=True, eq=False)
class TransformMatch:
    """One transform in a graph: its specification, its nodes, and its source and result values."""

    transform: TransformSpec
    root: Node
    """The node at which the match started. Reports use its name."""
    sources: tuple[LabeledValue, ...]
    results: tuple[LabeledValue, ...]
    nodes: tuple[Node, ...]
    """The matched nodes. A node that has other consumers stays in the graph after lowering."""
    is_optional: bool = False
    """Whether TensorRT accepts the nodes unchanged, so that lowering affects only speed."""
    correction: TransformCorrection | None = None
    weight_error: float = 0.0
    """The largest difference between inexact weights and the transform, relative to their peak."""
    skip_reason: str = ""
    """If set, no target lowers the match."""
    is_near_miss: bool = False
    """Whether the weights only approximate a DFT. The match is then reported and not lowered."""

    @cached_property
    def name(self) -> str:
        return get_display_name(self.root.proto)

    @property
    def dtype(self) -> int:
        return get_dtype(self.results[0].value)

    @property
    def lengths(self) -> dict[int, Dim]:
        """The length of each transformed axis by label. It is empty except for a DFT or an STFT."""
        if isinstance(spec := self.transform, DftSpec):
            return dict(zip(spec.axes, spec.lengths, strict=True))
        return {BIN: spec.length} if isinstance(spec, StftSpec) else {}

    @property
    def weight_type(self) -> str:
        """The type whose rounding causes `weight_error`."""
        return "float16" if self.dtype == TensorProto.FLOAT16 else "float32"
