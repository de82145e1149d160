"""Responses as the rows of `samples/`. docs/runs.md describes each key."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from xdapo.envs.decoding import ResponseDecoder
from xdapo.types import Group, Rollout

SampleRow = dict[str, Any]


@dataclass(frozen=True)
class SampleFormatter:
    """Turns rollouts into rows that a person or the dashboard can read."""

    decoder: ResponseDecoder
    counts_turns: bool = False  # only a run with an environment has the key `turns`

    def rows(self, samples: Iterable[tuple[Group, Rollout, str]]) -> Iterator[SampleRow]:
        """Yields a row for each rollout, which comes with its group and its fate."""
        for group, rollout, fate in samples:
            verdict, text = rollout.verdict, self.decoder.response(rollout)
            row = {
                "problem_id": group.problem.id,
                "group": group.number,
                "problem": group.problem.question,
                "gold": group.problem.answer,
                "response": text,
                "answer": verdict.answer if verdict else None,
                "correct": verdict.correct if verdict else None,
                "reward": verdict.reward if verdict else None,
                "parts": dict(verdict.parts) if verdict else {},
                "error": rollout.error,
                "finish": rollout.finish,
                "tokens": len(rollout.ids),
                "versions": rollout.versions,
                "version_starts": self._version_starts(rollout, text),
                "fate": fate,
            }
            if self.counts_turns:
                row["turns"] = len(rollout.observations) + 1
            yield row

    def _version_starts(self, rollout: Rollout, text: str) -> list[int]:
        """Returns where in the text each weight version's part begins.

        A character whose tokens come from two versions belongs to the later one.
        """
        cuts = [0, *accumulate(tokens for _, tokens in rollout.versions)][:-1]
        prefixes = (self.decoder.decode(rollout.ids[:cut]) if cut else "" for cut in cuts)
        return [_common_prefix_length(prefix, text) for prefix in prefixes]


def _common_prefix_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))
