"""The error that commands show as one line."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


def first_line(error: Exception) -> str:
    """A library's error, to be quoted within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
