"""Finds a constant dft_length that contradicts the shapes which the model declares.

Exporters have written both wrong lengths and wrong shapes, so neither can be repaired.
"""

from dataclasses import dataclass

from ..dims import Dim, DimSource, evaluate_dim, get_dim_symbols, make_dim_symbol
from ..ir import Node, Scope, Value, ValueInfo, get_known_shape, get_op_type, get_rank, get_shape
from ..node_parameters import get_dft_axis, get_scalar_input
from .propagation import infer_shapes
from .stored_shapes import has_false_shape


@dataclass(frozen=True)
class ConstantLengthDft:
    node: Node
    axis: int
    length: int

    @property
    def known_false_extent(self) -> Dim | None:
        """The output extent that opset-20 exports store for a one-sided DFT: that of its input."""
        if not self.node.attrs.get("onesided"):
            return None
        signal = self.node.inputs[0]
        stored = self.node.scope.get_stored_shape(signal) or ()
        extent = stored[self.axis] if len(stored) == get_rank(signal) else None
        return extent if isinstance(extent, int) else get_known_shape(signal)[self.axis]


def match_constant_length(node: Node) -> ConstantLengthDft | None:
    if get_op_type(node) != "DFT" or not isinstance(length := get_scalar_input(node, 1), int):
        return None
    axis = get_dft_axis(node)
    axis_count = get_rank(node.inputs[0])
    if isinstance(axis, int) and -axis_count <= axis < axis_count:
        return ConstantLengthDft(node, axis % axis_count, length)
    return None


def _infer_with_symbols(main: Scope, dfts: dict[Dim, ConstantLengthDft]) -> list[Node]:
    """Infer the model again, with its key in `dfts` as the output extent of each DFT."""
    symbols = {id(dft.node.proto): dim for dim, dft in dfts.items()}

    def replace_extent(node: Node, info: ValueInfo) -> None:
        if (dim := symbols.get(id(node.proto))) is not None and info.shape:
            axis = dfts[dim].axis
            info.shape = (*info.shape[:axis], dim, *info.shape[axis + 1 :])

    return list(infer_shapes(main.model, info_hook=replace_extent).iterate_nodes())


def _find_mismatched_dft(dim: Dim, stored: int, dfts: dict[Dim, ConstantLengthDft]) -> Node | None:
    """Return the DFT that makes `dim` differ from `stored`, unless the known export fault does."""
    symbols = get_dim_symbols(dim)
    causes = {key: dft for key, dft in dfts.items() if key in symbols}
    if not causes:
        return None
    extents = {key: n for key, dft in causes.items() if (n := dft.known_false_extent) is not None}
    if len(extents) == len(symbols) and evaluate_dim(dim, extents.__getitem__) == stored:
        return None
    return next(iter(causes.values())).node


def _explain_mismatch(
    scope: Scope, value: Value, symbolic_value: Value, dfts: dict[Dim, ConstantLengthDft]
) -> tuple[Node, str] | None:
    """Return the DFT that gives `value` another extent than its stored one, and the evidence."""
    shapes = (
        scope.get_stored_shape(value) or (),
        get_shape(value) or (),
        get_shape(symbolic_value) or (),
    )
    if len(set(map(len, shapes))) > 1:
        return None
    for stored, inferred, dim in zip(*shapes, strict=True):
        if (
            isinstance(stored, int)
            and isinstance(inferred, int)
            and stored != inferred
            and (node := _find_mismatched_dft(dim, stored, dfts))
        ):
            return node, f"it gives '{value.name}' an extent of {inferred}, not {stored}"
    return None


def find_contradicted_lengths(main: Scope) -> list[tuple[Node, str]]:
    """Return each DFT whose length contradicts a stored shape, with the evidence."""
    nodes = list(main.iterate_nodes())
    dfts: dict[Dim, ConstantLengthDft] = {
        make_dim_symbol(DimSource(f"dft{index}")): dft
        for index, dft in enumerate(filter(None, map(match_constant_length, nodes)))
    }
    if not dfts:
        return []
    false_values = {v for node in nodes for v in node.outputs if has_false_shape(node, v)}
    if not false_values:
        return []
    evidence: dict[Node, str] = {}
    # Downstream of a false shape, stored shapes prove nothing until the next constant length.
    tainted: set[Value] = set()
    for node, symbolic_node in zip(nodes, _infer_with_symbols(main, dfts), strict=False):
        is_downstream = not (tainted.isdisjoint(node.inputs) or match_constant_length(node))
        for value, symbolic_value in zip(node.outputs, symbolic_node.outputs, strict=True):
            if is_downstream or value in false_values:
                tainted.add(value)
                if not is_downstream and (
                    mismatch := _explain_mismatch(node.scope, value, symbolic_value, dfts)
                ):
                    evidence.setdefault(*mismatch)
    return list(evidence.items())
