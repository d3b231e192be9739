"""Generates inputs for one region that make each of its constants and comparisons matter.

Noise of unit variance is far from an epsilon of 1e-12 or a ceiling of 1e6. So the original
region is run at other gains until each operand straddles the constant that it meets.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeGuard

import numpy as np
import onnx

from ...graph.ir import Array
from ..graph_diff.model_index import ModelIndex, get_data_inputs
from ..graph_diff.regions import Region
from ..metrics import get_finite_peak
from ..operators import COMPARISON_OPERATORS, has_finite_result, is_fourier_transform
from ..runners.base import Runner, RunResult, Values

_SUM_OPERATORS = {"Add", "Sub", "Sum"}
_BREAKPOINT_OPERATORS = {*COMPARISON_OPERATORS, *_SUM_OPERATORS, "Min", "Max", "Clip"}
_PRODUCT_OPERATORS = {"Mul", "Div", "Pow", "Exp", "ReduceSumSquare", "ReduceL2", "ReduceProd"}
"""The operators whose result can underflow to zero although no operand is zero."""
_GAIN_EXPONENTS = 1, 2, 4, 8, 12, 16
_MAX_BISECTIONS = 8
_MIN_FRACTION = 0.1
_MAX_FRACTION = 0.4
"""An operand straddles a constant if the fraction of its elements beyond it is in this range.

