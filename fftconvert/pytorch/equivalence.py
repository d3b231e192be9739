"""Proves by value numbering that two traces compute the same outputs at one set of input shapes."""

from collections.abc import Hashable, Sequence
from typing import Any, override

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from .axes import get_input_nodes
from .complex_tensor import is_same_shape
from .lowering import get_constant_placeholders

_RESIZING_OPERATORS = (
    *("adaptive_avg_pool", "alias", "clone", "contiguous", "detach", "expand", "lift_fresh"),
    *("repeat.", "reshape", "upsample_", "view.default"),
)
"""Name prefixes of operators that are the identity if they keep the shape of their input."""


def _get_crop_starts(name: str, args: Sequence[Any]) -> dict[int, Any] | None:
    """Return the first index on each axis, if the operator `name` only crops `args[0]`."""
    if name == "slice.Tensor":
        defaults: list[Any] = [None, 0, 0, None, 1]
        tensor, axis, start, _, step = [*args, *defaults[len(args) :]]
        extent = tensor.shape[axis]
        is_static = isinstance(extent, int) and isinstance(start or 0, int)
        if is_static and step == 1:
            return {axis % tensor.ndim: slice(start, None).indices(extent)[0]}
    elif name == "narrow.default" and isinstance(args[2], int) and args[2] >= 0:
        return {args[1] % args[0].ndim: args[2]}
    elif name in ("pad.default", "constant_pad_nd.default"):
        is_crop = all(isinstance(amount, int) and amount <= 0 for amount in args[1])
        starts = {args[0].ndim - 1 - i: -amount for i, amount in enumerate(args[1][::2])}
        return starts if is_crop else None
    return None


class _ValueTable:
    """Gives equal numbers to tensors that the same operators compute from the same operands."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._objects: dict[int, tuple[Any, int]] = {}
        """Keyed by `id`. Each entry keeps its object alive, so that the key is not reused."""
        self.state: int | None = None
        """Numbers the sequence of in-place updates so far, on which every later read depends."""

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._objects

    def intern_key(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def assign_key(self, value: Any, key: Hashable) -> None:
        self._objects[id(value)] = value, self.intern_key(key)

    def assign_alias(self, value: Any, source: Any) -> None:
        self._objects[id(value)] = value, self._objects[id(source)][1]

    def get_key(self, values: Any) -> Hashable:
        """Return the structure of `values`, with a number for each tensor and subgraph."""
        return repr(fx.node.map_aggregate(values, self._get_leaf_key))

    def _get_leaf_key(self, leaf: Any) -> str:
        entry = self._objects.get(id(leaf))
        return f"%{entry[1]}" if entry else repr(leaf)


class _NumberingInterpreter(fx.Interpreter):
    """Runs a graph on fake tensors, and numbers every result in `table`."""

    def __init__(self, module: fx.GraphModule, table: _ValueTable) -> None:
        super().__init__(module)
        self._table = table

    @override
    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = super().get_attr(target, args, kwargs)

        def run_subgraph(*operands: Any) -> Any:
            for index, operand in enumerate(operands):
                if isinstance(operand, Tensor) and operand not in self._table:  # A loop variable.
                    self._table.assign_key(operand, ("operand", index))
            results = _NumberingInterpreter(module, self._table).run(*operands)
            self._table.assign_key(run_subgraph, self._table.get_key(results))
            return results

        return run_subgraph

    @override
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = target.__name__
        if name.startswith(("_assert", "sym_constrain")):
            return None
        result = target(*args, **kwargs)
        # Integer arithmetic has no number, and a wrapper such as autocast returns numbered tensors.
        if not isinstance(target, torch._ops.OperatorBase) or name.startswith("wrap_with"):
            return result
        if name == "cat.default":
            operands = [x for x in args[0] if not any(is_same_shape([n], [0]) for n in x.shape)]
            if len(operands) == 1 and operands[0].dtype == result.dtype:
                self._table.assign_alias(result, operands[0])
                return result
        starts = _get_crop_starts(name, args)
        is_resizing = starts is not None or name.startswith(_RESIZING_OPERATORS)
        if is_resizing and is_same_shape(result.shape, args[0].shape):
            self._table.assign_alias(result, args[0])
            return result
        if starts is not None:
            offsets = [starts.get(axis, 0) for axis in range(result.ndim)]
            name, args, kwargs = "crop", (args[0], offsets, list(result.shape)), {}
        key = name, self._table.get_key((args, kwargs)), self._table.state
        if isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable:
            self._table.state = self._table.intern_key(key)
        for index, leaf in enumerate(pytree.tree_leaves(result)):
            if isinstance(leaf, Tensor):
                self._table.assign_key(leaf, (key, index, leaf.dtype))
        return result


def _number_outputs(
    program: ExportedProgram, shapes: Sequence[Sequence[int]], table: _ValueTable
) -> Hashable:
    """Return the key of the outputs of `program` for inputs of `shapes`, or None if it fails."""
    weights, environment = get_constant_placeholders(program)
    tensors = dict(zip(get_input_nodes(program), shapes, strict=True))
    tensors |= {node: weight.shape for node, weight in weights.items()}
    keys: dict[fx.Node, Hashable] = {node: node.name for node in tensors}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.CONSTANT_TENSOR:  # Its name is only a serial number.
            keys[node] = weights[node].dtype, repr(weights[node].tolist())
    interpreter = _NumberingInterpreter(program.graph_module, table)
    table.state = None
    with FakeTensorMode(shape_env=ShapeEnv()):
        for node, shape in tensors.items():
            traced = node.meta["val"]
            environment[node] = torch.empty(shape, dtype=traced.dtype, device=traced.device)
            table.assign_key(environment[node], keys[node])
        try:
            return table.get_key(interpreter.run(initial_env=environment)), table.state
        except Exception:  # PyTorch's errors have no common base class.
            return None


def compare_programs(
    actual: ExportedProgram, expected: ExportedProgram, shapes: Sequence[Sequence[int]]
) -> bool | None:
    """Return whether the programs are equivalent at `shapes`, or None if `expected` fails there.

    Operators that are the identity at `shapes`, such as a pad of 0, are ignored.
    """
    table = _ValueTable()
    expected_key = _number_outputs(expected, shapes, table)
    return None if expected_key is None else _number_outputs(actual, shapes, table) == expected_key
