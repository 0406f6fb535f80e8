"""The slow, obvious backend: stock TransformerLens on one whole prompt at a time."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechtask.hooks.functions import HookError
from mechtask.hooks.intervention import Intervention
from mechtask.models.backend import Run, State
from mechtask.models.lens import Model
from mechtask.models.running import intervening
from mechtask.prompts.layout import Layout, Window


class WholeBackend:
    """For hooks that count positions. Its memory is the ids read so far, and is given no prefix."""

    token_budget = 1

    def __init__(self, model: Model) -> None:
        self._model = model

    def extend(
        self,
        state: State,
        layouts: Sequence[Layout],
        runs: Sequence[Run],
        intervention: Intervention,
    ) -> tuple[State, Float[Tensor, "batch vocab"]]:
        read = state.memory or [()] * len(runs)
        ids = [(*before, *map(int, run)) for before, run in zip(read, runs, strict=True)]
        logits = [self._next(*each, intervention) for each in zip(layouts, ids, strict=True)]
        return state.after(runs, ids), torch.stack(logits)

    def score(
        self, state: State, layouts: Sequence[Layout], interventions: Sequence[Intervention]
    ) -> Iterator[tuple[int, Float[Tensor, "stem vocab"]]]:
        for index, intervention in enumerate(interventions):
            # A pass per stem, so that position -1 is always the token that is being answered.
            logits = [
                self._next(layout, (*layout.prompt.ids.tolist(), *stem), intervention)
                for layout in layouts
                for stem in layout.prompt.stems
            ]
            yield index, torch.stack(logits)

    def _next(
        self, layout: Layout, ids: tuple[int, ...], intervention: Intervention
    ) -> Float[Tensor, " vocab"]:
        tokens = torch.tensor([ids], device=layout.prompt.model.device)
        window = Window.ending_at(layout, len(ids), len(ids))
        try:
            with intervening(self._model, intervention, window):
                # Told to pad on the left, it would hide a BOS that is also the padding token.
                return self._model(tokens, padding_side="right")[0, -1].clone()
        except HookError as error:
            raise HookError(f"{error}, on {layout.prompt.name}.") from error.__cause__
