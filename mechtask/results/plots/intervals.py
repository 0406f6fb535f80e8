"""Accuracy with its interval, by condition, task and model."""

import math
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mechtask.errors import MechtaskError
from mechtask.results.plots import series
from mechtask.results.plots.drawing import PLAIN, Plot, shorten


def plot_intervals(frame: pd.DataFrame) -> Figure:
    """Draws shares from 0 to 1. Columns: model, task, row, estimate, low, high and majority."""
    if frame.empty:
        raise MechtaskError("No condition has scores to plot. For a probe, use `finding.plot()`.")
    rows, models, tasks = (list(frame[column].unique()) for column in ("row", "model", "task"))
    columns = min(len(tasks), 6)
    bands = math.ceil(len(tasks) / columns)
    labels = [shorten(row, 60) for row in rows]
    left, panel = 0.25 + 0.066 * max(map(len, labels)), max(1.3, 3.6 / columns)
    band = 0.15 + len(rows) * (0.13 + 0.07 * len(models))
    width = left + panel * columns + 0.05
    per_line = max(1, int(width / (0.8 + 0.066 * max(14, *map(len, models)))))
    foot = 0.5 + 0.18 * math.ceil((len(models) + 1) / per_line)
    height = bands * (band + 0.5) - 0.2 + foot
    # Laid out by hand: a layout engine would double the time that a report takes.
    figure = Plot(figsize=(width, height))
    legend: dict[str, Any] = {}
    for index, task in enumerate(tasks):
        down, across = divmod(index, columns)
        x, y = left + across * panel, height - 0.3 - band - down * (band + 0.5)
        axes = figure.add_axes((x / width, y / height, (panel - 0.22) / width, band / height))
        legend |= _draw_intervals(axes, frame[frame["task"] == task], rows, models)
        axes.set_title(shorten(task, int(panel * 14)), y=1, fontweight="bold", **PLAIN)
        axes.set_yticks(*((range(len(rows)), labels) if across == 0 else ([], [])), **PLAIN)
    figure.text(0.5, (foot - 0.38) / height, "accuracy (%), 95% interval", ha="center", **PLAIN)
    series.legend(figure, legend, loc="lower center", ncols=per_line, borderaxespad=0.1)
    return figure


def _draw_intervals(
    axes: Axes, frame: pd.DataFrame, rows: list[str], models: list[str]
) -> dict[str, Any]:
    handles = {}
    axes.hlines(range(len(rows)), 0, 100, color="#e8e8e8", linewidth=0.6, zorder=0)
    for model, points in frame.groupby("model", sort=False):
        index = models.index(model)
        y = points["row"].map(rows.index).to_numpy(float) + series.dodge(index, len(models))
        estimate, low, high = (100 * points[c].to_numpy(float) for c in ("estimate", "low", "high"))
        axes.hlines(y, low, high, color=series.colour(index), lw=1.1)
        (handles[model],) = axes.plot(estimate, y, ls="", **series.style(index))
    for rate in frame["majority"].dropna().round(3).unique():
        handles["majority class"] = axes.axvline(100 * rate, color="#777777", ls="--", lw=0.8)
    axes.set(xlim=(-4, 104), ylim=(len(rows) - 0.4, -0.6), xticks=[0, 50, 100])
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(labelsize=8, left=False)
    return handles
