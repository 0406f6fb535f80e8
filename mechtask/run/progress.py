"""A progress bar with the time left, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


@contextmanager
def progress_bar(title: str, total: int, shown: bool | None) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts finished rows. By default it shows only in a terminal."""
    console = Console(stderr=True, force_jupyter=False)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[time]}"),
        console=console,
        speed_estimate_period=600,  # conditions differ in speed
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not total or not (console.is_terminal if shown is None else shown),
    )
    task = bar.add_task(title, total=total, time="left")

    def advance(rows: int) -> None:
        bar.advance(task, rows)
        if bar.finished:
            bar.update(task, time="taken")

    with bar:
        yield advance
