"""The exceptions that the commands show without a traceback."""


class UserError(Exception):
    """A mistake in the user's settings or files. The message says where it is and what to do."""


class Terminated(BaseException):
    """The run was told to end, by SIGTERM."""
