"""Builds docs/replication.md and its figures from the CSV files beside it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from mechtask.paper.figures import TASKS, paper_accuracies
from mechtask.results.statistics import LEVEL
from replication import plan
from replication.figures import figures

FOLDER = Path(__file__).parent.parent / "docs" / "replication"
PAGE = FOLDER.with_suffix(".md")


def read_summaries() -> dict[str, pd.DataFrame]:
    return {path.stem: pd.read_csv(path) for path in sorted(FOLDER.glob("*.csv"))}


def page(frames: Mapping[str, pd.DataFrame]) -> str:
    every = {**frames, "paper": paper_accuracies()}

    def rows(name: str, **values: object) -> list[dict[Any, Any]]:
        frame = every[name]
        for column, value in values.items():
            frame = frame[frame[column] == value]
        return frame.to_dict("records")

    def row(name: str, **values: object) -> dict[Any, Any]:
        (found,) = rows(name, **values)
        return found

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"percent": _percent, "points": _points, "widest": _widest}
    runs = [(name.split("/")[1], task) for name, task, _ in plan.MAIN_RUNS.values()]
    return environment.get_template("page.md.jinja").render(
        rows=rows, row=row, runs=runs, plan=plan, tasks=TASKS, level=LEVEL
    )


def _percent(row: Mapping[str, float], name: str = "estimate", form: str = ".0f") -> str:
    prefix = "" if name == "estimate" else f"{name}_"
    values = (round(100 * row[key]) for key in (name, f"{prefix}low", f"{prefix}high"))
    text = "{:{form}} ({},\N{NO-BREAK SPACE}{})".format(*values, form=form)
    return text.replace("-", "\N{MINUS SIGN}")


def _points(row: Mapping[str, float], name: str = "estimate") -> str:
    return _percent(row, name, "+.0f")


def _widest(rows: Iterable[Mapping[str, float]]) -> int:
    return round(100 * max(abs(r[end] - r["estimate"]) for r in rows for end in ("low", "high")))


def main() -> None:
    frames = read_summaries()
    PAGE.write_text(page(frames), encoding="utf-8")
    for name, figure in figures(frames).items():
        figure.savefig(FOLDER / f"{name}.png", dpi=150)


if __name__ == "__main__":
    main()
