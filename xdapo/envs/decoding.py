"""Turns a response's token ids back into the text that judgers, environments and users see."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xdapo.types import Ids, Messages, Rollout, TokenSequence


@dataclass(frozen=True)
class ResponseDecoder:
    """Decodes without the stop token, but with other special tokens: `</think>` may be one."""

    decode: Callable[[Ids], str]
    stop_ids: frozenset[int]
    special_ids: frozenset[int] = frozenset()

    def turn(self, ids: Ids) -> str:
        """Returns the text of one assistant turn."""
        return self.decode(ids[:-1] if self.ends_in_stop(ids) else ids)

    def ends_in_stop(self, ids: Ids) -> bool:
        return len(ids) > 0 and ids[-1] in self.stop_ids

    def response(self, sequence: TokenSequence) -> str:
        """Returns the whole response, with the observations between its turns."""
        return self.turn(sequence.ids)

    def last_turn(self, rollout: Rollout) -> str:
        """Returns the text that is judged. A tool's output must not pass for the model's answer."""
        return self.turn(rollout.final.last_turn())

    def turns(self, sequence: TokenSequence, special_tokens: bool = True) -> Messages:
        """Returns the messages that follow the prompt: the model's turns, and the observations."""
        messages = []
        for ids, observation in zip(sequence.turns(), (*sequence.observations, None), strict=True):
            if special_tokens:
                text = self.turn(ids)
            else:
                text = self.decode(ids[~np.isin(ids, list(self.special_ids))])
            messages.append({"role": "assistant", "content": text})
            if observation:
                messages += map(dict, observation.messages)
        return messages
