"""The producer: keeps an agent loop running for every rollout that the buffer admits.

- A rollout's task waits at the gate (shut between `pause` and `resume`), then for the engine (which
  `pause` interrupts), then for the judger (which has a deadline).
- `next_batch` waits for a group to be judged or for a task to fail, and asks the buffer again.
- `pause` waits for the interrupted requests to hand their tokens to their rollouts.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from xdapo.engine.protocol import Engine, Request
from xdapo.envs.agent_loop import AgentLoop
from xdapo.orchestrator.buffer.replay import ReplayBuffer, StepRecord
from xdapo.types import Fate, Generation, Group, Problem, Rollout

Judge = Callable[[Problem, Rollout], Awaitable[None]]


class Notebook(Protocol):
    def admit(self, group: Group) -> None: ...

    def note(self, group: Group, rollout: Rollout) -> None: ...


class Producer:
    def __init__(
        self,
        buffer: ReplayBuffer,
        engine: Engine,
        agent: AgentLoop,
        judge: Judge,
        journal: Notebook,
    ) -> None:
        self._buffer = buffer
        self._engine = engine
        self._agent = agent
        self._judge = judge
        self._journal = journal
        self._tasks: dict[Group, set[asyncio.Task[None]]] = {}
        self._gate = asyncio.Event()
        self._changed = asyncio.Event()
        self._in_engine = 0
        self._is_unattended = False  # whether it admits groups with no `next_batch` waiting
        self._busy_s = 0.0
        self._busy_since = 0.0
        self._failure: BaseException | None = None

    @property
    def busy_s(self) -> float:
        """For how long, in all, the engine has had a request."""
        return self._busy_s + (time.perf_counter() - self._busy_since if self._in_engine else 0)

    async def next_batch(self) -> list[Group]:
        """Generates until the step has its groups. Empty once the data is used up."""
        self._is_unattended = False
        self._gate.set()
        while True:
            self._changed.clear()
            self._raise_failure()
            if (batch := self._buffer.take_batch()) is not None:
                return batch
            self._admit()
            await self._changed.wait()

    def resume(self) -> None:
        """Goes on producing while the caller trains or saves, until `pause` or `next_batch`."""
        self._is_unattended = True
        self._gate.set()
        self._admit()

    def restart_open_groups(self) -> None:
        """Takes on the open groups of a buffer that was restored."""
        for group in self._buffer.open_groups():
            self._start(group)

    def _admit(self) -> None:
        for group in self._buffer.admit():
            self._journal.admit(group)
            self._start(group)

    async def pause(self) -> None:
        """Frees the device. Rollouts keep their tokens, and go on later."""
        self._is_unattended = False
        self._gate.clear()
        try:
            while self._in_engine:
                await self._engine.interrupt()
                await asyncio.sleep(0)
            await self._engine.interrupt()  # an idle engine still holds its cache
        finally:  # even if one engine never answers
            for group in self._tasks:
                for rollout in group.rollouts:
                    self._note(group, rollout)
        self._raise_failure()

    def finish_step(self) -> StepRecord:
        record = self._buffer.finish_step()
        for settled in record.settled:
            if settled.fate is Fate.EXPIRED:
                for task in self._tasks.pop(settled.group, ()):
                    task.cancel()
        return record

    async def close(self) -> None:
        tasks = [task for group in self._tasks.values() for task in group]
        self._tasks.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def generate(self, request: Request) -> Generation:
        """The engine as agent loops see it."""
        while not self._gate.is_set():
            await self._gate.wait()
        if not self._in_engine:
            self._busy_since = time.perf_counter()
        self._in_engine += 1
        try:
            generation = await self._engine.generate(request)
        finally:
            if self._in_engine == 1:
                self._busy_s = self.busy_s
            self._in_engine -= 1
        self._buffer.ledger.generated += len(generation.ids)
        return generation

    def _start(self, group: Group) -> None:
        self._tasks[group] = {asyncio.create_task(self._produce(group, r)) for r in group.rollouts}

    async def _produce(self, group: Group, rollout: Rollout) -> None:
        try:
            if not rollout.is_judged:
                while await self._agent(self, group, rollout):
                    self._note(group, rollout)
                self._note(group, rollout)
                await self._judge(group.problem, rollout)
                self._note(group, rollout)
            if group in self._tasks and all(r.is_judged for r in group.rollouts):
                del self._tasks[group]
                self._buffer.add_judged(group)
                if self._is_unattended:
                    self._admit()
                self._changed.set()
        except Exception as error:
            self._failure = self._failure or error
            self._changed.set()

    def _note(self, group: Group, rollout: Rollout) -> None:
        if group in self._tasks:  # a judger can swallow the cancellation of an expired group
            self._journal.note(group, rollout)

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
