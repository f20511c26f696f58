"""The error that commands show as one line."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""
