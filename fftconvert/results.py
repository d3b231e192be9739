"""What the API returns and the reports show."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class Decision:
    """What was done with one transform. `notes` say why a better lowering was not used."""

    node: str
    transform: str
    converted: bool
    replaced: int
    """The number of original nodes that it replaces."""
    plugins: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Refusal:
    node: str
    operator: str
    reason: str
    fatal: bool = False
    """Whether it is an unconvertible transform, rather than a node that TensorRT lacks."""


@dataclass(frozen=True)
class Inspection:
    target: str
    decisions: list[Decision]
    repairs: list[str]
    refusals: list[Refusal]
    notes: list[str] = field(default_factory=list)
    """Remarks on the model, such as on weights that only approximate a DFT."""
    fp32_nodes: list[str] = field(default_factory=list)
    """With `fp16`, the nodes that `keep_fp32` names or that had to stay in fp32 for accuracy."""


@dataclass(frozen=True)
class Build:
    """Also the record that is written beside an engine."""

    source_sha256: str
    target: str | None
    profiles: dict[str, dict[str, list[int]]]
    """The first optimization profile: the `min`, `opt` and `max` shape of each input."""
    tensorrt: str
    tensorrt_version: str
    plugins: list[str]
    engine_sha256: str
    engine_bytes: int
    path: str | None = None
    reused: bool = False
    compiler_sha256: str | None = None
    """The digest of fftconvert's builder and plugins, and of NVRTC's version."""
    gpu: str | None = None
    """The name of the GPU that was present during the build."""
    lean: bool = False
    """Whether TensorRT's lean runtime can load the engine."""
    additional_profiles: list[dict[str, dict[str, list[int]]]] = field(default_factory=list)
    """The optimization profiles after the first."""


@dataclass(frozen=True)
class Package:
    path: str
    build: Build
    architectures: list[str]
    commands: dict[str, str]
    """Shell lines: `rebuild` for another TensorRT, `trtexec` and `triton`."""
    kept_config: bool
    """Whether an edited config.pbtxt existed, whose settings were kept."""
    max_batch_size: int = 0
    """That of config.pbtxt. With 0, Triton does not combine requests."""
    glibc: str | None = None
    """The oldest glibc that loads the plugin library, if there is one."""
    notes: list[str] = field(default_factory=list)
    inspection: Inspection | None = None
    """Like `check`, this is None for a model that was already converted."""
    check: Check | None = None


class StageName(enum.StrEnum):
    GRAPH = "graph"
    BUILD = "build"
    KERNELS = "kernels"
    ENGINE = "engine"


class Status(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Excerpt:
    """The elements of a value around the one with the largest error."""

    start: int
    reference: list[float]
    result: list[float]


@dataclass(frozen=True)
class Comparison:
    value: str
    node: str
    case: str
    is_output: bool
    passed: bool
    error: float
    """The larger of the L2 and the peak error, each relative to the reference's."""
    allowed: float
    informative: bool
    """False where the reference is constant, which a wrong result could match by chance."""
    problem: str = ""
    excerpt: Excerpt | None = field(default=None, repr=False)
    widened: bool = False
    """Whether the tolerance was raised because the model amplifies rounding errors."""


@dataclass(frozen=True)
class Stage:
    name: StageName
    status: Status
    detail: str
    comparisons: list[Comparison] = field(default_factory=list)
    """For each value, the worst case among those that were held to the plain tolerance."""


@dataclass(frozen=True)
class Check:
    stages: list[Stage]
    inputs: list[str]
    """The cases that were run."""
    notes: list[str]
    saved_inputs: str | None = None
    transforms: list[str] = field(default_factory=list)
    """The original's transform nodes that the converted model replaces."""

    def stage(self, name: StageName | str) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)

    @property
    def passed(self) -> bool:
        compared = self.stage(StageName.GRAPH).status is Status.PASSED
        return compared and all(stage.status is not Status.FAILED for stage in self.stages)


@dataclass(frozen=True)
class Conversion:
    inspection: Inspection
    model: onnx.ModelProto = field(repr=False)
    path: str | None = None
    build: Build | None = None
    check: Check | None = None


@dataclass(frozen=True)
class StreamSummary:
    chunk: int
    latency: int
    """The chunk plus the longest delay, in elements of the streamed input."""
    delay: dict[str, int]
    """For each streamed output, its elements that precede the offline model's first."""
    state: dict[str, str]
    """For each state input, the output to feed to it in the next step."""
    state_bytes: int
    """For one batch row."""


@dataclass(frozen=True)
class Streaming:
    summary: StreamSummary
    model: onnx.ModelProto = field(repr=False)
    path: str | None
    check: Check


@dataclass(frozen=True)
class Trial:
    """One run of a PyTorch module and of its export on the same inputs."""

    shapes: dict[str, list[int]]
    error: float
    """The largest among the outputs, relative to that output's size."""
    sensitive: list[str]
    """Outputs that exceed the tolerance by no more than their sensitivity to rounding."""


@dataclass(frozen=True)
class Export:
    path: str
    inputs: list[str]
    outputs: list[str]
    nodes: int
    trials: list[Trial]


@dataclass(frozen=True)
class Timing:
    target: str
    microseconds: float | None
    measured: str
    """What the time covers, or why there is none."""
    profile: int = 0
    """The index of the optimization profile at whose optimum it ran."""


@dataclass(frozen=True)
class Report:
    """One model's outcome under any command."""

    model: str
    exit_code: int = 0
    error: str | None = None
    inspection: Inspection | None = None
    output: str | None = None
    build: Build | None = None
    check: Check | None = None
    timings: list[Timing] = field(default_factory=list)
    package: Package | None = None
    export: Export | None = None
    stream: StreamSummary | None = None
