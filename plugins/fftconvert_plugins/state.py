"""A plugin's state and behavior, independent of TensorRT's classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .ir.dtypes import DType
from .ir.fft_spec import FftKind
from .ir.interpreter import Array
from .ops import FftOp, FusedSpectral, OpDefinition
from .ops.base import require
from .runtime.program import Program, deserialize_program, serialize_program

if TYPE_CHECKING:
    from .compiler.signature import Dimension, Signature

COMPILED_NAME = "CompiledProgram"
NAMESPACE = "fftconvert"
VERSION = "1"
PROGRAM_FIELD = "program"
OWN_WORKSPACE_FIELD = "own_workspace"


@dataclass(frozen=True)
class PluginState:
    """An operator, a compiled program, or both. The compiler is imported only to compile."""

    name: str
    namespace: str
    op: OpDefinition | None = None
    program: Program | None = None
    own_workspace: bool = False
    """Set on nodes inside If, Loop and Scan, where TensorRT-RTX cannot give a plugin workspace."""
    _programs: dict[Any, Program] = field(default_factory=dict, compare=False, repr=False)
    """A cache that this node's clones share, since TensorRT configures many of them identically."""

    @staticmethod
    def from_fields(
        name: str, namespace: str, op_type: type[OpDefinition] | None, fields: Mapping[str, Array]
    ) -> PluginState:
        data = fields.get(PROGRAM_FIELD)
        require(op_type or data is not None, f"{name} needs the attribute '{PROGRAM_FIELD}'")
        return PluginState(
            name,
            namespace,
            op_type.from_fields(fields) if op_type else None,
            None if data is None else deserialize_program(data.tobytes()),
            bool(np.any(fields.get(OWN_WORKSPACE_FIELD, 0))),
        )

    @cached_property
    def fields(self) -> dict[str, Array]:
        fields = self.op.to_fields() if self.op else {}
        if self.program:
            fields[PROGRAM_FIELD] = np.frombuffer(serialize_program(self.program), np.int8)
        if self.own_workspace:
            fields[OWN_WORKSPACE_FIELD] = np.array(1, np.int32)
        return fields

    @property
    def output_count(self) -> int:
        node = self.op if isinstance(self.op, FusedSpectral) else self.program
        return len(node.outputs) if node else 1

    def _make_signature(
        self, dtype_code: int, inputs: Sequence[Sequence[Dimension]], length: Dimension | None
    ) -> Signature:
        from .compiler.signature import Signature

        op = self.op
        assert op
        require(
            len(inputs) == op.input_count,
            f"{op.NAME} takes {op.input_count} data input(s), not {len(inputs)}; "
            "a length must be listed in tensorrt_plugin_shape_input_indices",
        )
        length = length if isinstance(op, FftOp) and op.kind is FftKind.C2R else None
        return Signature(
            op, DType.from_code(dtype_code), tuple(map(tuple, inputs)), length, self.own_workspace
        )

    def get_dtype_codes(self, first_input_code: int) -> list[int]:
        """Returns TensorRT's DataType of each input and then of each output."""
        if not self.op:
            assert self.program
            return [tensor.dtype for tensor in (*self.program.inputs, *self.program.outputs)]
        first = DType.from_code(first_input_code).numpy_name
        inputs = [first] * self.op.input_count
        if isinstance(self.op, FusedSpectral):
            inputs = [tensor.dtype for tensor in self.op.inputs]
        return [
            DType.from_name(name).tensorrt_code
            for name in (*inputs, *self.op.infer_output_types(first))
        ]

    def get_shape_program(self, ranks: Sequence[int], *, has_length: bool) -> Program:
        """Returns a program that computes the output shapes, and may have no kernels."""
        if not self.op:
            assert self.program
            return self.program
        from .compiler.linker import compile_program
        from .compiler.signature import ExtentRange

        inputs = [[ExtentRange()] * rank for rank in ranks]
        return compile_program(
            self._make_signature(0, inputs, ExtentRange() if has_length else None), ()
        )

    def compile_for_build(
        self,
        dtype_code: int,
        inputs: Sequence[Sequence[Dimension]],
        length: Dimension | None,
        architectures: tuple[int, ...],
    ) -> PluginState:
        """Returns this state with a program for the profile, which the engine then stores."""
        from .compiler.linker import compile_program

        signature = self._make_signature(dtype_code, inputs, length)
        if signature not in self._programs:
            with ThreadPoolExecutor() as pool:
                self._programs[signature] = compile_program(
                    signature, architectures, map_function=pool.map
                )
        return replace(self, program=self._programs[signature])

    def compile_for_current_device(
        self, dtype_code: int, shapes: Sequence[Sequence[int]], length: int
    ) -> PluginState:
        """For an engine that stores no program, as those of fftconvert 0.1.0 do.

        That engine's workspace was sized for other kernels, so the program allocates its own.
        """
        from .compiler.linker import compile_program
        from .compiler.signature import ExtentRange
        from .runtime.driver import get_current_device

        inputs = [[ExtentRange(opt=extent) for extent in shape] for shape in shapes]
        signature = replace(
            self._make_signature(dtype_code, inputs, ExtentRange(opt=length)), own_workspace=True
        )
        return replace(
            self, program=compile_program(signature, [get_current_device().architecture], ptx=False)
        )
