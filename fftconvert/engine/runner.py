"""Loads a TensorRT engine and runs it."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import math
import os
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Concatenate

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fftconvert_plugins import find_tensorrt_module, preload_cufft, register

from ..errors import ConversionError, MissingRequirement, UsageError
from ..files import wrap_os_errors
from ..options import require_known_names
from ..results import Build
from ..stream_spec import StatePairs
from .arrays import DeviceArray, copy_to_host, get_address
from .distribution import RTX, TensorRTDistribution, get_gpu
from .host_code import embeds_plugin_library, has_host_code
from .library import take_library_error
from .logger import make_error_logger
from .profile_selection import select_profile
from .record import read_record

if TYPE_CHECKING:
    from .stream import EngineStream

_ALIGNMENT = 256
_LEAN = "tensorrt_lean"


def _release_in_reverse(objects: list[Any]) -> None:
    while objects:
        objects.pop()


def _import_runtime(path: Path, record: Build | None) -> ModuleType:
    modules: tuple[str, ...] = ("tensorrt", _LEAN, RTX)
    if record:
        modules = (record.tensorrt, _LEAN) if record.lean else (record.tensorrt,)
    requirement = (
        TensorRTDistribution(record.tensorrt, record.tensorrt_version) if record else "TensorRT"
    )
    if (module := find_tensorrt_module(modules)) is None:
        has_lean_runtime = RTX not in modules and find_tensorrt_module((_LEAN,))
        hint = "; for the lean runtime, build it with --lean" if has_lean_runtime else ""
        raise MissingRequirement(f"{path} needs {requirement}, which is not installed{hint}.")
    trt = importlib.import_module(module)
    if record and trt.__version__.split(".")[:3] != record.tensorrt_version.split(".")[:3]:
        raise MissingRequirement(
            f"{path} needs {requirement}, but {trt.__version__} is installed; build it again."
        )
    return trt


def _take_plugin_error() -> str | None:
    """Return and clear the last error of our C++ library, if loaded, or of the Python plugins."""
    from fftconvert_plugins.plugin import take_error

    return take_library_error() or take_error()


def create_runtime(trt: ModuleType, logger: Any, errors: list[str]) -> Any:
    """`logger` appends to `errors`. Raises MissingRequirement if TensorRT cannot initialize CUDA.

    The bindings then still return an object, but using or destroying it is a segmentation fault.
    """
    runtime = trt.Runtime(logger)
    if failure := next((error for error in errors if "createInferRuntime" in error), None):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(runtime))  # So that it is never destroyed.
        raise MissingRequirement(
            f"TensorRT cannot start; its CUDA may need a later driver: {failure}."
        )
    return runtime


def _with_current_device[**Arguments, Result](
    method: Callable[Concatenate[Engine, Arguments], Result],
) -> Callable[Concatenate[Engine, Arguments], Result]:
    @wraps(method)
    def call_method(
        engine: Engine, /, *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Result:
        with engine._device.make_current():
            return method(engine, *arguments, **keywords)

    return call_method


class Engine:
    """One execution context, for one thread at a time. Plugins are registered as needed.

    Args:
        path: The engine file.
        device: The ordinal of the GPU. The default is the calling thread's current GPU.
        profile: The index of the optimization profile. By default, each `bind` selects the one
            with the nearest optimum among those that contain its shapes.
        allow_host_code: Allows a plan that embeds a shared library, as the packages of 0.2.0 do.
            Otherwise such a plan is refused. That detects what TensorRT's builder embeds, not a
            library that was hidden on purpose, nor GPU code. Load only plans that you trust.

    Raises:
        UsageError: The file is unreadable, damaged, or has native code that is not allowed.
        MissingRequirement: The engine needs another TensorRT version or another GPU.
        ConversionError: TensorRT cannot load the engine.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        device: int | None = None,
        profile: int | None = None,
        allow_host_code: bool = False,
    ) -> None:
        path = Path(path)
        with wrap_os_errors("read", path):
            plan = path.read_bytes()
        record = read_record(path)
        if record and record.engine_bytes != len(plan):
            raise UsageError(f"{path} is truncated or is not the engine that its record describes.")
        # TensorRT-RTX loads an embedded library whatever its own flag says.
        if not allow_host_code and has_host_code(plan):
            raise UsageError(
                f"{path} holds native code; if you trust it, pass allow_host_code=True."
            )
        self._trt = trt = _import_runtime(path, record)
        self._device = get_gpu(device)
        self._errors: list[str] = []
        self._buffers: list[object] = []
        with self._device.make_current():
            if allow_host_code and embeds_plugin_library(plan):
                preload_cufft()
            elif TensorRTDistribution(trt.__name__, trt.__version__).supports_plugins:
                register(trt)
            self._deserialize_engine(plan, allow_host_code)
        if not self._context:
            # A matching record shows that the file is intact, so the environment is the cause.
            error_type = MissingRequirement if record and not self._engine else ConversionError
            raise error_type(
                f"{path} does not load on this {self._device.name}: {self._take_error_message()}"
            )
        names = list(map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)))
        self.inputs = [
            name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        ]
        self.outputs = [name for name in names if name not in self.inputs]
        self._addresses: dict[str, int] = {}
        self.bind_count = 0
        self.profile_count: int = self._engine.num_optimization_profiles
        if profile is not None and profile not in range(self.profile_count):
            raise UsageError(
                f"{path} has no profile {profile!r}; they count from 0 to {self.profile_count - 1}."
            )
        self._fixed_profile = profile

    def _deserialize_engine(self, plan: bytes, allow_host_code: bool) -> None:
        from fftconvert_plugins.runtime.driver import release_with_owner

        logger = make_error_logger(self._trt, self._errors)
        runtime = create_runtime(self._trt, logger, self._errors)
        runtime.engine_host_code_allowed = allow_host_code
        engine = runtime.deserialize_cuda_engine(plan)
        # One list owns TensorRT's objects, to release them in reverse order on their own GPU.
        self._objects = [logger, runtime, engine, engine and engine.create_execution_context()]
        release_with_owner(self, _release_in_reverse, self._objects)

    @property
    def _engine(self) -> Any:
        return self._objects[2]

    @property
    def _context(self) -> Any:
        return self._objects[3]

    def _take_error_message(self) -> str:
        reason = _take_plugin_error() or next(iter(self._errors), "TensorRT gave no reason")
        self._errors.clear()
        return f"{reason.rstrip('.')}."

    def _get_dtype(self, name: str) -> np.dtype[Any]:
        trt_dtype = self._engine.get_tensor_dtype(name)
        dtype: np.dtype[Any] = np.dtype(
            ml_dtypes.bfloat16 if trt_dtype == self._trt.bfloat16 else self._trt.nptype(trt_dtype)
        )
        return dtype

    def get_tensor_type(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """Return the shape of an input or output, with -1 for a dynamic axis, and its type."""
        return tuple(self._engine.get_tensor_shape(name)), self._get_dtype(name)

    @_with_current_device
    def open_stream(self, batch_size: int = 1, state: StatePairs | None = None) -> EngineStream:
        """Start `batch_size` streams of a streaming model, whose state stays on the GPU.

        Args:
            batch_size: The extent of each input's dynamic axis.
            state: The state tensors, each as `INPUT:OUTPUT`. By default, those of `stream`.

        Raises:
            UsageError: `state` is invalid, or `batch_size` is outside the engine's profile.
        """
        from .stream import EngineStream

        return EngineStream(self, self._device, batch_size, state)

    def is_on_host(self, name: str) -> bool:
        return bool(self._engine.get_tensor_location(name) == self._trt.TensorLocation.HOST)

    def _activate_profile(self, inputs: Mapping[str, Any]) -> None:
        from fftconvert_plugins.runtime.driver import open_stream, synchronize

        index = self._fixed_profile
        if index is None and (index := select_profile(self._engine, inputs)) is None:
            shapes = {name: list(getattr(array, "shape", ())) for name, array in inputs.items()}
            raise UsageError(f"None of the engine's profiles contains the inputs {shapes}.")
        if index != self._context.active_optimization_profile:
            synchronize()  # The previous profile's run may still use the context's memory.
            with open_stream() as stream:
                if not self._context.set_optimization_profile_async(index, stream):
                    raise ConversionError(f"Profile {index} fails: {self._take_error_message()}")
                synchronize(stream)

    def _bind_input(self, name: str, array: Any) -> None:
        from fftconvert_plugins.runtime.driver import get_pointer_device

        dtype = self._get_dtype(name)
        if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
            shape = tuple(interface["shape"])
            pointer = interface["data"][0]
            strides = interface.get("strides")
            dense_strides = tuple(
                dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))
            )
            is_strided = strides and any(
                extent > 1 and stride != dense_stride
                for extent, stride, dense_stride in zip(shape, strides, dense_strides, strict=True)
            )
            if (
                interface["typestr"] != dtype.str
                or is_strided
                or pointer % _ALIGNMENT
                or self.is_on_host(name)
            ):
                requirement = (
                    "a numpy array"
                    if self.is_on_host(name)
                    else f"contiguous {dtype}, aligned to {_ALIGNMENT} bytes"
                )
                raise UsageError(f"The input '{name}' must be {requirement}.")
            if pointer and (ordinal := get_pointer_device(pointer)) != self._device.ordinal:
                raise UsageError(
                    f"The input '{name}' is on GPU {ordinal}, not {self._device.ordinal}."
                )
        else:
            array = np.asarray(array)
            if (array.dtype.kind in "iub") != (dtype.kind in "iub") or array.dtype.kind in "cOUS":
                raise UsageError(f"The input '{name}' is {dtype}, not {array.dtype}.")
            shape = array.shape
            array = array.astype(dtype, order="C", copy=False)
            array = array if self.is_on_host(name) else DeviceArray.from_numpy(array)
            pointer = get_address(array)
        self._buffers.append(array)
        if shape == () and self.get_tensor_type(name)[0] == (1,):  # A package has no scalars.
            shape = (1,)
        if not self._context.set_input_shape(name, shape):
            reason = self._take_error_message()
            raise UsageError(f"The input '{name}' cannot have the shape {list(shape)}: {reason}")
        self._addresses[name] = pointer

    @_with_current_device
    def bind(
        self, inputs: Mapping[str, Any], buffers: Mapping[str, DeviceArray] | None = None
    ) -> dict[str, DeviceArray | NDArray[Any]]:
        """Set `inputs`, by name, for `enqueue`, and return the output arrays that it will write.

        `buffers` are existing arrays for some of the outputs. The others are allocated.

        Raises:
            UsageError: An input is missing, or has the wrong type, shape or device.
            ConversionError: The shape of an output cannot be determined.
        """
        require_known_names("input", inputs, self.inputs)
        self.bind_count += 1
        if missing := next((name for name in self.inputs if name not in inputs), None):
            raise UsageError(f"The input '{missing}' is missing.")
        if self.profile_count > 1:
            self._activate_profile(inputs)
        self._buffers = []
        self._addresses = {}
        for name in self.inputs:
            self._bind_input(name, inputs[name])
        self._set_addresses(self._addresses)  # The outputs' shapes may depend on host inputs.
        outputs: dict[str, DeviceArray | NDArray[Any]] = {}
        for name in self.outputs:
            dims = self._context.get_tensor_shape(name)
            if dims.__len__() < 0 or -1 in tuple(dims):
                cause = (
                    self._take_error_message()
                    if self._errors
                    else "it depends on the data, which this runner does not support."
                )
                raise ConversionError(f"The output '{name}' has no shape: {cause}")
            allocate = np.empty if self.is_on_host(name) else DeviceArray
            shape, dtype = tuple(dims), self._get_dtype(name)
            array = outputs[name] = (buffers or {}).get(name) or allocate(shape, dtype)
            if (array.shape, array.dtype) != (shape, dtype):
                raise UsageError(f"The buffer for '{name}' must be {dtype} {list(shape)}.")
            self._addresses[name] = get_address(array)
        self._set_addresses(self._addresses)
        self._buffers.append(outputs)
        return outputs

    def _set_addresses(self, addresses: Mapping[str, int]) -> None:
        for name, pointer in addresses.items():
            self._context.set_tensor_address(name, pointer)

    @_with_current_device
    def enqueue(self, stream: int) -> None:
        """Enqueue a run on the CUDA `stream`. Raise ConversionError if TensorRT rejects it."""
        if not self._context.execute_async_v3(stream):
            raise ConversionError(f"The engine failed: {self._take_error_message()}")

    def make_enqueue_step(self) -> Callable[[int], None]:
        """Return an `enqueue` for the current arrays that survives a `bind` of the same shapes."""

        def enqueue_step(
            stream: int, addresses: Any = self._addresses, buffers: Any = self._buffers
        ) -> None:
            self._set_addresses(addresses)
            self.enqueue(stream)

        return enqueue_step

    @_with_current_device
    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run the engine synchronously on `inputs`, and return its outputs by name.

        The outputs are on the GPU if any input is. It raises what `bind` and `enqueue` raise.
        """
        from fftconvert_plugins.runtime.driver import open_stream, synchronize

        outputs = self.bind(inputs)
        on_device = any(hasattr(array, "__cuda_array_interface__") for array in inputs.values())
        if on_device:
            synchronize()
        with open_stream() as stream:
            self.enqueue(stream)
            synchronize(stream)
        return (
            outputs if on_device else {name: copy_to_host(array) for name, array in outputs.items()}
        )
