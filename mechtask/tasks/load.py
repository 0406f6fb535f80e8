"""From what a user names to a task: find its template and its rows, and put them together."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mechtask.errors import MechtaskError
from mechtask.tasks.assemble import assemble
from mechtask.tasks.files import READERS, read_sheet
from mechtask.tasks.hub import read_hub
from mechtask.tasks.spec import BUILTIN, HubSpec, Spec, make_template, read_spec
from mechtask.tasks.task import Task

PAPER_TASKS = ("agnews", "sst2", "trec", "dbpedia", "rte", "cb")
SAMPLE_TASKS = ("sample-topics", "sample-reviews")
OPEN_SAMPLE_TASKS = ("sample-antonyms", "sample-capitals")
BUILTIN_TASKS = PAPER_TASKS + SAMPLE_TASKS + OPEN_SAMPLE_TASKS

Location = str | os.PathLike[str]


def load_template(source: Location) -> Task:
    """A built-in task or a task file, without its rows. Downloads nothing."""
    spec = _task_file(source)
    if spec is None:
        raise MechtaskError(
            f"{str(source)!r} is no task. Give a .toml task file or one of: "
            f"{', '.join(BUILTIN_TASKS)}."
        )
    if spec.fields and (spec.open_answers or spec.stated_labels()):
        return make_template(spec, spec.fields, spec.stated_labels())
    if spec.train:
        return replace(load_task(source), train=(), test=(), source="")
    raise MechtaskError(f"{source} names no train file, so it must list its fields and labels.")


def load_task(
    source: Any,
    data: Location | None = None,
    *,
    test: Any = None,
    fields: str | Sequence[str] | None = None,
    label: str | None = None,
    stopwords: Location | Iterable[str] | None = None,
    open_answers: bool = False,
    hub_config: str | None = None,
    hub_splits: str | Sequence[str] | None = None,
    name: str | None = None,
) -> Task:
    """A task with its rows.

    Args:
        source: a built-in name, a TOML task file, a data file, a folder with `train.*` and
            `test.*`, a hub dataset's id, a DataFrame, a Dataset or a list of dicts.
        data: a folder whose `<task>/train.*` and `<task>/test.*` are read in place of the hub.
        test: the test rows, as a file or an object. Without any, the rows are split in half.
        fields: the input columns, in prompt order.
        label: the column with the answers.
        stopwords: a list of words, or a file of them.
        open_answers: the answers are free text, not classes.
        hub_config: the hub dataset's configuration.
        hub_splits: its training split and its test split, or one split to cut in half.
        name: what results call the task.
    """
    spec = _task_file(source) or _plain_spec(source, data)
    spec.label = label or spec.label
    if open_answers:
        spec.open_answers, spec.labels = True, None
    if isinstance(stopwords, str | os.PathLike):
        spec.stopwords = Path(stopwords).expanduser()
    elif stopwords is not None:
        spec.stopwords = list(stopwords)
    if (hub := spec.hub) and data is None:
        hub.config, hub.splits = hub_config or hub.config, _names(hub_splits) or hub.splits
        sheets = read_hub(hub)
    elif hub_config or hub_splits:
        raise MechtaskError(f"{spec.name} is not read from the hub. Drop the hub options.")
    else:
        sheets = [read_sheet(part, spec.label) for part in _local_parts(spec, source, data)]
    if test is not None or spec.test:
        sheets[1:] = [read_sheet(spec.test if test is None else test, spec.label)]
    if test is not None and spec.source:
        spec.source += f"; test rows from {sheets[1].origin}"
    spec.name = name or spec.name
    return assemble(spec, sheets, _names(fields))


def _names(names: str | Sequence[str] | None) -> list[str] | None:
    return [names] if isinstance(names, str) else list(names or ()) or None


def _task_file(source: Any) -> Spec | None:
    if isinstance(source, str) and source.lower() in BUILTIN_TASKS:
        return read_spec(BUILTIN / f"{source.lower()}.toml")
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".toml":
        return read_spec(Path(source).expanduser())
    return None


def _plain_spec(source: Any, data: Location | None) -> Spec:
    """The settings of a task that has no task file."""
    if not isinstance(source, str | os.PathLike):
        return Spec(name="task")
    path = Path(source).expanduser()
    if data is not None and path.name == source and (Path(data).expanduser() / path).is_dir():
        return Spec(name=path.name)
    if path.is_dir():
        return Spec(name=path.resolve().name, train=path)
    if path.exists() or path.suffix.lower() in READERS:
        return Spec(name=path.stem, train=path)
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        return Spec(name=path.name, hub=HubSpec(id=source))
    raise MechtaskError(
        f"There is no task or file called {str(source)!r}. Give a file, a hub dataset as "
        f"owner/name, or one of: {', '.join(BUILTIN_TASKS)}."
    )


def _local_parts(spec: Spec, source: Any, data: Location | None) -> list[Any]:
    """The training rows and, if there are any, the test rows: as files or objects."""
    if isinstance(source, Mapping) and set(source) == {"train", "test"}:
        return [source["train"], source["test"]]
    if not isinstance(source, str | os.PathLike):
        return [source]
    if spec.train:
        return _split_files(spec.train) if spec.train.is_dir() else [spec.train]
    if data is None:
        raise MechtaskError(f'{source} names no rows. Add train = "FILE" to it, or use --data DIR.')
    return _split_files(Path(data).expanduser() / spec.name)


def _split_files(folder: Path) -> list[Path]:
    found = []
    for part in ("train", "test"):
        files = [
            file for file in sorted(folder.glob(f"{part}.*")) if file.suffix.lower() in READERS
        ]
        if len(files) != 1:
            raise MechtaskError(
                f"Expected one file {folder / part}.* and found "
                f"{', '.join(file.name for file in files) or 'none'}. "
                f"A task's folder holds one train and one test file ({', '.join(READERS)})."
            )
        found += files
    return found
