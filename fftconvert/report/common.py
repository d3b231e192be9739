"""Text that all report formats share."""

from __future__ import annotations

from ..messages import format_count
from ..results import Report

_VERDICTS = {
    0: "passed",
    1: "results differ",
    2: "bad input",
    3: "cannot convert or build",
    4: "requirement missing",
}


def escape_unprintable(text: str) -> str:
    """Names come from the model, and may hold escape codes or characters that XML forbids."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def get_verdict(report: Report) -> str:
    return _VERDICTS[report.exit_code]


def format_pass_count(reports: list[Report]) -> str:
    passed = sum(not report.exit_code for report in reports)
    return f"{passed} of {format_count(len(reports), 'model')} passed"


def describe_transforms(report: Report) -> str:
    """Returns "" if the command ended before it compared the models."""
    if report.check is None or report.stream:
        return ""
    if not report.check.transforms:
        return "no transform was converted"
    names = report.check.transforms
    return f"converted {format_count(len(names), 'transform')}: {', '.join(names)}"
