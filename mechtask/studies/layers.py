"""Role by layer: what the answer loses when a role is hidden in some layers."""

from collections.abc import Sequence
from typing import Any

from mechtask.hooks.intervention import knockout
from mechtask.hooks.part import Indices
from mechtask.models.lens import Model
from mechtask.results.records import Finding
from mechtask.run.condition import Condition
from mechtask.studies.probe import Probe, change_in
from mechtask.studies.sweeps import ROLES, Roles, layer_spans, named_roles
from mechtask.tasks.task import Task


def layer_effects(
    model: Model,
    task: Task,
    roles: Roles = ROLES,
    *,
    sweeps: str | Sequence[str] = ("from", "up_to"),
    layers: Indices = None,
    window: int = 5,
    metric: str | None = None,
    base: Condition | None = None,
    **run: Any,
) -> Finding:
    """Hides each role from the query, in a span of layers for each of `layers`.

    `sweeps` are `from` (that layer and all later ones), `up_to`, `window` and `single`.
    """
    probe = Probe.of(model, task, base, **run)
    metric = probe.metric(metric)
    spans = layer_spans(model.cfg.n_layers, sweeps, layers, window)
    cells = {
        (role, sweep, layer): knockout(selector, layers=span)
        for role, selector in named_roles(roles).items()
        for (sweep, layer), span in spans.items()
    }
    measured = probe.measure({None: None, **cells})
    return probe.report(
        measured,
        "layers",
        "Hiding a role, by layer",
        "Each role is hidden from the query in a span of layers, and compared with hiding nothing.",
        measured.effects(["role", "sweep", "layer"], metric),
        "lines",
        x="layer",
        series="role",
        panel="sweep",
        unit=change_in(metric),
    )
