"""Assigns each plugin node of a model to an implementation, and compiles it for a profile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, cast

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fftconvert_plugins.errors import PLUGIN_ERRORS, InvalidNodeError
from fftconvert_plugins.ops import FftOp, FusedSpectral, OpDefinition
from fftconvert_plugins.runtime.program import Program, deserialize_program, serialize_program
from fftconvert_plugins.state import (
    COMPILED_NAME,
    NAMESPACE,
    OWN_WORKSPACE_FIELD,
    PROGRAM_FIELD,
    VERSION,
)

from ..errors import ConversionError, UsageError
from ..graph.dims import Dim, to_static_shape
from ..graph.inputs import get_input_specs
from ..graph.io import Model
from ..graph.ir import Node, get_dtype, get_shape
from ..graph.node_parameters import get_scalar_input
from ..graph.plugin_nodes import (
    DTYPE_NAMES,
    PLUGIN_DOMAIN,
    SHAPE_INPUTS_ATTRIBUTE,
    is_plugin,
    read_definition,
)
from ..graph.protos import get_attributes, get_display_name, iterate_nodes
from ..graph.shape_inference.propagation import infer_shapes
from ..profiles import PROFILE_SELECTORS, Profile, has_shape_range, merge_profiles
from .record import OWN_FFT

if TYPE_CHECKING:
    from fftconvert_plugins.compiler.signature import Dimension, Signature

# TensorRT computes fp64 tensors in fp32.
_TYPE_NAMES = DTYPE_NAMES | {TensorProto.DOUBLE: "float32"}
_SOURCE_ATTRIBUTES = "source_op_type", "source_namespace"
"""With the attributes that it keeps, these give the node that a CompiledProgram was compiled from.

TensorRT passes a plugin only the attributes that its creator lists, so none enters an engine.
"""


def _infer_plugin_nodes(model: Model, profile: Profile, selector: str | None = None) -> list[Node]:
    """Return the plugin nodes with shapes inferred at `selector`, or symbolic if it is None."""
    shapes = {}
    for model_input in get_input_specs(model.proto):
        if (shape_range := profile.get(model_input.name)) and model_input.is_compatible_shape(
            shape_range["opt"]
        ):
            extents = (
                minimum if minimum == maximum else None
                for minimum, maximum in zip(shape_range["min"], shape_range["max"], strict=True)
            )
            shapes[model_input.name] = shape_range[selector] if selector else tuple(extents)
    scopes = infer_shapes(model, shapes).iterate_scopes()  # type: ignore[arg-type]
    return [node for scope in scopes for node in scope.graph.nodes if is_plugin(node.proto)]


def has_fixed_lengths(node: Node, op: OpDefinition) -> bool:
    """Whether the length of each of a plugin node's transforms is known before run time."""
    if isinstance(op, FusedSpectral):
        return not any(length.leaves for length in op.lengths)
    if isinstance(op, FftOp):
        source, result = get_shape(node.inputs[0]), get_shape(node.outputs[0])
        return bool(source and result and to_static_shape(op.get_lengths(source, result)))
    return True


def _set_attributes(node: onnx.NodeProto, **values: object) -> None:
    """A value of None removes the attribute."""
    kept = [attribute for attribute in node.attribute if attribute.name not in values]
    del node.attribute[:]
    added = (helper.make_attribute(name, x) for name, x in values.items() if x is not None)
    node.attribute.extend([*kept, *added])


def assign_dynamic_lengths_to_own_plugin(model: Model, profile: Profile) -> Model:
    """Return `model` with every FFTPlugin node of dynamic length in our plugin namespace.

    NVIDIA's FFTPlugin sizes its workspace for the maximum length, but a shorter one can need more.
    """
    if not any(node.op_type == FftOp.NAME for node in iterate_nodes(model.proto.graph)):
        return model
    model = model.copy()
    for node in _infer_plugin_nodes(model, profile):
        try:
            if node.op == FftOp.NAME and not has_fixed_lengths(
                node, read_definition(node.proto)[0]
            ):
                _set_attributes(node.proto, plugin_namespace=NAMESPACE)
        except InvalidNodeError as error:
            raise _make_compile_error(node, error) from error
    return model


def is_compiled(node: onnx.NodeProto) -> bool:
    return node.domain == PLUGIN_DOMAIN and node.op_type == COMPILED_NAME


def list_required_plugins(model: Model) -> list[str]:
    def get_plugin_name(node: onnx.NodeProto) -> str:
        is_own_plugin = get_attributes(node).get("plugin_namespace") == NAMESPACE.encode()
        return OWN_FFT if is_own_plugin and node.op_type == FftOp.NAME else str(node.op_type)

    nodes = iterate_nodes(model.proto.graph)
    return sorted({get_plugin_name(node) for node in nodes if is_plugin(node) or is_compiled(node)})


def _make_compile_error(node: Node, error: Exception) -> ConversionError:
    return ConversionError(
        f"{node.op} node '{get_display_name(node.proto)}' cannot be compiled: {error}."
    )


