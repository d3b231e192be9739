"""The IPluginV3 classes, which derive from whichever TensorRT module is in use."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from functools import cache, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from .ir.interpreter import Array
from .ops.base import OpDefinition, require
from .runtime.evaluator import FormulaEvaluator
from .runtime.launcher import Launcher
from .runtime.program import Opcode, Program
from .state import OWN_WORKSPACE_FIELD, PROGRAM_FIELD, VERSION, PluginState

if TYPE_CHECKING:
    from .compiler.signature import Dimension

_logger = logging.getLogger(__name__)
_last_error = threading.local()


def take_error() -> str | None:
    """Returns and clears the last plugin error on this thread, which TensorRT does not report."""
    message: str | None = vars(_last_error).pop("message", None)
    return message


def _record_errors[**Arguments, Result](
    method: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    @wraps(method)
    def call_method(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return method(*arguments, **keywords)
        except Exception as error:
            _last_error.message = str(error) or repr(error)
            _logger.debug("%s failed", method.__name__, exc_info=True)
            raise

    return call_method


def _build_output_shapes(
    trt: Any, program: Program, inputs: Any, shape_inputs: Any, builder: Any
) -> list[Any]:
    """Translates the program's formulas into TensorRT's dimension expressions."""
    ranks = [len(tensor.shape) for tensor in program.inputs]
    require(list(map(len, inputs)) == ranks, f"the program takes inputs of ranks {ranks}")

    @cache
    def build_expression(slot: int) -> Any:
        opcode, a, b = program.formulas[slot]
        match opcode:
            case Opcode.CONSTANT:
                return builder.constant(a)
            case Opcode.INPUT_EXTENT:
                return inputs[a][b]
            case Opcode.OUTPUT_EXTENT:
                return shape_inputs[0][0]
        return builder.operation(
            trt.DimensionOperation(opcode), build_expression(a), build_expression(b)
        )

    outputs = [trt.DimsExprs(len(tensor.shape)) for tensor in program.outputs]
    for shape, tensor in zip(outputs, program.outputs, strict=True):
        for axis, slot in enumerate(tensor.shape):
            shape[axis] = build_expression(slot)
    return outputs


def _get_dimensions(tensor: Any) -> list[Dimension]:
    from .compiler.signature import ExtentRange

    axes = zip(tensor.desc.dims, tensor.min, tensor.opt, tensor.max, strict=True)
    return [extent if extent >= 0 else ExtentRange(*profile) for extent, *profile in axes]


@cache
def get_plugin_class(trt: Any) -> Any:
    bases = trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime

    class Plugin(*bases):  # type: ignore[misc]
        def __init__(self, state: PluginState) -> None:
            for base in bases:
                base.__init__(self)
            self.plugin_name = state.name
            self.plugin_namespace = state.namespace
            self.plugin_version = VERSION
            self.num_outputs = state.output_count
            self.state = state
            self.launcher: Launcher | None = None

        def destroy(self) -> None:
            """The bindings never free the plugin object, so it must release its references."""
            self.__dict__.clear()

        def get_capability_interface(self, capability: Any) -> Plugin:
            return self

        def clone(self) -> Plugin:
            return Plugin(self.state)

        @_record_errors
        def attach_to_context(self, context: Any) -> Plugin:
            attached = self.clone()
            attached.launcher = Launcher(self.state.program) if self.state.program else None
            return attached

        @_record_errors
        def get_fields_to_serialize(self) -> Any:
            return _make_field_collection(trt, self.state.fields)

        @_record_errors
        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            codes = self.state.get_dtype_codes(int(input_types[0]))[-self.state.output_count :]
            return list(map(trt.DataType, codes))

        @_record_errors
        def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
            program = self.state.get_shape_program(
                list(map(len, inputs)), has_length=len(shape_inputs) > 0
            )
            return _build_output_shapes(trt, program, inputs, shape_inputs, builder)

        @_record_errors
        def supports_format_combination(self, pos: int, in_out: Any, num_inputs: int) -> bool:
            tensor = in_out[pos].desc
            expected = self.state.get_dtype_codes(int(in_out[0].desc.type))[pos]
            return bool(tensor.format == trt.TensorFormat.LINEAR and int(tensor.type) == expected)

        @_record_errors
        def configure_plugin(self, inputs: Any, outputs: Any) -> None:
            if self.state.op:
                from .compiler.architectures import RTX_ARCHITECTURES, select_architectures

                self.launcher = None
                self.state = self.state.compile_for_build(
                    int(inputs[0].desc.type),
                    list(map(_get_dimensions, inputs)),
                    next(reversed(_get_dimensions(outputs[0])), None),
                    select_architectures(RTX_ARCHITECTURES if "rtx" in trt.__name__ else ()),
                )

        @_record_errors
        def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
            # A program that is compiled only when the engine loads allocates its own workspace.
            if not self.state.program:
                return 0
            largest = ([tuple(tensor.max) for tensor in tensors] for tensors in (inputs, outputs))
            return FormulaEvaluator(self.state.program).get_workspace_bytes(*largest)

        def set_tactic(self, tactic: int) -> None:
            """There is only the default tactic, but TensorRT's bindings require this method."""

        @_record_errors
        def on_shape_change(self, inputs: Any, outputs: Any) -> None:
            input_shapes = [tuple(tensor.dims) for tensor in inputs]
            output_shapes = [tuple(tensor.dims) for tensor in outputs]
            if not self.launcher:
                if not self.state.program:
                    self.state = self.state.compile_for_current_device(
                        int(inputs[0].type), input_shapes, output_shapes[0][-1]
                    )
                assert self.state.program
                self.launcher = Launcher(self.state.program)
            self.launcher.set_shapes(input_shapes, output_shapes)

        @_record_errors
        def enqueue(
            self,
            input_desc: Any,
            output_desc: Any,
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            require(self.launcher, "enqueue needs a successful change of shape first")
            assert self.launcher
            self.launcher.enqueue((*inputs, *outputs), workspace, stream)

    return Plugin


def _make_field_collection(trt: ModuleType, arrays: dict[str, Array]) -> Any:
    """TensorRT does not copy `arrays`, so the caller must keep them alive."""
    fields = [
        trt.PluginField(
            name, array.reshape(-1), getattr(trt.PluginFieldType, array.dtype.name.upper())
        )
        for name, array in arrays.items()
    ]
    return trt.PluginFieldCollection(fields)


@cache
def get_creator(
    trt: ModuleType, name: str, namespace: str, op_type: type[OpDefinition] | None
) -> Any:
    """The cache also keeps the creator alive, since the registry holds only a pointer to it."""

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.name = name
            self.plugin_version = VERSION
            self.plugin_namespace = namespace
            types: dict[str, Any] = {PROGRAM_FIELD: np.int8}
            types |= op_type.FIELD_TYPES | {OWN_WORKSPACE_FIELD: np.int32} if op_type else {}
            self._fields = {field: np.zeros(0, dtype) for field, dtype in types.items()}
            self.field_names = _make_field_collection(trt, self._fields)

        @_record_errors
        def create_plugin(self, layer_name: str, fields: Any, phase: Any) -> Any:
            arrays = {field.name: np.array(field.data) for field in fields if field.size}
            return get_plugin_class(trt)(PluginState.from_fields(name, namespace, op_type, arrays))

    return Creator()
