"""Interprets a traced program by the lowering rules, so that a retrace has only real tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ..errors import UsageError
from .axes import get_input_nodes
from .complex_tensor import ComplexTensor
from .failures import make_export_error, translate_errors
from .float64 import FP32_ATTRIBUTE_OPERATORS
from .fourier import TRANSFORMS
from .rounding import ROUNDING_MODES, find_ratio
from .rules import Call, UnsupportedCallError, find_rule
from .scatter import emit_gathered_sum, make_gather_table

_LAYOUT_QUERIES = torch.ops.aten.sym_stride.int, torch.ops.aten.sym_storage_offset.default
"""The rules do not preserve strides, so these keep the values of the first trace."""
_WINDOWS = {f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")}
_LINALG_HINT = "; write it with solve, inv or cholesky, or pass its result as an input"
_CONSTANT_FACTORIES = {*_WINDOWS, "fft_fftfreq", "fft_rfftfreq"}


def to_pairs(value: Any) -> Any:
    """Return a ComplexTensor or complex Tensor as real `[..., 2]`, and any other `value` as is."""
    if isinstance(value, ComplexTensor):
        return value.pairs
    if isinstance(value, Tensor) and value.is_complex():
        return torch.view_as_real(value.resolve_conj())
    return value


def _has_complex(values: Any) -> bool:
    return any(
        isinstance(x, complex)
        or (isinstance(x, Tensor) and x.is_complex())
        or (isinstance(x, torch.dtype) and x.is_complex)
        for x in pytree.tree_leaves(values)
    )


def _to_rule_operand(value: Any, traced: Any) -> Any:
    return ComplexTensor(value) if isinstance(traced, Tensor) and traced.is_complex() else value


def _has_inexact_float(values: Any) -> bool:
    """Whether `values` hold a float64 tensor and a Python float that fp32 would round."""
    leaves = pytree.tree_leaves(values)
    has_float64 = any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in leaves)
    return has_float64 and any(isinstance(x, float) and float(np.float32(x)) != x for x in leaves)


def _restrict_decomposition(
    decomposition: Callable[..., Any], *predicates: Callable[[Any], bool]
) -> Callable[..., Any]:
    """Return a decomposition that applies only to arguments that satisfy one of `predicates`."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        is_needed = any(predicate((args, kwargs)) for predicate in predicates)
        return decomposition(*args, **kwargs) if is_needed else NotImplemented

    return decompose


def functionalize_program(program: ExportedProgram) -> ExportedProgram:
    """Remove mutations, and decompose the operators that cannot be translated as they are."""
    for shape_env in {x.meta["val"].fake_mode.shape_env for x in get_input_nodes(program)} - {None}:
        # torch.export.load lists an extent such as 2 * n among the symbols, and then fails on it.
        shape_env.var_to_range = {
            key: bounds for key, bounds in shape_env.var_to_range.items() if key.is_Symbol
        }
    defaults = dict(torch.export.default_decompositions().items())
    fp32_limited = torch._decomp.get_decompositions(FP32_ATTRIBUTE_OPERATORS)
    fp32_limited |= {
        op: f
        for op, f in defaults.items()
        if getattr(op, "overloadpacket", None) in FP32_ATTRIBUTE_OPERATORS
    }
    table = {}
    for op, decomposition in (fp32_limited | defaults).items():
        predicates = [_has_complex] if op in defaults and not find_rule(op) else []
        predicates += [_has_inexact_float] if op in fp32_limited else []
        if predicates:
            table[op] = _restrict_decomposition(decomposition, *predicates)
    table |= {getattr(torch.ops.aten, f"fft_{name}").default: f for name, f in TRANSFORMS.items()}
    einsum = torch.ops.aten.einsum.default

    def decompose_einsum(equation: str, tensors: list[Tensor], **options: Any) -> Any:
        return (
            defaults[einsum](equation, tensors, **options) if len(tensors) > 2 else NotImplemented
        )

    return program.run_decompositions(table | {einsum: decompose_einsum})