def _make_signature(node: Node, *profile_nodes: Node) -> Signature:
    from fftconvert_plugins.compiler.signature import ExtentRange, Signature
    from fftconvert_plugins.ir.dtypes import DType

    def make_dimension(extent: Dim | None, *profile_extents: Dim | None) -> Dimension:
        minimum, optimum, maximum = (
            size if isinstance(size, int) else None for size in profile_extents
        )
        return extent if isinstance(extent, int) else ExtentRange(minimum or 1, optimum, maximum)

    def get_input_dimensions(index: int) -> tuple[Dimension, ...]:
        if (input_shape := get_shape(node.inputs[index])) is None:
            raise InvalidNodeError(f"the rank of its input '{node.inputs[index].name}' is unknown")
        profile_extents = (
            get_shape(profile_node.inputs[index]) or (None,) * len(input_shape)
            for profile_node in profile_nodes
        )
        return tuple(map(make_dimension, input_shape, *profile_extents))

    op, input_count = read_definition(node.proto)
    if (type_name := _TYPE_NAMES.get(get_dtype(node.inputs[0]))) is None:
        raise InvalidNodeError(
            f"its input '{node.inputs[0].name}' is not known to be fp32, fp16 or bf16"
        )
    if len(node.inputs) != input_count:
        raise InvalidNodeError(
            f"it takes {input_count} input(s); a length must be listed in {SHAPE_INPUTS_ATTRIBUTE}"
        )
    lengths = [get_scalar_input(source, op.input_count) for source in (node, *profile_nodes)]
    return Signature(
        op,
        DType.from_name(type_name),
        tuple(map(get_input_dimensions, range(op.input_count))),
        make_dimension(*lengths) if input_count > op.input_count else None,
        bool(node.attrs.get(OWN_WORKSPACE_FIELD)),
    )


def compile_plugin_nodes(
    model: Model, profiles: Sequence[Profile], architectures: Sequence[int], *, ptx: bool = True
) -> Iterator[tuple[onnx.NodeProto, Program]]:
    """Yield each plugin node of `model` with one program that serves all `profiles`."""
    from fftconvert_plugins.compiler.linker import compile_program

    merged = merge_profiles(profiles)
    nodes = _infer_plugin_nodes(model, merged)
    programs: dict[tuple[Signature, ...], Program] = {}
    profile_nodes = [
        [
            _infer_plugin_nodes(model, profile, selector) if has_shape_range(merged) else nodes
            for selector in PROFILE_SELECTORS
        ]
        for profile in profiles
    ]
    with ThreadPoolExecutor() as pool:
        for index, node in enumerate(nodes):
            try:
                key = tuple(
                    _make_signature(node, *(selected[index] for selected in selections))
                    for selections in profile_nodes
                )
                if key not in programs:
                    programs[key] = compile_program(
                        key[0],
                        architectures,
                        ptx=ptx,
                        map_function=pool.map,
                        other_profiles=key[1:],
                    )
            except PLUGIN_ERRORS as error:
                raise _make_compile_error(node, error) from error
            yield node.proto, programs[key]


def embed_programs(
    model: Model, profiles: Sequence[Profile], architectures: Sequence[int]
) -> Model:
    """Return a copy of `model` with CompiledProgram nodes, which the C++ library runs."""
    model = model.copy()
    for node, program in list(compile_plugin_nodes(model, profiles, architectures)):
        source = node.op_type, get_attributes(node).get("plugin_namespace", b"")
        data = numpy_helper.from_array(np.frombuffer(serialize_program(program), np.int8))
        node.op_type = COMPILED_NAME
        _set_attributes(
            node,
            plugin_version=VERSION,
            plugin_namespace=NAMESPACE,
            **dict(zip(_SOURCE_ATTRIBUTES, source, strict=True)),
            **{PROGRAM_FIELD: data},
        )
    return model


def read_programs(model: Model) -> list[bytes]:
    """Return the program of each CompiledProgram node. Raise UsageError if one is damaged."""
    programs = []
    for node in filter(is_compiled, iterate_nodes(model.proto.graph)):
        tensor = get_attributes(node).get(PROGRAM_FIELD)
        data = model.read_array(tensor).tobytes() if isinstance(tensor, TensorProto) else b""
        try:
            deserialize_program(data)
        except PLUGIN_ERRORS as error:
            raise UsageError(
                f"In node '{get_display_name(node)}' of {model.name}, {error}."
            ) from None
        programs.append(data)
    return programs


def restore_plugin_nodes(model: Model) -> bool:
    """Undo `embed_programs`. Return False for nodes of version 0.2.0, which lack their source."""
    nodes = list(filter(is_compiled, iterate_nodes(model.proto.graph)))
    sources = [list(map(get_attributes(node).get, _SOURCE_ATTRIBUTES)) for node in nodes]
    if not all(isinstance(value, bytes) for source in sources for value in source):
        return False
    for node, source in zip(nodes, cast("list[list[bytes]]", sources), strict=True):
        node.op_type = source[0].decode(errors="replace")
        _set_attributes(
            node, plugin_namespace=source[1], **dict.fromkeys((*_SOURCE_ATTRIBUTES, PROGRAM_FIELD))
        )
    return True
