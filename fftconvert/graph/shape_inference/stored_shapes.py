"""Repairs the false shapes that exporters store. Each repair returns its lines for the report."""

import onnx

from ..ir import Node, Scope, Value, get_dtype, get_op_type, get_rank, get_shape
from ..protos import get_display_name


def has_false_shape(node: Node, output: Value) -> bool:
    """Whether the stored shape of `output` contradicts the inferred one."""
    stored = node.scope.get_stored_shape(output)
    inferred = get_shape(output)
    if stored is None or inferred is None:
        return False
    if len(stored) != len(inferred):
        return True
    pairs = zip(stored, inferred, strict=True)
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        return True
    return get_op_type(node) == "DFT" and _has_copied_extent(node, output)


def _has_copied_extent(dft: Node, output: Value) -> bool:
    """Whether an axis that `dft` resizes has the same stored extent in its input and `output`."""
    values = dft.inputs[0], output
    stored = (dft.scope.get_stored_shape(value) or () for value in values)
    inferred = (get_shape(value) or () for value in values)
    return any(
        stored_in and stored_in == stored_out and inferred_in != inferred_out
        for stored_in, stored_out, inferred_in, inferred_out in zip(
            *stored, *inferred, strict=False
        )
    )


def _store_inferred_shape(declaration: onnx.ValueInfoProto, value: Value) -> None:
    tensor_type = declaration.type.tensor_type
    if (inferred := get_shape(value)) is None:
        tensor_type.ClearField("shape")
    elif tensor_type.HasField("shape"):
        del tensor_type.shape.dim[:]
        for dim in inferred:
            tensor_type.shape.dim.add(dim_value=dim if isinstance(dim, int) else None)


def repair_stored_shapes(scope: Scope) -> list[str]:
    """Overwrite each false shape and all downstream ones, since runtimes size buffers by them."""
    tainted: dict[str, Value] = {}
    repairs = []
    for node in scope.graph.nodes:
        is_downstream = any(tainted.get(value.name) is value for value in node.inputs)
        for value in node.outputs:
            if is_downstream or (value.name and has_false_shape(node, value)):
                tainted[value.name] = value
                if not is_downstream:
                    repairs.append(f"corrected the false stored shape of '{value.name}'")
    for declaration in scope.proto.value_info:
        if declaration.name in tainted:
            _store_inferred_shape(declaration, tainted[declaration.name])
    for declaration in scope.proto.output:
        output = tainted.get(declaration.name)
        # Users rely on the axis names of an output, so it changes only if it is provably false.
        if output and has_false_shape(output.inputs[0], output):
            _store_inferred_shape(declaration, output)
    return repairs


def clear_unconfirmed_extents(scope: Scope) -> list[str]:
    """Clear the stored extents that inference cannot confirm.

    They may date from a static export, and runtimes would fold generated Shape nodes to them.
    """
    values = {value.name: value for node in scope.graph.nodes for value in node.outputs}
    declarations = list(scope.proto.value_info)
    if scope.parent:
        values |= {value.name: value for value in scope.graph.inputs}
        declarations += [*scope.proto.input, *scope.proto.output]
    names = set()
    for declaration in declarations:
        inferred = get_shape(values[declaration.name]) if declaration.name in values else None
        for stored, dim in zip(
            declaration.type.tensor_type.shape.dim, inferred or (), strict=False
        ):
            if stored.HasField("dim_value") and not isinstance(dim, int):
                stored.ClearField("dim_value")
                names.add(declaration.name)
    return [f"cleared unconfirmed stored extents, such as those of '{min(names)}'"] if names else []


def describe_spec_violations(scope: Scope) -> list[str]:
    """Describe the violations of the ONNX specification that lowering removes."""
    repairs = []
    if count := sum(map(has_int32_indices, scope.graph.nodes)):
        repairs.append(f"widened or removed the int32 indices of {count} ScatterND nodes")
    for node in scope.graph.nodes:
        if get_op_type(node) == "STFT" and get_rank(node.inputs[0]) == 2:
            repairs.append(
                f"read the rank-2 signal of STFT '{get_display_name(node.proto)}' as real"
            )
    return repairs


def has_int32_indices(node: Node) -> bool:
    return get_op_type(node) == "ScatterND" and get_dtype(node.inputs[1]) == onnx.TensorProto.INT32
