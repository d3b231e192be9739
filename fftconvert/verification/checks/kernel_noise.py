"""The `NoiseModel` of a fused node that a GPU kernel evaluates in fp32."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fftconvert_plugins.ir.expr import Reduction, apply_op
from fftconvert_plugins.ir.interpreter import Array, run_pipeline
from fftconvert_plugins.ir.operations import OPERATIONS
from fftconvert_plugins.ir.stages import (
    Pipeline,
    SpectralStage,
    collect_expressions,
    map_expressions,
)
from fftconvert_plugins.symbolic.node import Expr, Op, walk_nodes

from ..operators import APPROXIMATED_OPERATORS, EXACT_OPERATORS
from ..perturbation import zero_nonfinite
from ..runners.base import RunResult, Values
from ..tolerances import FLOAT32_NOISE

_SEED_COUNT = 6
_OPERATION_NOISE = 2e-7


def _perturb_sum(total: Reduction, error: float) -> Expr:
    """Add `error` times the magnitude of `total` and of its terms."""
    energy = total.replace_args([total.coordinate, apply_op(Op.MUL, total.body, total.body)])
    terms = apply_op(Op.DIV, apply_op(Op.SQRT, energy), 5)
    magnitude = apply_op(Op.ADD, apply_op(Op.ABS, total), terms)
    return apply_op(Op.ADD, total, apply_op(Op.MUL, magnitude, error))


def _perturb_operations(node: Pipeline, sign: int, rng: np.random.Generator) -> Pipeline:
    """Give each inexact operation of `node` a random gain error."""
    replacements: dict[Expr, Expr] = {}
    for old in walk_nodes(collect_expressions(node.stages)):
        new = old.replace_args(map(replacements.get, old.args))
        operation = OPERATIONS.get(old.op)
        if isinstance(new, Reduction) and new.operation == Op.ADD:
            new = _perturb_sum(new, sign * rng.standard_normal() * FLOAT32_NOISE)
        elif operation and not operation.is_condition and old.op not in EXACT_OPERATORS:
            error = sign * rng.standard_normal() * _OPERATION_NOISE
            new = apply_op(Op.MUL, new, 1 + error)
            new = apply_op(Op.ADD, new, error) if old.op in APPROXIMATED_OPERATORS else new
        replacements[old] = new
    perturbed: Pipeline = map_expressions(node, lambda root: replacements.get(root, root))
    return perturbed


def _perturb_stage(
    node: Pipeline,
    perturb_part: Callable[[Array, Array], Array],
    stage_index: int,
    result: Array,
) -> Array:
    """Call `perturb_part` with each component of `result` and the amplitude of its noise."""
    power = np.square(np.abs(zero_nonfinite(result)))
    amplitude = _OPERATION_NOISE * np.sqrt(power)
    if isinstance(stage := node.stages[stage_index], SpectralStage):
        # The error follows a row's power, and concentrates in a few bins if the power does.
        mean, peak = (reduce(power, stage.axes, keepdims=True) for reduce in (np.mean, np.max))
        amplitude = FLOAT32_NOISE * np.sqrt(np.maximum(np.maximum(mean, peak / 16), power.mean()))
    if not np.iscomplexobj(result):
        return perturb_part(result, amplitude)
    parts = [perturb_part(part, amplitude) for part in (result.real, result.imag)]
    return np.stack(parts, -1).view(complex)[..., 0]


def _add_noise(sign: int, rng: np.random.Generator, part: Array, amplitude: Array) -> Array:
    return np.asarray(part + sign * amplitude * rng.standard_normal(part.shape))


def _flush_to_zero(part: Array, amplitude: Array) -> Array:
    return np.where(np.abs(part) < amplitude, 0, part)


@dataclass(frozen=True)
class KernelNoise:
    node: Pipeline
    make_result: Callable[[Sequence[Array]], RunResult]
    """Rounds the outputs of `node` to their types."""

    def generate_runs(self, feeds: Values, reference: RunResult) -> Iterator[RunResult]:
        """Flush tiny stage results to zero, then perturb each stage and operation both ways."""
        inputs = list(feeds.values())
        shapes = [output.shape for output in reference.outputs.values()]
        flush = partial(_perturb_stage, self.node, _flush_to_zero)
        yield self.make_result(run_pipeline(self.node, inputs, shapes, flush))
        for seed in range(_SEED_COUNT):
            for sign in (1, -1):
                node = _perturb_operations(self.node, sign, rng := np.random.default_rng(seed))
                perturb = partial(_perturb_stage, self.node, partial(_add_noise, sign, rng))
                yield self.make_result(run_pipeline(node, inputs, shapes, perturb))
