"""The attributes that Conv, ConvTranspose and Col2Im share, with their defaults filled in."""

from dataclasses import dataclass

from .dims import Dim
from .ir import Node


@dataclass(frozen=True)
class SlidingAxis:
    """The parameters of a sliding window on one spatial axis."""

    stride: int
    dilation: int
    pads: tuple[int, int]
    output_padding: int

    def get_min_extent(self, kernel_size: Dim) -> Dim:
        """Return the input extent that gives one output: the dilated kernel size minus the pads."""
        return (kernel_size - 1) * self.dilation + 1 - sum(self.pads)


def get_sliding_axes(node: Node, axis_count: int) -> list[SlidingAxis]:
    """Return the spatial axes of `node`. Raises IndexError if an attribute is too short."""
    strides = node.attrs.get("strides", [1] * axis_count)
    dilations = node.attrs.get("dilations", [1] * axis_count)
    pads = node.attrs.get("pads", [0] * 2 * axis_count)
    output_padding = node.attrs.get("output_padding") or [0] * axis_count
    return [
        SlidingAxis(strides[i], dilations[i], (pads[i], pads[i + axis_count]), output_padding[i])
        for i in range(axis_count)
    ]


def get_col2im_axes(node: Node, axis_count: int) -> list[SlidingAxis] | None:
    """As `get_sliding_axes`, but None if an attribute has a wrong length or an invalid value."""
    lengths = {"strides": axis_count, "dilations": axis_count, "pads": 2 * axis_count}
    if any(len(node.attrs[name]) != n for name, n in lengths.items() if name in node.attrs):
        return None
    axes = get_sliding_axes(node, axis_count)
    is_valid = all(axis.stride > 0 and axis.dilation > 0 and min(axis.pads) >= 0 for axis in axes)
    return axes if is_valid else None
