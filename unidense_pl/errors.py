"""The one exception that the command line shows without a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def first_line(error: Exception) -> str:
    """Of a library's message, which may also be empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
