"""Turns a batch of groups into each rank's microbatches, balanced so that no rank waits long."""

import math
from dataclasses import dataclass

from xdapo.config import Experiment
from xdapo.trainer.packing import Pack, fill_packs
from xdapo.trainer.samples import Sample, plan_update
from xdapo.types import Batch

# One rank's packs for each update of a step. None is an update whose tokens are all masked out.
PacksByUpdate = list[list[Pack] | None]

_SEARCH_STEPS = 10


@dataclass(frozen=True)
class RankAssigner:
    """Splits each step's batch among the data-parallel ranks.

    A sequence-parallel group counts as one of them, since its ranks run the same packs.
    """

    experiment: Experiment
    hidden_size: int  # the model's, for the cost of attention
    packs_sequences: bool  # False on the fallback
    data_parallel_size: int = 1

    def assign_to_ranks(self, batch: Batch) -> list[PacksByUpdate]:
        """Returns the microbatches of each data-parallel rank."""
        # The fallback keeps whole logits for backward, so it takes one response at a time.
        pack_tokens = self.experiment.trainer.pack_tokens if self.packs_sequences else 0
        by_rank: list[PacksByUpdate] = [[] for _ in range(self.data_parallel_size)]
        for groups in batch.minibatches:
            update = plan_update(groups, self.experiment)
            packs = assign_packs(update.samples, pack_tokens, len(by_rank), self.hidden_size)
            for packs_by_update, rank_packs in zip(by_rank, packs, strict=True):
                packs_by_update.append(rank_packs if update.tokens else None)
        return by_rank


def assign_packs(
    samples: list[Sample], pack_tokens: int, data_parallel_size: int, hidden_size: int
) -> list[list[Pack]]:
    """Returns one update's packs for each rank: equally many, of which some may be empty.

    The ranks wait for each other in every forward and backward pass. So it is the packs that run
    at the same time that must take equally long, and not each rank's total.
    """
    packs = fill_packs(samples, pack_tokens, hidden_size)
    count = math.ceil(len(packs) / data_parallel_size) * data_parallel_size
    if packs and data_parallel_size > 1:
        # Bisect for the lowest limit on a pack's work with which `count` packs are still enough.
        low, high = 0.0, max(pack.work for pack in packs)
        for _ in range(_SEARCH_STEPS):
            middle = (low + high) / 2
            trial = fill_packs(samples, pack_tokens, hidden_size, max_work=middle)
            if len(trial) <= count:
                packs, high = trial, middle
            else:
                low = middle
        packs.sort(key=lambda pack: -pack.work)
    packs += [Pack() for _ in range(count - len(packs))]
    return [packs[rank::data_parallel_size] for rank in range(data_parallel_size)]
