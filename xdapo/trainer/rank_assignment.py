"""Turns a batch of groups into each rank's part of a step."""

from dataclasses import dataclass

from xdapo.config import Experiment
from xdapo.trainer.packing import Pack, assign_packs
from xdapo.trainer.samples import plan_update
from xdapo.types import Batch

# For each update, the packs to run; None if all of it is masked out.
RankMicrobatches = list[list[Pack] | None]


@dataclass(frozen=True)
class RankAssigner:
    experiment: Experiment
    width: int  # the model's hidden size
    packs_sequences: bool
    hands: int = 1  # the ranks of a sequence-parallel team share one

    def assign_to_ranks(self, batch: Batch) -> list[RankMicrobatches]:
        # The fallback keeps whole logits for backward, so it takes one response at a time.
        size = self.experiment.trainer.pack_tokens if self.packs_sequences else 0
        updates = [plan_update(part, self.experiment) for part in batch.updates]
        dealt = [
            assign_packs(update.samples, size, self.hands, self.width) if update.tokens else None
            for update in updates
        ]
        return [[packs[rank] if packs else None for packs in dealt] for rank in range(self.hands)]
