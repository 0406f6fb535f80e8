"""Figures of results and findings. They are made without pyplot, so they need no display."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mechtask.errors import MechtaskError
from mechtask.results.records import Finding
from mechtask.results.report.drawing import (
    CHARACTER,
    LINE,
    PLAIN,
    Plot,
    count_lines,
    draw_tokens,
    shorten,
    wrap,
)
from mechtask.results.report.evidence import Evidence

if TYPE_CHECKING:
    from mechtask.results.results import Results

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
COLOURS += ["#333333", "#882255", "#999933", "#332288", "#999999", "#8c510a"]
SLANT: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
MARKERS = "osD^v"
DIVERGING = colormaps["RdBu_r"].with_extremes(bad="#bbbbbb")


def plot_results(results: "Results") -> Figure:
    """Accuracy with its 95% interval, per condition and task. Dashes mark the majority class."""
    evidence = Evidence(results)
    return plot_intervals(evidence.to_plot({name: name for name in evidence.conditions}))


def plot_intervals(frame: pd.DataFrame) -> Figure:
    """Draws shares from 0 to 1. Columns: model, task, row, estimate, low, high and majority."""
    if frame.empty:
        raise MechtaskError("No condition has scores to plot. For a probe, use `plot_finding`.")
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
    _legend(figure, legend, loc="lower center", ncols=per_line, borderaxespad=0.1)
    return figure


def _draw_intervals(
    axes: Axes, frame: pd.DataFrame, rows: list[str], models: list[str]
) -> dict[str, Any]:
    handles = {}
    axes.hlines(range(len(rows)), 0, 100, color="#e8e8e8", linewidth=0.6, zorder=0)
    for model, points in frame.groupby("model", sort=False):
        index = models.index(model)
        y = points["row"].map(rows.index).to_numpy(float) + _dodge(index, len(models))
        estimate, low, high = (100 * points[c].to_numpy(float) for c in ("estimate", "low", "high"))
        axes.hlines(y, low, high, color=_colour(index), lw=1.1)
        (handles[model],) = axes.plot(estimate, y, ls="", **_style(index))
    for rate in frame["majority"].dropna().round(3).unique():
        handles["majority class"] = axes.axvline(100 * rate, color="#777777", ls="--", lw=0.8)
    axes.set(xlim=(-4, 104), ylim=(len(rows) - 0.4, -0.6), xticks=[0, 50, 100])
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(labelsize=8, left=False)
    return handles


def plot_finding(finding: Finding) -> Figure:
    """Draws a probe's finding in the way that its `kind` names."""
    frame = finding.frame
    if frame.empty:
        raise MechtaskError(f"The finding {finding.name!r} has no rows, so there is no figure.")
    if finding.kind == "tokens":
        figure = _plot_tokens(finding)
    elif finding.kind == "heatmap":
        figure = _plot_heatmaps(finding)
    else:
        figure = _plot_series(finding)
    title = f"{finding.title} ({finding.model}, {finding.task})"
    title = wrap(title, int(figure.get_figwidth() * 12))
    figure.suptitle(title, **PLAIN | {"fontsize": 9, "fontweight": "bold"})
    return figure


def _plot_series(finding: Finding) -> Figure:
    frame = finding.frame.reindex(columns=finding.frame.columns.union(["low", "high"]))
    names = [name for name, _ in _groups(frame, finding.series)]
    places = list(frame[finding.x].unique())
    numeric = finding.kind == "lines" and pd.api.types.is_numeric_dtype(frame[finding.x])
    panels = _groups(frame, finding.panel)
    width = 6.0 if len(panels) == 1 else 3.2
    width = width if numeric else min(max(width, 0.22 * len(places)), 12)
    figure, grid = _grid(panels, width, 3.2, columns=3 if width < 4 else 1)
    legend: dict[str, Any] = {}
    for axes, (_, panel) in zip(grid, panels, strict=True):
        for name, points in _groups(panel, finding.series):
            x = points[finding.x] if numeric else points[finding.x].map(places.index)
            draw = _draw_bars if finding.kind == "bars" else _draw_line
            legend[name] = draw(axes, points.assign(_x=x.astype(float)), names.index(name), names)
        if numeric:
            _number_axis(axes, np.array(places, float))
        else:
            crowded = max(len(str(place)) for place in places) * len(places) > 11 * width
            labels = [shorten(place, 36) for place in places]
            axes.set_xticks(range(len(places)), labels, **PLAIN, **(SLANT if crowded else {}))
        axes.set_xlabel(wrap(finding.x, 50), **PLAIN)
        axes.grid(axis="y", color="#e8e8e8", linewidth=0.6)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel(wrap(finding.unit, 44), **PLAIN)
    if finding.series:
        _legend(figure, legend, loc="outside lower center", ncols=min(len(legend), 3))
    return figure


def _draw_line(axes: Axes, points: pd.DataFrame, index: int, names: list[str]) -> Any:
    points = points.sort_values("_x")
    x, low, high = (points[column].to_numpy(float) for column in ("_x", "low", "high"))
    if len(points) == 1:
        axes.vlines(x, low, high, color=_colour(index), lw=1.1)
    else:
        axes.fill_between(x, low, high, color=_colour(index), alpha=0.15, linewidth=0)
    line = "-" if len(points) > 1 else ""
    return axes.plot(x, points["estimate"], ls=line, lw=1.3, **_style(index))[0]


