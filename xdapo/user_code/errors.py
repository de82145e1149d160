"""Says where a user's function failed: in one line for the terminal, and in full for `logs/`."""

import logging
import site
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from xdapo.errors import format_error

_XDAPO = f"{Path(__file__).parents[1]}/"
# The folders whose code is not the user's own.
LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    _XDAPO,
    "<frozen ",
)
_MAX_CAUSE = 1000  # characters; the message may quote a whole response
_MAX_REPORTS = 20

log = logging.getLogger(__name__)


class UserCodeError(Exception):
    """A call to a user's function gave no result. Unlike the original, it can always be pickled."""

    def __init__(self, cause: str, where: str = "", details: str = "") -> None:
        super().__init__(cause, where, details)
        self.cause, self.where, self.details = cause, where, details

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describes an exception, with the user's line that raised it and its traceback."""
        where = user_line(traceback.extract_tb(error.__traceback__))
        return cls(
            format_error(error)[:_MAX_CAUSE], where, "".join(traceback.format_exception(error))
        )

    def __str__(self) -> str:
        return f"{self.cause} ({self.where})" if self.where else self.cause


class CallTimeoutError(UserCodeError):
    """A call gave no result in time. Unless it was async or in a process, it is still running."""


def user_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """Returns the innermost line of the user's own code, or else of a library that xdapo called."""
    called: list[traceback.FrameSummary] = []
    for frame in frames:
        if frame.filename.startswith(_XDAPO):
            called.clear()
        else:
            called.append(frame)
    own = [frame for frame in called if not frame.filename.startswith(LIBRARIES)]
    if not called:
        return ""
    chosen = own[-1] if own else called[0]
    return f"{chosen.filename}, line {chosen.lineno}"


@dataclass
class _ErrorLog:
    path: Path | None
    seen: set[tuple[str, str]] = field(default_factory=set)


_error_log: ContextVar[_ErrorLog | None] = ContextVar("error_log", default=None)


@contextmanager
def logging_errors_to(path: Path | None) -> Iterator[None]:
    """Makes `report` work within the block, and in the tasks that it starts."""
    token = _error_log.set(_ErrorLog(path))
    try:
        yield
    finally:
        _error_log.reset(token)


def report(what: str, error: UserCodeError) -> None:
    """Warns of the first error of each type from each line, and saves its traceback."""
    errors, kind = _error_log.get(), (error.cause.partition(":")[0], error.where)
    if not errors or kind in errors.seen or len(errors.seen) == _MAX_REPORTS:
        return
    errors.seen.add(kind)
    message = f"{what} failed with {error}"
    if errors.path and error.details:
        with suppress(OSError):  # a full disk is reported by a write that matters
            errors.path.parent.mkdir(parents=True, exist_ok=True)
            with errors.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"{message}\n{error.details}\n")
            message += f". The traceback is in {errors.path}"
    log.warning("%s", message)
