"""Responses as the rows of `samples/`. docs/runs.md describes each key."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from xdapo.envs.decoding import ResponseDecoder
from xdapo.types import Group, Messages, Rollout, TokenSequence

SampleRow = dict[str, Any]


@dataclass(frozen=True)
class SampleFormatter:
    """Turns rollouts into rows that a person or the dashboard can read."""

    decoder: ResponseDecoder
    has_turns: bool = False  # only a run with an `agent` has the keys `turns` and `conversation`

    def rows(self, samples: Iterable[tuple[Group, Rollout, str]]) -> Iterator[SampleRow]:
        """Yields a row for each rollout, which comes with its group and its fate."""
        for group, rollout, fate in samples:
            verdict, text = rollout.verdict, self.decoder.response(rollout.final)
            row = {
                "problem_id": group.problem.id,
                "group": group.number,
                "problem": rollout.as_posed(group.problem).question,
                "gold": group.problem.answer,
                "response": text,
                "answer": verdict.answer if verdict else None,
                "correct": verdict.correct if verdict else None,
                "reward": verdict.reward if verdict else None,
                "parts": dict(verdict.parts) if verdict else {},
                "error": rollout.error,
                "finish": rollout.finish,
                "tokens": rollout.length,
                "versions": rollout.final.versions,
                "version_starts": self._version_starts(rollout.final, text),
                "fate": fate,
            }
            if self.has_turns:
                row |= {"turns": rollout.num_turns, "conversation": self._conversation(rollout)}
            if rollout.num_discarded:
                row["expired_tokens"] = rollout.num_discarded
            yield row

    def _conversation(self, rollout: Rollout) -> Messages:
        """Returns the messages that follow the first prompt, with each step's reward."""
        messages = self.decoder.turns(rollout) if len(rollout.ids) else []
        own = (message for message in messages if message["role"] == "assistant")
        for message, reward in zip(own, rollout.step_rewards, strict=False):
            message["reward"] = reward
        for index, sequence in enumerate(rollout.later_sequences, start=1):
            assert sequence.own_prompt
            lines = (f"{m['role']}: {m['content']}" for m in sequence.own_prompt.messages)
            turns = [{"role": "user", "content": "\n".join(lines)}, *self.decoder.turns(sequence)]
            messages += [turn | {"sequence": index} for turn in turns]
        return messages

    def _version_starts(self, sequence: TokenSequence, text: str) -> list[int]:
        """Returns where in the text each weight version's part begins.

        A character whose tokens come from two versions belongs to the later one.
        """
        cuts = [0, *accumulate(tokens for _, tokens in sequence.versions)][:-1]
        prefixes = (self.decoder.decode(sequence.ids[:cut]) if cut else "" for cut in cuts)
        return [_common_prefix_length(prefix, text) for prefix in prefixes]


def _common_prefix_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))
