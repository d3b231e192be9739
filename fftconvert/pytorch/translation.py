"""Translates a module of real tensors to an ONNX model, with PyTorch's exporter."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules
from torch.export import Dim, ExportedProgram

from .failures import format_user_location, translate_errors
from .float64 import protect_near_identities, record_python_floats, restore_float64_scalars
from .lowering import RealModule, to_pairs
from .scalar_translations import TRANSLATIONS, fix_floor_divisions
from .source import TracedModule

_EXACT_RULES = [
    rules.cast_constant_of_shape_rule,
    rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule,
    rules.fuse_batchnorm_into_conv_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_static_scatter_nd_rule,
    rules.no_op_transpose_rule,
    rules.remove_optional_bias_from_conv_rule,
    rules.remove_optional_bias_from_conv_transpose_rule,
    rules.squeeze_reshape_1d_rule,
    rules.transpose_transpose_rule,
]
"""The exporter's default rules are inexact: they remove `+ 1e-8` as if it were `+ 0`."""


@dataclass(frozen=True)
class InterfaceNames:
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Translation:
    names: InterfaceNames
    node_origins: dict[str, str]
    """The operator type and source location of each node, by its name."""
    real_program: ExportedProgram
    """The trace that was translated, which has guards of its own."""


def _simplify_model(model: onnx_ir.Model) -> None:
    passes.InlinePass()(model)
    restore_float64_scalars(model)
    for _ in range(2):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        rewriter.rewrite(model, _EXACT_RULES)
    protect_near_identities(model)
    onnx_ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)


def _rename_interface(graph: onnx_ir.Graph, names: InterfaceNames) -> None:
    reserved = {*names.inputs, *names.outputs}
    node_outputs = (value for node in graph.all_nodes() for value in node.outputs)
    for value in (*graph.initializers.values(), *node_outputs):
        if value.name in reserved:
            value.name = f"{value.name}/inner"
    for value, name in zip(
        (*graph.inputs, *graph.outputs), names.inputs + names.outputs, strict=True
    ):
        value.name = name


def translate_module(
    module: RealModule,
    source: TracedModule,
    names: InterfaceNames,
    opset: int,
    path: Path,
) -> Translation:
    """Write `module` to `path`, with the example inputs and the dynamic axes of `source`."""
    axes = source.axes
    labels: list[dict[int, str]] = [{} for _ in source.tensors]
    for axis in axes:
        labels[axis.input_index][axis.index] = axis.name
    dynamic = tuple(dict.fromkeys(input_labels, Dim.DYNAMIC) for input_labels in labels)
    inputs = tuple(to_pairs(tensor).cpu().contiguous() for tensor in source.tensors)
    with translate_errors("trace the module on real tensors"):
        program = torch.export.export(
            module, inputs, dynamic_shapes=(dynamic,) if axes else None, strict=False
        )
    with translate_errors("translate the module"), record_python_floats():
        result = torch.onnx.export(
            program,
            dynamic_shapes=labels if axes else None,
            opset_version=opset,
            custom_translation_table=TRANSLATIONS,
            optimize=False,
            verbose=False,
        )
        fix_floor_divisions(result.model, result.exported_program)
        _simplify_model(result.model)
    graph = result.model.graph
    _rename_interface(graph, names)
    origins = {
        node.name: node.op_type
        + format_user_location(node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))
        for node in graph.all_nodes()
    }
    # Stack traces would disclose the paths and the source code of the exporting machine.
    passes.ClearMetadataAndDocStringPass()(result.model)
    result.save(path)
    return Translation(names, origins, program)
