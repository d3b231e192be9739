"""python -m benchmarks.chart RESULTS.json CHART.svg [--sweeps]: needs matplotlib."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import matplotlib.pyplot as plt
import typer
from matplotlib.figure import Figure

from .pool import Metrics

_COLORS = {"fused": "#2b6cb0", "plugin": "#c05621"}


def _get_name(record: Metrics) -> str:
    return record["workload"].partition(":")[0].partition("-")[2]


def _plot_blocks(records: list[Metrics]) -> Figure:
    figure, panels = plt.subplots(1, 2, figsize=(9, 6), layout="constrained", sharex=True)
    for panel, target in zip(panels, _COLORS, strict=True):
        target_records = [record for record in records if record["target"] == target]
        ratios = [record["stock_us"] / record["us"] for record in target_records]
        bars = panel.barh(list(map(_get_name, target_records)), ratios, color=_COLORS["fused"])
        panel.bar_label(bars, fmt="%.2fx", padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=f"--target {target}", ylim=(len(target_records) - 0.4, -0.6))
        panel.margins(x=0.13)
    figure.supxlabel(f"Speed-up of whole blocks over PyTorch on cuFFT, {records[0]['gpu']}")
    return figure


def _plot_sweeps(records: list[Metrics]) -> Figure:
    points = defaultdict(lambda: defaultdict(list))
    for record in records:
        block, _, shape = _get_name(record).partition("@")
        size = math.prod(map(int, shape.split("x")))
        points[block][record["target"]].append((size, record["stock_us"] / record["us"]))
    figure = plt.figure(figsize=(9, 3), layout="constrained")
    panels = figure.subplots(1, len(points), sharey=True, squeeze=False)[0]
    for panel, (block, by_target) in zip(panels, points.items(), strict=True):
        for target, pairs in by_target.items():
            panel.scatter(*zip(*pairs, strict=True), s=12, color=_COLORS[target], label=target)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title=block, xscale="log", xlabel="Points in the transformed axes")
    panels[0].set(ylabel=f"Speed-up over PyTorch, {records[0]['gpu']}", ylim=(0, None))
    panels[0].legend()
    return figure


def main(
    results: Path,
    chart: Path,
    sweeps: Annotated[bool, typer.Option(help="Plot speed against shape.")] = False,
) -> None:
    prefix, plot_records = ("sweep-", _plot_sweeps) if sweeps else ("block-", _plot_blocks)
    records = [x for x in json.loads(results.read_text()) if x["workload"].startswith(prefix)]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fftconvert", "font.size": 9}
    plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False}
    plot_records(records).savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    typer.run(main)
