"""A task's rows: picked from a table, checked, and held in Arrow."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, overload

import pyarrow as pa
import pyarrow.compute as pc

from mechtask.errors import MechtaskError
from mechtask.tasks.files import read_table
from mechtask.tasks.limits import MAX_FIELD_CHARACTERS, MAX_LABEL_CHARACTERS
from mechtask.tasks.task import Row, Task

TEXT = pa.large_string()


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


@dataclass(frozen=True)
class Sheet:
    """A table as it was read, with the name that messages give it."""

    table: pa.Table
    origin: str

    @classmethod
    def read(cls, source: Any) -> "Sheet":
        is_path = isinstance(source, str | os.PathLike)
        return cls(read_table(source), str(source) if is_path else f"the {type(source).__name__}")

    def matches(self, name: str) -> list[int]:
        """The columns of that name or, failing that, of that name in any letter case."""
        names = list(enumerate(self.table.column_names))
        return [i for i, other in names if other == name] or [
            i for i, other in names if other.strip().lower() == name.strip().lower()
        ]

    def text(self, name: str, option: str) -> pa.ChunkedArray:
        found = self.matches(name)
        if len(found) != 1:
            raise MechtaskError(
                f"{self.origin} has {len(found) or 'no'} columns called {name!r}. Its columns: "
                f"{listing(self.table.column_names)}. Rename one, or name one with {option}."
            )
        column = self.table.column(found[0])
        try:
            text = column.cast(TEXT)
        except pa.ArrowException:
            raise MechtaskError(
                f"The column {name!r} of {self.origin} holds {column.type}. Give one text a row."
            ) from None
        return pc.utf8_trim_whitespace(text.fill_null(""))

    def refuse(self, faulty: pa.ChunkedArray, fault: str) -> None:
        """Raises if any row is faulty, and names the first."""
        if count := pc.sum(faulty).as_py():
            index = pc.index(faulty, True).as_py()
            cells = [str(column[index].as_py() or "")[:40] for column in self.table.columns]
            more = f" (and {count - 1:,} more)" if count > 1 else ""
            raise MechtaskError(
                f"Row {index + 1:,} of {self.origin}{more} {fault} The row: {listing(cells)}."
            )


def listing(values: Sequence[str], most: int = 20) -> str:
    return ", ".join([repr(value[:60]) for value in values[:most]] + ["..."] * (len(values) > most))


def pick_columns(sheet: Sheet, columns: Mapping[str, str], labelled: bool = True) -> Sheet:
    """The named columns as stripped text, under the keys' names. Rows keep their places."""
    if not sheet.table.num_rows:
        raise MechtaskError(f"{sheet.origin} has no rows. Give a header and at least one row.")
    texts = {
        name: sheet.text(column, "--label" if name == "label" else "--fields")
        for name, column in columns.items()
    }
    lengths = {name: pc.utf8_length(text) for name, text in texts.items()}
    used = pc.invert(_blank_rows(sheet.table))
    for name, length in lengths.items():
        limit = MAX_LABEL_CHARACTERS if name == "label" else MAX_FIELD_CHARACTERS
        if labelled or name != "label":
            empty = pc.and_(used, pc.equal(length, 0))
            sheet.refuse(empty, f"has no {columns[name]!r}. Fill it in, or delete the row.")
        sheet.refuse(
            pc.greater(length, limit),
            f"has over {limit:,} characters in {columns[name]!r}. Shorten it, or delete the row.",
        )
    if "label" in texts:
        sheet.refuse(
            pc.match_substring(texts["label"], "\n"),
            "has a line break in its label. An answer takes one line.",
        )
    return Sheet(pa.table(texts), sheet.origin)


def _blank_rows(table: pa.Table) -> pa.ChunkedArray:
    def blank(column: pa.ChunkedArray) -> pa.ChunkedArray:
        if column.type not in (pa.string(), TEXT):
            return column.is_null()
        return pc.or_(pc.utf8_is_space(column), pc.equal(column, "")).fill_null(True)

    return reduce(pc.and_, map(blank, table.columns))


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
    return table.filter(pc.not_equal(table.column(0), "")).combine_chunks()


def _respell(column: pa.ChunkedArray, known: Mapping[str, str]) -> pa.ChunkedArray:
    """Null where a value is unknown, or where its letter case leaves two labels possible."""
    caseless: dict[str, str | None] = {}
    for value, label in known.items():
        caseless[value.lower()] = label if caseless.get(value.lower(), label) == label else None
    values = column.unique()
    spelt = [known.get(value, caseless.get(value.lower())) for value in values.to_pylist()]
    return pc.take(pa.array(spelt, TEXT), pc.index_in(column, values))


def read_rows(task: Task, source: Any, *, labelled: bool = True) -> Sequence[Row]:
    """The rows of a file, DataFrame, Dataset or list of dicts, in order, checked against `task`.

    With `labelled=False` a row may lack its label, and then has no `label` key.
    """
    sheet = Sheet.read(source)
    names = [*task.fields, "label"] if labelled or sheet.matches("label") else task.fields
    picked = pick_columns(sheet, {name: name for name in names}, labelled)
    rows = Rows(finish(picked, task.labels, {}))
    if labelled:
        return rows
    return [{name: text for name, text in row.items() if text} for row in rows]
