"""Turns a response's token ids back into the text that judgers, environments and users see."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xdapo.types import FinishReason, Ids, Messages, Rollout


@dataclass(frozen=True)
class ResponseDecoder:
    """Decodes without the stop token, but with other special tokens: `</think>` may be one."""

    decode: Callable[[Ids], str]
    stop_ids: frozenset[int]
    special_ids: frozenset[int] = frozenset()

    def turn(self, ids: Ids, has_stopped: bool = True) -> str:
        """Returns the text of one assistant turn. One that was cut off has no stop token."""
        ends_in_stop = has_stopped and ids[-1] in self.stop_ids
        return self.decode(ids[:-1] if ends_in_stop else ids)

    def response(self, rollout: Rollout) -> str:
        """Returns the whole response, with the observations between its turns."""
        return self.turn(rollout.ids, rollout.finish is FinishReason.STOP)

    def last_turn(self, rollout: Rollout) -> str:
        """Returns the text that is judged. A tool's output must not pass for the model's answer."""
        return self.turn(rollout.turns()[-1], rollout.finish is FinishReason.STOP)

    def turns(self, rollout: Rollout, special_tokens: bool = True) -> Messages:
        """Returns the messages that follow the prompt: the model's turns, and the observations."""
        messages = []
        for ids, observation in zip(rollout.turns(), (*rollout.observations, None), strict=True):
            if special_tokens:
                text = self.turn(ids, bool(observation) or rollout.finish is FinishReason.STOP)
            else:
                text = self.decode(ids[~np.isin(ids, list(self.special_ids))])
            messages.append({"role": "assistant", "content": text})
            if observation:
                messages.append({"role": "user", "content": observation.text})
        return messages
