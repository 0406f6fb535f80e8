"""A tokenizer in which a user's text never becomes a special token, and chat markup does."""

import re
from collections.abc import Sequence
from functools import cached_property

from tokenizers import AddedToken, Encoding, Tokenizer
from transformers import PreTrainedTokenizerBase

from mechtask.errors import MechtaskError

# Unicode keeps this code point out of interchange, so no real text holds it.
_ESCAPE = "\ufdd0"


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._plain = self._private_copy()

    def encode(self, texts: Sequence[str]) -> list[Encoding]:
        """With the special tokens that the tokenizer adds by itself."""
        return self._plain.encode_batch(texts)

    def count(self, text: str) -> int:
        return len(self._plain.encode(text, add_special_tokens=False))

    def decode(self, ids: Sequence[int]) -> str:
        return self._plain.decode(ids, skip_special_tokens=False)

    def escape_markup(self, markup: str) -> str:
        """Respells special tokens, at equal length, so that `encode_chat` can tell them."""
        return self._special_spellings.sub(lambda match: _escaped(match[0]), markup)

    def encode_chat(self, texts: Sequence[str]) -> list[Encoding]:
        """The tokenizer adds its BOS unless the template wrote it. Pass ids through `unescape`."""
        bos = self.tokenizer.bos_token
        written = bos and all(self.escape_markup(str(bos)) in text for text in texts)
        return self._chat[0].encode_batch(texts, add_special_tokens=not written)

    def unescape(self, ids: list[int]) -> list[int]:
        special_ids = self._chat[1]
        return [special_ids.get(token, token) for token in ids]

    def chat_markup(self, speakers: Sequence[str]) -> list[str]:
        """What the chat template writes before each of these speakers' messages."""
        marks = [f"{_ESCAPE}{i}{_ESCAPE}" for i in range(len(speakers))]
        markup = re.split(f"{_ESCAPE}\\d+{_ESCAPE}", self.render_chat(speakers, marks))
        return markup[:-1]

    def render_chat(self, speakers: Sequence[str], messages: Sequence[str]) -> str:
        if not self.tokenizer.chat_template:
            raise MechtaskError(
                "This model has no chat template. Leave out --chat, or use an instruction-tuned "
                "model such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        turns = [{"role": s, "content": m} for s, m in zip(speakers, messages, strict=True)]
        return str(self.tokenizer.apply_chat_template(turns, tokenize=False))

    def _private_copy(self) -> Tokenizer:
        copy = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        copy.no_padding()
        copy.no_truncation()
        copy.encode_special_tokens = True
        return copy

    @cached_property
    def _specials(self) -> dict[int, AddedToken]:
        return {i: t for i, t in self._plain.get_added_tokens_decoder().items() if t.special}

    @cached_property
    def _special_spellings(self) -> re.Pattern[str]:
        spellings = sorted((t.content for t in self._specials.values()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    @cached_property
    def _chat(self) -> tuple[Tokenizer, dict[int, int]]:
        copy = self._private_copy()
        stand_ins = {
            i: AddedToken(
                _escaped(t.content), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
            )
            for i, t in self._specials.items()
        }
        copy.add_tokens(list(stand_ins.values()))
        ids = copy.get_vocab()
        return copy, {ids[t.content]: i for i, t in stand_ins.items()}


def _escaped(spelling: str) -> str:
    return _ESCAPE + spelling[1:]
