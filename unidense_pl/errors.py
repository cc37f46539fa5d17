"""The one exception that the command line shows without a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""
