"""Enumerates single-site mutants of the rewritten regions of a converted model."""

import re
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fftconvert.graph.io import load_model
from fftconvert.graph.plugin_nodes import read_definition
from fftconvert.graph.protos import iterate_graphs, iterate_nodes
from fftconvert.verification.graph_diff.model_index import ModelIndex
from fftconvert.verification.graph_diff.regions import GraphDiff
from fftconvert_plugins.ir.expr import make_constant
from fftconvert_plugins.ir.stages import collect_expressions, map_expressions
from fftconvert_plugins.ops import FusedSpectral
from fftconvert_plugins.symbolic.node import Op, walk_nodes

from .fault_injection import copy_model, set_definition

OPERATOR_MUTATIONS = {
    "Less": ["LessOrEqual", "Greater"],
    "LessOrEqual": ["Less", "GreaterOrEqual"],
    "Greater": ["GreaterOrEqual", "Less"],
    "GreaterOrEqual": ["Greater", "LessOrEqual"],
    "Equal": ["LessOrEqual", "GreaterOrEqual"],
    "Max": ["Min"],
    "Min": ["Max"],
    "least": ["most"],
    "most": ["least"],
}


@dataclass(frozen=True)
class Mutant:
    description: str
    output: str
    """The first output of the mutated node."""
    model: onnx.ModelProto
    is_indexing: bool
    """Whether only index arithmetic changed, which does not depend on the input values."""


