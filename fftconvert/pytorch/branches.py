"""Verifies that the traced graph also holds on the other side of every branch on a size.

The module is traced again, on fake tensors, at sizes that take each other path. That needs no
memory for the data, so a branch is found however far it lies from the example.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence

from torch.export import ExportedProgram

from ..errors import ResultsDiffer
from .axes import Sizes
from .conditions import Condition, explain_violation, find_violation, list_candidate_values
from .equivalence import compare_programs
from .failures import is_raised_by_user
from .source import TracedModule

_MAX_TRACE_COUNT = 32
_MAX_ENUMERATED_SIZES = 4
"""A branch for at most this many sizes, such as `length == 1`, may be compared numerically."""
_MAX_EAGER_ELEMENTS = 1 << 24
"""The largest input on which the module is run to tell an error from an untraceable branch."""


def is_runnable(sizes: Sizes) -> bool:
    return all(variable.is_runnable(size) for variable, size in sizes.items())


def _make_error(source: TracedModule, sizes: Sizes, reason: str) -> ResultsDiffer:
    shapes = ", ".join(map(str, source.get_shapes(sizes)))
    explanation = explain_violation(source.path, source.example_sizes, sizes)
    return ResultsDiffer(f"At the input shapes {shapes} {reason}.{explanation}")


def _is_rejected(source: TracedModule, sizes: Sizes, error: Exception) -> bool:
    """Whether the module itself raises at `sizes`, given that tracing it raised `error`."""
    if is_raised_by_user(error):
        return True
    element_count = sum(map(math.prod, source.get_shapes(sizes)))
    return element_count <= _MAX_EAGER_ELEMENTS and source.try_run(sizes) is None


def _list_path_sizes(path: Sequence[Condition], sizes: Sizes) -> list[list[Sizes]]:
    """For each variable, return in ascending order the candidate sizes that satisfy `path`."""
    return [
        [
            sizes | {variable: value}
            for value in sorted(list_candidate_values(variable, sizes, path))
            if not any(condition.is_violated(sizes | {variable: value}) for condition in path)
        ]
        for variable in sizes
    ]


def _find_difference(
    source: TracedModule, program: ExportedProgram, path: Sequence[Condition], sizes: Sizes
) -> Sizes | None:
    """Return sizes on `path` at which `program` is not provably equal to the exported trace."""
    if not compare_programs(source.program, program, source.get_shapes(sizes)):
        return sizes
    # An operator that is the identity at `sizes`, such as a long slice, may not be elsewhere.
    for line in _list_path_sizes(path, sizes):
        for sample in (*line[:2], line[len(line) // 2], *line[-1:]):
            if compare_programs(source.program, program, source.get_shapes(sample)) is False:
                return sample
    return None


def _enumerate_sizes(source: TracedModule, path: Sequence[Condition], sizes: Sizes) -> list[Sizes]:
    """Return all sizes of a short `path` along the variables that leave the example, or []."""
    lines = _list_path_sizes([condition for condition in path if condition.is_branch], sizes)
    samples = [
        sample
        for (variable, size), line in zip(sizes.items(), lines, strict=True)
        if size != variable.example
        for sample in line
    ]
    is_short = len(samples) <= _MAX_ENUMERATED_SIZES and all(map(is_runnable, samples))
    return samples if is_short else []


def _iterate_untraced_sizes(
    source: TracedModule, path: Sequence[Condition], sizes: Sizes, traced_sizes: list[Sizes]
) -> Iterator[Sizes]:
    """Yield sizes that leave `path` at a condition where none of `traced_sizes` does."""
    for index, condition in enumerate(path):
        # The last condition of a failed trace is the one that the module requires.
        is_decisive = condition.is_branch or (path is not source.path and index == len(path) - 1)
        if not is_decisive and path is not source.path:
            continue
        violation = find_violation(path, index, sizes)
        # The numerical comparison covers the conditions of operators near the example.
        if violation is None or (not is_decisive and is_runnable(violation)):
            continue
        prefix = path[: index + 1]
        outcomes = [[other.is_violated(s) for other in prefix] for s in (violation, *traced_sizes)]
        if outcomes[0] not in outcomes[1:]:
            yield violation


def verify_branches(source: TracedModule) -> Iterator[Sizes]:
    """Raise ResultsDiffer for a path that the export lacks.

    Yields the sizes of short paths, which the caller must compare numerically.
    """
    traced_sizes = [source.example_sizes]
    pending = deque([(source.path, source.example_sizes)])
    while pending:
        for sizes in _iterate_untraced_sizes(source, *pending.popleft(), traced_sizes):
            if len(traced_sizes) > _MAX_TRACE_COUNT:
                reason = f"the module takes yet another path, beyond {_MAX_TRACE_COUNT} traces"
                raise _make_error(source, sizes, reason)
            traced_sizes.append(sizes)
            result, path = source.retrace(sizes)
            pending.append((path, sizes))
            if isinstance(result, Exception):
                if not _is_rejected(source, sizes, result):
                    reason = "the module takes a branch that cannot be traced"
                    raise _make_error(source, sizes, reason) from result
            elif difference := _find_difference(source, result, path, sizes):
                if not (samples := _enumerate_sizes(source, path, sizes)):
                    reason = "the module takes a branch that the export would lack"
                    raise _make_error(source, difference, reason)
                yield from samples
