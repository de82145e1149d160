"""The token ledger: every generated token is trained, filtered, expired, failed or pending."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from xdapo.types import Fate, Group, Rollout


@dataclass(frozen=True)
class GroupFate:
    """A group that has left the buffer, and what became of its tokens."""

    group: Group
    fate: Fate

    def fate_of(self, rollout: Rollout) -> Fate:
        """Returns the group's fate, unless this rollout's judger, environment or agent failed."""
        return Fate.FAILED if rollout.error is not None else self.fate


class Ledger:
    """Counts the tokens that were generated, and those that have met each fate."""

    def __init__(self, totals: Mapping[str, int] | None = None) -> None:
        totals = totals or defaultdict(int)
        # Counted as tokens leave the engine, independently of the counts that must match it.
        self.generated = totals["generated"]
        self._settled = {fate: totals[fate] for fate in Fate}

    def settle(self, settled: GroupFate) -> None:
        for rollout in settled.group.rollouts:
            self._settled[Fate.EXPIRED] += rollout.num_discarded
            self._settled[settled.fate_of(rollout)] += rollout.num_generated - rollout.num_discarded

    def balance(self, pending: int) -> dict[str, int]:
        """Returns the running totals, after checking that they add up to `generated`."""
        totals = {fate.value: tokens for fate, tokens in self._settled.items()}
        totals["pending"] = pending
        if sum(totals.values()) != self.generated:
            raise AssertionError(f"{self.generated} tokens were generated, but {totals} are known")
        return {"generated": self.generated, **totals}
