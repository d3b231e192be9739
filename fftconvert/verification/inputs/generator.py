"""Generates seeded signals for the inputs of a model."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ...graph.inputs import InputSpec, StaticShape
from ...graph.ir import Array
from ...profiles import Profile, format_shapes
from .pcm import PcmFormat

type Shapes = Mapping[str, StaticShape]
"""The shape of each input, or its values if a shape flag gives those."""

_LENGTH_NAME = re.compile("len|size|count|num|samples|frames|^n$", re.IGNORECASE)
_HOP_NAME = re.compile("hop|step|stride", re.IGNORECASE)


@dataclass(frozen=True)
class Case:
    name: str
    make_feeds: Callable[[], dict[str, Array]]
    shapes: Shapes
    signal: str = ""
    """The key in `SIGNALS`, for a generated case."""
    length: int | None = None
    """The value of every length input, if it is not the default."""


def get_runtime_dtype(element_type: int) -> np.dtype[Any]:
    """onnxruntime runs bf16 as fp32."""
    stored_type = TensorProto.FLOAT if element_type == TensorProto.BFLOAT16 else element_type
    return np.dtype(helper.tensor_dtype_to_np_dtype(stored_type))


def cast_values(values: Array, element_type: int) -> Array:
    """Round `values` to `element_type`, and store them in its runtime type."""
    rounded = np.asarray(values).astype(helper.tensor_dtype_to_np_dtype(element_type))
    return rounded.astype(get_runtime_dtype(element_type))


def _make_tone(rng: np.random.Generator, shape: StaticShape) -> Array:
    return np.asarray(np.sin(rng.uniform(0.2, 1.2) * np.arange(math.prod(shape)))).reshape(shape)


def _make_impulse(rng: np.random.Generator, shape: StaticShape) -> Array:
    """Put one impulse in each row of the longest axis, early enough to survive a truncation."""
    values = np.zeros(shape, np.float32)
    np.moveaxis(values, int(np.argmax(shape)), 0)[max(shape) // 3 :][:1] = 1
    return values


SIGNALS: dict[str, Callable[[np.random.Generator, StaticShape], Array]] = {
    "noise": lambda rng, shape: rng.standard_normal(shape, np.float32),
    "tone": _make_tone,
    "impulse": _make_impulse,
    "constant": lambda rng, shape: np.full(shape, 0.75, np.float32),
    "silence": lambda rng, shape: np.zeros(shape, np.float32),
}


def _is_length(model_input: InputSpec, shape: StaticShape, signal_shape: StaticShape) -> bool:
    is_per_row = len(signal_shape) > 1 and shape == signal_shape[:1]
    return is_per_row or bool(_LENGTH_NAME.search(model_input.name))


@dataclass(frozen=True)
class InputGenerator:
    inputs: list[InputSpec]
    seed: int
    pcm_formats: Mapping[str, PcmFormat] = field(default_factory=dict)

    def is_signal(self, model_input: InputSpec) -> bool:
        is_float = get_runtime_dtype(model_input.dtype).kind == "f"
        return is_float or model_input.name in self.pcm_formats

    def get_main_input(self, shapes: Shapes) -> str:
        """Return the name of the largest signal input, or "" if there is none."""
        names = [model_input.name for model_input in filter(self.is_signal, self.inputs)]
        return max(names, key=lambda name: math.prod(shapes[name]), default="")

    def has_length_input(self, shapes: Shapes) -> bool:
        main_shape = shapes.get(self.get_main_input(shapes), ())
        others = (model_input for model_input in self.inputs if not self.is_signal(model_input))
        return any(_is_length(other, shapes[other.name], main_shape) for other in others)

    def get_shapes(self, profile: Profile, selector: str) -> dict[str, StaticShape]:
        """Return the "min", "opt" or "max" shape of every input, static ones included."""
        return {x.name: profile.get(x.name, {}).get(selector, x.extents) for x in self.inputs}

    def generate_feeds(
        self, shapes: Shapes, signal: str = "noise", length: int | None = None
    ) -> dict[str, Array]:
        """The main input carries `signal`, and the other signal inputs carry noise.

        `length` fills the length inputs, which by default decrease from the signal's length.
        """
        rng = np.random.default_rng(self.seed)
        main_name = self.get_main_input(shapes)
        main_shape = shapes.get(main_name, ())
        sample_count = max(main_shape[1:] or main_shape, default=1)
        feeds = {}
        for model_input in self.inputs:
            name = model_input.name
            shape = shapes[name]
            size = math.prod(shape)
            if model_input.is_value_list(shape):
                values = np.reshape(shape, model_input.extents)
            elif self.is_signal(model_input) and size == 1:
                values = rng.uniform(0.5, 1.5, shape)
            elif self.is_signal(model_input):
                values = SIGNALS[signal if name == main_name else "noise"](rng, shape)
            elif _HOP_NAME.search(name):
                values = np.full(shape, max(1, sample_count // 16))
            elif _is_length(model_input, shape, main_shape):
                defaults = sample_count - np.arange(size) * sample_count // (4 * size)
                values = defaults.reshape(shape) if length is None else np.full(shape, length)
            else:
                is_bool = model_input.dtype == TensorProto.BOOL
                values = np.ones(shape) if is_bool else rng.integers(0, 2, shape)
            if pcm_format := self.pcm_formats.get(name):
                values = pcm_format.quantize(values / np.abs(values).max(initial=1))
            feeds[name] = cast_values(values, model_input.dtype)
        return feeds

    def make_case(self, shapes: Shapes, signal: str = "noise", length: int | None = None) -> Case:
        name = f"{signal} at {format_shapes(shapes)}" + (
            "" if length is None else f" of length {length}"
        )
        make_feeds = partial(self.generate_feeds, shapes, signal, length)
        return Case(name, make_feeds, shapes, signal, length)
