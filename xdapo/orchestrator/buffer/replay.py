"""The replay buffer and its scheduling rules. Each group is trained on in one step only.

It is synchronous code with no clock, torch or I/O, so tests drive the very code that runs.
A group is one prompt with its sibling rollouts, and it moves like this:

    source --admit--> open --add_judged--> ready --take_batch--> training --finish_step--> trained
                                  |
                                  +--> filtered or failed

An open or ready group that has grown too stale is reset: its tokens expire, and it is admitted
again with nothing generated.
"""

import math
from bisect import bisect, insort
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from xdapo.config import Colocated, Disaggregated, DynamicSampling, Synchronous
from xdapo.errors import RunError
from xdapo.orchestrator.buffer.filtering import classify, diagnose
from xdapo.orchestrator.buffer.keep_rate import KeepRate, LowSignalDetector
from xdapo.orchestrator.buffer.ledger import GroupFate, Ledger
from xdapo.types import Fate, FilterResult, Group, Problem

_MAX_POOL_STEPS = 8


class GroupSource(Protocol):
    """Draws the problems that the buffer admits. The samplers of `xdapo.data` implement it."""

    drawn: int  # the number of the next turn; one in which a problem rests gives no group

    @property
    def is_used_up(self) -> bool:
        """Whether there is nothing more to draw."""

    def expected_draws(self) -> float | None:
        """Estimates the number of draws left, or returns None if there is no end."""

    def draw(self, again: Problem | None = None) -> Group:
        """Returns the next group. `again` is the problem that this draw had before, if any."""

    def observe(self, judged: list[Group], steps: int) -> None:
        """Is told of the groups judged in each step, so that an adaptive sampler can learn."""

    def state(self) -> dict[str, Any]:
        """Returns all that decides later draws, apart from `drawn`."""

    def restore(self, state: dict[str, Any]) -> None: ...


@dataclass
class StepRecord:
    """The groups that were judged, and those that left the buffer, during one step."""

    judged: list[Group] = field(default_factory=list)
    outcomes: Counter[FilterResult] = field(default_factory=Counter)
    settled: list[GroupFate] = field(default_factory=list)
    rested: int = 0  # turns in which a problem was not drawn
    shortfall: str | None = None  # why dynamic sampling gave up on filling the batch


