"""The report for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ..engine.record import format_summary
from ..messages import format_count
from ..results import Check, Export, Inspection, Package, Refusal, Report
from .common import describe_transforms, escape_unprintable
from .streaming import render_stream

_MAX_ROWS = 20
_COMMANDS = {
    "rebuild": "for another TensorRT (such as Triton's) or GPU, rebuild the plan there with",
    "trtexec": "run it with",
    "triton": "serve it with",
}


def _truncate_rows(rows: list[str], *, complete: bool) -> list[str]:
    if complete or len(rows) <= _MAX_ROWS:
        return rows
    return [
        *rows[:_MAX_ROWS],
        f"  ... and {len(rows) - _MAX_ROWS} more lines, which inspect lists",
    ]


def _format_subject(refusal: Refusal) -> str:
    return f"{refusal.operator} node '{refusal.node}'" if refusal.operator else refusal.node


def _get_refusing_product(refusal: Refusal) -> str:
    return "TensorRT-RTX" if refusal.reason.startswith("TensorRT-RTX") else "TensorRT"


def _render_inspection(inspection: Inspection, *, complete: bool) -> Iterator[str]:
    rows = []
    for decision in inspection.decisions:
        counts = Counter(decision.plugins)
        plugins = ", ".join(name if n == 1 else f"{n} x {name}" for name, n in counts.items())
        outcome = plugins or ("standard operators" if decision.converted else "left as it is")
        nodes = format_count(decision.replaced, "node")
        rows.append(f"  {decision.node}: {decision.transform} ({nodes}) -> {outcome}")
        rows += [f"    {note}" for note in decision.notes]
    yield from _truncate_rows(rows, complete=complete)
    if not rows and not any(refusal.fatal for refusal in inspection.refusals):
        unchanged = "" if inspection.repairs else "; the model passes through unchanged"
        yield f"  no transform found{unchanged}"
    yield from _truncate_rows([f"  note: {note}" for note in inspection.notes], complete=complete)
    yield from (f"  repaired: {repair}" for repair in inspection.repairs)
    refusals = [
        f"  cannot convert: {r.reason}"
        if r.fatal
        else f"  {_get_refusing_product(r)} will refuse {_format_subject(r)}: {r.reason}"
        for r in inspection.refusals
        if complete or not r.fatal
    ]
    yield from _truncate_rows(refusals, complete=complete)


def _render_check(check: Check) -> Iterator[str]:
    signals: dict[str, list[str]] = {}
    for signal, _, shapes in (case.partition(" at ") for case in check.inputs):
        signals.setdefault(shapes, []).append(signal)
    for shapes, names in signals.items():
        yield f"  inputs   {', '.join(names)}" + (f" at {shapes}" if shapes else "")
    for stage in check.stages:
        yield f"  {stage.name:8} {stage.status:8} {stage.detail}"
    yield from (f"  note: {note}" for note in check.notes)


def _render_package(package: Package) -> Iterator[str]:
    details = filter(None, [format_summary(package.build), ", ".join(package.architectures)])
    yield f"  wrote {package.path} ({'; '.join(details)})"
    if package.glibc:
        yield f"  its plugin library needs glibc {package.glibc} or later"
    if package.kept_config:
        yield "  kept the settings in your edited config.pbtxt"
    if package.max_batch_size:
        yield f"  Triton takes batches of up to {package.max_batch_size}"
    yield from (f"  note: {note}" for note in package.notes)
    for name, command in package.commands.items():
        yield from (f"  {_COMMANDS[name]}", f"    {command}")


def _render_export(export: Export) -> Iterator[str]:
    for trial in export.trials:
        shapes = " ".join(
            f"{name}:{'x'.join(map(str, dims)) or 'scalar'}" for name, dims in trial.shapes.items()
        )
        sensitivity = f" (rounding alone moves {', '.join(trial.sensitive)} that far)"
        line = f"  matches PyTorch to {trial.error:.1e} at {shapes}"
        yield line + sensitivity if trial.sensitive else line
    yield f"  wrote {export.path} ({export.nodes} nodes; outputs {', '.join(export.outputs)})"


def render_text(report: Report, *, complete: bool = False) -> str:
    """Omits the error, which goes to standard error. Unless `complete`, long lists are cut."""
    lines: list[str] = []
    if report.inspection:
        lines += _render_inspection(report.inspection, complete=complete)
    if report.stream:
        lines += render_stream(report.stream)
    if not report.inspection and (transforms := describe_transforms(report)):
        lines.append(f"  {transforms}")
    if report.check:
        lines += _render_check(report.check)
    has_several_profiles = any(timing.profile for timing in report.timings)
    for timing in report.timings:
        time = "not timed" if timing.microseconds is None else f"{timing.microseconds:.1f} us"
        profile = f"profile {timing.profile}  " * has_several_profiles
        lines.append(f"  {profile}{timing.target:8} {time:>12}  {timing.measured}")
    if report.output:
        lines.append(f"  wrote {report.output}")
    if build := report.build:
        action = "kept the unchanged" if build.reused else "wrote"
        lines.append(f"  {action} {build.path} ({format_summary(build)})")
    if report.package:
        lines += _render_package(report.package)
    if report.export:
        lines += _render_export(report.export)
    heading = report.model + (f" (target {report.inspection.target})" if report.inspection else "")
    return "\n".join(map(escape_unprintable, [heading, *lines])) if lines else ""
