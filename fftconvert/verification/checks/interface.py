"""Checks that a converted model declares the inputs and outputs of the original."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx

from ...errors import UsageError
from ...graph.inputs import WIDER_INPUT_DTYPES, get_input_specs
from ...graph.io import Model
from ...graph.protos import list_used_names, read_type
from ..graph_diff.model_index import ModelIndex, erase_symbols


def require_same_inputs(original: Model, converted: Model, feeds: Mapping[str, Any]) -> None:
    """An input with a default may have become a constant, unless `feeds` has another value."""
    expected, actual = ([x.name for x in get_input_specs(m.proto)] for m in (original, converted))
    if set(expected) != set(actual):
        raise UsageError(
            f"{converted.name} takes the inputs {actual}, but {original.name} takes {expected}."
        )
    removed = feeds.keys() - {value.name for value in converted.proto.graph.input}
    for tensor in original.proto.graph.initializer:
        if tensor.name in removed and not np.array_equal(
            feeds[tensor.name], original.read_array(tensor)
        ):
            raise UsageError(
                f"The conversion fixes the input '{tensor.name}' at its default, so it cannot be "
                "given another value; remove the default to keep it an input."
            )


def _is_corrected_shape(new: Any, old: Any, inferred: Any) -> bool:
    """Return whether `new` differs from the declared shape `old` only where that is false."""
    if new is None:
        return bool(old != inferred)
    inferred = [None] * len(new) if inferred is None else inferred
    old = old if old is not None and len(old) == len(new) else [None] * len(new)
    return len(inferred) == len(new) and all(
        new_dim == old_dim or (old_dim != true_dim and new_dim in (true_dim, None))
        for new_dim, old_dim, true_dim in zip(new, old, inferred, strict=True)
    )


def _format_type(value: onnx.ValueInfoProto) -> str:
    dtype, shape = read_type(value.type)
    dims = "of any shape" if shape is None else f"[{', '.join(str(x or '?') for x in shape)}]"
    return f"{onnx.TensorProto.DataType.Name(dtype).lower()} {dims}"


def find_interface_changes(original: ModelIndex, converted: ModelIndex) -> Iterator[str]:
    old_graph = original.graphs[0]
    new_graph = converted.graphs[0]
    kept = {value.name for value in new_graph.input}
    inputs = [x for x in old_graph.input if x.name in kept or x.name not in original.weights]
    roles = {"input": (inputs, new_graph.input), "output": (old_graph.output, new_graph.output)}
    for role, declarations in roles.items():
        expected, actual = ([value.name for value in values] for values in declarations)
        if expected != actual:
            yield f"its {role}s are {actual}, not {expected}"
            continue
        for old, new in zip(*declarations, strict=True):
            old_dtype, old_shape = read_type(old.type)
            new_dtype, new_shape = read_type(new.type)
            inferred = original.get_info(new.name)
            shapes = list(map(erase_symbols, (new_shape, old_shape, inferred.shape)))
            is_valid = shapes[0] == shapes[1] or (role == "output" and _is_corrected_shape(*shapes))
            widened = WIDER_INPUT_DTYPES.get(old_dtype) if role == "input" else None
            if not (is_valid and new_dtype in (old_dtype, inferred.dtype, widened)):
                yield f"its {role} '{new.name}' is {_format_type(new)}, not {_format_type(old)}"
    graphs = old_graph, new_graph
    old_uses, new_uses = (
        {x for node in graph.node for x in list_used_names(node)} for graph in graphs
    )
    for name in sorted(kept & original.weights.keys() & (old_uses - new_uses)):
        if not original.is_float(name):
            yield f"it keeps the input '{name}', but ignores it"