The range is below one half, so zero-mean noise qualifies only at the magnitude of the constant.
"""
_MIN_SAMPLE_SIZE = 2048
_MAX_INTEGER_STEPS = 2048
_TIE_FACTORS = 0, 1, -1, 0.5, 2, 1 + 2**-10, 1 - 2**-10, 1 + 2**-23, 1 - 2**-24
_MIN_TIE_ELEMENTS = 64
"""Tie probes are repeated until the smallest source has received this many elements."""


@dataclass(frozen=True)
class Probe:
    name: str
    feeds: Values
    reference: RunResult


@dataclass(frozen=True)
class _Breakpoint:
    """A node whose result depends on which of `operand` and `limit` is the larger."""

    op_type: str
    operand: str
    limit: str

    def get_side(self, values: Values) -> int:
        """Return 0 if `operand` straddles `limit`, -1 if it falls short and 1 if it is beyond."""
        operand = values[self.operand]
        limit = values[self.limit]
        if self.op_type in _SUM_OPERATORS:
            fraction = np.mean(np.abs(operand) > np.abs(limit))
        else:
            fraction = np.mean(np.where(limit < 0, operand < limit, operand > limit))
        return int(fraction > _MAX_FRACTION) - int(fraction < _MIN_FRACTION)


@dataclass(frozen=True)
class _Excitation:
    """`signal` with a gain of 10 ** `exponent` in `sources`, and of `other_gain` in the others."""

    signal: str
    sources: tuple[str, ...]
    exponent: float = 0
    other_gain: float = 1


def get_sample_cost(feeds: Values) -> tuple[bool, int]:
    """Order samples by size. Those with too few elements to resolve a threshold come last."""
    size = sum(value.size for value in feeds.values() if isinstance(value, np.ndarray))
    return (True, -size) if size < _MIN_SAMPLE_SIZE else (False, size)


def _has_kind(value: Any, kinds: str) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.dtype.kind in kinds


def _make_decay(noise: Array) -> Array:
    """Fade `noise` by 120 dB along its longest axis, to reach a floor relative to the peak."""
    axis = int(np.argmax(noise.shape))
    envelope = np.logspace(0, -6, noise.shape[axis])
    return np.moveaxis(np.moveaxis(noise, axis, -1) * envelope, -1, axis)


def _make_spikes(noise: Array) -> Array:
    """Add one outlier of each sign to low noise, to reach a clamp after a normalization."""
    signal = 1e-3 * noise
    signal.flat[[signal.size // 3, 2 * signal.size // 3]] = 1, -1
    return signal


def _make_tone(noise: Array) -> Array:
    """Add a tone, which is an outlier in the spectrum, to low noise."""
    return np.asarray(np.sin(0.7 * np.arange(noise.size)).reshape(noise.shape) + 1e-3 * noise)


_SIGNALS: dict[str, Callable[[Array], Array]] = {
    "noise": lambda noise: noise,
    "positive noise": np.abs,
    "decaying noise": _make_decay,
    "spikes": _make_spikes,
    "a tone": _make_tone,
}


def _is_in_range(node: onnx.NodeProto, values: Values) -> bool:
    """A fused node is evaluated in float64, so it would differ after an overflow or underflow."""
    result = values.get(node.output[0])
    if not _has_kind(result, "f"):
        return True
    if is_fourier_transform(node) and not np.isfinite(result).all():
        return False  # Which bins become NaN or infinite depends on the algorithm.
    operands = [values[name] for name in get_data_inputs(node) if _has_kind(values.get(name), "f")]
    if np.isinf(result).any() and has_finite_result(node.op_type, operands):
        return False
    if peak := get_finite_peak(result):
        limits = np.finfo(result.dtype)
        peak = peak**2 if node.op_type == "ReduceL2" else peak
        return bool(float(limits.tiny) ** 0.8 < peak < float(limits.max) ** 0.9)
    is_zero_product = node.op_type in _PRODUCT_OPERATORS and not result.any()
    return not (is_zero_product and all(operand.any() for operand in operands))


def _find_breakpoints(node: onnx.NodeProto, data_values: set[str]) -> list[_Breakpoint]:
    if node.op_type not in _BREAKPOINT_OPERATORS:
        return []
    operand, *limits = sorted(filter(None, node.input), key=lambda name: name not in data_values)
    limits = [x for x in limits if not (node.op_type in _SUM_OPERATORS and x in data_values)]
    return [_Breakpoint(node.op_type, operand, limit) for limit in limits]


def _search_exponent(get_side: Callable[[float], int | None]) -> float | None:
    """Return an exponent at which `get_side` is 0, or else one next to a change of its sign."""
    if not (start_side := get_side(0)):
        return start_side
    for direction in (-start_side, start_side):
        exponents = [0.0, *(direction * exponent for exponent in _GAIN_EXPONENTS[1:])]
        index = next((i for i, x in enumerate(exponents) if get_side(x) != start_side), 0)
        if not index:
            continue
        near, far = exponents[index - 1 : index + 1]
        for _ in range(_MAX_BISECTIONS):
            if get_side(far) == 0 or (get_side(far) is None and abs(far - near) <= 1):
                break
            middle = (near + far) / 2
            near, far = (middle, far) if get_side(middle) == start_side else (near, middle)
        if get_side(far) is not None:
            return far
    return None


class ProbeGenerator:
    """`runner` runs the original nodes of `region`, and records all of its values.

    `sample` has a value for each source of `region`, and the probes take their shapes.
    """

    def __init__(
        self,
        region: Region,
        index: ModelIndex,
        runner: Runner,
        sample: Values,
        seed: int,
    ) -> None:
        self._has_transform = bool(region.transforms)
        self._data_values = index.data_values
        self._runner = runner
        self._rng = np.random.default_rng(seed)
        inputs = {name: value for name, value in sample.items() if name in index.data_values}
        self._noise = {
            name: self._rng.standard_normal(value.shape or 1)
            for name, value in inputs.items()
            if _has_kind(value, "f")
        }
        self._integer_sources = [name for name, value in inputs.items() if _has_kind(value, "iu")]
        self._masks = {
            name: np.asarray(self._rng.random(value.shape) < 0.5)
            for name, value in inputs.items()
            if _has_kind(value, "b")
        }
        self._sample = {**sample, **self._masks}
        self._nodes = [x for x in region.original_nodes if x.output[0] in index.data_values]
        self._weights = {
            name: index.model.read_array(tensor)
            for node in self._nodes
            for name in node.input
            if (tensor := index.weights.get(name))
            and (node.op_type in _BREAKPOINT_OPERATORS or math.prod(tensor.dims) == 1)
        }
        points = (x for node in self._nodes for x in _find_breakpoints(node, index.data_values))
        self._breakpoints = [point for point in points if index.is_float(point.operand)]

    def _get_values(self, probe: Probe) -> Values:
        return {**self._weights, **probe.feeds, **probe.reference.recorded}

    def _make_probe(self, name: str, changes: Values) -> Probe | None:
        """Return None if the original fails on the input, or leaves the range of its types."""
        feeds = {**self._sample, **changes}
        probe = Probe(name, feeds, self._runner.run(feeds))
        values = self._get_values(probe)
        is_in_range = all(_is_in_range(node, values) for node in self._nodes)
        return probe if probe.reference.is_usable and is_in_range else None

    def _make_float_probe(self, name: str, signals: Values) -> Probe | None:
        changes = {}
        for source, signal in signals.items():
            template = self._sample[source]
            limits = np.finfo(template.dtype)
            if signal.any() and not float(limits.tiny) < get_finite_peak(signal) < float(
                limits.max
            ):
                return None
            # Adding 0.0 removes negative zeros, on which Min and Max are unspecified.
            changes[source] = (signal + 0.0).astype(template.dtype).reshape(template.shape)
        return self._make_probe(name, changes)

    def _run_excitation(self, excitation: _Excitation) -> Probe | None:
        gain = 10.0**excitation.exponent
        signals = {
            name: _SIGNALS[excitation.signal](noise)
            * (gain if name in excitation.sources else excitation.other_gain)
            for name, noise in self._noise.items()
        }
        return self._make_float_probe(f"{excitation.signal} times {gain:.2g}", signals)

    def _generate_extreme_probes(self) -> Iterator[Probe | None]:
        """These also expose a floor, a ceiling or an epsilon that only the conversion has."""
        sweeps = [(_Excitation("noise", tuple(self._noise)), direction) for direction in (-1, 1)]
        if self._breakpoints and len(self._noise) > 1:
            # A skip connection dominates the result unless it is zero.
            sweeps += [(_Excitation("noise", (name,), other_gain=0), -1) for name in self._noise]
        for excitation, direction in sweeps:
            exponents = (direction * exponent for exponent in reversed(_GAIN_EXPONENTS))
            probes = (self._run_excitation(replace(excitation, exponent=x)) for x in exponents)
            yield next(filter(None, probes), None)

    def _generate_straddling_probes(self) -> Iterator[Probe | None]:
        @cache
        def measure_sides(excitation: _Excitation) -> dict[_Breakpoint, int]:
            values = self._get_values(probe) if (probe := self._run_excitation(excitation)) else {}
            return {
                point: point.get_side(values)
                for point in self._breakpoints
                if np.size(values.get(point.operand, ())) and np.size(values.get(point.limit, ()))
            }

        def find_excitation(point: _Breakpoint, sources: tuple[str, ...]) -> _Excitation | None:
            make_noise = partial(_Excitation, "noise", sources)
            exponent = _search_exponent(lambda x: measure_sides(make_noise(x)).get(point))
            return None if exponent is None else make_noise(exponent)

        all_sources = tuple(self._noise)
        groups = dict.fromkeys([all_sources, *((name,) for name in all_sources)])
        excitations: list[_Excitation] = []
        needs_other_signals = False
        for point in self._breakpoints:
            is_relative = point.limit in self._data_values
            if not any(measure_sides(x).get(point) == 0 for x in excitations):
                # No gain changes the result of a comparison with zero.
                is_zero = not np.any(self._weights.get(point.limit, 1))
                candidates = (find_excitation(point, group) for group in groups if not is_zero)
                excitation = next(filter(None, candidates), None)
                excitations += filter(None, [excitation])
                is_relative |= not (excitation or is_zero or point.op_type in _SUM_OPERATORS)
            needs_other_signals |= is_relative
        if needs_other_signals:
            excitations += (_Excitation(signal, all_sources) for signal in _SIGNALS)
        return map(self._run_excitation, dict.fromkeys(excitations))

    def _generate_tie_probes(self) -> Iterator[Probe | None]:
        """Feed each compared constant and its neighbors, which tells `<` from `<=`."""
        points = [point for point in self._breakpoints if point.op_type in COMPARISON_OPERATORS]
        base = self._make_probe("", {}) if points else None
        values = self._get_values(base) if base else self._weights
        constants = map(values.get, {point.limit for point in points} - self._data_values)
        limits = {float(x.flat[0]) or 1.0 for x in constants if x is not None and x.size}
        min_size = min(noise.size for noise in self._noise.values()) or 1
        for limit in sorted(filter(math.isfinite, limits or {1.0})) if points else ():
            for _ in range(math.ceil(_MIN_TIE_ELEMENTS / min_size)):
                signals = {
                    name: limit * self._rng.choice(_TIE_FACTORS, noise.shape)
                    for name, noise in self._noise.items()
                }
                yield self._make_float_probe(f"zeros and values around {limit:.3g}", signals)

    def _generate_integer_probes(self) -> Iterator[Probe | None]:
        """Step each integer source through one period of every divisor, and past every constant."""
        if not (self._integer_sources and (base := self._make_probe("", {}))):
            return
        scalars = {
            name: int(value.item())
            for name, value in self._get_values(base).items()
            if _has_kind(value, "iuf") and value.size == 1 and np.isfinite(value).all()
        }
        divisors = (node.input[1] for node in self._nodes if node.op_type in ("Div", "Mod"))
        period = max((abs(scalars.get(name, 1)) for name in divisors), default=1)
        neighbors = [x + step for x in sorted({0, *scalars.values()}) for step in (-1, 0, 1)]
        for name in self._integer_sources:
            template = self._sample[name]
            maximum = int(template.max(initial=1))
            steps = range(maximum, maximum - min(period, _MAX_INTEGER_STEPS) - 1, -1)
            # The source may be a shape, which must not exhaust the memory, or a transform's length.
            allowed = range(int(self._has_transform), maximum + 1)
            fills = [x for x in dict.fromkeys((*steps, *neighbors)) if x in allowed]
            for start in range(0, len(fills), template.size or 1):
                value = np.resize(fills[start:], template.shape).astype(template.dtype)
                yield self._make_probe(f"'{name}' = {fills[start]}", {name: value})

    def _generate_probes(self) -> Iterator[Probe | None]:
        zeros = {name: np.zeros_like(self._sample[name]) for name in self._noise}
        yield self._make_probe("zeros", zeros)
        if self._masks:
            inverted = {name: np.asarray(~mask) for name, mask in self._masks.items()}
            yield self._make_probe("zeros", zeros | inverted)
        yield from self._generate_integer_probes()
        if self._noise:
            if not self._run_excitation(_Excitation("noise", ())):
                # A root or a logarithm precedes the transform.
                self._noise = {name: np.abs(noise) for name, noise in self._noise.items()}
            yield from self._generate_extreme_probes()
            yield from self._generate_tie_probes()
            yield from self._generate_straddling_probes()

    def __iter__(self) -> Iterator[Probe]:
        return filter(None, self._generate_probes())
