"""Finds a cheap set of nodes to keep in fp32, by bisecting the nodes in topological order.

Rounding errors of different nodes are nearly independent, so their squares add. The error of each
block alone then predicts the error of any union of blocks, and a measurement confirms the choice.
"""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ..heuristics import FP16_ERROR_GOAL, MAX_FP32_PRUNING_STEPS, MAX_FP32_SEARCH_SPLITS

_logger = logging.getLogger(__name__)

type ErrorFunction = Callable[[Collection[str]], float]
"""Returns the ratio of the outputs' error to their tolerance, with only these nodes in fp16."""


@dataclass(frozen=True)
class _Block:
    names: Sequence[str]
    cost: float
    variance: float
    """The squared error with only this block in fp16."""


def _rank_blocks(blocks: Sequence[_Block]) -> tuple[list[_Block], int]:
    """Sort `blocks` by variance per cost, and predict how many of the first must be in fp32."""
    ranked = sorted(blocks, key=lambda block: -block.variance / block.cost)
    counts = range(1, len(ranked) + 1)
    goal = FP16_ERROR_GOAL**2
    return ranked, next(n for n in counts if sum(block.variance for block in ranked[n:]) <= goal)


def _split_names(names: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    return names[: len(names) // 2], names[len(names) // 2 :]


def _prune_nodes(
    names: Sequence[str], costs: Mapping[str, float], measure_error: ErrorFunction
) -> list[str]:
    """Return the fp32 nodes `names`, without costly ones that the error goal does not need."""

    def get_cost(group: Sequence[str]) -> float:
        return sum(costs[name] for name in group)

    kept = set(names)
    mean_cost = get_cost(names) / len(names)
    groups: list[Sequence[str]] = [[name] for name in names if costs[name] > 2 * mean_cost]
    groups += _split_names([name for name in names if costs[name] <= 2 * mean_cost])
    for _ in range(MAX_FP32_PRUNING_STEPS):
        if not (groups := [group for group in groups if 0 < len(group) < len(kept)]):
            break
        groups.remove(group := max(groups, key=get_cost))
        error = measure_error(costs.keys() - kept.difference(group))
        _logger.debug("%d more nodes from '%s' in fp16: error %.3g", len(group), group[0], error)
        if error <= FP16_ERROR_GOAL:
            kept.difference_update(group)
        elif len(group) > 1:
            groups += _split_names(group)
    return [name for name in names if name in kept]


def search_fp32_nodes(
    costs: Mapping[str, float], max_cost: float, measure_error: ErrorFunction
) -> list[str]:
    """Return nodes whose removal from fp16 meets the tolerance, or [] if none are found.

    `costs` has the positive cost of keeping each fp16 node in fp32, in topological order. The costs
    of the result sum to at most `max_cost`.
    """

    def measure_block(names: Sequence[str]) -> _Block:
        error = measure_error(names)
        _logger.debug("%d nodes from '%s' in fp16: error %.3g", len(names), names[0], error)
        return _Block(names, sum(costs[name] for name in names), error * error)

    ranked, count = _rank_blocks([_Block(list(costs), sum(costs.values()), math.inf)])
    for _ in range(MAX_FP32_SEARCH_SPLITS):
        if not (divisible := [block for block in ranked[:count] if len(block.names) > 1]):
            break
        ranked.remove(block := max(divisible, key=lambda block: block.cost))
        halves = list(map(measure_block, _split_names(block.names)))
        # An error is one random draw, so the halves share what they leave unexplained.
        if 0 < (missing := block.variance - sum(half.variance for half in halves)) < math.inf:
            halves = [replace(half, variance=half.variance + missing / 2) for half in halves]
        ranked, count = _rank_blocks([*ranked, *halves])

    fallback: list[str] = []
    for stop in range(count, len(ranked)):
        if sum(block.cost for block in ranked[:stop]) > max_cost:
            break
        fp16_names = {name for block in ranked[stop:] for name in block.names}
        fp32_names = [name for name in costs if name not in fp16_names]
        error = measure_error(fp16_names)
        _logger.debug("%d nodes in fp32: error %.3g", len(fp32_names), error)
        if error <= FP16_ERROR_GOAL:
            return _prune_nodes(fp32_names, costs, measure_error)
        fallback = fallback or (fp32_names if error <= 1 else [])
    return fallback
