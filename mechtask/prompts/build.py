"""Rows to prompts. Each prompt is tokenised whole, since pieces apart give other ids."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice

import numpy as np
from jaxtyping import Int
from tokenizers import Encoding

from mechtask.errors import MechtaskError
from mechtask.prompts.encoder import Encoder
from mechtask.prompts.prompt import Answer, ModelOutline, Prompt
from mechtask.prompts.roles import (
    PREAMBLE,
    QUERY_PART,
    Piece,
    Role,
    character_codes,
    token_roles_and_parts,
)
from mechtask.prompts.selectors import MARKUP
from mechtask.prompts.text import PromptText, joined
from mechtask.prompts.variant import Variant
from mechtask.tasks.task import Row, Task

_AT_ONCE = 64  # an Encoding takes some 100 bytes a token, so few are held at a time


class PromptBuilder:
    """Builds the prompts that share a task, a variant and demonstrations."""

    def __init__(
        self,
        encoder: Encoder,
        model: ModelOutline,
        task: Task,
        variant: Variant,
        demos: Sequence[Row],
        seed: int,
    ) -> None:
        self._encoder, self._model, self._task = encoder, model, task
        self._variant, self._seed, self._shots = variant, seed, len(demos)
        self._text = PromptText(encoder, task, variant, demos, seed)
        self._head_text = joined(self._text.head)
        self._head_input = self._tokenizer_input(self._text.head)
        self._head_codes = character_codes(self._text.head)
        self._known_answers: dict[tuple[bytes, tuple[str, ...]], tuple[Answer, ...]] = {}
        self.deleted_tokens = 0

    def build(self, queries: Mapping[str, Row]) -> list[Prompt]:
        """A prompt per query. The keys name the queries in error messages."""
        if self._variant.chat and queries:
            self._text.check_chat(next(iter(queries.values())), "answer")
        prompts, pending = [], iter(queries.items())
        while some := list(islice(pending, _AT_ONCE)):
            tails = [self._text.query(row) for _, row in some]
            inputs = [self._head_input + self._tokenizer_input(tail) for tail in tails]
            for i, encoding in enumerate(self._encode(inputs)):
                prompt = self._prompt(*some[i], tails[i], inputs[i], encoding)
                prompts.append(self._finished(prompt))
        return prompts

    def _prompt(
        self, name: str, row: Row, tail: list[Piece], tokenizer_input: str, encoding: Encoding
    ) -> Prompt:
        ids = np.array(self._ids(encoding), dtype=np.int32)
        spans = np.fromiter(chain.from_iterable(encoding.offsets), np.int32).reshape(-1, 2)
        codes = np.concatenate([self._head_codes, character_codes(tail)])
        roles, parts = token_roles_and_parts(codes, spans)
        added = np.array(encoding.special_tokens_mask, dtype=bool)
        roles[added], parts[added] = Role.BOS, PREAMBLE
        ends = np.maximum.accumulate(spans[:, 1])
        query_start = np.argmax(ends > len(self._head_text))
        parts[query_start:] = QUERY_PART
        labels = self._task.labels or ((row["label"],) if "label" in row else ())
        return Prompt(
            text=self._head_text + joined(tail),
            ids=ids,
            spans=np.stack([np.append(0, ends[:-1]), ends], axis=1, dtype=np.int32),
            role_codes=np.append(roles, np.int8(Role.LABEL)),
            parts=np.append(parts, np.int16(QUERY_PART)),
            shots=self._shots,
            labels=labels,
            answers=self._answers(tokenizer_input, ids, roles, labels),
            gold=row.get("label"),
            seed=self._seed,
            name=name,
            model=self._model,
        )

    def _answers(
        self,
        tokenizer_input: str,
        ids: Int[np.ndarray, " token"],
        roles: Int[np.ndarray, " token"],
        labels: tuple[str, ...],
    ) -> tuple[Answer, ...]:
        """The tokens that each label adds, found once for prompts that end in the same cue."""
        in_cue = (roles == Role.OUTPUT_CUE) | (roles == Role.INDICATOR)
        key = ids[-max(int(np.argmin(in_cue[::-1])), 1) :].tobytes(), labels
        if key not in self._known_answers:
            answers: dict[Answer, str] = {}
            whole = self._encode([f"{tokenizer_input} {label}" for label in labels])
            for label, encoding in zip(labels, whole, strict=True):
                longer = self._ids(encoding)
                answer = tuple(longer[len(ids) :])
                if longer[: len(ids)] != ids.tolist() or not answer:
                    raise MechtaskError(
                        f"The label {label!r} changes the tokens before it, so it cannot be "
                        "scored. End the output cue with a mark such as ':', and use a tokenizer "
                        "that appends no end-of-text token."
                    )
                if answers.setdefault(answer, label) != label:
                    raise MechtaskError(
                        f"The labels {answers[answer]!r} and {label!r} have the same tokens. "
                        "Choose other label words."
                    )
            self._known_answers[key] = tuple(answers)
        return self._known_answers[key]

    def _finished(self, prompt: Prompt) -> Prompt:
        if self._variant.delete is not None:
            deleted = self._variant.delete.sparing(MARKUP).mask(prompt)
            self.deleted_tokens += int(deleted.sum())
            prompt = prompt.without(deleted)
            if prompt.query_start == len(prompt):
                raise MechtaskError(
                    f"Deleting {self._variant.delete} leaves nothing of the query of {prompt.name}."
                )
        needed = len(prompt) + max(map(len, prompt.answers), default=0)
        if needed > self._model.context:
            raise MechtaskError(
                f"The prompt for {prompt.name} has {needed} tokens with its longest label, and the "
                f"model's context is {self._model.context}. Use fewer shots, shorter rows or a "
                "model with a longer context."
            )
        return prompt

    def _tokenizer_input(self, pieces: list[Piece]) -> str:
        escape = self._encoder.escape_markup
        return "".join(escape(text) if role is Role.MARKUP else text for text, role, _ in pieces)

    def _encode(self, inputs: list[str]) -> list[Encoding]:
        encoder = self._encoder
        return encoder.encode_chat(inputs) if self._variant.chat else encoder.encode(inputs)

    def _ids(self, encoding: Encoding) -> list[int]:
        return self._encoder.unescape(encoding.ids) if self._variant.chat else encoding.ids
