"""The run's own prompts: what each condition hides, and the cues that it used."""

from dataclasses import dataclass
from itertools import groupby

from mechtask.results.records import PromptSample
from mechtask.results.report.evidence import Evidence
from mechtask.results.report.grid import Cell, Grid, Row, Section


@dataclass(frozen=True)
class Span:
    text: str
    role: str
    group: int
    """Spans of one group are hidden by the same conditions."""
    in_query: bool


@dataclass(frozen=True)
class PromptView:
    """One prompt, written once for all the conditions that read it."""

    spans: list[Span]
    hides: dict[str, list[int]]
    """The groups that each condition hides."""


def prompt_views(evidence: Evidence, model: str, task: str) -> list[PromptView]:
    alike: dict[object, dict[str, PromptSample]] = {}
    for (*owner, name), sample in evidence.samples.items():
        if owner == [model, task]:
            prompt = tuple(sample.tokens), tuple(sample.roles), sample.query_start
            alike.setdefault(prompt, {})[name] = sample
    return [_view(samples) for samples in alike.values()]


def _view(samples: dict[str, PromptSample]) -> PromptView:
    first = next(iter(samples.values()))
    hiders = list(zip(*(sample.hidden for sample in samples.values()), strict=True))
    groups = {pattern: number for number, pattern in enumerate(dict.fromkeys(hiders))}
    runs = groupby(
        range(len(first.tokens)),
        lambda at: (first.roles[at], groups[hiders[at]], at >= first.query_start),
    )
    spans = [Span("".join(first.tokens[at] for at in places), *kind) for kind, places in runs]
    hides = {
        name: [number for pattern, number in groups.items() if pattern[index]]
        for index, name in enumerate(samples)
    }
    return PromptView(spans, hides)


def cue_grids(evidence: Evidence) -> list[Grid]:
    """The paper's Table 6, with the cues that this run used."""
    users: dict[tuple[str, tuple[tuple[str, ...], ...]], dict[str, None]] = {}
    for table in evidence.tables:
        for row, name in (table.rows | table.controls).items():
            for (_, task, condition), sample in evidence.samples.items():
                if condition == name and row.startswith(("Random_", "Swap")):
                    users.setdefault((row, _cues(sample)), {})[evidence.task_title(task)] = None
    sections = [
        Section(
            f"{row} ({', '.join(tasks)})",
            [
                Row(Cell(place), [Cell(text, style="code") for text in cues])
                for place, *cues in lines
            ],
        )
        for (row, lines), tasks in users.items()
    ]
    title, columns = "Table 6: Random and swapped cues", ["Input cues", "Output cue"]
    caption = "Read from each condition's first prompt. Cues drawn per seed differ in the others."
    return [Grid(title, caption, "Place", columns, sections, style="words")] if sections else []


def _cues(sample: PromptSample) -> tuple[tuple[str, ...], ...]:
    """A place, its input cues and its output cue; one line where all places have the same."""
    roles = ["output_cue" if role == "indicator" else role for role in sample.roles]
    blocks, inputs = [], []
    for role, pairs in groupby(zip(roles, sample.tokens, strict=True), lambda pair: pair[0]):
        text = "".join(token for _, token in pairs).strip()
        if role == "input_cue":
            inputs.append(text)
        elif role == "output_cue":
            blocks.append(("  ".join(inputs), text))
            inputs = []
    if len(set(blocks)) <= 1:
        return tuple(("Everywhere", *block) for block in blocks[:1])
    *demos, query = blocks
    if len(set(demos)) == 1:
        return ("Demonstrations", *demos[0]), ("Query", *query)
    return *((f"Demonstration {n}", *demo) for n, demo in enumerate(demos, 1)), ("Query", *query)
