"""Start-up time, reading files, and peak memory."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

import mechtask as mt
from benchmarks.table import table
from benchmarks.timing import timed

_PEAK = """
import itertools, resource, sys
import mechtask as mt
name, data, task, examples = sys.argv[1:]
task, model = mt.load_task(task, data=data or None), mt.load_model(name, device="cpu")
rows = zip(range(int(examples)), itertools.cycle([*task.test, *task.train]))
queries = [{**row, "text": f"{row['text']} {i // 3000 or ''}"} for i, row in rows]
mt.evaluate(model, task, {"timed": mt.keeping("temp+stop")}, seeds=1, queries=queries)
storages = {s.data_ptr(): s.nbytes() for s in (p.untyped_storage() for p in model.parameters())}
unit = 1 if sys.platform == "darwin" else 1024
print(sum(storages.values()), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)
"""


def startup() -> None:
    row = table("Start-up, the best of three", "command", "seconds")
    commands = {
        "import mechtask": ["-c", "import mechtask"],
        "mechtask --help": ["-m", "mechtask", "--help"],
        "mechtask run repetition --help": ["-m", "mechtask", "run", "repetition", "--help"],
    }
    for name, arguments in commands.items():
        row(f"`{name}`", min(timed(partial(_python, *arguments))[0] for _ in range(3)))


def files(count: int) -> None:
    row = table(f"Reading {count:,} rows, in seconds", "format", "`mt.load_task`", "pandas alone")
    texts = [f"review {i}, which says that the film was a fine one" for i in range(count)]
    frame = pd.DataFrame({"text": texts, "label": ["good", "bad"] * (count // 2)})
    formats = {
        "csv": (partial(frame.to_csv, index=False), pd.read_csv),
        "jsonl": (
            partial(frame.to_json, orient="records", lines=True),
            partial(pd.read_json, lines=True),
        ),
        "parquet": (frame.to_parquet, pd.read_parquet),
    }
    with tempfile.TemporaryDirectory() as folder:
        for suffix, (write, read) in formats.items():
            write(path := Path(folder, f"rows.{suffix}"))
            row(suffix, timed(partial(mt.load_task, path))[0], timed(partial(read, path))[0])


def memory(data: str | None, cases: list[tuple[str, str, int]]) -> None:
    row = table(
        "Peak resident memory in GB, loading included",
        *["model", "task", "examples", "weights", "peak"],
    )
    for model, task, examples in cases:
        printed = _python("-c", _PEAK, model, data or "", task, str(examples))
        weights, peak = (int(number) / 1e9 for number in printed.split())
        row(model.split("/")[-1], task, examples, weights, peak)


def _python(*arguments: str) -> str:
    return subprocess.run(
        [sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
