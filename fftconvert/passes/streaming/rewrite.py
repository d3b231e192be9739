"""Builds the streaming model, or finds the chunk sizes for which there is one."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import onnx
from onnx import helper

from ...errors import ConversionError, UsageError
from ...graph.builder import remove_messages
from ...graph.complex_constants import convert_complex_constants
from ...graph.foreign import get_foreign_name
from ...graph.functions import inline_functions
from ...graph.io import Model
from ...graph.ir import Scope, Value, ValueInfo, get_dtype, get_known_shape, get_shape
from ...graph.metadata import set_metadata_entries
from ...graph.opsets import MIN_OPSET, upgrade_opset_for_allowzero, upgrade_to_min_opset
from ...graph.protos import (
    get_display_name,
    get_opset,
    iterate_graphs,
    iterate_nodes,
    list_used_names,
    read_type,
)
from ...graph.shape_inference.propagation import infer_shapes
from ...options import Precision, TargetName
from ...stream_spec import NEXT_STATE_SUFFIX, StreamSpec
from ..analysis import ModelAnalysis, PassOptions
from ..canonicalize.foreign import rewrite_foreign_operators
from ..lowering import create_target
from ..lowering.edits import apply_edits
from ..matches import OverlapAddSpec, TransformMatch
from ..patterns import find_matches
from .builder import StepBuilder, get_buffered_delay
from .layout import ROWS, STEPS, Layout, find_time_axes
from .rules import rewrite_graph
from .signature import Signature
from .values import ChunkSizeError, NotStreamableError, Static, Stream

_DFT_OPSET = 17


@dataclass(frozen=True)
class _Step:
    """The graph of one step."""

    builder: StepBuilder
    outputs: dict[str, Value]
    delays: dict[str, int]
    output_axes: dict[str, int]


def _find_overlap_adds(scope: Scope) -> dict[Value, TransformMatch]:
    """A ConvTranspose of a signal has its own rule, and so has an overlap-add within a frame."""
    return {
        match.results[0].value: match
        for match in find_matches(scope).matches
        if isinstance(spec := match.transform, OverlapAddSpec)
        and find_time_axes((spec.sample_count,))
        and not (match.is_optional and match.sources)
    }


def _make_unused_prefix(model: onnx.ModelProto, stem: str) -> str:
    graphs = list(iterate_graphs(model.graph))
    names = [x.name for graph in graphs for x in (*graph.input, *graph.output, *graph.initializer)]
    prefixes = (f"{stem}{index or ''}" for index in itertools.count())
    return next(
        p for p in prefixes if not any(name.startswith((f"{p}/", f"{p}_")) for name in names)
    )


def _build_step(
    scope: Scope,
    signature: Signature,
    chunk: int,
    matches: dict[Value, TransformMatch],
    history: dict[int, int],
) -> _Step:
    prefix = _make_unused_prefix(scope.model.proto, "stream")
    builder = StepBuilder(scope, f"{prefix}/", ROWS if signature.has_rows else 1, history)
    for value in scope.graph.inputs:
        if value.name in signature.axes:
            layout = Layout.from_shape(get_known_shape(value))
            current = Value(value.name)
            scope.set_value_info(current, ValueInfo(get_dtype(value), layout.get_shape(chunk)))
            builder.add_shape_source(current)
            builder.values[value] = builder.buffer_stream(layout, chunk, 0, current)
    rewrite_graph(builder, scope, matches)
    step = _Step(builder, {}, {}, {})
    for value in scope.graph.outputs:
        result = builder.get_rewritten(value)
        if isinstance(result, Stream) and not result.layout.is_time_merged:
            delay = step.delays[value.name] = get_buffered_delay(result)
            step.output_axes[value.name] = result.layout.time_axis
            step.outputs[value.name] = result.read(-delay, result.count)
        elif isinstance(result, Static) and not result.ready_step:
            step.outputs[value.name] = result.value
        else:
            reason = f"computes the output '{value.name}', which has no time axis of its own"
            raise NotStreamableError(
                value.inputs[0], reason, "give time its own axis, or remove that output"
            )
    builder.finish_counters()
    return step


def _rewrite_step(model: Model, signature: Signature, chunk: int) -> _Step:
    scope = infer_shapes(model, signature.get_shapes(STEPS * chunk))
    matches = _find_overlap_adds(scope)
    history: dict[int, int] = {}
    _build_step(scope, signature, chunk, matches, history)  # Measures the history of each buffer.
    return _build_step(scope, signature, chunk, matches, history)


def _make_chunk_error(
    model: Model, signature: Signature, chunk: int, error: ChunkSizeError
) -> UsageError:
    """Grow a chunk of 1 by each stride that does not divide it, which gives the smallest one."""
    unit = 1
    while True:
        try:
            _rewrite_step(model, signature, unit)
            break
        except ChunkSizeError as next_error:
            unit *= next_error.factor
    nearest = [size for size in (chunk // unit * unit, (chunk // unit + 1) * unit) if size]
    return UsageError(
        f"A chunk of {chunk} does not fit the stride of {error.node.op} node "
        f"'{get_display_name(error.node.proto)}'; it must be a multiple of {unit}, such as "
        f"{' or '.join(map(str, nearest))}."
    )


def _rewrite_fitting_step(model: Model, signature: Signature, chunk: int) -> _Step:
    try:
        return _rewrite_step(model, signature, chunk)
    except ChunkSizeError as error:
        raise _make_chunk_error(model, signature, chunk, error) from None


def _canonicalize_model(model: Model) -> None:
    """Rewrite what would hide an operator from the rules, or be invalid in the result."""
    inline_functions(model)
    convert_complex_constants(model)
    if get_opset(model.proto) < MIN_OPSET:
        upgrade_to_min_opset(model)
    options = PassOptions(create_target(TargetName.PLUGIN, Precision.ACCURATE), True, {})
    while get_opset(model.proto) >= _DFT_OPSET and any(
        map(get_foreign_name, iterate_nodes(model.proto.graph))
    ):
        analysis = ModelAnalysis(model, options)
        if not (edits := list(rewrite_foreign_operators(analysis))):
            break
        apply_edits(analysis.main, edits)


def _select_live_nodes(
    nodes: list[onnx.NodeProto], outputs: set[str], state: Mapping[str, str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Return the nodes and values that `outputs` depend on, in this step or through `state`."""
    producers = {name: node for node in nodes for name in node.output if name}
    live = set()
    pending = list(outputs)
    while pending:
        if (name := pending.pop()) not in live:
            live.add(name)
            pending += list_used_names(producers[name]) if name in producers else []
            pending += [state[name]] if name in state else []
    return [node for node in nodes if not live.isdisjoint(node.output)], live


