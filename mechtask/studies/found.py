"""A selector for tokens that were found in particular demonstrations."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mechtask.errors import MechtaskError
from mechtask.hashing import digest
from mechtask.prompts.prompt import Prompt
from mechtask.prompts.selectors import Mask, Selector


@dataclass(frozen=True, repr=False)
class Found(Selector):
    """Serves any query after those demonstrations, and refuses every other prompt."""

    places: tuple[tuple[str, tuple[int, ...]], ...]
    """Pairs of a hash of all that comes before the query, and the positions picked there."""

    @classmethod
    def of(cls, picks: Iterable[tuple[Prompt, Iterable[int]]]) -> "Found":
        places = {_prefix_key(prompt): tuple(sorted(map(int, kept))) for prompt, kept in picks}
        return cls(tuple(places.items()))

    def pick(self, prompt: Prompt, scope: Mask) -> Mask:
        positions = dict(self.places).get(_prefix_key(prompt))
        if positions is None:
            raise MechtaskError(
                f"{self} was found for other demonstrations than those of {prompt.name}. Use the "
                "same seeds, shots, cues and tokenizer, or run mt.discover for these."
            )
        return np.isin(np.arange(len(scope)), positions)

    def __repr__(self) -> str:
        sizes = "/".join(str(len(positions)) for _, positions in self.places)
        return f"found({sizes} tokens, {digest(repr(self.places))[:8]})"


def _prefix_key(prompt: Prompt) -> str:
    return digest(prompt.ids[: prompt.query_start].data)
