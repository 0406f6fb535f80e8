"""Markdown tables, printed a row at a time so that a long run shows its progress."""

from collections.abc import Callable


def table(title: str, *headings: str) -> Callable[..., None]:
    """Prints the head, and gives a function that prints a row. Numbers get three figures."""

    def row(*cells: object) -> None:
        print(f"| {' | '.join(map(_cell, cells))} |", flush=True)

    print(f"\n{title}\n")
    row(*headings)
    row(*["---"] * len(headings))
    return row


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if value < 1000 else f"{value:,.0f}"
    return "" if value is None else str(value)
