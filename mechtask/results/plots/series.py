"""How several series in one figure are told apart."""

from typing import Any

from matplotlib.figure import Figure

from mechtask.results.plots.drawing import PLAIN, shorten

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
COLOURS += ["#333333", "#882255", "#999933", "#332288", "#999999", "#8c510a"]
MARKERS = "osD^v"


def legend(figure: Figure, handles: dict[str, Any], **place: Any) -> None:
    # The names go in afterwards: matplotlib 3.9 drops entries that start with an underscore.
    drawn = figure.legend(handles.values(), ["."] * len(handles), frameon=False, **place)
    for text, name in zip(drawn.get_texts(), handles, strict=True):
        text.set(text=shorten(name, 44), **PLAIN)


def dodge(index: int, count: int) -> float:
    return 0.7 * (index - (count - 1) / 2) / count


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def style(index: int) -> dict[str, Any]:
    return {"color": colour(index), "marker": MARKERS[index % len(MARKERS)], "markersize": 3.4}
