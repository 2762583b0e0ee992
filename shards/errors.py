"""The one exception that commands print without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message gives the cause and the remedy."""
