"""The one error that users are meant to read."""

from numbers import Integral


class MechtaskError(ValueError):
    """Bad input or an impossible request. The message gives the cause and the remedy."""


def check_whole_numbers(**keywords: object) -> None:
    """None passes, and stands for the default."""
    for name, value in keywords.items():
        if not isinstance(value, Integral | None):
            raise MechtaskError(f"{name}= takes one whole number, not {value!r}.")
