"""The one exception that the commands show without a traceback."""


class UserError(Exception):
    """A mistake in the user's settings or files. The message says where it is and what to do."""
