"""Gives each instance of an environment its own state of the global random generators."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np


class GlobalRandom:
    """Lets the instances that draw from `random` or `np.random` take turns, as GEM's games must.

    Otherwise siblings with one seed would play different games, and none could be replayed.
    """

    def __init__(self, is_used: bool | None) -> None:
        self._is_used = is_used  # None: the first instance will tell
        self._lock = asyncio.Lock()
        self._is_known = asyncio.Event()

    def learn_from(self, instance: Any) -> None:
        if self._is_used is None:
            kinds = type(getattr(instance, "unwrapped", instance)).__mro__
            self._is_used = any(kind.__module__.startswith("gem.envs.game_env") for kind in kinds)
            self._is_known.set()

    @asynccontextmanager
    async def turn(self, states: list[Any]) -> AsyncIterator[None]:
        """Runs one call of an instance's. `states` keeps its generators' states between calls."""
        if self._is_used is None and self._lock.locked():  # the first instance is being made
            await self._is_known.wait()
        if self._is_used is False:
            yield
            return
        async with self._lock:
            if states:
                random.setstate(states[0])
                np.random.set_state(states[1])
            try:
                yield
            finally:
                states[:] = random.getstate(), np.random.get_state()
