"""Where the query's attention goes, by role and layer."""

from typing import Any

import numpy as np
import pandas as pd

from mechtask.models.lens import Model
from mechtask.prompts.selectors import FIRST, LAST, MARKUP, Selector
from mechtask.results.records import Finding
from mechtask.run.condition import Condition
from mechtask.studies.probe import Measured, Probe, means
from mechtask.studies.reading import read_attention
from mechtask.studies.sweeps import ROLES, Roles, named_roles, role_selector
from mechtask.tasks.task import Task

EVERYTHING = ("first", "instruction", *ROLES, "query", "markup")
"""These share out all of a row's attention."""


def attention_by_role(
    model: Model,
    task: Task,
    roles: Roles = EVERYTHING,
    *,
    rows: str | Selector = LAST,
    base: Condition | None = None,
    **run: Any,
) -> Finding:
    """The attention that `rows` pay to each role, averaged over heads: in total, and per token.

    As in a knockout, position 0 and chat markup count only where they are named.
    """
    probe, rows = Probe.of(model, task, base, **run), role_selector(rows)
    keys = {name: _without_sinks(selector) for name, selector in named_roles(roles).items()}
    readings = read_attention(model, task, keys, rows, base=probe.base, **run)
    named = [name for name in keys if roles is not EVERYTHING or readings.tokens[name].any()]
    total = np.stack([readings.values[name].mean(-1) for name in named], 2)
    tokens = np.stack([readings.tokens[name] for name in named], 2)[..., None]
    axes: dict[str, list[Any]] = {"role": named, "layer": readings.layers}
    measures = {"in total": total, "per token": total / np.where(tokens, tokens, np.nan)}
    frames = [means(values, axes).assign(measure=name) for name, values in measures.items()]
    return probe.report(
        Measured(readings.results, {None: readings.results.frame["condition"].iloc[0]}),
        "attention",
        "Attention by role",
        f"The share of attention from {rows} that goes to each role, averaged over heads.",
        pd.concat(frames, ignore_index=True),
        "lines",
        x="layer",
        series="role",
        panel="measure",
        unit="share of attention",
    )


def _without_sinks(selector: Selector) -> Selector:
    return selector if selector.names(FIRST) else selector.sparing(FIRST, MARKUP)
