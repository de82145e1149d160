"""Keeps the turns of an episode that was stopped, for its agent to get again when it is rerun."""

import hashlib
from collections import defaultdict
from itertools import groupby

import numpy as np

from xdapo.engine.protocol import SamplingParams
from xdapo.types import FinishReason, Generation, Ids, Rollout, TokenSequence


def request_digest(context: Ids, sampling: SamplingParams) -> str:
    """Returns a digest of all that decides a turn, apart from the weights and chance."""
    limits = repr((sampling.max_tokens, sampling.stop_strings)).encode()
    return hashlib.blake2b(context.tobytes() + limits, digest_size=8).hexdigest()


class RecordedTurns:
    """Restarts a rollout, and hands each of its turns back once, for the very same request."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout
        self._turns: defaultdict[str, list[tuple[TokenSequence, int, int]]] = defaultdict(list)
        if not rollout.requests:
            return
        for sequence in (Rollout(**vars(rollout)), *rollout.later_sequences):
            starts = [0, *(observation.stop for observation in sequence.observations)]
            stops = [
                *(observation.start for observation in sequence.observations),
                len(sequence.ids),
            ]
            for digest, start, stop in zip(sequence.requests, starts, stops, strict=True):
                if stop > start:
                    self._turns[digest].append((sequence, start, stop))
        rollout.restart()

    def clear(self) -> None:
        self._turns.clear()

    def give_back(self, sequence: TokenSequence) -> None:
        """Appends the recorded tokens of the sequence's last request, if there are any."""
        if not (turns := self._turns.get(sequence.requests[-1])):
            return
        old, start, stop = turns.pop(0)
        # Whether the turn stopped or was cut is told from its text, so either reason will do.
        finish = old.finish if stop == len(old.ids) else FinishReason.STOP
        for version, run in groupby(old.token_versions()[start:stop].tolist()):
            part = slice(start, start := start + len(list(run)))
            sequence.extend(Generation(old.ids[part], old.logprobs[part], version, finish))
            self._rollout.num_discarded -= part.stop - part.start
        if old.routes is not None:
            assert old.own_prompt
            num_read = len(old.own_prompt.ids) + stop - 1
            sequence.add_routes(np.array(old.routes[sequence.num_routed : num_read]))
