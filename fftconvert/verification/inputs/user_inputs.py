"""The inputs that the user gave, which replace generated ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...graph.inputs import InputSpec, StaticShape
from ...graph.ir import Array
from ...profiles import Profile, make_static_profile
from .generator import Case, InputGenerator, Shapes, cast_values


@dataclass(frozen=True)
class UserInputs:
    description: str = ""
    """How a report names these inputs. It is empty if there are none."""
    arrays: Mapping[str, Array] = field(default_factory=dict)
    fills: Mapping[str, Any] = field(default_factory=dict)
    """Scalars, each of which fills its input at any shape."""
    declared: Mapping[str, InputSpec] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.arrays or name in self.fills

    def _resolve_shape(self, name: str, shape: StaticShape) -> StaticShape:
        """Give each axis of `shape` the extent that `arrays` have on an axis of the same name."""
        if name in self.arrays:
            return self.arrays[name].shape
        model_input = self.declared[name]
        if model_input.is_value_list(shape):
            return model_input.extents if name in self.fills else shape
        named_extents: dict[object, int] = {
            dim: extent
            for other, array in self.arrays.items()
            for dim, extent in zip(self.declared[other].shape or (), array.shape, strict=False)
            if isinstance(dim, str)
        }
        axes = zip(model_input.shape or shape, shape, strict=True)
        return tuple(named_extents.get(dim, extent) for dim, extent in axes)

    def make_feeds(self, shapes: Shapes) -> dict[str, Array]:
        """A filled input that `shapes` omits takes its declared static extents."""
        feeds = dict(self.arrays)
        for name, fill in self.fills.items():
            shape = shapes.get(name, self.declared[name].extents)
            feeds[name] = cast_values(np.full(shape, fill), self.declared[name].dtype)
        return feeds

    def make_case(self) -> Case:
        """Return the only case, for when no input is left to generate."""
        shapes = {
            name: self._resolve_shape(name, tuple(x if isinstance(x, int) else 1 for x in dims))
            for name, dims in ((x.name, x.shape or ()) for x in self.declared.values())
            if name in self
        }
        return Case(self.description or "no inputs", lambda: self.make_feeds(shapes), shapes)

    def get_profile(self) -> Profile:
        """Return the shapes of the dynamic inputs in `arrays`, which need no guess."""
        dynamic = (name for name in self.arrays if not self.declared[name].is_static)
        return make_static_profile({name: self.arrays[name].shape for name in dynamic})

    def override_case(self, case: Case, generator: InputGenerator) -> Case:
        if not self.description:
            return case
        shapes = {name: self._resolve_shape(name, shape) for name, shape in case.shapes.items()}
        others = (self.declared[x] for x in shapes if x not in self and math.prod(shapes[x]) > 1)
        # Without a generated signal input, all cases of one shape are identical.
        signal = case.signal if any(map(generator.is_signal, others)) else "noise"
        generated = generator.make_case(shapes, signal, case.length)
        return replace(
            generated,
            name=f"{generated.name}, with {self.description}",
            make_feeds=lambda: generated.make_feeds() | self.make_feeds(shapes),
        )
