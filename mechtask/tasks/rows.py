"""A task's rows: picked from a table, checked, and held in Arrow."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, overload

import pyarrow as pa
import pyarrow.compute as pc

from mechtask.tasks.files import read_sheet
from mechtask.tasks.limits import MAX_FIELD_CHARACTERS, MAX_LABEL_CHARACTERS
from mechtask.tasks.sheet import TEXT, Sheet, is_blank
from mechtask.tasks.task import Row, Task
from mechtask.wording import listing


@dataclass(frozen=True, repr=False)
class Rows(Sequence[Row]):
    """Reads like a list of dicts, and makes only the dicts that are asked for."""

    table: pa.Table

    def __len__(self) -> int:
        return self.table.num_rows

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        picked = range(len(self))[index]
        if isinstance(picked, range):
            return self.table.take(pa.array(picked, pa.int64())).to_pylist()
        return self.table.slice(picked, 1).to_pylist()[0]

    def __iter__(self) -> Iterator[Row]:
        for batch in self.table.to_batches(max_chunksize=4096):
            yield from batch.to_pylist()

    def __hash__(self) -> int:
        return len(self)

    def __repr__(self) -> str:
        return f"<{len(self):,} rows of {', '.join(self.table.column_names)}>"


def as_table(task: Task, rows: Sequence[Row]) -> pa.Table:
    schema = pa.schema([(name, TEXT) for name in (*task.fields, "label")])
    if isinstance(rows, Rows):
        return rows.table.select(schema.names)
    return pa.Table.from_pylist([dict(row) for row in rows], schema)


def pick_columns(sheet: Sheet, columns: Mapping[str, str], labelled: bool = True) -> Sheet:
    """The named columns as stripped text, under the keys' names. Rows keep their places."""
    texts = {
        name: sheet.text(column, "--label" if name == "label" else "--fields")
        for name, column in columns.items()
    }
    picked, blank = replace(sheet, table=pa.table(texts)), is_blank(sheet.table)
    for name, text in texts.items():
        column, length = columns[name], pc.utf8_length(text)
        if labelled or name != "label":
            empty = pc.and_not(pc.equal(length, 0), blank)
            picked.refuse(empty, f"has no {column!r}. {sheet.remedy_for_gaps}")
        limit = MAX_LABEL_CHARACTERS if name == "label" else MAX_FIELD_CHARACTERS
        picked.refuse(
            pc.greater(length, limit),
            f"has over {limit:,} characters in {column!r}. Shorten it, or delete the row.",
        )
    if "label" in texts:
        picked.refuse(
            pc.match_substring(texts["label"], "\n"),
            "has a line break in its label. An answer takes one line.",
        )
        names = [sheet.table.column_names[sheet.matches(name)[0]] for name in columns.values()]
        picked.refuse(
            reduce(pc.and_, map(pc.equal, texts.values(), names)), "repeats the header. Delete it."
        )
    return picked


def finish(sheet: Sheet, labels: Sequence[str], words: Mapping[str, str]) -> pa.Table:
    """Picked columns with each label in the task's spelling, and without the blank rows."""
    table = sheet.table
    if labels and "label" in table.column_names:
        known = {label: label for label in labels} | dict(words) | {"": ""}
        spelt = _respell(table["label"], known)
        sheet.refuse(
            spelt.is_null(),
            f"has an unknown label. The labels are {listing(labels)}. "
            "Correct it, or map it under [label_words] in a task file.",
        )
        table = table.drop_columns("label").append_column("label", spelt)
    return table.combine_chunks().filter(pc.not_equal(table.column(0), "").combine_chunks())


def folded(label: str) -> str:
    """What is left of a label without its letter case, Unicode form and final full stop."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label


def _respell(column: pa.ChunkedArray, known: Mapping[str, str]) -> pa.ChunkedArray:
    """Null where a value is unknown, or where its spelling leaves two labels possible."""
    loose: dict[str, str | None] = {}
    for value, label in known.items():
        loose[folded(value)] = label if loose.get(folded(value), label) == label else None
    values = column.unique()
    spelt = [known.get(value, loose.get(folded(value))) for value in values.to_pylist()]
    return pc.take(pa.array(spelt, TEXT), pc.index_in(column, values))


def read_rows(task: Task, source: Any, *, labelled: bool = True) -> Sequence[Row]:
    """The rows of a file, DataFrame, Dataset or list of dicts, in order, checked against `task`.

    With `labelled=False` a row may lack its label, and then has no `label` key.
    """
    if isinstance(source, list | tuple) and not source:
        return []
    sheet = read_sheet(source, task.fields[0])
    names = [*task.fields, "label"] if labelled or sheet.matches("label") else task.fields
    picked = pick_columns(sheet, {name: name for name in names}, labelled)
    rows = Rows(finish(picked, task.labels, {}))
    if labelled:
        return rows
    return [{name: text for name, text in row.items() if text} for row in rows]