def _draw_bars(axes: Axes, points: pd.DataFrame, index: int, names: list[str]) -> Any:
    x = points["_x"] + _dodge(index, len(names))
    axes.axhline(0, color="black", linewidth=0.6)
    axes.vlines(x, points["low"], points["high"], color="black", lw=0.9, zorder=3)
    return axes.bar(x, points["estimate"], 0.7 / len(names), color=_colour(index))[0]


def _number_axis(axes: Axes, values: np.ndarray) -> None:
    doubling = len(values) > 2 and values.min() > 0 and np.median(values) <= values.max() / 4
    if doubling:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=bool((values % 1 == 0).all())))


def _plot_heatmaps(finding: Finding) -> Figure:
    frame, panels = finding.frame, _groups(finding.frame, finding.panel)
    frame = frame.assign(_y=frame[finding.series] if finding.series else "")
    xs, ys = _ordered(frame[finding.x]), _ordered(frame["_y"])
    width = float(np.clip(0.9 + 0.14 * len(xs), 2.2 if len(panels) > 1 else 4, 4.5))
    height = float(np.clip(1.2 + 0.1 * len(ys), 2.2, 4.5))
    figure, grid = _grid(panels, width, height, columns=int(9.5 // width))
    scale = _scale(frame["estimate"])
    for axes, (_, panel) in zip(grid, _groups(frame, finding.panel), strict=True):
        cells = panel.pivot(index="_y", columns=finding.x, values="estimate")
        cells = cells.reindex(index=ys, columns=xs).to_numpy(float)
        axes.imshow(cells, DIVERGING, aspect="auto", interpolation="none").set_norm(scale.norm)
        for axis, values, name in ((axes.xaxis, xs, finding.x), (axes.yaxis, ys, finding.series)):
            named = isinstance(values[0], str)
            step = 1 if named else math.ceil(len(values) / 10)
            slant = SLANT if named and axis is axes.xaxis else {}
            labels = [shorten(value, 30) for value in values[::step]]
            axis.set_ticks(range(0, len(values), step), labels, **PLAIN, **slant)
            axis.set_label_text(wrap(name or "", 30), **PLAIN)
    _colour_bar(figure, grid, scale, finding.unit, location="right", shrink=0.8)
    return figure


def _plot_tokens(finding: Finding) -> Figure:
    prompts = [
        (", ".join(filter(None, (panel, series))), rows)
        for panel, frame in _groups(finding.frame, finding.panel)
        for series, rows in _groups(frame, finding.series)
    ]
    scale, columns = _scale(finding.frame["estimate"]), 104
    heights = [LINE * count_lines(list(rows[finding.x]), columns) for _, rows in prompts]
    size = (columns * CHARACTER + 0.1, sum(heights) + 0.3 * len(prompts) + 1.0)
    figure = Plot(figsize=size, layout="constrained")
    grid = list(figure.subplots(len(prompts), squeeze=False, height_ratios=heights).flat)
    for axes, (title, rows) in zip(grid, prompts, strict=True):
        colours = scale.to_rgba(rows["estimate"].to_numpy(float))
        draw_tokens(axes, list(rows[finding.x]), list(colours), columns)
        axes.set_title(wrap(title, columns), loc="left", **PLAIN)
    _colour_bar(figure, grid, scale, finding.unit, location="bottom", shrink=0.5, aspect=35)
    return figure


def _groups(frame: pd.DataFrame, column: str | None) -> list[tuple[str, pd.DataFrame]]:
    if column is None:
        return [("", frame)]
    return [(str(name), rows) for name, rows in frame.groupby(column, sort=False, dropna=False)]


def _ordered(column: pd.Series) -> list[Any]:
    values = list(column.unique())
    return sorted(values) if pd.api.types.is_numeric_dtype(column) else values


def _grid(
    panels: list[tuple[str, pd.DataFrame]], width: float, height: float, columns: int
) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(len(panels) / columns)
    columns = math.ceil(len(panels) / rows)
    figure = Plot(figsize=(width * columns + 0.6, height * rows + 0.5), layout="constrained")
    grid: list[Axes] = []
    for index, (title, _) in enumerate(panels):
        grid.append(figure.add_subplot(rows, columns, index + 1, sharey=grid[0] if grid else None))
        grid[-1].set_title(wrap(title, int(14 * width)), **PLAIN)
        grid[-1].tick_params(labelsize=8)
    return figure, grid


def _scale(values: pd.Series) -> ScalarMappable:
    """One scale for all panels, with 0 in the middle."""
    sizes = np.abs(values.to_numpy(float))
    limit = sizes[np.isfinite(sizes)].max(initial=0) or 1
    return ScalarMappable(Normalize(-limit, limit), DIVERGING)


def _colour_bar(
    figure: Figure, grid: list[Axes], scale: ScalarMappable, unit: str, **place: Any
) -> None:
    bar = figure.colorbar(scale, ax=grid, **place)
    bar.set_label(wrap(unit, 50), **PLAIN)
    bar.ax.tick_params(labelsize=8)


def _legend(figure: Figure, handles: dict[str, Any], **place: Any) -> None:
    # The names go in afterwards: matplotlib 3.9 drops entries that start with an underscore.
    legend = figure.legend(handles.values(), ["."] * len(handles), frameon=False, **place)
    for text, name in zip(legend.get_texts(), handles, strict=True):
        text.set(text=shorten(name, 44), **PLAIN)


def _dodge(index: int, count: int) -> float:
    return 0.7 * (index - (count - 1) / 2) / count


def _colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _style(index: int) -> dict[str, Any]:
    return {"color": _colour(index), "marker": MARKERS[index % len(MARKERS)], "markersize": 3.4}
