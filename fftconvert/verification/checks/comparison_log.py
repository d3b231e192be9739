"""Accumulates the comparisons of one stage over all cases."""

from ...messages import format_count
from ...results import Comparison, Stage, StageName, Status
from ..metrics import ComparisonResult, make_failure

_MAX_CONCLUSIVE_LIMIT = 0.1
"""A comparison whose limit is widened this far would also pass a wrong result."""


def _get_priority(comparison: Comparison) -> tuple[bool, bool, bool, float]:
    """Rank failures first, then the highest error-to-tolerance ratio, then the least widened."""
    is_widened = comparison.widened
    ratio = -comparison.allowed if is_widened else comparison.error / (comparison.allowed or 1)
    return not comparison.passed, comparison.informative, not is_widened, ratio


def is_conclusive(comparison: Comparison) -> bool:
    is_too_wide = comparison.widened and comparison.allowed >= _MAX_CONCLUSIVE_LIMIT
    return comparison.informative and not is_too_wide


class ComparisonLog:
    def __init__(self, stage_name: StageName) -> None:
        self._stage_name = stage_name
        self._worst_by_value: dict[str, Comparison] = {}
        self._has_widened = False
        self.first_failure: Comparison | None = None

    def add_result(
        self, result: ComparisonResult, value: str, node: str, case: str, *, is_output: bool = False
    ) -> None:
        """Call this in the order in which the model computes its values."""
        comparison = Comparison(value, node, case, is_output, not result.problem, **vars(result))
        previous = self._worst_by_value.get(value, comparison)
        self._worst_by_value[value] = max(previous, comparison, key=_get_priority)
        self._has_widened |= result.widened
        self.first_failure = self.first_failure or (comparison if result.problem else None)

    def add_error(self, error: Exception, case: str, node: str = "") -> None:
        node = node or getattr(error, "node", "") or "?"
        self.add_result(make_failure(f"cannot run: {str(error).rstrip('.')}"), node, node, case)

    @property
    def has_informative_result(self) -> bool:
        return any(comparison.informative for comparison in self._worst_by_value.values())

    def build_stage(self, detail_suffix: str = "") -> Stage:
        comparisons = list(self._worst_by_value.values())
        if failure := self.first_failure:
            value = "" if failure.value == failure.node else f"'{failure.value}' of "
            detail = f"{value}node '{failure.node}' {failure.problem} ({failure.case})"
            return Stage(self._stage_name, Status.FAILED, detail, comparisons)
        if not (conclusive := list(filter(is_conclusive, comparisons))):
            reason = "nothing could be compared"
            if self.has_informative_result:
                reason = "the model amplifies rounding so much that its outputs are no evidence"
            elif comparisons:
                reason = "every reference was constant or all zero, which is no evidence"
            return Stage(self._stage_name, Status.SKIPPED, f"{reason}; give --inputs", comparisons)
        worst = max(conclusive, key=_get_priority)
        detail = format_count(len(conclusive), "value")
        detail += f", worst error {worst.error:.1e} of {worst.allowed:.1e} allowed"
        if self._has_widened:
            detail += " (more where the model amplifies rounding)"
        return Stage(self._stage_name, Status.PASSED, detail + detail_suffix, comparisons)
