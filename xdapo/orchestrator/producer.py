"""The producer: keeps an agent loop running for every rollout that the buffer admits.

- A rollout's task waits while the producer is paused, then for the engine (which `pause`
  interrupts), then for the judger (which has a deadline).
- `next_batch` waits for a group to be judged or for a task to fail, and asks the buffer again.
- `pause` waits for the interrupted requests to hand their tokens to their rollouts.
"""

import asyncio
import time
from functools import partial
from typing import Protocol

from xdapo.engine.protocol import Engine, Request
from xdapo.orchestrator.buffer.replay import ReplayBuffer, StepRecord
from xdapo.orchestrator.rollout_runner import RolloutRunner
from xdapo.types import Fate, FilterResult, Generation, Group, Rollout
from xdapo.utils.tasks import cancel_all


class JournalWriter(Protocol):
    """Where the producer records each group and its tokens, so that a resume loses none."""

    def record_group(self, group: Group) -> None: ...

    def record_progress(self, group: Group, *rollouts: Rollout) -> None: ...


class Producer:
    """Fills the replay buffer: it generates and judges each group that the buffer admits."""

    def __init__(
        self,
        buffer: ReplayBuffer,
        engine: Engine,
        runner: RolloutRunner,
        journal: JournalWriter,
    ) -> None:
        self._buffer = buffer
        self._engine = engine
        self._runner = runner
        self._num_finished_earlier = 0  # responses, before this step
        self._journal = journal
        self._tasks: dict[Group, set[asyncio.Task[None]]] = {}
        self._is_running = asyncio.Event()
        self._changed = asyncio.Event()
        self._requests_in_flight = 0
        self._runs_in_background = False  # whether it admits groups while no `next_batch` waits
        self._busy_s = 0.0
        self._busy_since = 0.0
        self._failure: BaseException | None = None

    @property
    def busy_s(self) -> float:
        """The seconds, in all, for which the engine has had at least one request."""
        return self._busy_s + (
            time.perf_counter() - self._busy_since if self._requests_in_flight else 0
        )

    def describe_progress(self) -> str:
        """Says how far this step's rollouts have come, for a line of progress."""
        record, num_finished = (
            self._buffer.record,
            self._runner.num_finished - self._num_finished_earlier,
        )
        kept = record.outcomes[FilterResult.KEPT]
        return (
            f"{num_finished} responses finished, {kept} of {len(record.judged)} judged groups kept"
        )

    async def next_batch(self) -> list[Group]:
        """Generates until the step has its groups, and returns them: none once the data ends."""
        self._runs_in_background = False
        self._is_running.set()
        while True:
            self._changed.clear()
            self._raise_failure()
            if (batch := self._buffer.take_batch()) is not None:
                return batch
            self._admit()
            await self._changed.wait()

    def resume(self) -> None:
        """Goes on producing while the caller trains or saves, until `pause` or `next_batch`."""
        self._runs_in_background = True
        self._is_running.set()
        self._admit()

    def restart_open_groups(self) -> None:
        """Goes on with the unfinished groups of a buffer that was restored from disk."""
        for group in self._buffer.open_groups():
            self._start(group)

    def _admit(self) -> None:
        for group in self._buffer.admit():
            self._journal.record_group(group)
            self._start(group)

    async def pause(self) -> None:
        """Interrupts all generation. Rollouts keep their tokens, and go on later."""
        self._runs_in_background = False
        self._is_running.clear()
        try:
            while self._requests_in_flight:
                await self._engine.interrupt()
                await asyncio.sleep(0)
            await self._engine.interrupt()  # an idle engine still holds its cache
        finally:  # even if one engine never answers
            for group in self._tasks:
                self._record_progress(group, *group.rollouts)
        self._raise_failure()

    def finish_step(self) -> StepRecord:
        """Ends the buffer's step, and cancels the rollouts of the groups that have expired."""
        record = self._buffer.finish_step()
        self._num_finished_earlier = self._runner.num_finished
        for settled in record.settled:
            if settled.fate is Fate.EXPIRED:
                for task in self._tasks.pop(settled.group, ()):
                    task.cancel()
        return record

    async def close(self) -> None:
        tasks = [task for group in self._tasks.values() for task in group]
        self._tasks.clear()
        await cancel_all(*tasks)

    async def generate(self, request: Request) -> Generation:
        """Passes an agent loop's request to the engine, once the producer is not paused."""
        while not self._is_running.is_set():
            await self._is_running.wait()
        if not self._requests_in_flight:
            self._busy_since = time.perf_counter()
        self._requests_in_flight += 1
        try:
            generation = await self._engine.generate(request)
        finally:
            if self._requests_in_flight == 1:
                self._busy_s = self.busy_s
            self._requests_in_flight -= 1
        self._buffer.ledger.generated += len(generation.ids)
        return generation

    def _start(self, group: Group) -> None:
        self._tasks[group] = {asyncio.create_task(self._produce(group, r)) for r in group.rollouts}

    async def _produce(self, group: Group, rollout: Rollout) -> None:
        """Completes a rollout. The last of a group's tasks also hands the group to the buffer."""
        try:
            if not rollout.is_judged:
                on_progress = partial(self._record_progress, group, rollout)
                await self._runner.run(
                    self, group, rollout, lambda: self._buffer.version, on_progress
                )
            if len(tasks := self._tasks.get(group, set())) != 1:
                tasks.discard(asyncio.current_task())
                return
            await self._runner.finish_group(group, self._buffer.version)
            if group in self._tasks:
                self._record_progress(group, *group.rollouts)
                del self._tasks[group]
                self._buffer.add_judged(group)
                if self._runs_in_background:
                    self._admit()
                self._changed.set()
        except Exception as error:
            self._failure = self._failure or error
            self._changed.set()

    def _record_progress(self, group: Group, *rollouts: Rollout) -> None:
        if group in self._tasks:  # a judger can swallow the cancellation of an expired group
            self._journal.record_progress(group, *rollouts)

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
