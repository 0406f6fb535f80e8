"""Runs prompts under interventions, by the fastest path that gives the model's own answers."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch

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

_AGREEMENT = 3e-4  # nats: above float32's rounding, and below the 1e-3 that is promised


class Runner:
    """Lives for one `evaluate`: weights and hooks may change between calls."""

    def __init__(self, model: Model, engine: str = "auto") -> None:
        if engine not in ("auto", "hooks"):
            raise MechtaskError(f"The engine is 'auto' or 'hooks', not {engine!r}.")
        self._backends, self._encoder = backends_of(model), encoder_of(model)
        self._may_fuse = engine == "auto" and self._backends.fused is not None
        self._prefixes = Prefixes()

    def path(self, intervention: Intervention, readout: Readout, sample: Sequence[Layout]) -> Path:
        """The one place where a condition's path is picked. `sample` is its first prompts."""
        hooks = self._backends.hooks
        if hooks is None or intervention.sharing is Sharing.NEVER:
            return "whole"
        if self._may_fuse and intervention.only_knockouts and not readout.needs_hooks:
            return "fused"
        if intervention.sharing is Sharing.ALWAYS or self._agrees(hooks, intervention, sample):
            return "hooks"
        return "whole"

    @torch.no_grad()
    def run(
        self,
        path: Path,
        layouts: Sequence[Layout],
        interventions: Sequence[Intervention],
        readout: Readout,
        advance: Callable[[int], None] = lambda rows: None,
    ) -> list[list[Scores]]:
        """Rows by intervention, then layout. Interventions must be alike before the query."""
        if path != "whole":
            backend = getattr(self._backends, path)
            try:
                state = self._prefixes.shared_by(backend, layouts, interventions)
                if state is not None:
                    return self._batches(backend, state, layouts, interventions, readout, advance)
            except HookError:
                pass  # On whole prompts it either works, or fails on an example that can be named.
        whole = self._backends.whole
        return self._batches(whole, State(), layouts, interventions, readout, advance)

    @torch.no_grad()
    def _agrees(self, hooks: Backend, intervention: Intervention, sample: Sequence[Layout]) -> bool:
        """Whether a prefix and padding leave its scores as they are on whole prompts."""
        by_length = sorted(sample, key=lambda layout: len(layout.prompt))
        pair = [by_length[-1], by_length[0]]  # the second is padded, and has not made the prefix
        try:
            state = self._prefixes.shared_by(hooks, pair, [intervention])
            if state is None:
                return False
            ((_, logits),) = hooks.score(state, pair, [intervention])
        except MechtaskError:
            return False  # On whole prompts it either works, or fails on an example that is named.
        stems = [(layout, stem) for layout in pair for stem in layout.prompt.stems]
        for layout, stem in {(pair[0], ()), (pair[1], ()), (pair[1], pair[1].prompt.branches[-1])}:
            ids = [*layout.prompt.ids.tolist(), *stem]
            _, whole = self._backends.whole.extend(State(), [layout], [ids], intervention)
            both = torch.stack([whole[0], logits[stems.index((layout, stem))]]).float()
            scored = [token for answer in layout.prompt.answers for token in answer]
            if not both.log_softmax(-1)[:, scored].diff(dim=0).abs().max() <= _AGREEMENT:
                return False
        return True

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
