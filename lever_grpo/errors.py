"""The exceptions that the commands show without a traceback."""


class UserError(Exception):
    """A mistake in the user's settings or files. The message says where it is and what to do."""


class Terminated(BaseException):
    """The process has received SIGTERM."""


class Unscorable(UserError):
    """Rewards can't be computed, as when a server is down. The doctor stops a training run."""


class Outage(UserError):
    """The sampler's server is down, and waiting or restarting has not brought it back."""


class Paused(Exception):
    """The run has reached `trainer.max_time`, and has been saved."""


class Stopped(Exception):
    """The doctor found a fault that the run can't recover from. The message is its code."""
