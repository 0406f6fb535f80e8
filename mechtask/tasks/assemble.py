"""Sheets and settings to a task: its columns, its classes and its two splits."""

from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from mechtask.errors import MechtaskError
from mechtask.tasks.limits import MAX_LABELS
from mechtask.tasks.rows import Rows, finish, folded, pick_columns
from mechtask.tasks.sampling import split
from mechtask.tasks.sheet import TEXT, Sheet, same_name
from mechtask.tasks.spec import Spec, make_template
from mechtask.tasks.task import Task
from mechtask.wording import listing


def assemble(spec: Spec, sheets: list[Sheet], columns: list[str] | None) -> Task:
    """`sheets` holds the training rows and then the test rows, or all rows in one."""
    fields, columns = _fields_and_columns(spec, sheets[0], columns)
    wanted = dict(zip(fields, columns, strict=True)) | {"label": spec.label}
    picked = [pick_columns(sheet, wanted) for sheet in sheets]
    labels = () if spec.open_answers else spec.stated_labels() or _labels_in(picked, spec.label)
    template = make_template(spec, fields, labels)
    tables = [finish(sheet, labels, spec.label_words) for sheet in picked]
    train, test = tables if len(tables) == 2 else split(tables[0])
    unseen = train.filter(pc.invert(pc.is_in(_inputs(train), _inputs(test))))
    if not unseen.num_rows or not test.num_rows:
        raise MechtaskError(
            f"{spec.name} needs test rows, and training rows that are not among them. "
            "Give more rows, or other test rows."
        )
    notes = [spec.source or " and ".join(sheet.origin for sheet in sheets)]
    if sum(map(bool, sheets[0].table.column_names)) > len(wanted):
        notes.append(f"columns {', '.join(wanted.values())}")
    if labels and not spec.stated_labels():
        respelt = sorted(set().union(*map(_values, picked)) - set(labels))
        if respelt:
            notes.append(f"read as other spellings of its labels: {listing(respelt)}")
    if len(tables) == 1:
        notes.append("split in half by a fixed seed")
    if shared := train.num_rows - unseen.num_rows:
        notes.append(f"training rows left out for being test rows too: {shared:,}")
    return replace(template, train=Rows(unseen), test=Rows(test), source="; ".join(notes))


def _fields_and_columns(
    spec: Spec, sheet: Sheet, columns: list[str] | None
) -> tuple[list[str], list[str]]:
    """The task's name for each input, and the sheet's."""
    columns = columns or spec.fields or [_input_column(sheet, spec.label)]
    fields = spec.fields or [column.strip().lower() for column in columns]
    if len(fields) != len(columns):
        raise MechtaskError(
            f"{spec.name} takes the fields {listing(fields)}. Name one column for each."
        )
    if len({name.lower() for name in (*columns, spec.label)}) <= len(columns):
        raise MechtaskError(
            f"The inputs ({listing(columns)}) and the label ({spec.label!r}) must be different "
            "columns. Check --fields and --label."
        )
    return fields, columns


def _input_column(sheet: Sheet, label: str) -> str:
    """The one column beside the label, or else `text`."""
    sheet.text(label, "--label")  # a missing label is the first thing to mend
    others = [name for name in sheet.table.column_names if name and not same_name(name, label)]
    return others[0] if len(others) == 1 else "text"


def _inputs(table: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(*table.drop_columns("label").columns, pa.scalar("\0", TEXT))


def _values(sheet: Sheet) -> set[str]:
    return set(sheet.table["label"].unique().to_pylist()) - {""}


def _labels_in(sheets: list[Sheet], column: str) -> list[str]:
    """The classes in sorted order, each in its most common spelling."""
    values = pa.concat_tables(sheet.table for sheet in sheets)["label"]
    values = values.filter(pc.not_equal(values, ""))
    classes = len(pc.utf8_lower(values).unique())  # cheap, before any work per class
    if classes > min(MAX_LABELS, max(20, len(values) // 2)):
        raise MechtaskError(
            f"The column {column!r} has {classes:,} different values in {len(values):,} rows: too "
            "many for classes. If they are free text, use --open-answers; else check --label."
        )
    counts = {entry["values"]: entry["counts"] for entry in values.value_counts().to_pylist()}
    spellings = {folded(value): value for value in sorted(counts, key=lambda v: (counts[v], v))}
    _refuse_stray_labels(sheets, counts)
    return [spellings[key] for key in sorted(spellings)]


def _refuse_stray_labels(sheets: list[Sheet], counts: dict[str, int]) -> None:
    """A typing slip, a total line or a hidden label would otherwise become a class."""
    sizes: Counter[str] = Counter()
    for value, count in counts.items():
        sizes[folded(value)] += count
    if sizes.total() >= 10 * len(sizes):
        lone = pa.array([value for value in counts if sizes[folded(value)] == 1], TEXT)
        for sheet in sheets:
            sheet.refuse(
                pc.is_in(sheet.table["label"], lone),
                "has a label that no other row has. Correct it, or list the labels in a task file.",
            )
    found = [set(map(folded, _values(sheet))) for sheet in sheets]
    if not set.intersection(*found):
        raise MechtaskError(
            f"{sheets[0].origin} has the labels {listing(sorted(found[0]))}, and "
            f"{sheets[-1].origin} has {listing(sorted(found[-1]))}. Give test rows labelled alike."
        )
