"""What the model is asked: a prompt template, a label set and rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Row = Mapping[str, str]
"""One example: a text per input field, and the answer under `label`."""


@dataclass(frozen=True)
class Task:
    name: str
    instruction: str
    """Without the blank line that follows it. Empty for none."""
    fields: tuple[str, ...]
    """The rows' input columns, in prompt order."""
    input_cues: tuple[str, ...]
    """One per field, without the indicator."""
    output_cue: str
    labels: tuple[str, ...]
    """Empty for a task with open answers."""
    stopwords: frozenset[str]
    """In lower case."""
    indicator: str = ":"
    input_break: str = "\n"
    output_break: str = "\n\n"
    train: Sequence[Row] = field(default=(), repr=False)
    test: Sequence[Row] = field(default=(), repr=False)
    source: str = ""
    """Where the rows come from, as reports state it."""
