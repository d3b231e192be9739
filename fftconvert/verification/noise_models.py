"""Implementations of `NoiseModel`: the rounding errors that a correct conversion may make."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx

from ..graph.builder import collect_used_names, insert_nodes
from ..graph.ir import Array
from ..graph.protos import (
    GENERATED_PREFIX,
    get_attributes,
    get_opset,
    iterate_graphs,
    iterate_nodes,
)
from .graph_diff.model_index import ModelIndex, find_ancestors
from .operators import DENSE_OPERATORS, is_fourier_transform
from .perturbation import Perturbation
from .runners.base import RunResult, Values
from .runners.model_pair import ModelPair, is_real_inverse
from .runners.model_runner import ModelRunner, make_standalone_runner
from .tolerances import FLOAT32_NOISE, FLOAT32_TOLERANCE, NOISE_FRACTION, SPREAD_MARGIN

_SEEDS_AND_SIGNS = (0, 1), (1, 1), (None, 1), (0, -1), (1, -1)
"""With both signs, an element within rounding error of a threshold crosses it in some run."""
_FLOAT64_NOISE = 1e-14
_BASIS_NOISE = 2e-7
"""Lower than `FLOAT32_NOISE`, which would hide the error of a short inexact basis."""
_LAYER_NOISE = 3e-7
_LAYER_RUN_COUNT = 2
_TF32_UNIT = 1 << 13
"""TF32 is fp32 without the 13 lowest bits."""


@dataclass(frozen=True)
class FixedNoise:
    """Replays `runs`."""

    runs: Sequence[RunResult]

    def generate_runs(self, feeds: Values, reference: RunResult) -> Iterable[RunResult]:
        return self.runs


def make_slack_noise(reference: RunResult, slacks: Mapping[str, float]) -> FixedNoise:
    """Return a noise model that allows each output in `slacks` that absolute error."""
    outputs = {
        name: reference.outputs[name] + np.float64(slack / SPREAD_MARGIN)
        for name, slack in slacks.items()
    }
    return FixedNoise([RunResult(outputs)] if outputs else [])


def _get_row_axes(name: str, index: ModelIndex) -> tuple[int, ...] | None:
    """Return the axes along which the producer of `name` spreads its error. None means all."""
    if not (node := index.producers.get(name)):
        return ()
    match node.op_type:
        case "STFT":
            return -2, -1
        case "DFT":
            axis = get_attributes(node).get("axis", 1 if get_opset(index.model.proto) < 20 else -2)
            if node.input[2:] and node.input[2]:
                elements = index.get_info(node.input[2]).elements
                axis = None if elements is None else elements.item()
            return (axis, -1) if isinstance(axis, int) else None
        case "Conv":
            return (1,)
        case "MatMul" | "Gemm" if node.input[1] not in index.data_values:
            return (-1,) if index.get_info(name).shape else None
    return None if node.op_type in DENSE_OPERATORS or is_fourier_transform(node) else ()


@dataclass(frozen=True)
class RegionNoise:
    """Perturbs the original after each transform and each fused operator of the regions."""

    pair: ModelPair
    min_tolerance: float = 0
    """Raises the tolerance of each transform, and with it the noise."""
    extra_tolerances: Mapping[str, float] = field(default_factory=dict)
    """Further sums to perturb, by name."""
    is_forced: bool = False
    """Whether each region reads the reference's values, so that errors do not accumulate."""
    substituted: Mapping[str, Array] = field(default_factory=dict)
    """The values that the conversion takes from the reference. Their ancestors add no error.

    Each has a mask of the elements that are not taken, such as the mirrored half of a spectrum.
    """
    keeps_silence: bool = False
    """Whether a row of zeros stays exactly zero."""
    ignores_basis_error: bool = False
    """Whether the error of a replaced constant-weight DFT is excluded from the noise."""

    def _get_levels(self) -> tuple[dict[str, float], dict[str, float]]:
        """Return the noise levels of the sums and of the element-wise operators, by value."""
        pair = self.pair
        tolerances = {name: max(x, self.min_tolerance) for name, x in pair.sum_tolerances.items()}
        sum_levels = {
            name: NOISE_FRACTION * tolerance
            for name, tolerance in {**self.extra_tolerances, **tolerances}.items()
        }
        fraction = NOISE_FRACTION
        if self.ignores_basis_error and pair.inexact_sums:
            sum_levels |= dict.fromkeys(pair.inexact_sums, _BASIS_NOISE)
            fraction = _BASIS_NOISE / FLOAT32_TOLERANCE
        elementwise_levels = {name: fraction * x for name, x in pair.fused_tolerances.items()}
        for name in find_ancestors(pair.diff.original.nodes, self.substituted):
            sum_levels.pop(name, None)
            elementwise_levels.pop(name, None)
        return sum_levels, elementwise_levels | dict.fromkeys(self.substituted, FLOAT32_NOISE)

    def make_runner(
        self,
        reference: RunResult,
        perturbation: Perturbation,
        sum_levels: Mapping[str, float],
        elementwise_levels: Mapping[str, float],
    ) -> ModelRunner:
        """Return a runner of the original that adds noise of the given levels, by value."""
        index = self.pair.diff.original
        inputs = {operand for name in elementwise_levels for operand in index.producers[name].input}
        operand_names = set(filter(index.is_float, inputs & index.data_values))
        transforms = (index.producers.get(name) for name in sum_levels)
        spectra = {node.input[0] for node in transforms if node and is_real_inverse(node)}
        operands: dict[str, Any] = {}
        add_rms_noise = partial(perturbation.perturb_sum, is_fourier=True)

        def perturb_value(name: str, value: Any) -> Any:
            node = index.producers.get(name)
            if node and name in elementwise_levels and isinstance(value, np.ndarray):
                arrays = [operands[operand] for operand in node.input if operand in operands]
                level = elementwise_levels[name]
                value = perturbation.perturb_elementwise(value, level, node.op_type, arrays)
            if name in self.substituted and perturbation.rng:
                # The sign is kept, because a flip at a branch cut would hide any fault in a phase.
                taken = np.copysign(add_rms_noise(value, _FLOAT64_NOISE, row_axes=()), value)
                is_omitted = self.substituted[name]
                omitted = (
                    add_rms_noise(value, FLOAT32_NOISE, row_axes=()) if is_omitted.any() else 0
                )
                value = np.where(is_omitted, omitted, taken)
            if level := sum_levels.get(name, 0):
                if name in spectra and perturbation.rng:
                    value = add_rms_noise(value, level, row_axes=(-1,))
                value = perturbation.perturb_sum(
                    value,
                    level,
                    is_fourier=node is not None and is_fourier_transform(node),
                    row_axes=_get_row_axes(name, index) if self.keeps_silence else None,
                )
            if name in operand_names:
                operands[name] = value
            return value

        runner = self.pair.make_noisy_runner(reference, is_forced=self.is_forced)
        stops = {*sum_levels, *elementwise_levels, *operand_names}
        return runner.with_visitor(perturb_value, stops)

    def generate_runs(self, feeds: Values, reference: RunResult) -> Iterator[RunResult]:
        levels = self._get_levels()
        for seed, sign in _SEEDS_AND_SIGNS:
            perturbation = Perturbation(None if seed is None else np.random.default_rng(seed), sign)
            if not (run := self.make_runner(reference, perturbation, *levels).run(feeds)).error:
                yield run


