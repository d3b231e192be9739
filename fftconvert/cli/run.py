"""Runs a command's jobs, prints and writes their reports, and returns the exit code."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import FFTConvertError, UsageError
from ..files import write_bytes
from ..report.common import escape_unprintable, format_pass_count
from ..report.html_page import render_html
from ..report.json_report import render_json
from ..report.junit import render_junit
from ..report.markdown import render_markdown
from ..report.text import render_text
from ..results import Report
from .batch import find_models, run_jobs, select_shard
from .flags import collect_options
from .jobs import Job, run_job
from .overwrites import require_safe_outputs
from .progress import open_progress

_STANDARD_OUTPUT = Path("-")


def _make_jobs(command: str, parameters: dict[str, Any], reports: dict[str, Path]) -> list[Job]:
    models = (
        find_models(list(map(Path, parameters["models"])))
        if "models" in parameters
        else [Path(parameters["model"])]
    )
    if len(models) > 1 and (parameters.get("converted") or parameters.get("engine")):
        raise UsageError("--converted and --engine go with one model.")
    require_safe_outputs(command, models, parameters, reports)
    return [
        Job(command, model, collect_options(parameters), parameters)
        for model in select_shard(models, parameters.get("shard"))
    ]


def _print_error(message: str) -> None:
    print(f"error: {escape_unprintable(message)}", file=sys.stderr)


def _collect_reports(jobs: list[Job], print_report: Callable[[Report], None]) -> list[Report]:
    with open_progress() as progress:
        if len(jobs) == 1:
            reports = [run_job(jobs[0], progress)]
        else:
            reports = []
            progress("Processing the models", 0, len(jobs))
            for report in run_jobs(jobs, jobs[0].parameters.get("jobs")):
                reports.append(report)
                print_report(report)
                progress("Processing the models", len(reports), len(jobs))
    if len(jobs) == 1:
        print_report(reports[0])
    order = [str(job.model) for job in jobs]
    return sorted(reports, key=lambda report: order.index(report.model))


def run_command(command: str, parameters: dict[str, Any]) -> int:
    """Returns the lowest nonzero exit code among the models, so a difference takes precedence."""
    renderers: dict[str, Callable[[list[Report]], str]] = {
        "json": partial(render_json, command=command),
        "junit": render_junit,
        "markdown": render_markdown,
        "html": render_html,
    }
    paths = {name: Path(parameters[name]) for name in renderers if parameters.get(name)}
    is_stdout_taken = _STANDARD_OUTPUT in paths.values()

    def print_text(text: str) -> None:
        print(text, file=sys.stderr if is_stdout_taken else sys.stdout, flush=True)

    def print_report(report: Report) -> None:
        if text := render_text(report, complete=command == "inspect"):
            print_text(text)
        if report.error:
            _print_error(f"{report.model}: {report.error}" if len(jobs) > 1 else report.error)

    try:
        jobs = _make_jobs(command, parameters, paths)
        reports = _collect_reports(jobs, print_report)
        if command == "check":
            print_text(format_pass_count(reports))
        for name, path in paths.items():
            text = renderers[name](reports)
            if path == _STANDARD_OUTPUT:
                sys.stdout.write(text)
            else:
                write_bytes(path, text.encode())
    except FFTConvertError as error:
        _print_error(str(error))
        return error.exit_code
    return min((report.exit_code for report in reports if report.exit_code), default=0)
