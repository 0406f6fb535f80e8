"""Runs prompts under interventions, by the fastest path that gives the model's own answers."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch

from mechtask.engine.agreement import Agreement
from mechtask.engine.batches import in_batches
from mechtask.engine.prefixes import Prefixes
from mechtask.engine.readout import Batch, Readout, Scores
from mechtask.errors import MechtaskError
from mechtask.hooks.functions import HookError
from mechtask.hooks.intervention import Intervention
from mechtask.hooks.part import Sharing
from mechtask.models.backend import Backend, State
from mechtask.models.backends import backends_of
from mechtask.models.lens import Model
from mechtask.models.outline import encoder_of
from mechtask.prompts.layout import Layout

Path = Literal["fused", "hooks", "whole"]


class Runner:
    """Lives for one `evaluate`: weights and hooks may change between calls."""

    def __init__(self, model: Model, engine: str = "auto") -> None:
        if engine not in ("auto", "hooks"):
            raise MechtaskError(f"The engine is 'auto' or 'hooks', not {engine!r}.")
        self._backends, self._encoder = backends_of(model), encoder_of(model)
        self._may_fuse = engine == "auto" and self._backends.fused is not None
        self._prefixes, whole = Prefixes(), self._backends.whole
        self._agreement = Agreement(self._backends.hooks or whole, whole, self._prefixes)

    def path(self, intervention: Intervention, readout: Readout) -> Path:
        """The one place where a condition's path is picked."""
        if self._backends.hooks is None or intervention.sharing is Sharing.NEVER:
            return "whole"
        fuses = self._may_fuse and intervention.only_knockouts and not readout.needs_hooks
        return "fused" if fuses else "hooks"

    @torch.no_grad()
    def run(
        self,
        path: Path,
        layouts: Sequence[Layout],
        interventions: Sequence[Intervention],
        readout: Readout,
        advance: Callable[[int], None] = lambda rows: None,
    ) -> list[list[Scores]]:
        """Rows by intervention, then layout. Interventions must be alike before the query.

        A function that turns out to need whole prompts gets them, whatever the path.
        """
        unsure = (each for each in interventions if each.sharing is Sharing.IF_IT_AGREES)
        if path != "whole" and all(self._agreement.holds(each, layouts) for each in unsure):
            backend = getattr(self._backends, path)
            try:
                state = self._prefixes.shared_by(backend, layouts, interventions)
                if state is not None:
                    return self._batches(backend, state, layouts, interventions, readout, advance)
            except HookError:
                pass  # On whole prompts it either works, or fails on an example that can be named.
        whole = self._backends.whole
        return self._batches(whole, State(), layouts, interventions, readout, advance)

    def _batches(
        self,
        backend: Backend,
        state: State,
        layouts: Sequence[Layout],
        interventions: Sequence[Intervention],
        readout: Readout,
        advance: Callable[[int], None],
    ) -> list[list[Scores]]:
        rows: list[list[Scores]] = [[{}] * len(layouts) for _ in interventions]

        def read(taken: list[int]) -> None:
            batch = Batch(backend, state, [layouts[i] for i in taken], self._encoder)
            for index, scores in readout.read(batch, interventions):
                for i, row in zip(taken, scores, strict=True):
                    rows[index][i] = row
            advance(len(taken) * len(interventions))

        in_batches(backend, state, layouts, read)
        return rows
