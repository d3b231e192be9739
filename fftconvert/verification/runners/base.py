"""The interface between whatever runs a model and the comparison."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from .segment import RunError

type Values = Mapping[str, Any]


@dataclass
class RunResult:
    outputs: dict[str, Any] = field(default_factory=dict)
    watched: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """The results of regions and random operators, once for each loop iteration."""
    recorded: dict[str, Any] = field(default_factory=dict)
    """Other intermediate values, from their last iteration."""
    error: RunError | None = None
    segment_cache: dict[Hashable, tuple[Values, dict[str, Any]]] = field(default_factory=dict)
    """The feeds and outputs of slow segments, for later runs of the same case."""

    @property
    def is_usable(self) -> bool:
        values = (value for iterations in self.watched.values() for value in iterations)
        return not self.error and all(map(np.size, values))

    def require_outputs(self) -> dict[str, Any]:
        if self.error:
            raise self.error
        return self.outputs


class Runner(Protocol):
    def run(self, feeds: Values) -> RunResult:
        """Run on `feeds`. A model that cannot run on them gives a result with an `error`."""
