"""A Markdown table for a CI job's summary."""

from __future__ import annotations

import re

from ..results import Report, StageName
from .common import describe_transforms, escape_unprintable, format_pass_count, get_verdict


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$@!:]", r"\\\g<0>", escape_unprintable(text))


def render_markdown(reports: list[Report]) -> str:
    rows = [["Model", "Verdict", *StageName], ["---"] * (2 + len(StageName))]
    for report in reports:
        statuses = [report.check.stage(name).status if report.check else "" for name in StageName]
        rows.append(
            [
                _escape_markdown(report.model),
                f"**{get_verdict(report)}**" if report.exit_code else get_verdict(report),
                *statuses,
            ]
        )
    lines = [
        f"## fftconvert: {format_pass_count(reports)}",
        "",
        *(f"| {' | '.join(row)} |" for row in rows),
        "",
    ]
    lines += [
        f"- {_escape_markdown(report.model)}: {_escape_markdown(text)}"
        for report in reports
        for text in (describe_transforms(report), report.error)
        if text
    ]
    return "\n".join(lines).rstrip() + "\n"
