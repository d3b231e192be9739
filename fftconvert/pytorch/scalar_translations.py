"""ONNX translations of Python arithmetic on sizes, where the exporter's are missing or inexact."""

import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir
import torch
from onnx_ir import DataType
from onnxscript import opset18 as op
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

_LOG2_ARGUMENT = "fftconvert.log2_argument"
_POWERS_OF_TWO = [1 << k for k in range(31)]
"""TensorRT computes no Log or Pow of a size, so both use this table."""


def _to_float(x: Any) -> Any:
    return op.Cast(x, to=DataType.FLOAT)


def _translate_log2(x: Any) -> Any:
    result = op.Div(op.Log(_to_float(x)), math.log(2))
    result.meta[_LOG2_ARGUMENT] = x
    return result


def _translate_rounding(op_type: str | None, x: Any) -> Any:
    """Round by the operator `op_type`, or toward 0. A logarithm's argument must be 1 or more."""
    if op_type != "Round" and (argument := x.meta.get(_LOG2_ARGUMENT)) is not None:
        if argument.producer().op_type == "Cast":
            argument = argument.producer().inputs[0]
        else:
            argument = _translate_rounding(op_type, argument)
        bounds = _POWERS_OF_TWO if op_type == "Ceil" else [2 * n - 1 for n in _POWERS_OF_TWO]
        is_above = op.Greater(op.Cast(argument, to=DataType.INT64), op.Constant(value_ints=bounds))
        return op.ReduceSum(op.Cast(is_above, to=DataType.INT64), keepdims=0)
    return op.Cast(getattr(op, op_type)(x) if op_type else x, to=DataType.INT64)


def _translate_power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        return base**exponent
    if isinstance(base, int) and base == 2 and exponent.dtype == DataType.INT64:
        return op.Gather(op.Constant(value_ints=_POWERS_OF_TWO), exponent)
    if isinstance(exponent, int) and exponent > 0 and base.dtype == DataType.INT64:
        return base if exponent == 1 else op.Mul(base, _translate_power(base, exponent - 1))
    return op.Pow(base, exponent)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    math.ceil: lambda x: _translate_rounding("Ceil", x),
    math.floor: lambda x: _translate_rounding("Floor", x),
    math.trunc: lambda x: _translate_rounding(None, x),
    round: lambda x, digits=None: _translate_rounding("Round", x),
    torch._sym_log2: _translate_log2,
    torch._sym_sqrt: lambda x: op.Sqrt(_to_float(x)),
    operator.pow: _translate_power,
    operator.lshift: lambda x, count: op.Mul(x, _translate_power(2, count)),
    operator.rshift: lambda x, count: op.Div(x, _translate_power(2, count)),
}


def fix_floor_divisions(model: onnx_ir.Model, program: ExportedProgram) -> None:
    """Round down each quotient of sizes that may be negative. The exporter rounds toward 0."""
    names = {
        node.name
        for node in program.graph.find_nodes(op="call_function", target=operator.floordiv)
        if not all(
            statically_known_true(x >= 0)
            for x in torch.fx.map_arg(node.args, lambda n: n.meta["val"])
        )
    }
    for node in list(model.graph):
        if node.op_type == "Div" and node.outputs[0].name in names:
            remainder = onnx_ir.node("Mod", node.inputs)
            multiple = onnx_ir.node("Sub", [node.inputs[0], remainder.outputs[0]])
            node.prepend([remainder, multiple])
            node.replace_input_with(0, multiple.outputs[0])
