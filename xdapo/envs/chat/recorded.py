"""Keeps the turns of an episode that was stopped, for its agent to get again when it is rerun."""

import copy
import hashlib
from collections import defaultdict
from itertools import groupby

from xdapo.envs.chat.request import ChatRequest
from xdapo.types import FinishReason, Generation, Ids, Rollout, TokenSequence


def request_digest(context: Ids, request: ChatRequest) -> str:
    """Returns a digest of what an agent has asked for: the tokens to continue, and how far."""
    limits = repr((request.max_tokens, request.stop)).encode()
    return hashlib.blake2b(context.tobytes() + limits, digest_size=8).hexdigest()


class RecordedTurns:
    """Holds the turns that a rollout has now, and hands each back once, for the same request."""

    def __init__(self, rollout: Rollout) -> None:
        self._turns: defaultdict[str, list[tuple[TokenSequence, int, int]]] = defaultdict(list)
        for sequence in map(copy.copy, rollout.sequences):  # the rollout is about to restart
            observations = sequence.observations
            starts = [0, *(observation.stop for observation in observations)]
            stops = [*(observation.start for observation in observations), len(sequence.ids)]
            for digest, start, stop in zip(sequence.requests, starts, stops, strict=False):
                if stop > start:
                    self._turns[digest].append((sequence, start, stop))

    def clear(self) -> None:
        self._turns.clear()

    def give_back(self, sequence: TokenSequence) -> int:
        """Appends the recorded tokens of the sequence's last request, and returns their number."""
        if not (turns := self._turns.get(sequence.requests[-1])):
            return 0
        old, start, stop = turns.pop(0)
        # An earlier turn's reason is not stored. If it did stop, its text shows that.
        finish = old.finish if stop == len(old.ids) else FinishReason.LENGTH
        versions = old.token_versions().tolist()
        for version, run in groupby(range(start, stop), key=versions.__getitem__):
            places = list(run)
            sequence.extend(Generation(old.ids[places], old.logprobs[places], version, finish))
        if old.routes is not None and old.own_prompt:
            num_read = len(old.own_prompt.ids) + stop - 1
            sequence.add_routes(old.routes[sequence.num_routed : num_read].copy())
        return stop - start
