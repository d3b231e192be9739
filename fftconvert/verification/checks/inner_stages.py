"""Matches the stages inside a fused node with the original's transforms, by their values.

A logarithm or a phase can hide a fault in an earlier stage, or amplify its rounding errors.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx

from fftconvert_plugins.errors import InvalidNodeError
from fftconvert_plugins.ir.expr import RESULT, ZERO
from fftconvert_plugins.ir.interpreter import Array, run_pipeline
from fftconvert_plugins.ir.stages import Pipeline, Pointwise
from fftconvert_plugins.ops import FftOp, FusedSpectral, OpDefinition
from fftconvert_plugins.ops.base import Shape
from fftconvert_plugins.ops.legacy_v1 import LegacyStft
from fftconvert_plugins.symbolic.node import Expr, Op, walk_nodes

from ...graph.plugin_nodes import is_plugin, read_definition
from ..graph_diff.regions import Region
from ..operators import GLUE_OPERATORS
from ..runners.executor import PluginFunction
from ..tolerances import FLOAT32_NOISE

type _View = Callable[[Array], Array]

_SAMPLE_COUNT = 256
_MAX_RANK = 6
_MIN_CORRELATION = 0.9
_EXACT_CORRELATION = 1 - 1e-9


def format_stage_name(output: str, stage_index: int) -> str:
    """Return how a report names a stage inside the node that computes `output`."""
    return f"{output} (transform {stage_index + 1})" if stage_index else f"{output} (transform)"


def lower_to_pipeline(definition: OpDefinition, inputs: Sequence[Array]) -> Pipeline | None:
    """Return None for FFTPlugin, which has no inner stages."""
    if isinstance(definition, FftOp):
        return None
    return definition.lower([array.ndim for array in inputs], inputs[0].dtype.name)


def _is_linear(expression: Expr) -> bool:
    """Return whether `expression` propagates a fault in the stage's result unattenuated."""
    is_dependent = [not argument.leaves.isdisjoint(RESULT) for argument in expression.args]
    match expression.op:
        case Op.MUL:
            return not all(is_dependent)
        case Op.DIV:
            return not is_dependent[1]
        case Op.ADD | Op.SUB:
            return all(is_dependent)
        case Op.WHERE:
            return not is_dependent[0] and (all(is_dependent[1:]) or ZERO in expression.args)
        case Op.REDUCE:
            return bool(expression.attribute == Op.ADD)
    return expression.op in (Op.NEG, Op.RESULT)


def find_hidden_stages(node: Pipeline) -> list[int]:
    """Return the indices of the stages that precede a nonlinear operation or a cast to fp16."""
    consumers = [[store.value for store in stage.stores] for stage in node.stages]
    for roots, next_stage in zip(consumers, node.stages[1:], strict=False):
        roots += next_stage.values
    narrow = {len(node.inputs) + i for i, x in enumerate(node.outputs) if x.dtype != "float32"}
    hiding = [
        index
        for index, roots in enumerate(consumers)
        if not all(_is_linear(x) for x in walk_nodes(roots) if not x.leaves.isdisjoint(RESULT))
        or any(store.buffer in narrow for store in node.stages[index].stores)
    ]
    indices = range(max(hiding, default=-1) + 1)
    return [index for index in indices if not isinstance(node.stages[index], Pointwise)]


def _has_hidden_stages(node: onnx.NodeProto) -> bool:
    with contextlib.suppress(InvalidNodeError):  # Running the node reports the error.
        match read_definition(node)[0] if is_plugin(node) else None:
            case FusedSpectral() as definition:
                return bool(find_hidden_stages(definition))
            case LegacyStft(measure=measure):
                return bool(measure)
    return False


def find_stage_candidates(region: Region) -> set[str]:
    """Return the original's transforms and their rearrangements, if `region` has hidden stages."""
    if not any(map(_has_hidden_stages, region.converted_nodes)):
        return set()
    names = set(region.transforms)
    for node in region.original_nodes:
        if node.op_type in GLUE_OPERATORS and not names.isdisjoint(node.input):
            names.update(node.output)
    return names


def find_uncompared(region: Region, compared: Iterable[str]) -> set[str]:
    """Return the transforms that reach no `compared` value through glue and other transforms."""
    names = set(compared)
    for node in reversed(region.original_nodes):
        is_linear = node.op_type in GLUE_OPERATORS or node.output[0] in region.transforms
        if is_linear and not names.isdisjoint(node.output):
            names.update(node.input)
    return set(region.transforms) - names


def _apply_view(
    extents: list[int], order: tuple[int, ...], component: int, shape: Shape, array: Array
) -> Array:
    """Read `array` as `extents` stored in `order`. Crop one component of it to `shape`."""
    permuted = array.reshape([extents[axis] for axis in order])
    crop: tuple[slice | int, ...] = (*(slice(extent) for extent in shape if extent != 1), component)
    return permuted.transpose(np.argsort(order).tolist())[crop].reshape(shape)


