"""Lists all nodes that TensorRT's parser rejects, although it stops at the first.

Each rejected node is removed, its outputs become inputs, and the model is parsed again. This runs
in a worker process, because the parser aborts on some errors.
"""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx
from onnx import external_data_helper

from fftconvert_plugins import prepare_tensorrt

from ..errors import MissingRequirement
from ..graph.builder import remove_inputs
from ..graph.inputs import WIDER_INPUT_DTYPES, get_input_specs
from ..graph.io import Model
from ..graph.ir import get_dtype, get_shape
from ..graph.plugin_nodes import is_plugin
from ..graph.protos import get_display_name, iterate_nodes, iterate_subgraphs, list_used_names
from ..graph.shape_inference.propagation import infer_shapes
from ..graph.tensorrt_support import find_unsupported_initializers, find_unsupported_nodes
from ..processes import Message, SendEvent, WorkerCrashed, run_worker
from ..results import Refusal
from .build_worker import create_typed_network
from .builder import make_parse_request
from .distribution import find_distribution, import_tensorrt
from .logger import clean_message, make_error_logger

_MIN_EXTERNAL_BYTES = 1 << 16
type _Types = Mapping[str, tuple[int, list[int | None]]]


def _iterate_nested_nodes(node: onnx.NodeProto, model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield `node`, the nodes of its subgraphs, and those of the functions that it calls."""
    functions = {(function.domain, function.name): function for function in model.functions}
    pending = [node]
    while pending:
        yield (current := pending.pop())
        function = functions.pop((current.domain, current.op_type), None)
        pending += [
            inner
            for body in (*iterate_subgraphs(current), *filter(None, [function]))
            for inner in body.node
        ]


def _remove_nodes(
    model: onnx.ModelProto, names: set[str], types: _Types, undefined_values: set[str]
) -> bool:
    """Remove the nodes that contain one of `names` or read `undefined_values`.

    Return whether any node was removed.
    """
    graph = model.graph
    kept_nodes = []
    for node in graph.node:
        if undefined_values.isdisjoint(list_used_names(node)) and not any(
            inner.name in names or is_plugin(inner) for inner in _iterate_nested_nodes(node, model)
        ):
            kept_nodes.append(node)
            continue
        undefined_values.update(name for name in node.output if name not in types)
        graph.input.extend(
            onnx.helper.make_tensor_value_info(name, *types[name])
            for name in node.output
            if name in types
        )
    if len(kept_nodes) == len(graph.node):
        return False
    produced_names = {name for node in kept_nodes for name in node.output}
    outputs = [value for value in graph.output if value.name in produced_names]
    for field, items in ((graph.node, kept_nodes), (graph.output, outputs)):
        del field[:]
        field.extend(items)
    return True


def _parse_model(trt: Any, model: onnx.ModelProto, external_data_path: str) -> list[Refusal]:
    logger = make_error_logger(trt, [])
    builder = trt.Builder(logger)
    network = create_typed_network(trt, builder)
    parser = trt.OnnxParser(network, logger)
    parser.parse(model.SerializeToString(), external_data_path)
    return [
        Refusal(
            error.node_name() or "the model", error.node_operator(), _explain_error(error.desc())
        )
        for error in map(parser.get_error, range(parser.num_errors))
    ]


def _explain_error(description: str) -> str:
    if "Plugin not found" in description:
        return f"{find_distribution()} has no such operator, and no plugin of its name is loaded"
    if "isInFlight" in description:
        return "its size is computed from data, not from shapes; cut the model in two here"
    return clean_message(description)


def _send_refusals(request: Message, send: SendEvent) -> None:
    trt = import_tensorrt(request["module"])
    prepare_tensorrt(trt)
    model = onnx.load(request["model"], load_external_data=False)
    for body in (model.graph, *model.functions):
        for node in iterate_nodes(body):
            node.name = get_display_name(node)
    undefined_values = {name for name, _ in find_unsupported_initializers(model.graph)}
    narrow_inputs = {x.name for x in get_input_specs(model) if x.dtype in WIDER_INPUT_DTYPES}
    remove_inputs(model.graph, narrow_inputs)
    undefined_values |= narrow_inputs
    del model.graph.sparse_initializer[:]
    for index in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[index].name in undefined_values:
            del model.graph.initializer[index]
    _remove_nodes(
        model,
        {refusal.node for refusal in find_unsupported_nodes(model)},
        request["types"],
        undefined_values,
    )
    while model.graph.node:
        for refusal in (refusals := _parse_model(trt, model, request["external_data_path"])):
            send(**asdict(refusal))
        if not _remove_nodes(
            model, {refusal.node for refusal in refusals}, request["types"], undefined_values
        ):
            return


def _externalize_weights(model: Model, directory: Path) -> Model:
    """Return `model` with its large weights in a file, so that repeated parsing is fast."""
    if model.list_external_tensors():
        return model
    external_data_helper.convert_model_to_external_data(
        model.proto, size_threshold=_MIN_EXTERNAL_BYTES
    )
    external_data_helper.write_external_data_tensors(model.proto, str(directory))
    return Model(model.proto, directory, model.name)


def find_parser_refusals(model: Model) -> list[Refusal]:
    """Return the refusals that `find_unsupported_nodes` lacks, or [] without TensorRT.

    This modifies `model`.
    """
    try:
        distribution = find_distribution()
    except MissingRequirement:
        return []
    values = (
        value for node in infer_shapes(model).graph.nodes for value in node.outputs if value.name
    )
    types = {
        value.name: (get_dtype(value), [dim if isinstance(dim, int) else None for dim in extents])
        for value in values
        if get_dtype(value) and (extents := get_shape(value)) is not None
    }
    with tempfile.TemporaryDirectory(prefix="fftconvert-") as directory:
        model = _externalize_weights(model, Path(directory))
        request = make_parse_request(model, Path(directory)) | {"types": types}
        refusals: list[Refusal] = []
        try:
            for event in run_worker(_send_refusals, request, stderr=subprocess.DEVNULL):
                refusals.append(Refusal(**event))
        except WorkerCrashed:
            reason = f"the parser of {distribution} crashed, so there may be more"
            refusals.append(Refusal("the model", "", reason))
    # Keep the first error for each node, because it causes the later ones.
    return list({refusal.node: refusal for refusal in reversed(refusals)}.values())[::-1]
