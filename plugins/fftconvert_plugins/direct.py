"""Calls a plugin's methods with device pointers, in the order that TensorRT does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from .compiler.linker import compile_program
from .compiler.signature import Dimension, ExtentRange, Signature
from .ir.dtypes import DType
from .ir.interpreter import Array
from .ops.base import OpDefinition, Shape
from .plugin import get_plugin_class
from .runtime.driver import DeviceBuffer, get_current_device, open_stream, synchronize
from .runtime.evaluator import FormulaEvaluator
from .runtime.program import Program
from .state import COMPILED_NAME, NAMESPACE, PluginState


class TensorRTStub:
    """The base classes that the plugin takes from TensorRT, for a machine that has none."""

    class IPluginV3: ...

    class IPluginV3OneCore: ...

    class IPluginV3OneBuild: ...

    class IPluginV3OneRuntime: ...


class DirectPlugin:
    """A plugin that is compiled for `shapes`, and has been given those shapes."""

    def __init__(
        self,
        op: OpDefinition,
        shapes: Sequence[Shape],
        length: int | None = None,
        dtype: str = "float32",
        *,
        lengths_vary: bool = False,
        own_workspace: bool = False,
        trt: Any = TensorRTStub,
        program: Program | None = None,
    ) -> None:
        """`length` is the value of the shape input, for a node that has one.

        With `lengths_vary`, it runs the kernels of a profile around `shapes` with no optimum.
        A `program` is one that was compiled for `op` and a profile that includes `shapes`.
        """

        def make_dimension(extent: int) -> Dimension:
            return ExtentRange(extent - 1, None, extent + 1) if lengths_vary else extent

        inputs = tuple(tuple(map(make_dimension, shape)) for shape in shapes)
        signature = Signature(
            op, DType.from_name(dtype), inputs, length and make_dimension(length), own_workspace
        )
        program = program or compile_program(
            signature, [get_current_device().architecture], ptx=False
        )
        output_shapes = op.validate_shapes(shapes, length)
        self._output_types = [
            np.dtype(getattr(ml_dtypes, name, name)) for name in op.infer_output_types(dtype)
        ]
        self.workspace_bytes = FormulaEvaluator(program).get_workspace_bytes(shapes, output_shapes)
        self.inputs = [SimpleNamespace(dims=shape) for shape in shapes]
        self.outputs = [SimpleNamespace(dims=shape) for shape in output_shapes]
        loaded = get_plugin_class(trt)(PluginState(COMPILED_NAME, NAMESPACE, program=program))
        self.plugin = loaded.attach_to_context(None)
        self.plugin.set_tactic(0)
        self.plugin.on_shape_change(self.inputs, self.outputs)

    def enqueue(
        self, inputs: Sequence[int], outputs: Sequence[int], workspace: int, stream: int
    ) -> None:
        self.plugin.enqueue(self.inputs, self.outputs, inputs, outputs, workspace, stream)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs and the workspace start as NaN, which exposes any unwritten element."""
        layouts = [
            (tensor.dims, dtype)
            for tensor, dtype in zip(self.outputs, self._output_types, strict=True)
        ]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]
        *outputs, workspace = (
            DeviceBuffer.from_array(np.full(size, 0xFF, np.uint8))
            for size in (*sizes, self.workspace_bytes)
        )
        buffers = list(map(DeviceBuffer.from_array, inputs))
        with open_stream() as stream:
            self.enqueue(
                [b.pointer for b in buffers],
                [b.pointer for b in outputs],
                workspace.pointer,
                stream,
            )
            synchronize(stream)
        return [
            buffer.copy_to_host(*layout) for buffer, layout in zip(outputs, layouts, strict=True)
        ]


def run_on_gpu(
    op: OpDefinition, inputs: Sequence[Array], *, lengths_vary: bool = False
) -> list[Array]:
    """Compiles and runs one node. A shape input comes last in `inputs`."""
    data, length = op.split_inputs(inputs)
    shapes = [array.shape for array in data]
    return DirectPlugin(op, shapes, length, data[0].dtype.name, lengths_vary=lengths_vary).run(data)
