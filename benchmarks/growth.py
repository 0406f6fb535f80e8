"""Every feature at a small size and at ten times that: does anything grow faster than the job?

The model is tiny, so that its products hide none of the package's own work. Each case runs in a
forked process, which has its own peak memory and no imports to wait for.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import pkgutil
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from itertools import cycle
from typing import Any

import pandas as pd
import torch

import mechtask as mt
from benchmarks.table import table
from benchmarks.timing import hardware
from mechtask.cli.main import main as mechtask
from tests.tiny import tiny_folder

Case = Callable[[int], Callable[[], object]]
"""From a factor to the work that is timed. It may prepare files in the current folder."""

FACTOR = 10
_SCRIPTS = import_module("mechtask.experiments")


def cases() -> dict[str, Case]:
    scripts = [module.name for module in pkgutil.iter_modules(_SCRIPTS.__path__)]
    run: dict[str, Any] = {"seeds": 3, "progress": False}
    halve = mt.hook("resid_post", lambda x, site: x.where(site.at(mt.LABEL), x / 2), layers=1)
    pair = "blocks.1.hook_resid_pre", lambda x, hook: x / 2
    return {f"`{name}.py`": partial(_script, name) for name in scripts} | {
        "`representation.py`, seeds": lambda n: _table(f"--seeds {3 * n}"),
        "`representation.py`, shots": lambda n: _table(f"--shots {4 * n}"),
        "`representation.py`, classes": lambda n: _table("", classes=4 * n),
        "`representation.py`, text length": lambda n: _table("", sentences=n),
        "`paper.py --dry-run`": partial(_script, "paper", options="--dry-run"),
        "`paper.py`, resumed": partial(_again, None),
        "`mechtask report`": partial(_again, "report results --export md tex png"),
        "`mechtask show`": partial(_prompts, "show"),
        "`mechtask score`": partial(_prompts, "score --keep normal temp"),
        "`evaluate`, `summary`": _library(
            lambda model, task, **size: mt.evaluate(
                model, task, {"normal": None}, **size, **run
            ).summary()
        ),
        "`hook`": _library(
            lambda model, task, **size: mt.evaluate(model, task, {"own": halve}, **size, **run)
        ),
        "a plain hook": _library(
            lambda model, task, **size: mt.evaluate(model, task, {"own": pair}, **size, **run),
            examples=5,
        ),
        "`read`": _library(
            lambda model, task, **size: mt.read(
                model, task, {"last": mt.LAST}, "resid_post", **size, **run
            )
        ),
        "`collect`": _library(
            lambda model, task, **size: mt.collect(
                model, mt.build_prompts(model, task, **size), mt.QUERY, "z"
            )
        ),
        "`compress`, classify": _library(
            lambda model, task, examples: mt.compress(model, task, task.train[:4])(
                task.test[:examples]
            )
        ),
    }


def _script(name: str, factor: int, options: str = "") -> Callable[[], object]:
    experiment = import_module(f"{_SCRIPTS.__name__}.{name}").experiment
    _save_rows()
    options += " --open-answers" * experiment.open_answers
    options += " --shots 4 8" * experiment.sweeps_shots
    options += " --top 3" * (name == "induction")  # the tiny model has too few heads for 10
    size = f"--seeds 2 --examples {10 * factor}"
    return _command(f"run {name} --tasks rows.csv {size} {options}")


def _table(options: str, **rows: int) -> Callable[[], object]:
    _save_rows(**rows)
    return _command(f"run representation --tasks rows.csv --seeds 3 --examples 10 {options}")


def _again(then: str | None, factor: int) -> Callable[[], object]:
    paper = _script("paper", factor)
    paper()
    return paper if then is None else partial(mechtask, then.split())


def _prompts(command: str, factor: int) -> Callable[[], object]:
    rows = pd.DataFrame(list(mt.load_task("sample-topics").test) * factor)
    rows[:4].to_csv("demos.csv", index=False)
    rows.assign(text=rows["text"] + rows.index.astype(str)).to_csv("queries.csv", index=False)
    return _command(f"{command} --task sample-topics --demos demos.csv --queries queries.csv")


def _library(call: Callable[..., object], examples: int = 50) -> Case:
    def case(factor: int) -> Callable[[], object]:
        _save_rows()
        return partial(
            call, mt.load_model(_model()), mt.load_task("rows.csv"), examples=examples * factor
        )

    return case


def _command(line: str) -> Callable[[], object]:
    return partial(mechtask, [*line.split(), "--model", _model()])


def _model() -> str:
    return str(tiny_folder(max_position_embeddings=8192))


def _save_rows(classes: int = 4, sentences: int = 1) -> None:
    texts = zip(range(1200), cycle(row["text"] for row in mt.load_task("sample-topics").test))
    rows = [(f"{i} {' '.join([text] * sentences)}", f"kind {i % classes}") for i, text in texts]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv("rows.csv", index=False)


def _measure(name: str, factor: int) -> tuple[float, float]:
    """Seconds, and the peak of this process in GB."""
    unseen = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(unseen),
        contextlib.redirect_stderr(unseen),
    ):
        try:
            work = cases()[name](factor)
            start = time.perf_counter()
            work()
        except SystemExit:
            raise mt.MechtaskError(f"{name} failed: {unseen.getvalue()[-500:]}") from None
        seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def _forked(name: str, factor: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measure, name, factor).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="cases whose name holds it")
    options = parser.parse_args()
    # Threads do not survive a fork.
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import_module("mechtask.cli.run_experiment"), _model()
    print(hardware(torch.device("cpu")))
    row = table(
        f"Seconds and peak GB, small and with {FACTOR} times the examples, or what is named",
        *["case", "small", "large", "ratio", "small GB", "large GB"],
    )
    for name in (name for name in cases() if options.only in name):
        (small, small_peak), (large, peak) = _forked(name, 1), _forked(name, FACTOR)
        row(name, small, large, large / small, small_peak, peak)


if __name__ == "__main__":
    main()
