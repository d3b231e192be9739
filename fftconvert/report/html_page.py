"""One self-contained page, with a plot of each compared value. It holds no script."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Sequence

from ..results import Comparison, Excerpt, Report, Stage
from .common import describe_transforms, escape_unprintable, format_pass_count, get_verdict

_WIDTH, _HEIGHT = 480, 110
_STYLE = """
:root { color-scheme: light dark; --good: #1a7f37; --bad: #cf222e; --dim: #6e7781; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #8884; }
td { padding: .15rem 1rem .15rem 0; vertical-align: top; }
td:not(:last-child) { white-space: nowrap; }
summary { cursor: pointer; }
.passed { color: var(--good); } .failed { color: var(--bad); font-weight: 600; }
.skipped, figcaption { color: var(--dim); }
.plots { display: flex; flex-wrap: wrap; gap: 1rem; margin: .5rem 0 1rem; }
figure { flex: 1 1 20rem; margin: 0; font-size: 13px; }
svg { width: 100%; border: 1px solid #8884; border-radius: 4px; }
path { fill: none; stroke-width: 1.2; stroke-linejoin: round; }
.reference { color: #0969da; stroke: #0969da; } path.reference { stroke-width: 3; opacity: .4; }
.result { color: #bc4c00; stroke: #bc4c00; } .difference { color: #8250df; stroke: #8250df; }
"""


def _escape_text(text: str) -> str:
    return html.escape(escape_unprintable(text))


def _format_svg_path(values: Sequence[float], low: float, high: float) -> str:
    """The line has a gap at each value that is not finite."""
    points = []
    command = "M"
    for i, value in enumerate(values):
        if math.isfinite(value):
            share = (value - low) / (high - low) if high > low else 0.5
            x, y = i * _WIDTH / max(1, len(values) - 1), 5 + (1 - share) * (_HEIGHT - 10)
            points.append(f"{command}{x:.0f} {y:.0f}")
        command = "L" if math.isfinite(value) else "M"
    return "".join(points)


def _render_plot(series: dict[str, Sequence[float]], start: int) -> str:
    finite = [v for values in series.values() for v in values if math.isfinite(v)] or [0.0]
    low, high, last = min(finite), max(finite), start + max(map(len, series.values())) - 1
    paths = (
        f'<path class="{name}" d="{_format_svg_path(v, low, high)}"/>' for name, v in series.items()
    )
    legend = " and ".join(f'<span class="{name}">{name}</span>' for name in series)
    return (
        f'<figure><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(paths)}</svg>'
        f"<figcaption>{legend}, {low:.3g} to {high:.3g}, over elements {start} to {last}"
        "</figcaption></figure>"
    )


def _render_excerpt(excerpt: Excerpt) -> str:
    difference = [b - a for a, b in zip(excerpt.reference, excerpt.result, strict=True)]
    groups = {"reference": excerpt.reference, "result": excerpt.result}, {"difference": difference}
    plots = "".join(_render_plot(dict(group), excerpt.start) for group in groups)
    return f'<div class="plots">{plots}</div>'


def _render_comparison(stage: Stage, comparison: Comparison, *, is_open: bool) -> str:
    status = "passed" if comparison.passed else "failed"
    outcome = (
        comparison.problem or f"error {comparison.error:.1e} of {comparison.allowed:.1e} allowed"
    )
    subject = f"{'output' if comparison.is_output else 'value'} '{comparison.value}'"
    description = (
        f"{stage.name}: {subject} of node '{comparison.node}', {outcome} ({comparison.case})"
    )
    summary = (
        f'<summary><span class="{status}">{status}</span> {_escape_text(description)}</summary>'
    )
    plots = _render_excerpt(comparison.excerpt) if comparison.excerpt else ""
    return f"<details{' open' * is_open}>{summary}{plots}</details>"


def _render_section(report: Report, index: int, *, is_only_model: bool) -> Iterator[str]:
    yield f'<h2 id="model{index}">{_escape_text(report.model)}</h2>'
    if report.error:
        yield f'<p class="failed">{_escape_text(report.error)}</p>'
    if transforms := describe_transforms(report):
        yield f"<p>{_escape_text(transforms)}</p>"
    if check := report.check:
        rows = (
            f'<tr><td>{s.name}<td class="{s.status}">{s.status}<td>{_escape_text(s.detail)}'
            for s in check.stages
        )
        yield f"<table>{''.join(rows)}</table>"
        yield from (f"<p>{_escape_text(note)}</p>" for note in check.notes)
        yield from (
            _render_comparison(s, c, is_open=is_only_model or not c.passed)
            for s in check.stages
            for c in s.comparisons
        )


def render_html(reports: list[Report]) -> str:
    title = f"fftconvert: {format_pass_count(reports)}"
    index = (
        f'<tr><td class="{"failed" if r.exit_code else "passed"}">{get_verdict(r)}'
        f'<td><a href="#model{i}">{_escape_text(r.model)}</a>'
        for i, r in enumerate(reports)
    )
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            f"<table>{''.join(index)}</table>",
            "<p>Each plot shows a value's worst case, flattened, around its worst element.</p>",
            *(
                line
                for i, r in enumerate(reports)
                for line in _render_section(r, i, is_only_model=len(reports) == 1)
            ),
            "</html>\n",
        ]
    )
