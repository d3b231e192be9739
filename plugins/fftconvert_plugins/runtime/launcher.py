"""Runs a program in one execution context. plugins/native/launcher.cpp is its C++ equivalent."""

from __future__ import annotations

import ctypes
import operator
import struct
import weakref
from collections.abc import Sequence

import numpy as np
from cuda.bindings import driver

from ..errors import ProgramError
from .cufft import CufftPlanCache
from .driver import (
    Device,
    DeviceBuffer,
    get_current_device,
    relax_capture_mode,
    release_with_owner,
    unwrap_result,
)
from .evaluator import FormulaEvaluator, Shapes, Values, make_getter, make_shape_error
from .program import KERNEL_NAME, Binary, CufftCall, Kernel, Launch, Program, Variant

_SHARED_LIMIT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_MAX_BLOCKS = 2**31 - 1


def _select_binary(program: Program, device: Device) -> Binary:
    architecture = device.architecture
    for binary in program.binaries:
        compatible = binary.compatible_architectures
        if architecture in compatible or (not compatible and architecture >= binary.architecture):
            if device.driver_version < binary.min_driver_version:
                major, minor = divmod(binary.min_driver_version, 1000)
                raise ProgramError(
                    f"the driver is too old: it must support CUDA {major}.{minor // 10}"
                )
            return binary
    raise ProgramError(f"the program has no code for this GPU; compile it for sm_{architecture}")


class _LoadedKernel:
    def __init__(self, program: Program, kernel: Kernel) -> None:
        self.kernel = kernel
        with relax_capture_mode():
            module = unwrap_result(driver.cuModuleLoadData(program.blobs[kernel.image]))
            release_with_owner(self, driver.cuModuleUnload, module)
            self.function = unwrap_result(driver.cuModuleGetFunction(module, KERNEL_NAME.encode()))
            unwrap_result(
                driver.cuFuncSetAttribute(self.function, _SHARED_LIMIT, kernel.shared_bytes)
            )
        self.table = DeviceBuffer.from_array(np.frombuffer(program.blobs[kernel.table], np.uint8))


_loaded_kernels = weakref.WeakValueDictionary[tuple[int, int], _LoadedKernel]()


def _load_kernel(program: Program, kernel: Kernel, device: Device) -> _LoadedKernel:
    """Execution contexts on one device share a kernel, which is unloaded with the last of them."""
    key = id(kernel), device.context
    return _loaded_kernels.get(key) or _loaded_kernels.setdefault(
        key, _LoadedKernel(program, kernel)
    )


class _LaunchStep:
    def __init__(self, launch: Launch, loaded: _LoadedKernel) -> None:
        self._launch = launch
        self._loaded = loaded
        self._get_scalars = make_getter(launch.scalars)
        # Every argument gets eight little-endian bytes, of which an int reads the first four.
        count = len(launch.pointers) + 1 + len(launch.scalars)
        self._arguments = (ctypes.c_uint64 * count)()
        self._arguments[len(launch.pointers)] = loaded.table.pointer
        first = ctypes.addressof(self._arguments)
        self._addresses = (ctypes.c_uint64 * count)(*range(first, first + 8 * count, 8))
        self._pack_scalars = struct.Struct(f"<{len(launch.scalars)}q").pack_into
        self._block = loaded.kernel.threads, 1, 1, loaded.kernel.shared_bytes

    def get_work_count(self, values: Values) -> int:
        return values[self._launch.blocks]

    def set_values(self, values: Values) -> None:
        if not 0 < (blocks := self.get_work_count(values)) <= _MAX_BLOCKS:
            raise ProgramError(f"a grid of {blocks} blocks is out of range")
        self._pack_scalars(
            self._arguments, 8 * len(self._launch.pointers) + 8, *self._get_scalars(values)
        )

    def enqueue(self, values: Values, buffers: Sequence[int], stream: int) -> None:
        for index, pointer in enumerate(self._launch.pointers):
            self._arguments[index] = buffers[pointer.buffer] + values[pointer.offset]
        grid = values[self._launch.blocks], 1, 1
        addresses = ctypes.addressof(self._addresses)
        unwrap_result(
            driver.cuLaunchKernel(self._loaded.function, *grid, *self._block, stream, addresses, 0)
        )


