"""Counts, lists and users' text, as messages and captions write them."""

from collections.abc import Sequence


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * int(number != 1)}"


def listing(values: Sequence[str], most: int = 20) -> str:
    return ", ".join([repr(value[:60]) for value in values[:most]] + ["..."] * (len(values) > most))


def spelt_out(text: str) -> str:
    """With line breaks and control characters as escapes, so that they cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
