"""Selectors pick tokens of a prompt, and combine with `|`, `&` and `-`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from jaxtyping import Bool

from mechtask.errors import MechtaskError
from mechtask.prompts.prompt import Prompt
from mechtask.prompts.roles import PREAMBLE, QUERY_PART, Role

Mask = Bool[np.ndarray, " token+1"]
"""A flag per token, and a last one for any answer token after the prompt."""


class Selector(ABC):
    @abstractmethod
    def pick(self, prompt: Prompt, scope: Mask) -> Mask:
        """`scope` is where roles and words are looked for: the demonstrations, or the query."""

    def names(self, other: "Selector") -> bool:
        """Whether `other` is asked for here in so many words."""
        return self == other

    def select(self, prompt: Prompt) -> Mask:
        return self.pick(prompt, prompt.parts >= 0)

    def mask(self, prompt: Prompt) -> Bool[np.ndarray, " token"]:
        return self.select(prompt)[:-1]

    def count(self, prompt: Prompt) -> int:
        return int(self.mask(prompt).sum())

    def twin(self) -> "Selector":
        """The same labels, and as many other tokens per demonstration, drawn anew per seed."""
        return _Twin(self)

    def sparing(self, *protected: "Selector") -> "Selector":
        """Without those of `protected` that this selector does not name."""
        selector = self
        for other in protected:
            if not self.names(other):
                selector = selector - _Anywhere(other)
        return selector

    def without_sinks(self) -> "Selector":
        """What an intervention acts on: not position 0 or chat markup, unless they are named."""
        return self.sparing(FIRST, MARKUP)

    def __or__(self, other: "Selector") -> "Selector":
        return _Combined(self, "|", as_selector(other))

    def __and__(self, other: "Selector") -> "Selector":
        return _Combined(self, "&", as_selector(other))

    def __sub__(self, other: "Selector") -> "Selector":
        return _Combined(self, "-", as_selector(other))

    def __bool__(self) -> bool:
        # `CONTENT or LABEL` would quietly mean CONTENT.
        raise MechtaskError("Combine selectors with |, & and -, not with `or`, `and` or `not`.")


def as_selector(value: object) -> Selector:
    if not isinstance(value, Selector):
        raise MechtaskError(f"Expected a selector, such as mt.CONTENT, but got {value!r}.")
    return value


@dataclass(frozen=True, repr=False)
class _Combined(Selector):
    left: Selector
    operator: str
    right: Selector

    def pick(self, prompt: Prompt, scope: Mask) -> Mask:
        left, right = self.left.pick(prompt, scope), self.right.pick(prompt, scope)
        if self.operator == "|":
            return left | right
        return left & right if self.operator == "&" else left & ~right

    def names(self, other: Selector) -> bool:
        return self.left.names(other) or (self.operator != "-" and self.right.names(other))

    def __repr__(self) -> str:
        def operand(side: Selector) -> str:
            if isinstance(side, _Combined) and not side.operator == self.operator != "-":
                return f"({side})"
            return repr(side)

        return f"{operand(self.left)} {self.operator} {operand(self.right)}"


@dataclass(frozen=True, repr=False)
class _Roles(Selector):
    name: str
    bits: int

    def pick(self, prompt: Prompt, scope: Mask) -> Mask:
        return scope & (self.bits >> prompt.role_codes.astype(np.int16) & 1).astype(bool)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class _Region(Selector):
    name: str

    def pick(self, prompt: Prompt, scope: Mask) -> Mask:
        match self.name:
            case "DEMOS":
                return prompt.parts >= 0
            case "QUERY":
                return prompt.parts == QUERY_PART
            case "INSTRUCTION":
                return prompt.role_codes == Role.INSTRUCTION
            case "MARKUP":
                return (prompt.role_codes == Role.MARKUP) & (scope | (prompt.parts == PREAMBLE))
        return np.arange(len(scope)) == (0 if self.name == "FIRST" else len(prompt) - 1)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class _Demo(Selector):
    index: int

    def pick(self, prompt: Prompt, scope: Mask) -> Mask:
        if not -prompt.shots <= self.index < prompt.shots:
            raise MechtaskError(
                f"There is no {self}: the prompt has {prompt.shots} demonstrations, "
                "numbered from 0."
            )
        return prompt.parts == self.index % prompt.shots

    def __repr__(self) -> str:
        return f"demo({self.index})"


@dataclass(frozen=True, repr=False)
class _InQuery(Selector):
    inner: Selector

    def pick(self, prompt: Prompt, scope: Mask) -> Mask:
        in_query = prompt.parts == QUERY_PART
        return self.inner.pick(prompt, in_query) & in_query

    def names(self, other: Selector) -> bool:
        return self.inner.names(other)

    def __repr__(self) -> str:
        return f"query({self.inner})"


@dataclass(frozen=True, repr=False)
class _Anywhere(Selector):
    """In the query as well as in the demonstrations."""

    inner: Selector

    def pick(self, prompt: Prompt, scope: Mask) -> Mask:
        return self.inner.pick(prompt, np.ones_like(scope))

    def __repr__(self) -> str:
        return repr(self.inner)


@dataclass(frozen=True, repr=False)
class _Twin(Selector):
    original: Selector

    def pick(self, prompt: Prompt, scope: Mask) -> Mask:
        chosen = self.original.pick(prompt, scope)
        drawable = ~np.isin(prompt.role_codes, (Role.LABEL, Role.MARKUP, Role.BOS))
        # One lot per position, so that every query of a seed sees the same draw.
        lots = np.random.RandomState(prompt.seed).random_sample(len(chosen))
        twin = chosen & ~drawable
        for part in np.unique(prompt.parts[chosen & drawable]):
            pool = np.flatnonzero(drawable & (prompt.parts == part))
            twin[pool[np.argsort(lots[pool])[: chosen[pool].sum()]]] = True
        return twin

    def __repr__(self) -> str:
        return f"({self.original}).twin()"


def _roles(name: str, *roles: Role) -> Selector:
    return _Roles(name, sum(1 << role for role in roles or [Role[name]]))


def demo(index: int) -> Selector:
    """One demonstration, numbered from 0; -1 is the last."""
    if not isinstance(index, Integral):
        raise MechtaskError(f"mt.demo takes one number, not {index!r}. Join several with |.")
    return _Demo(index)


def query(selector: Selector) -> Selector:
    """What `selector` would pick if it looked in the query."""
    return _InQuery(as_selector(selector))


CONTENT = _roles("CONTENT")
STOPWORD = _roles("STOPWORD")
LABEL = _roles("LABEL")
INDICATOR = _roles("INDICATOR")
INPUT_CUE = _roles("INPUT_CUE")
OUTPUT_CUE = _roles("OUTPUT_CUE")
INPUT_BREAK = _roles("INPUT_BREAK")
OUTPUT_BREAK = _roles("OUTPUT_BREAK")
TEMPLATE = _roles(
    "TEMPLATE",
    Role.INPUT_CUE,
    Role.INPUT_BREAK,
    Role.OUTPUT_CUE,
    Role.INDICATOR,
    Role.LABEL,
    Role.OUTPUT_BREAK,
)
DEMOS = _Region("DEMOS")
QUERY = _Region("QUERY")
INSTRUCTION = _Region("INSTRUCTION")
MARKUP = _Region("MARKUP")
FIRST = _Region("FIRST")
LAST = _Region("LAST")
