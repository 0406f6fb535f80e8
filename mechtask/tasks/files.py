"""Files and Python objects to tables of text. No value is retyped on the way."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from mechtask.errors import MechtaskError

READERS = {".jsonl": None}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise MechtaskError(f"Cannot read {path}: {error}.") from None


def read_table(source: Any) -> pa.Table:
    if isinstance(source, str | Path):
        source = [json.loads(line) for line in read_text(Path(source)).split("\n") if line.strip()]
    return _from_records(source)


def _from_records(records: Iterable[Mapping[str, Any]]) -> pa.Table:
    records = list(records)
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({name: [record.get(name) for record in records] for name in names})
