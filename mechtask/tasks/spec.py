"""Task files: what a TOML file may say, and the template that follows from it."""

import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from mechtask.errors import MechtaskError
from mechtask.tasks.files import read_text
from mechtask.tasks.limits import MAX_LABELS
from mechtask.tasks.task import Task

BUILTIN = Path(__file__).parent / "builtin"
DEFAULT_STOPWORDS = ("the", "into", "of", "and", ",", ".")  # the paper's list for AGNews

Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Words = Annotated[list[Word], Field(min_length=1)]
Separator = Annotated[str, StringConstraints(min_length=1)]


class HubSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: Word
    config: Word | None = None
    splits: Words | None = None
    columns: dict[Word, Word] = {}
    """The hub's name for each column that the task calls otherwise."""


class Spec(BaseModel):
    """The keys of a task file. What is left out follows from the rows."""

    model_config = ConfigDict(extra="forbid")

    name: Word
    instruction: str | None = None
    fields: Words | None = None
    input_cues: Words | None = None
    output_cue: Word = "Answer"
    indicator: Word = ":"
    input_break: Separator = "\n"
    output_break: Separator = "\n\n"
    label: Word = "label"
    labels: Words | None = None
    label_words: dict[Word, Word] = {}
    open_answers: bool = False
    stopwords: list[str] | Path = list(DEFAULT_STOPWORDS)
    train: Path | None = None
    test: Path | None = None
    hub: HubSpec | None = None
    source: str = ""

    def stated_labels(self) -> tuple[str, ...]:
        return tuple(self.labels or dict.fromkeys(self.label_words.values()))


def read_spec(path: Path) -> Spec:
    try:
        spec = Spec.model_validate({"name": path.stem} | tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise MechtaskError(f"{path} is not valid TOML: {error}.") from None
    except ValidationError as error:
        raise MechtaskError(f"{path}: {_first_fault(error)}") from None
    for key in ("train", "test", "stopwords"):
        if isinstance(value := getattr(spec, key), Path):
            setattr(spec, key, path.parent / value.expanduser())
    if spec.open_answers and spec.stated_labels():
        raise MechtaskError(f"{path} has both open_answers and labels. Remove one.")
    if spec.train and spec.hub:
        raise MechtaskError(f"{path} has both train and [hub]. Remove one.")
    if strays := [word for word in spec.label_words.values() if word not in spec.stated_labels()]:
        raise MechtaskError(f"{path}: the label word {strays[0]!r} is not in labels. Add it.")
    return spec


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    in_hub = fault["loc"][0] == "hub"
    key = ".".join(map(str, fault["loc"][: 1 + in_hub]))
    if fault["type"] == "extra_forbidden":
        keys = ", ".join((HubSpec if in_hub else Spec).model_fields)
        return f"unknown key {key!r}. The keys are: {keys}."
    return f"{key}: {fault['msg']}, not {fault['input']!r}."


def make_template(spec: Spec, fields: Sequence[str], labels: Sequence[str]) -> Task:
    """The task without its rows. `labels` is empty for open answers."""
    cues = spec.input_cues or [name.replace("_", " ").capitalize() for name in fields]
    if len(cues) != len(fields):
        raise MechtaskError(
            f"{spec.name} has {len(fields)} fields and {len(cues)} input_cues. Give one cue each."
        )
    if len({name.lower() for name in (*fields, "label")}) <= len(fields):
        raise MechtaskError(f"{spec.name}: fields must differ, and none may be called 'label'.")
    if not spec.open_answers:
        _check_labels(spec.name, labels)
    instruction = _plain_instruction(labels) if spec.instruction is None else spec.instruction
    return Task(
        name=spec.name,
        instruction=instruction.strip(),
        fields=tuple(fields),
        input_cues=tuple(_cue(cue, spec) for cue in cues),
        output_cue=_cue(spec.output_cue, spec),
        labels=tuple(labels),
        stopwords=_stopwords(spec.stopwords),
        indicator=spec.indicator,
        input_break=spec.input_break,
        output_break=spec.output_break,
    )


def _cue(cue: str, spec: Spec) -> str:
    if cue.endswith(spec.indicator):
        raise MechtaskError(
            f"{spec.name}: the cue {cue!r} ends in {spec.indicator!r}, which the prompt adds. "
            "Leave it out."
        )
    return cue


def _check_labels(name: str, labels: Sequence[str]) -> None:
    if not 2 <= len(labels) <= MAX_LABELS:
        raise MechtaskError(
            f"{name} has {len(labels)} label(s), and a task takes 2 to {MAX_LABELS:,}. "
            "Check the label column (--label) and the task file's labels."
        )
    if len(set(labels)) < len(labels):
        raise MechtaskError(f"{name} lists a label twice. Remove the repeat.")


def _plain_instruction(labels: Sequence[str]) -> str:
    if not labels:
        return "Give the answer to each of the inputs."
    return f"Classify the texts into the categories of {', '.join(labels[:-1])} and {labels[-1]}."


def _stopwords(given: Iterable[str] | Path) -> frozenset[str]:
    entries = read_text(given).split() if isinstance(given, Path) else given
    # Common lists hold contractions, and text splits "don't" into "don", a mark and "t".
    parts = (re.split(r"(?<=\w)['\u2019](?=\w)", entry.strip().lower()) for entry in entries)
    words = frozenset(word for part in parts for word in part) - {""}
    # Fields are matched a word or mark at a time, so anything longer would never be found.
    if compound := sorted(word for word in words if not re.fullmatch(r"\w+|\W", word)):
        raise MechtaskError(
            f"The stopword {compound[0]!r} can never match, since text is split into words and "
            "single marks. List its parts apart, with blanks or line breaks between them."
        )
    return words
