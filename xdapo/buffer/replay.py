"""The replay buffer and its scheduling rules, which docs/algorithm.md numbers.

Plain synchronous code with no clock, torch or I/O: tests drive the very code that runs.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from xdapo.buffer.acceptance import AcceptanceRate, DrySpell
from xdapo.buffer.filtering import classify, diagnose
from xdapo.buffer.ledger import Ledger, Settled
from xdapo.config import Colocated, Disaggregated, DynamicSampling, Synchronous
from xdapo.errors import RunError
from xdapo.rollout import Fate, Group, Outcome

_MAX_POOL_STEPS = 8


class GroupSource(Protocol):
    @property
    def remaining(self) -> int | None: ...

    def draw(self) -> Group: ...


@dataclass
class StepRecord:
    """What passed through the buffer during one step."""

    judged: list[Group] = field(default_factory=list)
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    settled: list[Settled] = field(default_factory=list)
    shortfall: str | None = None  # why dynamic sampling gave up on filling the batch


class ReplayBuffer:
    def __init__(
        self,
        source: GroupSource,
        prompts: int,
        schedule: Colocated | Synchronous | Disaggregated,
        filter: DynamicSampling | None,
    ) -> None:
        if isinstance(schedule, Synchronous):
            schedule = Colocated(oversample=schedule.oversample, max_staleness=0)
        elif isinstance(schedule, Disaggregated):  # the same rules, with no pause for training
            schedule = Colocated(
                oversample=schedule.oversample, max_staleness=schedule.max_staleness
            )
        self.version = 0
        self.ledger = Ledger()
        self.record = StepRecord()
        self.rate = AcceptanceRate(floor=1 / filter.max_batches if filter else 1.0)
        self._source = source
        self._prompts = prompts
        self._schedule = schedule
        self._filter = filter
        # With no filter only a failing judger drops groups, and it has a limit of its own.
        self._dry_spell = DrySpell(
            window=prompts * (filter.max_batches if filter else 1), needed=prompts if filter else 0
        )
        self._open: dict[int, Group] = {}
        self._ready: dict[int, Group] = {}
        self._training: list[Group] = []
        self._reset: list[tuple[int, Group]] = []  # (version when reset, group), first in first out
        self._tail: set[int] = set()  # the pooled groups that this step waits for

    def admit(self) -> list[Group]:
        """Rule 1: the groups to start now."""
        admitted = []
        while group := self._next_admission():
            self._open[group.number] = group
            self._dry_spell.admit(group.number)
            admitted.append(group)
        return admitted

    def _next_admission(self) -> Group | None:
        if self._reset and self._reset[0][1].number in self._tail:
            return self._reset.pop(0)[1]
        if not self._has_room():
            return None
        if self._reset and (self._schedule.tail_batch is None or self._source.remaining == 0):
            return self._reset.pop(0)[1]
        return None if self._source.remaining == 0 else self._source.draw()

    def _has_room(self) -> bool:
        schedule = self._schedule
        if self._dry_spell.found or (self._training and schedule.max_staleness == 0):
            return False
        if (
            not schedule.partial_rollouts
            and len(self._ready) + len(self._training) >= self._prompts
        ):
            return False
        expected = len(self._ready) + len(self._training) + self.rate.value * len(self._open)
        target = self._prompts * (1 + (0 if self._tail else schedule.oversample))
        return expected < target - 1e-9  # 10 * (1 + 0.1) is a hair above 11

    def add_judged(self, group: Group) -> None:
        outcome = classify(group, self._filter)
        del self._open[group.number]
        self._dry_spell.judge(group.number, outcome)
        self.record.judged.append(group)
        self.record.outcomes[outcome] += 1
        if outcome is Outcome.KEPT:
            self._ready[group.number] = group
        else:
            self._settle(group, Fate.FAILED if outcome is Outcome.FAILED else Fate.FILTERED)

    def take_batch(self) -> list[Group] | None:
        """Rule 2: the step's groups. None while it must wait; empty once the data is used up."""
        dry = self._dry_spell.found if len(self._ready) < self._prompts else None
        if dry and self._filter and self._filter.on_exhausted == "stop":
            raise RunError(diagnose(dry, self._prompts))
        drained = self._source.remaining == 0 and not self._open and not self._reset
        if len(self._ready) < self._prompts and not dry and not drained:
            return None
        batch = sorted(self._ready.values(), key=self._precedence)[: self._prompts]
        if self._must_wait(batch):
            return None
        if dry:
            self.record.shortfall = diagnose(dry, self._prompts)
            if not batch:
                raise RunError(self.record.shortfall)
        if self._dry_spell.found:
            self._dry_spell.restart()
        self._training = [self._ready.pop(group.number) for group in batch]
        return batch

    def _precedence(self, group: Group) -> tuple[bool, int]:
        """Due groups first, then by number."""
        return group.age(self.version) < self._schedule.max_staleness, group.number

    def _must_wait(self, batch: list[Group]) -> bool:
        if not self._schedule.partial_rollouts or not batch:
            return bool(self._open)
        if self._schedule.tail_batch is not None:
            unjudged = [*self._open, *(group.number for _, group in self._reset)]
            return not self._tail.isdisjoint(unjudged)
        last = self._precedence(batch[-1]) if len(batch) == self._prompts else (True, 0)
        rivals = map(self._precedence, self._open.values())
        return any(not can_wait and (can_wait, number) < last for can_wait, number in rivals)

    def finish_step(self) -> StepRecord:
        """The batch is trained. Rule 3: groups that are now too old start again from nothing."""
        for group in self._training:
            self._settle(group, Fate.TRAINED)
        self._training = []
        self.version += 1
        for group in sorted([*self._open.values(), *self._ready.values()], key=lambda g: g.number):
            if group.age(self.version) > self._schedule.max_staleness:
                self._open.pop(group.number, None)
                self._ready.pop(group.number, None)
                self._dry_spell.forget(group.number)
                self._settle(group, Fate.EXPIRED)
                self._reset.append((self.version, group.reset()))
        self._tail = self._choose_tail()
        record, self.record = self.record, StepRecord()
        self.rate.finish_step(record.outcomes[Outcome.KEPT], len(record.judged))
        return record

    def _choose_tail(self) -> set[int]:
        size = self._schedule.tail_batch
        if size is None or not self._reset:
            return set()
        if len(self._reset) < size and self.version - self._reset[0][0] < _MAX_POOL_STEPS:
            return set()
        return {group.number for _, group in self._reset[: self._prompts]}

    def _settle(self, group: Group, fate: Fate) -> None:
        settled = Settled(group, fate)
        self.ledger.settle(settled)
        self.record.settled.append(settled)

    def pending(self) -> list[Group]:
        reset = (group for _, group in self._reset)
        return [*self._open.values(), *self._ready.values(), *self._training, *reset]

    def totals(self) -> dict[str, int]:
        return self.ledger.balance(pending=sum(group.tokens for group in self.pending()))

    def steps_left(self) -> int | None:
        """An estimate of the steps that the data still holds, the current one included."""
        if self._source.remaining is None:
            return None
        unjudged = self._source.remaining + len(self._open) + len(self._reset)
        groups = len(self._ready) + self.rate.value * unjudged
        return bool(self._training) + math.ceil(groups / self._prompts)
