"""Turns a batch of groups into each rank's part of a step."""

from dataclasses import dataclass

from xdapo.config import Experiment
from xdapo.train.packing import Pack, deal_packs
from xdapo.train.samples import Batch, plan_update

# For each update, the packs to run; None if all of it is masked out.
Hand = list[list[Pack] | None]


@dataclass(frozen=True)
class Dealer:
    experiment: Experiment
    width: int  # the model's hidden size
    packs_sequences: bool
    hands: int = 1  # the ranks of a sequence-parallel team share one

    def deal(self, batch: Batch) -> list[Hand]:
        # The fallback keeps whole logits for backward, so it takes one response at a time.
        size = self.experiment.trainer.pack_tokens if self.packs_sequences else 0
        updates = [plan_update(part, self.experiment) for part in batch.updates]
        dealt = [
            deal_packs(update.samples, size, self.hands, self.width) if update.tokens else None
            for update in updates
        ]
        return [[packs[hand] if packs else None for packs in dealt] for hand in range(self.hands)]