class _CufftStep:
    def __init__(self, call: CufftCall, plans: CufftPlanCache) -> None:
        self._call = call
        self._plans = plans
        self._get_lengths = make_getter(call.lengths)

    def get_work_count(self, values: Values) -> int:
        return values[self._call.batch]

    def set_values(self, values: Values) -> None:
        self._key = self._call.type, values[self._call.batch], self._get_lengths(values)
        self._plans.get_plan(self._key)

    def enqueue(self, values: Values, buffers: Sequence[int], stream: int) -> None:
        source, target = (buffers[p.buffer] + values[p.offset] for p in self._call.pointers)
        plan = self._plans.get_plan_for_stream(self._key, stream)
        plan.execute(source, target, self._call.direction, stream)


class Launcher:
    """Loads all kernels at once, so that a change of shape neither allocates nor synchronizes."""

    def __init__(self, program: Program) -> None:
        self._device = get_current_device()
        self._evaluator = FormulaEvaluator(program)
        binary = _select_binary(program, self._device)
        kernels = [_load_kernel(program, kernel, self._device) for kernel in binary.kernels]
        plans = CufftPlanCache()
        self._variants: list[tuple[Variant, list[_LaunchStep | _CufftStep]]] = []
        for variant in binary.variants:
            steps = (
                _LaunchStep(s, kernels[s.kernel]) if isinstance(s, Launch) else _CufftStep(s, plans)
                for s in variant.steps
            )
            self._variants.append((variant, list(steps)))
        self._input_count = len(program.inputs)
        self._alignments = [tensor.alignment for tensor in (*program.inputs, *program.outputs)]
        self._workspaces = (
            [DeviceBuffer(program.own_workspace)] if program.own_workspace >= 0 else []
        )
        self._steps: list[_LaunchStep | _CufftStep] | None = None
        self._values: Values = ()
        self.workspace_bytes = 0
        """The workspace that `enqueue` needs from its caller at the current shapes."""

    def _is_context_current(self) -> bool:
        return int(driver.cuCtxGetCurrent()[1]) == self._device.context

    def set_shapes(self, inputs: Shapes, outputs: Shapes) -> None:
        if not self._is_context_current():
            with self._device.make_current():
                return self.set_shapes(inputs, outputs)
        self._steps = None
        values = self._evaluator.evaluate_checked(inputs, outputs, self._device.processor_count)
        selected = next((pair for pair in self._variants if values[pair[0].guard]), None)
        if selected is None:
            raise make_shape_error("the shapes are outside the program's profile", inputs, outputs)
        variant, steps = selected
        steps = [step for step in steps if step.get_work_count(values)]
        for step in steps:
            step.set_values(values)
        required_bytes = values[variant.workspace]
        if self._workspaces and required_bytes > self._workspaces[-1].nbytes:
            # The smaller buffers are kept, since a captured graph may use their addresses.
            self._workspaces.append(
                DeviceBuffer(max(required_bytes, 2 * self._workspaces[-1].nbytes))
            )
        self._steps = steps
        self._values = values
        self.workspace_bytes = 0 if self._workspaces else required_bytes

    def _make_alignment_error(self, tensors: Sequence[int]) -> ProgramError:
        index = next(i for i, size in enumerate(self._alignments) if tensors[i] % size)
        name = (
            f"input {index}" if index < self._input_count else f"output {index - self._input_count}"
        )
        reason = f"is not aligned to {self._alignments[index]} bytes"
        return ProgramError(f"{name} at address {tensors[index]:#x} {reason}")

    def enqueue(self, tensors: Sequence[int], workspace: int, stream: int) -> None:
        """`tensors` are the addresses of the inputs, followed by those of the outputs."""
        if not self._is_context_current():
            with self._device.make_current():
                return self.enqueue(tensors, workspace, stream)
        if self._steps is None:
            raise ProgramError("enqueue needs a successful change of shape first")
        if any(map(operator.mod, tensors, self._alignments)):
            raise self._make_alignment_error(tensors)
        if self.workspace_bytes and not workspace:
            raise ProgramError("the workspace is missing")
        buffers = (*tensors, self._workspaces[-1].pointer if self._workspaces else workspace)
        for step in self._steps:
            step.enqueue(self._values, buffers, stream)
