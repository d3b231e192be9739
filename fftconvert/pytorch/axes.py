"""The dynamic axes of the inputs, and the variables that their extents depend on."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from traceback import FrameSummary
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from ..errors import ConversionError

UNBOUNDED_SIZE = 1 << 40
"""The maximum of a variable that declares none. No tensor in memory has a longer axis."""
_MAX_RUN_GROWTH = 16
"""The comparison runs the module at sizes up to this multiple of the example's."""


@dataclass(frozen=True)
class SizeVariable:
    """A size that the caller chooses. Several axes may depend on one variable."""

    symbol: sympy.Symbol
    name: str
    example: int
    minimum: int
    maximum: int

    def is_in_range(self, size: int) -> bool:
        return self.minimum <= size <= self.maximum

    def is_runnable(self, size: int) -> bool:
        """Whether `size` is in range and small enough for the numerical comparison."""
        return self.is_in_range(size) and size <= _MAX_RUN_GROWTH * self.example


type Sizes = dict[SizeVariable, int]
"""A value for every variable of a module."""


@dataclass(frozen=True)
class DynamicAxis:
    """Axis `index` of input tensor `input_index`, of extent `scale * variable + offset`."""

    input_index: int
    index: int
    name: str
    variable: SizeVariable
    scale: int
    offset: int

    def get_extent(self, sizes: Sizes) -> int:
        return self.scale * sizes[self.variable] + self.offset


def _is_required_dynamic(dim: Any) -> bool:
    return isinstance(dim, str | Dim) or getattr(dim, "type", None) is Dim.DYNAMIC.type


def remove_dim_constraints(dynamic_shapes: Any) -> Any:
    """Return `dynamic_shapes` with every named axis replaced by `Dim.AUTO` of the same range.

    torch.export rejects a named axis at any guard on it, even that a pad must fit. For `Dim.AUTO`
    it records the guards, which are then verified.
    """

    def convert_dim(dim: Any) -> Any:
        if isinstance(dim, Dim):
            return Dim.AUTO(min=dim.min, max=dim.max if isinstance(dim.max, int) else None)
        return Dim.AUTO if _is_required_dynamic(dim) else dim

    return pytree.tree_map(convert_dim, dynamic_shapes)


def collect_declared_dims(
    module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any
) -> dict[tuple[int, int], Any]:
    """Return the entries of `dynamic_shapes`, keyed by the tensor's `id` and the axis index."""

    def iterate_dims(value: Any, spec: Any) -> Iterator[tuple[tuple[int, int], Any]]:
        if not isinstance(spec, Mapping | Sequence):
            return
        items = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
        if isinstance(value, Tensor):
            yield from (((id(value), index % value.ndim), dim) for index, dim in items)
            return
        if not isinstance(spec, Mapping):
            value = pytree.tree_leaves(value, is_leaf=lambda x, root=value: x is not root)
        for key, child_spec in items:
            yield from iterate_dims(value[key], child_spec)

    bound = inspect.signature(module.forward).bind(*args, **kwargs)
    return dict(iterate_dims(dict(bound.arguments), dynamic_shapes))


def get_input_nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    """Return the placeholders of the user's input tensors."""
    names = program.graph_signature.user_inputs
    nodes = program.graph.find_nodes(op="placeholder")
    return [node for node in nodes if node.name in names and isinstance(node.meta["val"], Tensor)]


def get_guard_location(guard: Any) -> str:
    """Return `file:line`. PyTorch's own text truncates the file name."""
    frame = getattr(guard.sloc, "framework_loc", guard.sloc)
    return f"{frame.filename}:{frame.lineno}" if isinstance(frame, FrameSummary) else str(frame)


def _make_static_axis_error(node: torch.fx.Node, index: int) -> ConversionError:
    extent = int(node.meta["val"].shape[index])
    guards = node.meta["val"].fake_mode.shape_env.guards
    equalities = (g for g in guards if isinstance(g.expr, sympy.Eq) and extent in g.expr.args)
    location = next((f" at {get_guard_location(guard)}" for guard in equalities), "")
    return ConversionError(
        f"Axis {index} of '{node.name}' cannot be dynamic: "
        f"the module fixes it at {extent}{location}. Remove the axis from dynamic_shapes and "
        "export one model for each size, or call that code outside the module and pass its result "
        "as an input."
    )


