"""How much work a plan holds."""

from typing import NamedTuple

from mechtask.engine.labels import LabelReadout
from mechtask.engine.runner import Path
from mechtask.run.keys import row_keys
from mechtask.run.plan import Plan
from mechtask.run.units import units_of


class Size(NamedTuple):
    evaluations: int
    distinct: int
    """Without those that repeat another, as zero-shot does from seed to seed."""
    prompt_tokens: int
    """Of all evaluations' whole prompts."""
    computed_tokens: int
    """Each prefix once, then the distinct evaluations' queries and labels."""


def size_of(plan: Plan) -> Size:
    readout = LabelReadout()
    paths: dict[str, Path] = dict.fromkeys(plan.conditions, "hooks")  # a condition per unit
    units = list(units_of(plan, row_keys(plan, readout, ""), set(), paths, readout))
    lengths = [len(layout.prompt) for name in plan.conditions for layout in plan.layouts(name)]
    prefixes = {unit.prefix: unit.layouts[0].prompt.query_start for unit in units}
    prompts = [layout.prompt for unit in units for layout in unit.layouts]
    queries = sum(len(p) - p.query_start + len(p.stems) - 1 for p in prompts)
    return Size(len(lengths), len(prompts), sum(lengths), sum(prefixes.values()) + queries)
