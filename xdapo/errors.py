"""The failures that end a run with a message instead of a traceback."""


class XdapoError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1


class InputError(XdapoError):
    """A bad config, file or model."""

    exit_status = 2


class RunError(XdapoError):
    """The run cannot go on."""


class StallError(RunError):
    """The engine stopped answering."""


class TrainerLostError(RunError):
    """A rank failed, so nothing more can be asked of the trainer."""


class SignalError(XdapoError):
    """SIGINT, SIGTERM or SIGHUP asked the run to stop."""

    exit_status = 75


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