def _get_declared_extent(dim: Any, traced_extent: Any) -> tuple[str | None, sympy.Expr]:
    """Return the axis name that `dim` declares, if any, and the extent as an expression."""
    if isinstance(dim, Dim):
        root = getattr(dim, "root", dim)  # A derived Dim, such as 2 * n, has a root.
        symbol = sympy.Symbol(root.__name__)
        return dim.__name__, symbol if root is dim else dim.fn(symbol)
    if isinstance(dim, str) and dim:
        return dim, sympy.Symbol(dim)
    return None, traced_extent.node.expr


def _make_variable(
    dim: Any, name: str, extent: sympy.Expr, example_extent: int
) -> tuple[SizeVariable, int, int]:
    """Return the variable, scale and offset of `extent`. A nonlinear extent is its own variable."""
    symbol = min(extent.free_symbols, key=str)
    if len(extent.free_symbols) > 1 or not extent.is_polynomial(symbol):
        symbol = extent = sympy.Dummy()
    scale = int(extent.coeff(symbol))
    offset = int(extent.subs(symbol, 0))
    root = getattr(dim, "root", dim)
    maximum = getattr(root, "max", None)
    variable = SizeVariable(
        symbol,
        getattr(root, "__name__", name),
        example=(example_extent - offset) // scale,
        minimum=getattr(root, "min", None) or 1,
        maximum=maximum if isinstance(maximum, int) else UNBOUNDED_SIZE,
    )
    return variable, scale, offset


def find_dynamic_axes(
    program: ExportedProgram,
    tensors: Sequence[Tensor],
    declared_dims: Mapping[tuple[int, int], Any],
) -> list[DynamicAxis]:
    """Return the axes that tracing left dynamic. Raises if it fixed one that must be dynamic."""
    axes = []
    variables: dict[sympy.Symbol, SizeVariable] = {}
    generated_names: dict[sympy.Expr, str] = {}
    inputs = zip(get_input_nodes(program), tensors, strict=False)
    for input_index, (node, tensor) in enumerate(inputs):
        for index, traced_extent in enumerate(node.meta["val"].shape):
            dim = declared_dims.get((id(tensor), index))
            if isinstance(traced_extent, int) or not traced_extent.node.expr.free_symbols:
                if _is_required_dynamic(dim):
                    raise _make_static_axis_error(node, index)
                continue
            name, extent = _get_declared_extent(dim, traced_extent)
            name = name or generated_names.setdefault(extent, f"{node.name}_axis_{index}")
            variable, scale, offset = _make_variable(dim, name, extent, tensor.shape[index])
            variable = variables.setdefault(variable.symbol, variable)
            axes.append(DynamicAxis(input_index, index, name, variable, scale, offset))
    return axes


def get_example_sizes(axes: Sequence[DynamicAxis]) -> Sizes:
    return {axis.variable: axis.variable.example for axis in axes}


def _list_alternative_values(variable: SizeVariable) -> list[int]:
    # An odd step comes first, to change the parity. The others suit strided models.
    n = variable.example
    values = [n + (n // 3 | 1), 2 * n, n // 2, *(n + 2**k for k in range(7)), n - 1]
    return [next(filter(variable.is_runnable, (v, 2 * n - v, *values)), n) for v in values]


def list_alternative_sizes(example: Sizes) -> list[Sizes]:
    """Return candidates for a second shape. Those that change every variable come first."""
    columns = {variable: _list_alternative_values(variable) for variable in example}
    rows = zip(*columns.values(), strict=True)
    candidates = [dict(zip(example, row, strict=True)) for row in rows]
    for variable, values in columns.items():
        candidates += [example | {variable: value} for value in values[:4]]
    return [sizes for sizes in candidates if sizes != example]
