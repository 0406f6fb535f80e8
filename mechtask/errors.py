"""The one error that users are meant to read."""


class MechtaskError(ValueError):
    """Bad input or an impossible request. The message gives the cause and the remedy."""
