"""The lines of the terminal report that describe a streaming model."""

from collections.abc import Iterator

from ..messages import format_count
from ..results import StreamSummary


def render_stream(summary: StreamSummary) -> Iterator[str]:
    latency = format_count(summary.latency, "sample")
    yield f"  latency  {latency} of the input, including the chunk of {summary.chunk}"
    delays = (f"{delay} in '{name}'" for name, delay in summary.delay.items())
    yield f"  delay    {', '.join(delays)}"
    tensors = format_count(len(summary.state), "tensor")
    yield f"  state    {format_count(summary.state_bytes, 'byte')} for each stream, in {tensors}"