@dataclass(frozen=True)
class LayerNoise:
    """Perturbs every transform and matrix product of the model of `runner`."""

    runner: ModelRunner

    def generate_runs(self, feeds: Values, reference: RunResult) -> Iterator[RunResult]:
        """Add the deviations to `reference`, which may come from another framework."""
        runner = self.runner
        if runner.random_values and not runner.reference:
            return  # The runs would differ by their random numbers.
        nodes = iterate_nodes(runner.model.proto.graph)
        sums = {x.output[0] for x in nodes if x.op_type in ("DFT", "STFT", *DENSE_OPERATORS)}
        sums -= runner.visited_values  # Those are rounded to fp16 already.
        perturbation = Perturbation(np.random.default_rng(0))
        noisy_runner = runner.with_visitor(
            lambda name, x: perturbation.perturb_sum(x, _LAYER_NOISE) if name in sums else x, sums
        )
        exact = runner.run(feeds).require_outputs()
        for _ in range(_LAYER_RUN_COUNT):
            noisy = noisy_runner.run(feeds).require_outputs()
            with np.errstate(invalid="ignore"):
                outputs = {
                    name: value + (noisy[name] - exact[name])
                    for name, value in reference.outputs.items()
                    if np.asarray(value).dtype.kind == "f"
                    and np.shape(value) == np.shape(exact.get(name, ()))
                }
            yield RunResult(outputs)


def _round_to_tf32(value: Array, carry: int) -> Array:
    bits = np.asarray(value).view(np.uint32) + np.uint32(carry)
    return np.asarray(bits - bits % np.uint32(_TF32_UNIT)).view(np.float32)


@dataclass(frozen=True)
class Tf32Noise:
    """Rounds the operands of the nodes that compute `products` to TF32, as an engine does.

    Noise on a product's result underestimates that error where a few large terms cancel.
    """

    index: ModelIndex
    products: Collection[str]

    @cached_property
    def _runner_and_operands(self) -> tuple[ModelRunner, set[str]]:
        """A copy of the model in which each product has private operands, and their names."""
        model = self.index.model.copy()
        operands: set[str] = set()
        for graph in reversed(list(iterate_graphs(model.proto.graph))):
            insertions = {}
            for node_index, node in enumerate(graph.node):
                copies = {
                    name: f"{GENERATED_PREFIX}{name} for {list(node.output)}"
                    for name in node.input
                    if any(output in self.products for output in node.output)
                    and self.index.get_info(name).dtype == onnx.TensorProto.FLOAT
                }
                insertions[node_index] = [
                    onnx.helper.make_node("Identity", [name], [copy])
                    for name, copy in copies.items()
                ]
                node.input[:] = [copies.get(name, name) for name in node.input]
                operands.update(copies.values())
            insert_nodes(graph, insertions, [], collect_used_names(graph))
        return make_standalone_runner(model), operands

    def generate_runs(self, feeds: Values, reference: RunResult) -> Iterator[RunResult]:
        """Truncate once and round to nearest once, since kernels do either."""

        def round_operand(carry: int, name: str, value: Any) -> Any:
            return _round_to_tf32(value, carry) if name in operands else value

        for carry in (0, _TF32_UNIT // 2) if self.products else ():
            runner, operands = self._runner_and_operands
            yield runner.with_visitor(partial(round_operand, carry), operands).run(feeds)
