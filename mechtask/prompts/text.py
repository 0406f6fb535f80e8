"""A prompt's text, as pieces with roles: plain, or as turns of a chat."""

from collections.abc import Sequence

from mechtask.errors import MechtaskError
from mechtask.prompts.cues import CueRow
from mechtask.prompts.encoder import Encoder
from mechtask.prompts.roles import PREAMBLE, QUERY_PART, Piece, Role, split_field
from mechtask.prompts.variant import Variant
from mechtask.tasks.task import Row, Task


class PromptText:
    """`head` is all that comes before the query."""

    def __init__(
        self, encoder: Encoder, task: Task, variant: Variant, demos: Sequence[Row], seed: int
    ) -> None:
        self._encoder, self._task, self._chat = encoder, task, variant.chat
        cues = variant.cue_rows(task, len(demos), seed, encoder.count)
        self._query_cues = cues[-1]
        instruction = variant.instruction_text(task)
        self._opening = (
            [Piece(instruction + "\n\n", Role.INSTRUCTION, PREAMBLE)] if instruction else []
        )
        self._turns: list[list[Piece]] = []
        for i, label in enumerate(variant.shown_labels(demos, seed)):
            answer = [Piece(" ", None, i), Piece(label, Role.LABEL, i)]
            if not self._chat:
                answer.append(Piece(task.output_break, Role.OUTPUT_BREAK, i))
            self._turns += [self._inputs(demos[i], cues[i], i), self._cue(cues[i], i) + answer]
        self._speakers = ["user", "assistant"] * (len(demos) + 1)
        self._markup = (
            encoder.chat_markup(self._speakers) if self._chat else [""] * len(self._speakers)
        )
        self.head = [Piece(self._markup[0], Role.MARKUP, PREAMBLE), *self._opening]
        for turn, markup in zip(self._turns, self._markup[1:], strict=False):
            self.head += [*turn, Piece(markup, Role.MARKUP, turn[0].part)]

    def query(self, row: Row) -> list[Piece]:
        return [
            *self._inputs(row, self._query_cues, QUERY_PART),
            Piece(self._markup[-1], Role.MARKUP, QUERY_PART),
            *self._cue(self._query_cues, QUERY_PART),
        ]

    def check_chat(self, row: Row, answer: str) -> None:
        """Refuses a template that does more to messages than put markup between them."""
        query_turns = [self._inputs(row, self._query_cues, 0), self._cue(self._query_cues, 0)]
        messages = [joined(turn) for turn in self._turns + query_turns]
        messages[0] = joined(self._opening) + messages[0]
        messages[-1] += f" {answer}"
        rendered = self._encoder.render_chat(self._speakers, messages)
        if not rendered.startswith(f"{joined(self.head + self.query(row))} {answer}"):
            raise MechtaskError(
                "This model's chat template rewrites its messages, so their tokens cannot be "
                "given roles. Leave out --chat."
            )

    def _inputs(self, row: Row, cues: CueRow, part: int) -> list[Piece]:
        task, pieces = self._task, []
        for field, cue in zip(task.fields, cues, strict=False):
            pieces += [
                Piece(cue + task.indicator, Role.INPUT_CUE, part),
                Piece(" ", None, part),
                *split_field(row[field].strip(), task.stopwords, part),
                Piece(task.input_break, Role.INPUT_BREAK, part),
            ]
        # The end of a turn stands for the last break; many templates would trim it.
        return pieces[:-1] if self._chat else pieces

    def _cue(self, cues: CueRow, part: int) -> list[Piece]:
        return [
            Piece(cues[-1], Role.OUTPUT_CUE, part),
            Piece(self._task.indicator, Role.INDICATOR, part),
        ]


def joined(pieces: Sequence[Piece]) -> str:
    return "".join(piece.text for piece in pieces)
