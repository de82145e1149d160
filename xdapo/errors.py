"""The exceptions that end a run with a message instead of a traceback."""


class XdapoError(Exception):
    """A failure whose message says all that the user needs."""


class InputError(XdapoError):
    """The config, a data file or the model is bad, or this machine cannot run them."""


class RunError(XdapoError):
    """The run cannot go on. What it had learnt is saved, and it can be resumed."""


class StallError(RunError):
    """The engine stopped answering."""


class TrainerLostError(RunError):
    """A rank failed, so nothing more can be asked of the trainer."""


class StopTraining(Exception):
    """A callback raises this to end the run after the current step, as finished."""


def format_error(error: BaseException) -> str:
    """Returns the exception's type and message, to quote in another message."""
    return f"{type(error).__name__}: {error}"
