"""The replay buffer and its scheduling rules, which docs/algorithm.md numbers.

Plain synchronous code with no clock, torch or I/O: tests drive the very code that runs.
"""

import math
from bisect import bisect, insort
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from xdapo.config import Colocated, Disaggregated, DynamicSampling, Synchronous
from xdapo.errors import RunError
from xdapo.orchestrator.buffer.acceptance import AcceptanceRate, DrySpell
from xdapo.orchestrator.buffer.filtering import classify, diagnose
from xdapo.orchestrator.buffer.ledger import Ledger, Settled
from xdapo.types import Fate, Group, Outcome, Problem

_MAX_POOL_STEPS = 8


class GroupSource(Protocol):
    drawn: int  # the number of the next draw

    @property
    def remaining(self) -> int | None: ...

    def draw(self, again: Problem | None = None) -> Group: ...

    def observe(self, judged: list[Group], steps: int) -> None: ...

    def state(self) -> dict[str, Any]:
        """Whatever else than `drawn` decides its draws."""

    def restore(self, state: dict[str, Any]) -> None: ...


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
        # Rule 6: verdicts take effect by number, so that their timing decides nothing.
        self._is_in_order = (
            schedule.max_staleness == 0 and schedule.partial_rollouts and not schedule.tail_batch
        )
        self._early: dict[int, Outcome] = {}  # of open groups whose turn has not come
        self._early_kept = 0
        # The numbers of the groups that are due. That is settled when a step begins.
        self._due: set[int] = set()
        self._due_open: list[int] = []  # highest first; some may have closed since
        self._due_ready: list[int] = []  # in order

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
        kept = len(self._ready) + len(self._training) + self._early_kept
        expected = kept + self.rate.value * (len(self._open) - len(self._early))
        target = self._prompts * (1 + (0 if self._tail else schedule.oversample))
        return expected < target - 1e-9  # 10 * (1 + 0.1) is a hair above 11

    def add_judged(self, group: Group) -> None:
        outcome = classify(group, self._filter)
        if not self._is_in_order:
            self._close(group, outcome)
            return
        self._early[group.number] = outcome
        self._early_kept += outcome is Outcome.KEPT
        while (first := next(iter(self._open), None)) in self._early:
            if self._training or len(self._ready) == self._prompts or self._dry_spell.found:
                return
            self._early_kept -= self._early[first] is Outcome.KEPT
            self._close(self._open[first], self._early.pop(first))

    def _close(self, group: Group, outcome: Outcome) -> None:
        del self._open[group.number]
        self._dry_spell.judge(group.number, outcome)
        self.record.judged.append(group)
        self.record.outcomes[outcome] += 1
        if outcome is Outcome.KEPT:
            self._ready[group.number] = group
            if group.number in self._due:
                insort(self._due_ready, group.number)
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
        if self._must_wait():
            return None
        numbers = sorted(self._ready, key=lambda number: (number not in self._due, number))
        batch = [self._ready[number] for number in numbers[: self._prompts]]
        if dry:
            self.record.shortfall = diagnose(dry, self._prompts)
            if not batch:
                raise RunError(self.record.shortfall)
        if self._dry_spell.found:
            self._dry_spell.restart()
        self._training = [self._ready.pop(group.number) for group in batch]
        return batch

    def _must_wait(self) -> bool:
        """It is asked at every verdict, so it must not walk through all the groups."""
        if self._is_in_order:
            return False
        if not self._schedule.partial_rollouts or not self._ready:
            return bool(self._open)
        if self._schedule.tail_batch is not None:  # its groups are the first of those reset
            is_pooled = bool(self._reset) and self._reset[0][1].number in self._tail
            return is_pooled or not self._open.keys().isdisjoint(self._tail)
        while self._due_open and self._due_open[-1] not in self._open:
            self._due_open.pop()
        return bool(self._due_open) and bisect(self._due_ready, self._due_open[-1]) < self._prompts

    def _begin_step(self) -> None:
        self._tail = self._choose_tail()
        self._early_kept = 0
        limit = self._schedule.max_staleness or math.inf  # at 0 all are due, so none goes first
        groups = {**self._open, **self._ready}
        self._due = {number for number, g in groups.items() if g.age(self.version) >= limit}
        self._due_open = sorted(self._due & self._open.keys(), reverse=True)
        self._due_ready = sorted(self._due & self._ready.keys())

    def finish_step(self) -> StepRecord:
        """The batch is trained. Rule 3: groups that are now too old start again from nothing."""
        for group in self._training:
            self._settle(group, Fate.TRAINED)
        self._training = []
        self.version += 1
        for group in sorted([*self._open.values(), *self._ready.values()], key=lambda g: g.number):
            if self._is_in_order or group.age(self.version) > self._schedule.max_staleness:
                self._expire(group)
        if self._is_in_order:
            self._reset.sort(key=lambda item: item[1].number)
        self._begin_step()
        record, self.record = self.record, StepRecord()
        self.rate.steps.append((record.outcomes[Outcome.KEPT], len(record.judged)))
        self._source.observe(record.judged, self.version)
        return record

    def _expire(self, group: Group) -> None:
        for place in (self._open, self._ready, self._early):
            place.pop(group.number, None)
        self._dry_spell.forget(group.number)
        self._settle(group, Fate.EXPIRED)
        self._reset.append((self.version, group.reset()))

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

    def open_groups(self) -> list[Group]:
        return list(self._open.values())

    def pending(self) -> list[Group]:
        reset = (group for _, group in self._reset)
        return [*self._open.values(), *self._ready.values(), *self._training, *reset]

    def totals(self) -> dict[str, int]:
        return self.ledger.balance(pending=sum(group.tokens for group in self.pending()))

    def steps_left(self) -> int | None:
        """An estimate, the current step included. It changes only between steps."""
        if self._source.remaining is None:
            return None
        draws = self._source.remaining + len(self.pending()) + len(self.record.settled)
        return math.ceil(self.rate.value * draws / self._prompts)

    def state(self) -> dict[str, Any]:
        """Between two steps, this and the pending groups are all that the buffer knows."""
        return {
            "version": self.version,
            "drawn": self._source.drawn,
            "source": self._source.state(),
            "open": list(self._open),
            "ready": list(self._ready),
            "reset": [(version, group.number) for version, group in self._reset],
            "totals": self.totals(),
            "rate": list(self.rate.steps),
            "dry_spell": self._dry_spell.state(),
        }

    def restore(self, state: dict[str, Any], groups: Mapping[int, Group]) -> None:
        self.version, self._source.drawn = state["version"], state["drawn"]
        self._source.restore(state.get("source", {}))
        self._open = {number: groups[number] for number in state["open"]}
        self._ready = {number: groups[number] for number in state["ready"]}
        self._reset = [(version, groups[number].reset()) for version, number in state["reset"]]
        self._begin_step()
        self.ledger = Ledger(state["totals"])
        self.rate.steps.clear()
        self.rate.steps.extend(state["rate"])
        self._dry_spell.restore(state["dry_spell"])

    def reopen(self, group: Group) -> None:
        """Repeats an admission that was made after the restored state."""
        self._reset = [item for item in self._reset if item[1].number != group.number]
        self._source.drawn = max(self._source.drawn, group.number + 1)
        self._open[group.number] = group
        self._dry_spell.admit(group.number)

    def start_afresh(self, is_same_data: bool, keep_totals: bool) -> None:
        """For new settings: each pending draw is made again, or new data starts at its first."""
        pending, drawn = sorted(self.pending(), key=lambda g: g.number), self._source.drawn
        for group in pending:
            self.ledger.settle(Settled(group, Fate.EXPIRED))
        self._open, self._ready, self._reset = {}, {}, []
        for group in pending if is_same_data else ():
            self._source.drawn = group.number
            self._reset.append((self.version, self._source.draw(group.problem)))
        self._source.drawn = drawn if is_same_data else 0
        self._begin_step()
        self.ledger = self.ledger if keep_totals else Ledger()
        self._dry_spell.restore({"run": [], "admitted": []})
