"""Shape inference and pattern matches for one state of a model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from ..graph.dims import Shape
from ..graph.io import Model
from ..graph.ir import Node, get_op_type
from ..graph.shape_inference.propagation import infer_shapes
from .lowering.target import Target
from .matches import TransformMatch
from .patterns import find_matches
from .patterns.error_amplification import skip_if_amplified


@dataclass(frozen=True)
class PassOptions:
    target: Target
    lift_float32_bases: bool
    min_shapes: Mapping[str, Shape]
    """The profile's minimum shape, for each input that has one."""


class ModelAnalysis:
    """Invalid after any change to the nodes of `model`."""

    def __init__(self, model: Model, options: PassOptions) -> None:
        self.model = model
        self.options = options
        self.main = infer_shapes(model)
        self.registry = find_matches(self.main)
        self.matches = self.registry.matches
        if not options.lift_float32_bases:
            self.matches = [skip_if_amplified(m, self.main, self.registry) for m in self.matches]

    @cached_property
    def convertible(self) -> list[TransformMatch]:
        """The matches that the target does not skip."""
        return [match for match in self.matches if not self.options.target.get_skip_reason(match)]

    def iterate_nodes(self, *op_types: str) -> Iterator[Node]:
        """Yield the nodes of the given `op_types`, or all nodes if none is given."""
        return (n for n in self.main.iterate_nodes() if not op_types or get_op_type(n) in op_types)

    def iterate_unmatched_nodes(self, *op_types: str) -> Iterator[Node]:
        return (node for node in self.iterate_nodes(*op_types) if node not in self.registry.nodes)