def _generate_views(source_shape: Shape, shape: Shape) -> Iterator[_View]:
    """Yield each way to read `source_shape`, or one of its two components, as `shape`.

    A view may crop, because a stage omits the redundant half of a spectrum and unused rows.
    """
    target = tuple(extent for extent in shape if extent != 1)
    source = [extent for extent in source_shape if extent != 1]
    if max(len(target) + 1, len(source)) > _MAX_RANK:
        return
    permutations = itertools.permutations(source, len(target))
    larger = (extents for extents in permutations if all(map(operator.ge, extents, target)))
    for extents in dict.fromkeys([target, *larger]):
        count, remainder = divmod(math.prod(source), math.prod(extents))
        for order in itertools.permutations(range(len(extents) + 1)) if not remainder else ():
            if count == 2 or (count == 1 and order[-1] == len(extents)):
                for component in range(count):
                    yield partial(_apply_view, [*extents, count], order, component, shape)


@dataclass(frozen=True)
class _Counterpart:
    """The value of the original that holds the real or the imaginary part of a stage's result."""

    name: str
    view: _View
    scale: float

    def select_from(self, recorded: Mapping[str, Array]) -> Array:
        return np.multiply(self.view(recorded[self.name]), self.scale, dtype=np.float64)


@np.errstate(invalid="ignore", over="ignore")
def _find_counterpart(part: Array, recorded: Mapping[str, Array]) -> _Counterpart | None:
    """Return the view of a `recorded` value that correlates best with `part`."""
    rng = np.random.default_rng(0)
    offsets = rng.integers(part.size, size=_SAMPLE_COUNT)
    # On a few nonzero samples, as from a zero-padded clip, any view would correlate.
    if 0 < np.count_nonzero(part) < part.size / 2:
        offsets = np.concatenate([offsets, rng.choice(np.flatnonzero(part), _SAMPLE_COUNT)])
    indices = np.unravel_index(offsets, part.shape)
    actual = part[indices]
    best_correlation = _MIN_CORRELATION
    best = None
    views = (
        (name, x) for name in recorded for x in _generate_views(recorded[name].shape, part.shape)
    )
    for name, view in views:
        expected = view(recorded[name])[indices].astype(np.float64)
        norm = np.linalg.norm(actual) * np.linalg.norm(expected)
        if 0 < norm < np.inf and (correlation := abs(actual @ expected) / norm) > best_correlation:
            best_correlation = correlation
            best = name, view
            if correlation > _EXACT_CORRELATION:
                break
    if not best:
        return None
    expected = _Counterpart(*best, 1).select_from(recorded)
    scale = float(np.vdot(expected, part) / np.vdot(expected, expected))
    return _Counterpart(*best, scale) if math.isfinite(scale) else None


@dataclass(frozen=True)
class InnerStage:
    name: str
    result: Array
    """The real part on a last axis, and the imaginary part unless it is rounding error."""
    counterparts: list[_Counterpart]
    is_complete: bool
    """False if `result` omits an imaginary part."""

    @property
    def sources(self) -> list[str]:
        return [counterpart.name for counterpart in self.counterparts]

    def select_from(self, recorded: Mapping[str, Array]) -> Array:
        """Return the original's values in the layout and at the scale of `result`."""
        return np.stack([x.select_from(recorded) for x in self.counterparts], -1)


def find_omitted_elements(
    stages: Iterable[InnerStage], recorded: Mapping[str, Array]
) -> dict[str, Array]:
    """Return for each source of `stages` a mask of the elements that no stage holds."""
    masks: dict[str, Array] = {}
    for counterpart in (x for stage in stages for x in stage.counterparts):
        shape = recorded[counterpart.name].shape
        mask = masks.setdefault(counterpart.name, np.ones(shape, bool))
        mask.put(counterpart.view(np.arange(mask.size).reshape(shape)), False)
    return masks


@dataclass
class StageSubstitution:
    """A plugin function that replaces each hidden stage's result with its `recorded` counterpart.

    A wrong fitted scale or sign still shows in the operations after the stage.
    """

    run_plugin: PluginFunction
    recorded: Mapping[str, Array]
    excluded: frozenset[str]
    """The names of the stages that keep their own results."""
    stages: list[InnerStage] = field(default_factory=list)

    def _substitute_stage(self, output: str, hidden: list[int], index: int, result: Array) -> Array:
        if (name := format_stage_name(output, index)) in self.excluded or index not in hidden:
            return result
        is_complex = np.iscomplexobj(result)
        is_negligible = np.abs(result.imag).max() < FLOAT32_NOISE * np.abs(result.real).max()
        parts = [result.real, result.imag] if is_complex and not is_negligible else [result.real]
        # The parts are matched separately, because a pair of convolutions computes one each.
        counterparts = [x for part in parts if (x := _find_counterpart(part, self.recorded))]
        if len(counterparts) < len(parts):
            return result
        stage = InnerStage(name, np.stack(parts, -1), counterparts, len(parts) == 1 + is_complex)
        self.stages.append(stage)
        expected = stage.select_from(self.recorded)
        if len(parts) == 2:
            return expected.view(result.dtype)[..., 0]
        return np.asarray(result - result.real + expected[..., 0])

    def __call__(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Array]:
        outputs = self.run_plugin(node, inputs)
        if not (self.recorded and _has_hidden_stages(node) and all(x.size for x in outputs)):
            return outputs
        fused = lower_to_pipeline(read_definition(node)[0], inputs)
        assert fused
        substitute = partial(self._substitute_stage, node.output[0], find_hidden_stages(fused))
        arrays = run_pipeline(fused, inputs, [output.shape for output in outputs], substitute)
        with np.errstate(over="ignore"):
            return [new.astype(old.dtype) for new, old in zip(arrays, outputs, strict=True)]
