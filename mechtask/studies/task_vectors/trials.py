"""Tries many changes to a prompt's last token in one pass, as rows of a batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from mechtask.backends.base import Backend, State
from mechtask.backends.fused.backend import FusedBackend
from mechtask.engine.readout import Batch, ScoreRow
from mechtask.hashing import digest
from mechtask.interventions.intervention import Intervention
from mechtask.interventions.term import Hook, Locate, Term
from mechtask.prompts.layout import Layout, Window
from mechtask.prompts.prompt import ModelOutline
from mechtask.readouts.base import ExtraReadout
from mechtask.readouts.labels import LabelScores
from mechtask.studies.analysis import Analysis, Measured

_CACHED_PER_NEW_TOKEN = 6  # with hooks, each row copies the prompt's keys: most of its memory
_MOST_TOKENS = 512  # in a pass, since each has logits for the whole vocabulary


def try_each(
    analysis: Analysis, trials: Sequence[Intervention]
) -> tuple[Measured, Float[np.ndarray, "row 1"], Float[np.ndarray, "row trial"]]:
    """Gives the gold log-probability as it is, and under each trial.

    Trials act at `LAST` only, and at z or resid_post.
    """
    kind = _TrialsOnKnockouts if analysis.base.intervention.only_knockouts else _Trials
    measured = analysis.measure({None: None}, kind(tuple(trials)))
    return measured, measured.values("logprob")[:, None], measured.values("trials")


@dataclass(frozen=True, repr=False)
class _Trials(ExtraReadout):
    trials: tuple[Intervention, ...]

    def __repr__(self) -> str:
        return f"trials {digest(*(repr([t.identity for t in each.terms]) for each in self.trials))}"

    def read(
        self, batch: Batch, interventions: Sequence[Intervention]
    ) -> Iterator[tuple[int, list[ScoreRow]]]:
        for index, rows in self.scorer.read(batch, interventions):
            tried = (self._try(batch, layout, interventions[index]) for layout in batch.layouts)
            yield index, [row | {"trials": each} for row, each in zip(rows, tried, strict=True)]

    def _try(self, batch: Batch, layout: Layout, base: Intervention) -> Float[np.ndarray, " trial"]:
        backend, state, prompt = batch.backend, batch.state, layout.prompt
        if len(before_last := prompt.ids[state.lengths[0] : -1]):
            state, _ = backend.extend(state, [layout], [before_last], base)
        assert prompt.gold is not None
        answer = prompt.answers[prompt.labels.index(prompt.gold)]
        gold = Layout(replace(prompt, labels=(prompt.gold,), answers=(answer,)), layout.masks)
        copied = 0 if isinstance(backend, FusedBackend) else len(prompt) // _CACHED_PER_NEW_TOKEN
        most = _MOST_TOKENS // len(answer)
        size = max(min(backend.token_budget // (len(answer) + copied), most), 1)
        logprobs = []
        for start in range(0, len(self.trials), size):
            some = self.trials[start : start + size]
            logits = _side_by_side(backend, state, [gold] * len(some), base, _OnePerRow(some))
            logprobs.append(LabelScores([gold.prompt] * len(some), logits).logprobs[:, 0].numpy())
        return np.concatenate(logprobs)


class _TrialsOnKnockouts(_Trials):
    """The base needs no hooks, so the trials can stay on the fused step."""

    needs_hooks = False


def _side_by_side(
    backend: Backend, state: State, copies: list[Layout], base: Intervention, trials: Term
) -> Float[Tensor, "answer_prefix vocab"]:
    if not isinstance(backend, FusedBackend):
        [(_, logits)] = backend.score(state, copies, [base + Intervention((trials,))])
        return logits
    prompt = copies[0].prompt
    rows = len(prompt.answer_prefixes)
    window = Window.ending_at(copies[0], rows, len(prompt) - 1 + rows)
    hooks = trials.hooks(prompt.model, lambda rows, keys: window)
    return backend.score_copies(state, copies, base, hooks)


@dataclass(frozen=True)
class _OnePerRow(Term):
    trials: tuple[Intervention, ...]

    @property
    def identity(self) -> str:
        return "one trial per row"

    def hooks(self, model: ModelOutline, locate: Locate) -> list[Hook]:
        def first_row(rows: int, keys: int | None) -> Window:
            window = locate(rows, keys)  # whose rows are all one prompt's
            return Window(window.layouts[:1], window.row_positions[:1], window.key_positions[:1])

        def in_row(row: int, change: Callable[..., Any], activation: Tensor, hook: Any) -> Tensor:
            activation[row : row + 1] = change(activation[row : row + 1], hook)
            return activation

        return [
            (name, partial(in_row, row, change))
            for row, trial in enumerate(self.trials)
            for name, change in trial.located_hooks(model, first_row)
        ]