class ReplayBuffer:
    """Holds every group from its admission until it is trained on, filtered or expired.

    A step calls `admit` and `add_judged` until `take_batch` gives `prompts` groups, trains on them,
    and calls `finish_step`. `version` counts finished steps, and is the version of the weights.
    """

    def __init__(
        self,
        source: GroupSource,
        prompts: int,
        schedule: Colocated | Synchronous | Disaggregated,
        filter: DynamicSampling | None,
    ) -> None:
        self.version = 0
        self.ledger = Ledger()
        self.record = StepRecord()
        self.rate = KeepRate(floor=1 / filter.max_batches if filter else 1.0)
        self._source = source
        self._prompts = prompts
        self._oversample = schedule.oversample
        self._max_staleness = 0 if isinstance(schedule, Synchronous) else schedule.max_staleness
        self._partial_rollouts, self._tail_batch_size = True, None
        if isinstance(schedule, Colocated):
            self._partial_rollouts = schedule.partial_rollouts
            self._tail_batch_size = schedule.tail_batch
        self._filter = filter
        # With no filter only a failing judger drops groups, and it has a limit of its own.
        self._low_signal = LowSignalDetector(
            window=prompts * (filter.max_batches if filter else 1), needed=prompts if filter else 0
        )
        self._open: dict[int, Group] = {}  # by number: being generated or judged
        self._ready: dict[int, Group] = {}  # by number: kept, and waiting for a batch
        self._training: list[Group] = []
        self._retry_queue: list[tuple[int, Group]] = []  # (version when it expired, group)
        self._tail_batch: set[int] = set()  # the expired groups that this step waits for
        # With no staleness, the speed of judging must not change the batch.
        self._accepts_in_draw_order = (
            self._max_staleness == 0 and self._partial_rollouts and not self._tail_batch_size
        )
        self._deferred: dict[int, FilterResult] = {}  # of open groups whose turn has not come
        self._deferred_kept = 0
        # The numbers of the groups that would be too stale after this step.
        self._last_chance: set[int] = set()
        self._last_chance_open: list[int] = []  # highest first; some may have closed since
        self._last_chance_ready: list[int] = []  # in order
        self._draws_left = source.expected_draws()  # at the step's start, the pending included
        self._first_turn = source.drawn  # of this step

    def admit(self) -> list[Group]:
        """Returns the groups to start now: enough to expect a full batch, plus oversampling."""
        admitted = []
        while group := self._next_admission():
            self._open[group.number] = group
            self._low_signal.admit(group.number)
            admitted.append(group)
        return admitted

    def _next_admission(self) -> Group | None:
        """Returns the next group to start, or None. Expired ones go first, or in a tail batch."""
        if self._retry_queue and self._retry_queue[0][1].number in self._tail_batch:
            return self._retry_queue.pop(0)[1]
        if not self._has_room():
            return None
        if self._retry_queue and (self._tail_batch_size is None or self._source.is_used_up):
            return self._retry_queue.pop(0)[1]
        if self._source.is_used_up:
            return None
        turn = self._source.drawn
        group = self._source.draw()
        self.record.rested += group.number - turn
        return group

    def _has_room(self) -> bool:
        """Returns whether fewer groups are expected to be kept than the schedule aims for."""
        if self._low_signal.exhausted or (self._training and self._max_staleness == 0):
            return False
        kept = len(self._ready) + len(self._training)
        if not self._partial_rollouts and kept >= self._prompts:
            return False
        kept += self._deferred_kept
        expected = kept + self.rate.value * (len(self._open) - len(self._deferred))
        oversample = 0 if self._tail_batch else self._oversample
        target = self._prompts * (1 + oversample)
        return expected < target - 1e-9  # 10 * (1 + 0.1) is a hair above 11

    def add_judged(self, group: Group) -> None:
        """Takes back an open group once all of its rollouts have been judged."""
        outcome = classify(group, self._filter)
        if not self._accepts_in_draw_order:
            self._close(group, outcome)
            return
        self._deferred[group.number] = outcome
        if outcome is FilterResult.KEPT:
            self._deferred_kept += 1
        while (first := next(iter(self._open), None)) in self._deferred:
            if self._training or len(self._ready) == self._prompts or self._low_signal.exhausted:
                return
            if self._deferred[first] is FilterResult.KEPT:
                self._deferred_kept -= 1
            self._close(self._open[first], self._deferred.pop(first))

    def _close(self, group: Group, outcome: FilterResult) -> None:
        """Makes an open group ready, or drops it, according to its outcome."""
        del self._open[group.number]
        self._low_signal.record_outcome(group.number, outcome)
        group.filter_result = outcome
        self.record.judged.append(group)
        self.record.outcomes[outcome] += 1
        if outcome is FilterResult.KEPT:
            self._ready[group.number] = group
            if group.number in self._last_chance:
                insort(self._last_chance_ready, group.number)
        else:
            self._settle(group, Fate.FAILED if outcome is FilterResult.FAILED else Fate.FILTERED)

    def take_batch(self) -> list[Group] | None:
        """Returns the groups that this step trains on: first those on their last chance.

        It returns None while the step must wait, and an empty list once the data is used up.
        """
        exhausted = self._low_signal.exhausted if len(self._ready) < self._prompts else None
        if exhausted and self._filter and self._filter.on_exhausted == "stop":
            raise RunError(diagnose(exhausted, self._prompts, self.record.judged))
        drained = not self._open and not self._retry_queue and self._source.is_used_up
        if len(self._ready) < self._prompts and not exhausted and not drained:
            return None
        if self._must_wait():
            return None
        numbers = sorted(self._ready, key=lambda number: (number not in self._last_chance, number))
        batch = [self._ready[number] for number in numbers[: self._prompts]]
        if exhausted:
            self.record.shortfall = diagnose(exhausted, self._prompts, self.record.judged)
            if not batch:
                raise RunError(self.record.shortfall)
        if self._low_signal.exhausted:
            self._low_signal.restart()
        self._training = [self._ready.pop(group.number) for group in batch]
        return batch

    def _must_wait(self) -> bool:
        """Returns whether the batch must wait for a group that is still open.

        It is called at every verdict, so it must not walk through all the groups.
        """
        if self._accepts_in_draw_order:
            return False
        if not self._partial_rollouts or not self._ready:
            return bool(self._open)
        if self._tail_batch_size is not None:  # its groups are the first of those reset
            tail_not_started = (
                bool(self._retry_queue) and self._retry_queue[0][1].number in self._tail_batch
            )
            return tail_not_started or not self._open.keys().isdisjoint(self._tail_batch)
        while self._last_chance_open and self._last_chance_open[-1] not in self._open:
            self._last_chance_open.pop()
        if not self._last_chance_open:
            return False
        # The earliest of these would be in the batch, unless earlier ones fill that already.
        ready_ahead = bisect(self._last_chance_ready, self._last_chance_open[-1])
        return ready_ahead < self._prompts

    def _begin_step(self) -> None:
        """Decides which groups the new step must train on: its tail batch, and the oldest."""
        self._tail_batch = self._choose_tail()
        self._deferred_kept = 0
        limit = self._max_staleness or math.inf  # at 0 all are due, so none goes first
        groups = {**self._open, **self._ready}
        self._last_chance = {number for number, g in groups.items() if g.age(self.version) >= limit}
        self._last_chance_open = sorted(self._last_chance & self._open.keys(), reverse=True)
        self._last_chance_ready = sorted(self._last_chance & self._ready.keys())
        self.record.rested, self._first_turn = 0, self._source.drawn
        draws = self._source.expected_draws()
        self._draws_left = None if draws is None else draws + len(self.pending())

    def finish_step(self) -> StepRecord:
        """Marks the batch as trained, advances `version`, and returns the step's record.

        Groups that are now too stale expire, and start again from nothing.
        """
        for group in self._training:
            self._settle(group, Fate.TRAINED)
        self._training = []
        self.version += 1
        for group in sorted([*self._open.values(), *self._ready.values()], key=lambda g: g.number):
            if self._accepts_in_draw_order or group.age(self.version) > self._max_staleness:
                self._expire(group)
        if self._accepts_in_draw_order:
            self._retry_queue.sort(key=lambda item: item[1].number)
            if self._filter and self._filter.rest:
                self._give_back_spare_turns()
        record, self.record = self.record, StepRecord()
        self.rate.steps.append((record.outcomes[FilterResult.KEPT], len(record.judged)))
        self._source.observe(record.judged, self.version)
        self._begin_step()
        return record

    def _give_back_spare_turns(self) -> None:
        """Undoes the draws after the last that the step needed, so that they are made afresh.

        How many there were depends on timing, and the next step draws with other chances.
        """
        first = self._first_turn
        used = [group.number for group in self.record.judged if group.number >= first]
        self._source.drawn = max(used, default=first - 1) + 1
        self._retry_queue = [item for item in self._retry_queue if item[1].number < first]
        self.record.rested = self._source.drawn - first - len(used)

    def _expire(self, group: Group) -> None:
        for place in (self._open, self._ready, self._deferred):
            place.pop(group.number, None)
        self._low_signal.forget(group.number)
        self._settle(group, Fate.EXPIRED)
        self._retry_queue.append((self.version, group.reset()))

    def _choose_tail(self) -> set[int]:
        """Returns the numbers of the reset groups that make this step a tail batch, if any do."""
        size = self._tail_batch_size
        if size is None or not self._retry_queue:
            return set()
        if (
            len(self._retry_queue) < size
            and self.version - self._retry_queue[0][0] < _MAX_POOL_STEPS
        ):
            return set()
        return {group.number for _, group in self._retry_queue[: self._prompts]}

    def _settle(self, group: Group, fate: Fate) -> None:
        """Records that a group leaves the buffer with this fate."""
        settled = GroupFate(group, fate)
        self.ledger.settle(settled)
        self.record.settled.append(settled)

    def open_groups(self) -> list[Group]:
        return list(self._open.values())

    def pending(self) -> list[Group]:
        """Returns every group that was drawn and has not left the buffer for good."""
        reset = (group for _, group in self._retry_queue)
        return [*self._open.values(), *self._ready.values(), *self._training, *reset]

    def totals(self) -> dict[str, int]:
        """Returns the run's token counts by fate, checked against the number generated."""
        return self.ledger.balance(pending=sum(group.tokens for group in self.pending()))

    def steps_left(self) -> int | None:
        """Estimates the steps left, this one included, or returns None if data never ends.

        The estimate changes only between steps.
        """
        if self._draws_left is None:
            return None
        return math.ceil(self.rate.value * self._draws_left / self._prompts)

    def state(self) -> dict[str, Any]:
        """Returns all that the buffer knows between two steps, except the groups themselves."""
        return {
            "version": self.version,
            "drawn": self._source.drawn,
            "source": self._source.state(),
            "open": list(self._open),
            "ready": list(self._ready),
            "reset": [(version, group.number) for version, group in self._retry_queue],
            "totals": self.totals(),
            "rate": list(self.rate.steps),
            "dry_spell": self._low_signal.state(),
        }

    def restore(self, state: dict[str, Any], groups: Mapping[int, Group]) -> None:
        """Loads what `state` returned, given the pending groups by number."""
        self.version, self._source.drawn = state["version"], state["drawn"]
        self._source.restore(state.get("source", {}))
        self._open = {number: groups[number] for number in state["open"]}
        self._ready = {number: groups[number] for number in state["ready"]}
        self._retry_queue = [
            (version, groups[number].reset()) for version, number in state["reset"]
        ]
        self._begin_step()
        self.ledger = Ledger(state["totals"])
        self.rate.steps.clear()
        self.rate.steps.extend(state["rate"])
        self._low_signal.restore(state["dry_spell"])

    def reopen(self, group: Group) -> None:
        """Repeats an admission that the journal recorded after the restored state."""
        self._retry_queue = [item for item in self._retry_queue if item[1].number != group.number]
        self.record.rested += max(group.number - self._source.drawn, 0)
        self._source.drawn = max(self._source.drawn, group.number + 1)
        self._open[group.number] = group
        self._low_signal.admit(group.number)

    def expire_pending(self, is_same_data: bool, keep_totals: bool) -> None:
        """Expires every pending group, for a resume or a fork whose settings changed.

        With the same data each is drawn again, and new data starts at its first problem.
        """
        pending, drawn = sorted(self.pending(), key=lambda g: g.number), self._source.drawn
        for group in pending:
            self.ledger.settle(GroupFate(group, Fate.EXPIRED))
        self._open, self._ready, self._retry_queue = {}, {}, []
        if is_same_data:
            for group in pending:
                self._source.drawn = group.number
                again = self._source.draw(group.problem)
                again.chance = group.chance
                self._retry_queue.append((self.version, again))
        self._source.drawn = drawn if is_same_data else 0
        self._begin_step()
        if not keep_totals:
            self.ledger = Ledger()
        self._low_signal.restore({"run": [], "admitted": []})
