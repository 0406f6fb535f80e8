"""The roles that tokens play, and how characters pass theirs on to tokens."""

import re
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from jaxtyping import Int


class Role(IntEnum):
    """In order of precedence: a token whose characters differ takes the first role here."""

    LABEL = 0
    INDICATOR = 1
    OUTPUT_CUE = 2
    INPUT_CUE = 3
    INPUT_BREAK = 4
    OUTPUT_BREAK = 5
    CONTENT = 6
    STOPWORD = 7
    INSTRUCTION = 8
    MARKUP = 9
    BOS = 10

    def __str__(self) -> str:
        return self.name.lower()


ROLE_COLOURS = {
    "bos": "#bbbbbb",
    "markup": "#cccccc",
    "instruction": "#e6e6e6",
    "input_cue": "#c6e2f0",
    "input_break": "#b8e0c2",
    "output_cue": "#92c5de",
    "indicator": "#e7b3e0",
    "label": "#f4a582",
    "output_break": "#7fc79a",
    "stopword": "#fde38a",
    "content": "#faf7ee",
}

# A token's part is its demonstration's number, or one of these.
PREAMBLE = -1
QUERY_PART = -2


class Piece(NamedTuple):
    """A stretch of the prompt with one role. A blank has none."""

    text: str
    role: Role | None
    part: int


_WORD_MARK_OR_BLANKS = re.compile(r"\w+|\s+|.")

# A character's code sorts by role first, so that a token's code is the least of its characters'.
_PARTS = 1 << 20
_BLANK = _PARTS * len(Role)


def split_field(text: str, stopwords: frozenset[str], part: int) -> list[Piece]:
    def role(word: str) -> Role | None:
        if word.isspace():
            return None
        return Role.STOPWORD if word.lower() in stopwords else Role.CONTENT

    return [Piece(word, role(word), part) for word in _WORD_MARK_OR_BLANKS.findall(text)]


def character_codes(pieces: Iterable[Piece]) -> Int[np.ndarray, " char"]:
    """A blank gets the next role, ranked so that it counts only in a token of blanks alone."""
    codes, lengths, following = [], [], 0
    for text, role, part in reversed([piece for piece in pieces if piece.text]):
        if role is not None:
            following = role * _PARTS + part - QUERY_PART
        codes.append(_BLANK + following if role is None else following)
        lengths.append(len(text))
    return np.repeat(np.array(codes[::-1], dtype=np.int32), lengths[::-1])


def token_roles_and_parts(
    codes: Int[np.ndarray, " char"], spans: Int[np.ndarray, "token 2"]
) -> tuple[Int[np.ndarray, " token"], Int[np.ndarray, " token"]]:
    # `reduceat` reduces between neighbouring indices, and gives an empty span its next character.
    least = np.minimum.reduceat(np.append(codes, codes[-1]), spans.ravel())[::2]
    roles, parts = np.divmod(least % _BLANK, _PARTS)
    return roles.astype(np.int8), (parts + QUERY_PART).astype(np.int16)