class _LoweringInterpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, tables: Mapping[fx.Node, Tensor]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self._tables = tables

    @override
    def run_node(self, node: fx.Node) -> Any:
        traced = node.meta.get("val")
        if node.op == "placeholder":
            return _to_rule_operand(super().run_node(node), traced)
        if node.op == "get_attr":
            attribute = super().run_node(node)
            if isinstance(attribute, fx.GraphModule):
                return lambda *args: pytree.tree_map(
                    to_pairs, _LoweringInterpreter(attribute, {}).run(*args)
                )
            return _to_rule_operand(to_pairs(attribute), attribute)
        if node.op != "call_function":
            return super().run_node(node)
        try:
            with self._set_current_node(node):
                return self._lower_call(node, traced)
        except Exception as error:
            raise make_export_error(error, node) from error

    def _evaluate_size(self, traced: Any) -> Any:
        """Compute the SymInt `traced`, of the first trace, from the extents of the inputs."""
        extents = {
            symbol.node.expr: extent
            for node in self.graph.find_nodes(op="placeholder")
            if isinstance(node.meta.get("val"), Tensor)
            for symbol, extent in zip(node.meta["val"].shape, self.env[node].shape, strict=True)
            if isinstance(symbol, torch.SymInt)
        }
        return sympy_interp(PythonReferenceAnalysis, extents, traced.node.expr)

    def _lower_call(self, node: fx.Node, traced: Any) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        # ONNX has no devices, and rules make their tensors on the CPU.
        kwargs = {name: value for name, value in kwargs.items() if name != "device"}
        if node.target is torch.ops.higher_order.with_effects and not args[1]._schema.returns:
            return None, None  # It prints or raises, and ONNX can do neither.
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            results = node.target(*pytree.tree_map(to_pairs, args), **kwargs)
            return [_to_rule_operand(*pair) for pair in zip(results, traced, strict=True)]
        is_rounding = node.target in ROUNDING_MODES and isinstance(traced, torch.SymInt)
        if is_rounding and (ratio := find_ratio(node.args[0], self.env.__getitem__)):
            return ratio.round(ROUNDING_MODES[node.target])
        if node.target in _LAYOUT_QUERIES:
            return self._evaluate_size(traced)
        if node in self._tables:
            return emit_gathered_sum(args[0], args[1], self._tables[node], args[3])
        is_complex = _has_complex([traced, *(n.meta.get("val") for n in node.all_input_nodes)])
        rule = find_rule(node.target)
        if rule and (is_complex or rule.applies_to_real):
            return rule.lower(Call.from_arguments(node.target, args, kwargs, traced))
        if is_complex and isinstance(node.target, torch._ops.OpOverload):
            hint = _LINALG_HINT if "linalg" in str(node.target) else ""
            raise UnsupportedCallError(f"there is no rule for it on complex tensors{hint}")
        return node.target(*args, **kwargs)


def _is_constant_factory(node: fx.Node) -> bool:
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    return name in _CONSTANT_FACTORIES and not node.all_input_nodes


def get_constant_placeholders(
    program: ExportedProgram,
) -> tuple[dict[fx.Node, Tensor], dict[fx.Node, Any]]:
    """Return the weights, and the non-tensor arguments that tracing specialized."""
    state = {**program.state_dict, **program.constants}
    weights = {}
    scalars: dict[fx.Node, Any] = {}
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.TOKEN:
            scalars[node] = None
        elif spec.kind is not InputKind.USER_INPUT:
            weights[node] = state[spec.target].detach()
        elif isinstance(node.meta["val"], torch.SymInt):
            raise UsageError(f"The input '{node.name}' is a dynamic integer; pass it as a tensor.")
        elif not isinstance(node.meta["val"], Tensor):
            scalars[node] = node.meta["val"]
    return weights, scalars


def compute_intermediates(
    program: ExportedProgram, inputs: Sequence[Tensor]
) -> dict[fx.Node, Tensor]:
    """Return every tensor that `program` computes from `inputs`, except uninitialized ones."""
    weights, scalars = get_constant_placeholders(program)
    environment = weights | scalars | dict(zip(get_input_nodes(program), inputs, strict=True))
    interpreter = fx.Interpreter(program.graph_module, garbage_collect_values=False)
    with translate_errors("run the traced program"):
        interpreter.run(initial_env=dict(environment))
    return {
        node: value
        for node, value in interpreter.env.items()
        if isinstance(value, Tensor) and node not in environment and "empty" not in str(node.target)
    }


class RealModule(torch.nn.Module):
    """A functional program that represents complex tensors as real `[..., 2]` throughout.

    It takes the input tensors of `program` in order, and returns `outputs`, by default its own.
    """

    def __init__(self, program: ExportedProgram, outputs: Sequence[fx.Node] = ()) -> None:
        super().__init__()
        weights, self._scalars = get_constant_placeholders(program)
        # ONNX's window operators have other coefficients, and fusion needs constant values.
        for node in filter(_is_constant_factory, program.graph.nodes):
            weights[node] = node.target(*node.args, **node.kwargs)
        candidates = ((node, make_gather_table(node, weights)) for node in program.graph.nodes)
        tables = {node: table for node, table in candidates if table is not None}
        for node, tensor in (weights | tables).items():
            self.register_buffer(node.name, to_pairs(tensor).cpu())
        specs = program.graph_signature.output_specs
        results = program.graph.output_node().args[0]
        self._program = program
        self._weights = list(weights)
        self._tables = list(tables)
        self._outputs = list(outputs) or [
            result
            for result, spec in zip(results, specs, strict=True)
            if spec.kind is OutputKind.USER_OUTPUT and isinstance(result, fx.Node | int | float)
        ]

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        environment = dict(zip(get_input_nodes(self._program), inputs, strict=True))
        # Extents that share a symbol in the program must share one in this trace too.
        extents: dict[str, Any] = {}
        for node, tensor in environment.items():
            for traced, extent in zip(node.meta["val"].shape, tensor.shape, strict=False):
                torch._check(extent == extents.setdefault(str(traced), extent))
        environment |= {node: getattr(self, node.name) for node in self._weights}
        operands = {
            node: _to_rule_operand(value, node.meta["val"]) for node, value in environment.items()
        }
        tables = {node: getattr(self, node.name) for node in self._tables}
        interpreter = _LoweringInterpreter(self._program.graph_module, tables)
        with fx.traceback.preserve_node_meta():
            interpreter.run(initial_env=operands | self._scalars)
        results = fx.map_arg(self._outputs, lambda node: to_pairs(interpreter.env[node]))
        return [x if isinstance(x, Tensor) else torch.full([], x) for x in results]
