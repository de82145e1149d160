"""Responses as the rows of `samples/`. docs/runs.md describes each key."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from xdapo.orchestrator.setup import Plan
from xdapo.types import Group, Rollout

Sample = dict[str, Any]


def sample_rows(plan: Plan, samples: Iterable[tuple[Group, Rollout, str]]) -> Iterator[Sample]:
    """Each comes with its fate."""
    for group, rollout, fate in samples:
        verdict, text = rollout.verdict, plan.response_text(rollout)
        cuts = [0, *accumulate(tokens for _, tokens in rollout.versions)][:-1]
        yield {
            "problem_id": group.problem.id,
            "group": group.number,
            "problem": group.problem.messages[-1]["content"],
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
            "version_starts": [
                cut and _start(plan.model.decode(rollout.ids[:cut]), text) for cut in cuts
            ],
            "fate": fate,
            **({"turns": len(rollout.observations) + 1} if plan.environment else {}),
        }


def _start(before: str, text: str) -> int:
    """A cut within a character leaves that character to the later version."""
    pairs = enumerate(zip(before, text, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(before), len(text)))
