"""Runs a streaming engine one chunk at a time, with its state on the GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver

from fftconvert_plugins.runtime.driver import (
    Device,
    get_shared_stream,
    release_with_owner,
    synchronize,
    unwrap_result,
)

from ..errors import UsageError
from ..options import require_known_names
from ..stream_spec import NEXT_STATE_SUFFIX, StatePairs, parse_state_pairs
from .arrays import DeviceArray, get_address

if TYPE_CHECKING:
    from .runner import Engine


def capture_graph(enqueue: Callable[[int], object], stream: int) -> Any:
    """Return the CUDA graph of the work that `enqueue` adds to `stream`. The caller destroys it."""
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    unwrap_result(driver.cuStreamBeginCapture(stream, mode))
    try:
        enqueue(stream)
    finally:
        result = driver.cuStreamEndCapture(stream)
    return unwrap_result(result)


class _ExecutableGraph:
    def __init__(self, enqueue: Callable[[int], object], stream: int) -> None:
        graph = capture_graph(enqueue, stream)
        try:
            self.handle = unwrap_result(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        release_with_owner(self, driver.cuGraphExecDestroy, self.handle)


class EngineStream:
    """A batch of independent streams, from `Engine.open_stream`.

    Two sets of state buffers alternate as input and output, so the state is never copied. Each
    direction has its own CUDA graph.

    Attributes:
        inputs: The GPU buffer of each input other than the state.
        outputs: The GPU buffer of each output other than the state, which each step overwrites.
    """

    def __init__(
        self, engine: Engine, device: Device, batch_size: int, state: StatePairs | None
    ) -> None:
        if state is None:
            pairs = ((name, name + NEXT_STATE_SUFFIX) for name in engine.inputs)
            state = {name: output for name, output in pairs if output in engine.outputs}
        self._pairs = parse_state_pairs(state, engine.inputs, engine.outputs)
        if not isinstance(batch_size, int) or batch_size < 1:
            raise UsageError(f"batch_size must be a positive integer, not {batch_size!r}.")
        self._engine = engine
        self._device = device
        self._batch_size = batch_size
        self._stream = get_shared_stream(device)

        def allocate_zeros(name: str) -> DeviceArray:
            shape, dtype = engine.get_tensor_type(name)
            if engine.is_on_host(name) or shape.count(-1) > 1:
                raise UsageError(f"The input '{name}' determines shapes, so no CUDA graph fits it.")
            return DeviceArray.from_numpy(
                np.zeros([batch_size if n < 0 else n for n in shape], dtype)
            )

        if batch_size > 1 and all(-1 not in engine.get_tensor_type(x)[0] for x in engine.inputs):
            raise UsageError(
                f"The engine's shapes are static, so batch_size cannot be {batch_size}."
            )
        self.inputs = {x: allocate_zeros(x) for x in engine.inputs if x not in self._pairs}
        self._states = [{name: allocate_zeros(name) for name in self._pairs} for _ in range(2)]
        self._current = 0
        self.outputs: dict[str, Any] = {}
        self._graphs: list[_ExecutableGraph] = []
        self._bind_count = -1
        self._capture_graphs()

    def _capture_graphs(self) -> None:
        """The run before each capture writes only the spare state, so a stream can continue."""
        self._graphs = []
        current, spare = self._states[self._current], self._states[1 - self._current]
        for source, destination in ((current, spare), (spare, current)):
            buffers = self.outputs | {self._pairs[name]: x for name, x in destination.items()}
            outputs = self._engine.bind(self.inputs | source, buffers)
            self.outputs = {x: outputs[x] for x in outputs if x not in self._pairs.values()}
            if source is current:  # TensorRT allocates and compiles in its first run at a shape.
                self._engine.enqueue(self._stream)
                synchronize(self._stream)
            self._graphs.append(_ExecutableGraph(self._engine.enqueue, self._stream))
        self._graphs = self._graphs[::-1] if self._current else self._graphs
        self._bind_count = self._engine.bind_count

    def _copy_input(self, name: str, array: Any) -> None:
        buffer = self.inputs[name]
        interface = getattr(array, "__cuda_array_interface__", None)
        if interface is None:
            array = np.asarray(array)
            if np.can_cast(array.dtype, buffer.dtype, "same_kind") and (
                array.dtype.kind == "f"
            ) == (buffer.dtype.kind == "f"):
                array = np.require(array, buffer.dtype, "C")
        layout = interface or array.__array_interface__
        expected = buffer.shape, buffer.dtype.str, None
        if (tuple(layout["shape"]), layout["typestr"], layout.get("strides")) != expected:
            raise UsageError(
                f"The input '{name}' must be contiguous {buffer.dtype} {list(buffer.shape)}."
            )
        if interface:
            synchronize()  # Its producer may be on any stream.
        unwrap_result(
            driver.cuMemcpyAsync(
                get_address(buffer), layout["data"][0], buffer.nbytes, self._stream
            )
        )

    def enqueue(self, stream: int) -> None:
        """Launch one step on the CUDA `stream`, from `inputs` to `outputs`, without waiting."""
        with self._device.make_current():
            if self._bind_count != self._engine.bind_count:  # Other shapes invalidate a graph.
                synchronize()
                self._capture_graphs()
            unwrap_result(driver.cuGraphLaunch(self._graphs[self._current].handle, stream))
        self._current = 1 - self._current

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Process one chunk of each row, and return the outputs other than the state.

        Args:
            inputs: NumPy or CUDA arrays by name, without the state.

        Returns:
            NumPy arrays; or if any input is on the GPU, the buffers in `outputs`.

        Raises:
            UsageError: An input is missing, or has the wrong type or shape.
        """
        require_known_names("input", inputs, self.inputs)
        if missing := self.inputs.keys() - inputs.keys():
            raise UsageError(f"The input '{min(missing)}' is missing.")
        with self._device.make_current():
            for name, array in inputs.items():
                self._copy_input(name, array)
            self.enqueue(self._stream)
            synchronize(self._stream)
        if any(hasattr(array, "__cuda_array_interface__") for array in inputs.values()):
            return dict(self.outputs)
        return {name: array.numpy() for name, array in self.outputs.items()}

    def reset(self, row: int | None = None) -> None:
        """Start a new stream in the batch row `row`, or by default in all rows.

        Raises:
            UsageError: `row` is out of range, or a state's first axis is not the batch.
        """
        arrays = self._states[self._current].values()
        row_counts = {array.shape[0] if array.shape else 0 for array in arrays} or {
            self._batch_size
        }
        input_rows = {array.shape[0] for array in self.inputs.values() if array.shape}
        is_batched = len(row_counts) == 1 and row_counts in ({self._batch_size}, input_rows)
        if row is not None and not (is_batched and 0 <= row < min(row_counts)):
            raise UsageError(
                f"The state has no row {row}; its first axes have {sorted(row_counts)} rows."
            )
        with self._device.make_current():
            synchronize()
            for array in arrays:
                size = array.nbytes if row is None else array.nbytes // array.shape[0]
                address = get_address(array) + (row or 0) * size
                unwrap_result(driver.cuMemsetD8Async(address, 0, size, self._stream))
            synchronize(self._stream)
