"""The launcher's handle on an actor: calls whose failures name it, and its warnings."""

import asyncio
import logging
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from xdapo.errors import RunError, StallError, XdapoError, format_error

log = logging.getLogger(__name__)


class ActorError(RunError):
    """A call failed, or the actor is dead or silent."""

    def __init__(self, message: str, is_death: bool = False) -> None:
        super().__init__(message)
        self.is_death = is_death


class ActorHandle:
    """Calls one Ray actor, and turns its failures into errors that name it and its log."""

    def __init__(self, name: str, handle: Any, log_file: Path) -> None:
        self.name = name
        self._handle = handle
        self._log_file = log_file

    async def call(self, method: str, *arguments: Any, timeout_s: float | None = None) -> Any:
        """Calls a method of the actor. An XdapoError that is no stall is raised here unchanged."""
        try:
            reply = getattr(self._handle, method).remote(*arguments)
            async with asyncio.timeout(timeout_s):  # `wait_for` can swallow a cancellation
                return await asyncio.wrap_future(reply.future())
        except RayTaskError as error:
            cause = error.cause
            if isinstance(cause, XdapoError) and not isinstance(cause, StallError):
                raise cause from None
            with self._log_file.open("a") as file:
                print(error, file=file)
            raise self.error(f"failed with {format_error(cause)}") from None
        except RayError as error:
            reason = "ran out of memory" if "out of memory" in str(error).lower()[:300] else "died"
            raise self.error(f"{reason} ({type(error).__name__})", is_death=True) from None
        except TimeoutError:
            raise self.error(f"gave no answer for {timeout_s:g} s") from None

    def error(self, what: str, is_death: bool = False) -> ActorError:
        return ActorError(f"{self.name} {what}; its output is in {self._log_file}", is_death)

    async def relay_warnings(self, seen: set[str], timeout_s: float) -> None:
        """Logs the actor's warnings here. It ends only by raising, if the actor dies or freezes."""
        while True:
            for message in await self.call("heartbeat", timeout_s=timeout_s):
                if message not in seen:  # all ranks, or all engines, say the same
                    seen.add(message)
                    log.warning("%s", message)

    def kill(self) -> None:
        ray.kill(self._handle)
