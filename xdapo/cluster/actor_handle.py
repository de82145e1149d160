"""The launcher's handle on an actor: calls whose failures name it, and its warnings."""

import asyncio
import logging
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from xdapo.errors import RunError, StallError, XdapoError, describe

log = logging.getLogger(__name__)


class ActorError(RunError):
    """A call failed, or the actor is dead or silent."""

    def __init__(self, message: str, is_death: bool = False) -> None:
        super().__init__(message)
        self.is_death = is_death


class ActorHandle:
    def __init__(self, name: str, handle: Any, log_file: Path) -> None:
        self.name = name
        self._handle = handle
        self._log_file = log_file

    async def call(self, method: str, *arguments: Any, timeout_s: float | None = None) -> Any:
        """An error of ours that the actor raises comes back as it is, a stall aside."""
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
            raise self.error(f"failed with {describe(cause)}") from None
        except RayError as error:
            reason = "ran out of memory" if "out of memory" in str(error).lower()[:300] else "died"
            raise self.error(f"{reason} ({type(error).__name__})", is_death=True) from None
        except TimeoutError:
            raise self.error(f"gave no answer for {timeout_s:g} s") from None

    def error(self, what: str, is_death: bool = False) -> ActorError:
        return ActorError(f"{self.name} {what}; its output is in {self._log_file}", is_death)

    async def relay_notices(self, seen: set[str], timeout_s: float) -> None:
        """Ends only by raising, when the actor is dead or frozen."""
        while True:
            for message in await self.call("notices", timeout_s=timeout_s):
                if message not in seen:  # all ranks, or all engines, say the same
                    seen.add(message)
                    log.warning("%s", message)

    def kill(self) -> None:
        ray.kill(self._handle)