def mutate_number(value, op_type):
    """Add 1 to an integer, scale an epsilon by 10 and another real by 1.5, and make 0 small."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + 1 if value < 2**31 - 1 else value - 1
    if not np.isfinite(value) or abs(value) > 1e38:
        return float(np.copysign(1e6, value))
    if value == 0:
        # A factor or a fill of 1e-6 would be within the tolerance on every input.
        return 1e-2 if op_type in ("Mul", "Where", "where") else 1e-6
    return value * (10 if abs(value) < 1e-6 else 1.5)


def find_node(model, output):
    return next(
        (graph, node)
        for graph in iterate_graphs(model.graph)
        for node in graph.node
        if output in node.output
    )


def find_scalars(model):
    """Return each one-element initializer and Constant by name."""
    tensors = {t.name: t for graph in iterate_graphs(model.graph) for t in graph.initializer}
    scalars = {}
    for node in iterate_nodes(model.graph):
        if node.op_type == "Constant":
            value = helper.get_attribute_value(node.attribute[0])
            if not isinstance(value, onnx.TensorProto):
                dtype = np.float32 if "float" in node.attribute[0].name else np.int64
                value = numpy_helper.from_array(np.array(value, dtype))
            tensors[node.output[0]] = value
    for name, tensor in tensors.items():
        if np.prod(tensor.dims) == 1:
            scalars[name] = numpy_helper.to_array(tensor)
    return scalars


def mutate_standard_node(model, node, scalars, model_index):
    """Each use of a shared constant is mutated separately."""
    output = node.output[0]
    is_indexing = output not in model_index.data_values and not model_index.is_float(output)
    for index, name in enumerate(node.input):
        if name in scalars and (node.op_type, index) != ("CastLike", 1):
            old = scalars[name].item()
            new = np.full_like(scalars[name], mutate_number(old, node.op_type))
            graph, target = find_node(mutant := copy_model(model), output)
            graph.initializer.append(numpy_helper.from_array(new, "mutated"))
            target.input[index] = "mutated"
            description = f"{node.op_type} input {index}: {old:g} -> {new.item():g}"
            is_index = isinstance(old, int) and (is_indexing or model_index.is_float(output))
            yield Mutant(description, output, mutant, is_index)
    for op_type in OPERATOR_MUTATIONS.get(node.op_type, ()):
        find_node(mutant := copy_model(model), output)[1].op_type = op_type
        yield Mutant(f"{node.op_type} -> {op_type}", output, mutant, is_indexing)
    for index, attribute in enumerate(node.attribute):
        target = find_node(mutant := copy_model(model), output)[1].attribute[index]
        if attribute.type == attribute.FLOAT:
            target.f = mutate_number(attribute.f, node.op_type)
        elif node.op_type == "ConstantOfShape":
            old = numpy_helper.to_array(attribute.t)
            target.t.CopyFrom(
                numpy_helper.from_array(np.full_like(old, mutate_number(old.item(), node.op_type)))
            )
        else:
            continue
        yield Mutant(f"{node.op_type} attribute {attribute.name}", output, mutant, is_indexing)


def mutate_expression(expression):
    """Yield descriptions and replacements. A real is mutated through the node that reads it."""
    op, args = expression.op, expression.args
    rebuild = type(expression)
    for index, argument in enumerate(args):
        if argument.op == "real":
            new = make_constant(mutate_number(argument.attribute, op))
            description = f"{op} argument {index}: {argument.attribute:g} -> {new.attribute:g}"
            yield (
                description,
                rebuild(op, (*args[:index], new, *args[index + 1 :]), expression.attribute),
            )
    for new_op in OPERATOR_MUTATIONS.get(op, ()):
        yield f"{op} -> {new_op}", rebuild(Op(new_op), args)
    if op == "real":
        yield (
            f"root {expression.attribute:g}",
            make_constant(mutate_number(expression.attribute, op)),
        )
    if op == "reduce" and expression.attribute in OPERATOR_MUTATIONS:
        (new_op,) = OPERATOR_MUTATIONS[expression.attribute]
        yield f"reduce {expression.attribute} -> {new_op}", rebuild(op, args, Op(new_op))
    if op == "negative":
        yield "index < 0 -> index <= 0", expression.replace_args([args[0] - 1])
    if op in ("load", "to_real") and args[-1].constant_term:
        yield (
            f"{op} offset {args[-1].constant_term} + 1",
            expression.replace_args([*args[:-1], args[-1] + 1]),
        )


def replace_expression(stages, old, new):
    """Unlike `substitution`, this simplifies nothing and leaves a real to its reader."""
    replaced = {old: new} if old.op != "real" else {}
    for node in walk_nodes(collect_expressions(stages)):
        if node not in replaced:
            replaced[node] = type(node)(
                node.op, tuple(replaced[x] for x in node.args), node.attribute
            )
    return map_expressions(stages, lambda root: new if root == old else replaced[root])


def mutate_stages(definition):
    """Yield the mutants of each stage. An expression that two stages share is mutated in each."""
    for index, stage in enumerate(definition.stages):
        roots = collect_expressions(stage)
        variants = [
            (description, replace_expression(stage, expression, new))
            for expression in walk_nodes(roots)
            if expression.op != "real" or expression in roots
            for description, new in mutate_expression(expression)
        ]
        if hasattr(stage, "hop"):
            variants.append(("hop + 1", replace(stage, hop=stage.hop + 1)))
        if hasattr(stage, "operation"):
            (new_op,) = OPERATOR_MUTATIONS[stage.operation]
            variants.append((f"{stage.operation} -> {new_op}", replace(stage, operation=new_op)))
        for description, variant in variants:
            stages = (*definition.stages[:index], variant, *definition.stages[index + 1 :])
            yield f"stage {index}: {description}", replace(definition, stages=stages)


def generate_mutants(original, converted):
    diff = GraphDiff(load_model(original), load_model(converted))
    # The diff may rename the values of the converted model, but it keeps the order of its nodes.
    model_index = ModelIndex(load_model(converted))
    all_converted = model_index.nodes
    rewritten = (node for region in diff.regions for node in region.converted_nodes)
    node_indices = sorted({diff.converted.producer_indices[node.output[0]] for node in rewritten})
    nodes = {all_converted[index].output[0]: all_converted[index] for index in node_indices}
    scalars = find_scalars(converted)
    for output, node in nodes.items():
        if node.op_type == FusedSpectral.NAME:
            for description, definition in mutate_stages(read_definition(node)[0]):
                set_definition(find_node(mutant := copy_model(converted), output)[1], definition)
                is_indexing = bool(re.search("index|offset|least|most", description))
                yield Mutant(description, output, mutant, is_indexing)
        elif node.op_type != "Constant":
            yield from mutate_standard_node(converted, node, scalars, model_index)
