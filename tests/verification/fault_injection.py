"""Injects faults into converted models, and renames their values."""

import random
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fftconvert.graph.plugin_nodes import is_plugin, make_plugin_attributes, read_definition
from fftconvert.graph.protos import GENERATED_PREFIX, iterate_graphs, iterate_nodes
from fftconvert_plugins.ir.expr import apply_op, make_constant, make_where
from fftconvert_plugins.ir.stages import Transform
from fftconvert_plugins.ops import FusedSpectral
from fftconvert_plugins.symbolic.indexing import make_coordinates


def copy_model(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def shuffle_names(model, seed=0):
    """Remove the node names and permute the inner value names, so that no name helps matching."""
    model = copy_model(model)
    graphs = list(iterate_graphs(model.graph))
    names = {name for node in iterate_nodes(model.graph) for name in (*node.input, *node.output)}
    interface = {value.name for value in (*model.graph.input, *model.graph.output)}
    inner_names = sorted(names - interface - {""})
    new_names = dict(
        zip(inner_names, random.Random(seed).sample(inner_names, len(inner_names)), strict=True)
    )
    for graph in graphs:
        for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            value.name = new_names.get(value.name, value.name)
        for node in graph.node:
            node.name = ""
            for operands in (node.input, node.output):
                operands[:] = [new_names.get(name, name) for name in operands]
    return model


def find_transform_outputs(model):
    """Yield the output of each plugin node, and of each emitted product or overlap-add."""
    sums = "MatMul", "Conv", "ConvTranspose", "ReduceSum"
    for node in iterate_nodes(model.graph):
        if is_plugin(node) or (node.name.startswith(GENERATED_PREFIX) and node.op_type in sums):
            yield node.output[0]


def inject_gain(model, value, gain=1.001):
    """Return a copy of `model` in which `value` is multiplied by `gain`.

    In a fused node the fault goes into the first stage, where later operations may hide it.
    """
    model = copy_model(model)
    graph, index = next(
        (graph, index)
        for graph in iterate_graphs(model.graph)
        for index, node in enumerate(graph.node)
        if value in node.output
    )
    if graph.node[index].op_type == FusedSpectral.NAME:
        set_definition(
            graph.node[index], inject_uneven_gain(read_definition(graph.node[index])[0], 0, gain)
        )
        return model
    graph.node[index].output[0] = exact_name = f"{GENERATED_PREFIX}right"
    graph.initializer.append(numpy_helper.from_array(np.float32(gain), "gain"))
    graph.node.insert(
        index + 1, helper.make_node("Mul", [exact_name, "gain"], [value], f"{GENERATED_PREFIX}gain")
    )
    return model


def set_definition(node, definition):
    nested = any(attribute.name == "own_workspace" for attribute in node.attribute)
    fields = make_plugin_attributes(definition, len(node.input), nested=nested)
    del node.attribute[:]
    node.attribute.extend(helper.make_attribute(*item) for item in fields.items())


def replace_stage(node, index, **changes):
    stages = list(node.stages)
    stages[index] = replace(stages[index], **changes)
    return replace(node, stages=tuple(stages))


def inject_uneven_gain(node, index, gain=1.001):
    """Apply `gain` at every other index, because a phase or a normalization ignores a scale."""
    stage = node.stages[index]
    if not isinstance(stage, Transform):
        stores = (
            replace(store, value=apply_op("Mul", store.value, gain)) for store in stage.stores
        )
        return replace_stage(node, index, stores=tuple(stores))
    coordinate = make_coordinates(node.domains[index])[stage.axes[0]]
    factor = make_where(coordinate % 2 < 1, make_constant(gain), make_constant(1))
    return replace_stage(
        node, index, values=tuple(apply_op("Mul", x, factor) for x in stage.values)
    )
