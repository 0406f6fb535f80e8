"""Grids and frames as Markdown, LaTeX and CSV, in which users' text stays text."""

import re

import pandas as pd

from mechtask.results.plots.drawing import printable
from mechtask.results.report.grid import Cell, Grid

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # Braces keep these from being read as arguments of the line before, or as ligatures.
    | {character: f"{{{character}}}" for character in "[]*-`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "\N{MINUS SIGN}": "$-$",
        "\N{EN DASH}": "--",
        "Δ": r"$\Delta$",
        "≈": r"$\approx$",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
        "†": r"\dag{}",
        "‡": r"\ddag{}",
        "\N{REPLACEMENT CHARACTER}": "?",
        "↵": r"\textbackslash{}n",
    }
)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#$~&@]|:(?=\S)|(?<=www)\.)", r"\\\1", printable(text))


def markdown(grid: Grid) -> str:
    def line(texts: list[str]) -> str:
        return f"| {' | '.join(texts + [''] * (grid.width - len(texts)))} |"

    def write(cell: Cell) -> str:
        return "<br>".join(map(markdown_text, (cell.text, *cell.notes)))

    columns = [f"{top} {sub}".strip() for top in grid.columns for sub in grid.subcolumns or [""]]
    align = ":--" if grid.style == "words" else "--:"
    lines = [line([*map(markdown_text, (grid.corner, *columns))])]
    lines.append(line([":--", *[align] * len(columns)]))
    for section in grid.sections:
        if section.heading:
            lines.append(line([f"**{markdown_text(section.heading.strip())}**"]))
        lines += [line([*map(write, (row.heading, *row.cells))]) for row in section.rows]
    caption = f"**{markdown_text(grid.title.strip())}.** {markdown_text(grid.legend)}"
    return "\n".join([caption, "", *lines, ""])


def latex_text(text: str) -> str:
    return printable(text).translate(_LATEX)


def latex(grid: Grid) -> str:
    """A float that needs booktabs and graphicx, and shrinks to fit the page."""
    span, align = max(len(grid.subcolumns), 1), "l" if grid.style == "words" else "c"

    def line(texts: list[str]) -> str:
        return " & ".join(texts) + r" \\"

    def write(cell: Cell, side: str) -> str:
        if not cell.notes:
            return latex_text(cell.text)
        stacked = rf"{latex_text(cell.text)}\\[-2pt]\scriptsize {latex_text(', '.join(cell.notes))}"
        return rf"\begin{{tabular}}[t]{{@{{}}{side}@{{}}}}{stacked}\end{{tabular}}"

    heads = [rf"\multicolumn{{{span}}}{{{align}}}{{{latex_text(c)}}}" for c in grid.columns]
    lines = [r"\toprule", line([latex_text(grid.corner), *heads])]
    if grid.subcolumns:
        lines.append(line(["", *map(latex_text, grid.subcolumns * len(grid.columns))]))
    for section in grid.sections:
        lines.append(r"\midrule")
        if section.heading:
            heading = rf"\emph{{{latex_text(section.heading)}}}"
            lines.append(line([rf"\multicolumn{{{grid.width}}}{{l}}{{{heading}}}"]))
        for row in section.rows:
            lines.append(line([write(row.heading, "l"), *(write(c, align) for c in row.cells)]))
    # LaTeX numbers tables itself.
    title = re.sub(r"^Table \d+: ", "", grid.title)
    return "\n".join(
        [
            r"\begin{table*}\centering\small",
            r"\resizebox*{!}{\ifdim\totalheight>.8\textheight.8\textheight\else\totalheight\fi}{%",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{align * (grid.width - 1)}}}",
            *lines,
            r"\bottomrule",
            r"\end{tabular}}}",
            rf"\caption{{{latex_text(f'{title}. {grid.legend}')}}}",
            "\\end{table*}\n",
        ]
    )


def csv(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(value: object) -> object:
        is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if is_formula else value

    return frame.map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\r\n")
