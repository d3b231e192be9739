"""GPU time, from events around replays of a CUDA graph."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence

from cuda.bindings import driver

from fftconvert_plugins.runtime.driver import (
    get_current_device,
    get_shared_stream,
    synchronize,
    unwrap_result,
)

from ..engine.stream import capture_graph

type Call = Callable[[int], object]
"""Enqueues work on a stream."""

_MIN_WORKING_SET_BYTES = 400 << 20


def count_buffer_sets(nbytes: int) -> int:
    """Returns how many sets of `nbytes` evict each other from the L2 cache."""
    return min(64, max(2, -(-_MIN_WORKING_SET_BYTES // max(nbytes, 1))))


def time_replays(replay: Call, stream: int, repeats: int) -> float:
    """Returns the median in microseconds. Replays are queued back to back to hide host latency."""
    events = [unwrap_result(driver.cuEventCreate(0)) for _ in range(repeats + 1)]
    replay(stream)
    for event in events:
        replay(stream)
        unwrap_result(driver.cuEventRecord(event, stream))
    synchronize(stream)
    durations = [
        unwrap_result(driver.cuEventElapsedTime(*pair)) for pair in itertools.pairwise(events)
    ]
    for event in events:
        driver.cuEventDestroy(event)
    return 1000 * float(statistics.median(durations))


def time_captured_calls(calls: Sequence[Call], repeats: int = 9) -> float:
    """Returns microseconds per call, where each call uses its own buffers."""
    stream = get_shared_stream(get_current_device())
    calls[0](stream)
    synchronize(stream)
    graph = capture_graph(lambda stream: [call(stream) for call in calls], stream)
    executable = unwrap_result(driver.cuGraphInstantiate(graph, 0))
    try:
        total = time_replays(
            lambda launch_stream: unwrap_result(driver.cuGraphLaunch(executable, launch_stream)),
            stream,
            repeats,
        )
    finally:
        driver.cuGraphExecDestroy(executable)
        driver.cuGraphDestroy(graph)
    return total / len(calls)
