"""An engine on a virtual clock. It jumps from one event to the next, over many decoding steps."""

import heapq
import math
from bisect import bisect_left
from dataclasses import dataclass, field

from xdapo.simulate.costs import Costs


@dataclass(eq=False)
class Sequence:
    """One response as a virtual engine sees it: a count of tokens, with no text."""

    group: int
    sibling: int
    length: int  # in tokens, once it has ended
    generated: int = 0  # not updated while it is running


@dataclass(eq=False)
class VirtualEngine:
    """Models continuous batching with a bounded KV cache.

    An event is the end of a sequence, or a preemption when the cache is full.
    """

    costs: Costs
    max_requests: int
    prompt_tokens: int
    clock: float = 0.0  # when its last decoding step ended
    busy_s: float = 0.0
    _steps: int = 0
    _cached: int = 0
    _last_group: int = -1
    # Heaps, of (the step that ends it, group, sibling, sequence) and (group, sibling, sequence).
    _running: list[tuple[int, int, int, Sequence]] = field(default_factory=list)
    _waiting: list[tuple[int, int, Sequence]] = field(default_factory=list)

    @property
    def requests(self) -> int:
        return len(self._running) + len(self._waiting)

    def add(self, sequences: list[Sequence], now: float) -> None:
        self._catch_up(now)
        for sequence in sequences:
            heapq.heappush(self._waiting, (sequence.group, sequence.sibling, sequence))
        self._admit()

    def next_event(self) -> float:
        """Returns the time of the next event, which is infinite if nothing is running."""
        return self.clock + self._seconds(self._steps_ahead()) if self._running else math.inf

    def run_to_event(self) -> list[Sequence]:
        """Advances to the next event, and returns the sequences that ended at it."""
        self._decode(self._steps_ahead())
        ended = []
        while self._running and self._running[0][0] == self._steps:
            ended.append(self._release(heapq.heappop(self._running)))
        if ended:
            self._admit()
        else:  # the cache is full: the youngest is preempted, and is prefilled again later
            last = max(self._running, key=lambda item: item[1:3])
            self._running.remove(last)
            heapq.heapify(self._running)
            heapq.heappush(self._waiting, (last[1], last[2], self._release(last)))
        return ended

    def interrupt(self, now: float) -> None:
        """Drops every request, each with its `generated` count brought up to date."""
        self._catch_up(now)
        for item in self._running:
            self._release(item)
        self._running, self._waiting, self._last_group = [], [], -1

    def _catch_up(self, now: float) -> None:
        """Decodes to the end of the step under way at `now`, but stops short of the next event."""
        if not self._running:
            self.clock = max(self.clock, now)
        elif now > self.clock:
            ahead = range(self._steps_ahead() - 1)
            self._decode(bisect_left(ahead, now - self.clock, key=self._seconds))

    def _steps_ahead(self) -> int:
        """Returns the number of decoding steps until the next event."""
        count, to_end = len(self._running), self._running[0][0] - self._steps
        room = (self.costs.cached_tokens - self._cached) // count
        return max(min(to_end, room), 0) if count > 1 else to_end

    def _seconds(self, steps: int) -> float:
        """Returns how long that many decoding steps of the running sequences take."""
        costs, count = self.costs, len(self._running)
        cached = self._cached + count * (steps - 1) / 2  # on average
        return steps * (costs.decode_s + costs.sequence_s * count + costs.cached_token_s * cached)

    def _decode(self, steps: int) -> None:
        self._work(self._seconds(steps))
        self._steps += steps
        self._cached += steps * len(self._running)

    def _work(self, seconds: float) -> None:
        self.clock += seconds
        self.busy_s += seconds

    def _admit(self) -> None:
        """Prefills waiting sequences, lowest group first, while they fit."""
        costs = self.costs
        while self._waiting and len(self._running) < min(self.max_requests, costs.sequences):
            group, sibling, sequence = self._waiting[0]
            size = self.prompt_tokens + sequence.generated
            if self._running and self._cached + size > costs.cached_tokens:
                return
            heapq.heappop(self._waiting)
            prompt = 0 if group == self._last_group else self.prompt_tokens  # siblings share it
            self._work(costs.prefill_token_s * (prompt + sequence.generated))
            self._cached, self._last_group = self._cached + size, group
            end = self._steps + sequence.length - sequence.generated
            heapq.heappush(self._running, (end, group, sibling, sequence))

    def _release(self, item: tuple[int, int, int, Sequence]) -> Sequence:
        """Frees the cache of a sequence that has stopped running, and counts its tokens."""
        end, _, _, sequence = item
        sequence.generated = sequence.length - (end - self._steps)
        self._cached -= self.prompt_tokens + sequence.generated
        return sequence