def _name_outputs(
    nodes: list[onnx.NodeProto], sources: dict[str, str], names: dict[str, str]
) -> None:
    """Rename each output's source in `sources` to that output, and apply the renames `names`."""
    computed = {name for node in nodes for name in node.output}
    for output, source in sources.items():
        if source in computed and source not in names:
            names[source] = output
        elif source != output:
            nodes.append(helper.make_node("Identity", [source], [output]))
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


def _write_graph(model: Model, signature: Signature, chunk: int, step: _Step) -> StreamSpec:
    def declare_value(name: str, value: Value) -> onnx.ValueInfoProto:
        extents = get_shape(value)
        return helper.make_tensor_value_info(
            name, get_dtype(value), None if extents is None else signature.declare_shape(extents)
        )

    graph = model.proto.graph
    insertions, initializers = step.builder.export_protos()
    successors = {
        state.input.name: state.output.name for state in step.builder.states if state.output
    }
    sources = {name: value.name for name, value in step.outputs.items()}
    nodes, live = _select_live_nodes(insertions.get(0, []), set(sources.values()), successors)
    declared_inputs = signature.get_shapes(chunk)
    for value in graph.input:
        if value.name in declared_inputs:
            extents = signature.declare_shape(declared_inputs[value.name])
            value.type.CopyFrom(helper.make_tensor_type_proto(read_type(value.type)[0], extents))
    for value in graph.output:
        value.type.CopyFrom(declare_value(value.name, step.outputs[value.name]).type)
    prefix = _make_unused_prefix(model.proto, "state")
    names = {}
    pairs = {}
    for index, state in enumerate(x for x in step.builder.states if x.input.name in live):
        name = names[state.input.name] = f"{prefix}_{index}_{state.kind}"
        pairs[name] = name + NEXT_STATE_SUFFIX
        sources[pairs[name]] = successors[state.input.name]
        graph.input.append(declare_value(name, state.input))
        graph.output.append(declare_value(pairs[name], state.input))
    _name_outputs(nodes, sources, names)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    defaults = {value.name for value in graph.input}
    remove_messages(graph.initializer, lambda tensor: tensor.name not in live | defaults)
    remove_messages(graph.sparse_initializer, lambda tensor: tensor.values.name not in live)
    graph.initializer.extend(tensor for tensor in initializers if tensor.name in live)
    return StreamSpec(
        pairs, chunk, step.delays, signature.axes | step.output_axes, step.builder.history_steps
    )


def rewrite_for_streaming(model: Model, signature: Signature, chunk: int) -> StreamSpec:
    """Rewrite `model` in place to take `chunk` elements of each streamed input in one step.

    Raises:
        UsageError: `chunk` does not fit the model's strides.
        ConversionError: An operator cannot be streamed.
    """
    _canonicalize_model(model)
    for candidate in signature.list_candidates():
        try:
            step = _rewrite_fitting_step(model, candidate, chunk)
        except NotStreamableError as error:
            refusal = error
            continue
        if not step.delays:
            raise ConversionError(f"No output of {model.name} depends on the streamed axis.")
        spec = _write_graph(model, candidate, chunk, step)
        upgrade_opset_for_allowzero(model.proto)
        set_metadata_entries(model.proto, **spec.to_metadata())
        return spec
    raise refusal
