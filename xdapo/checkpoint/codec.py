"""Groups and rollouts as records. Arrays are their little-endian bytes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from xdapo.checkpoint.frames import Record
from xdapo.types import (
    FinishReason,
    Group,
    Observation,
    Problem,
    Prompt,
    Rollout,
    TokenSequence,
    Verdict,
)

_ARRAYS = {"ids": "<i4", "logprobs": "<f4", "mask": "?"}


class SequenceProgress(NamedTuple):
    """How much of a sequence is recorded."""

    tokens: int = 0
    routes: int = 0
    requests: int = 0
    has_prompt: bool = False
    finish: FinishReason | None = None

    @classmethod
    def of(cls, sequence: TokenSequence) -> Self:
        return cls(
            len(sequence.ids),
            sequence.num_routed,
            len(sequence.requests),
            sequence.own_prompt is not None,
            sequence.finish,
        )


class Progress(NamedTuple):
    """How much of a rollout is recorded. A new record holds only what goes beyond it."""

    sequences: tuple[SequenceProgress, ...] = (SequenceProgress(),)
    restarts: int = 0
    steps: int = 0
    outcome: Verdict | None = None
    verdict: Verdict | None = None  # its group can still lower it
    error: str | None = None

    @classmethod
    def of(cls, rollout: Rollout) -> Self:
        return cls(
            tuple(map(SequenceProgress.of, rollout.sequences)),
            rollout.restarts,
            len(rollout.step_rewards),
            rollout.outcome,
            rollout.verdict,
            rollout.error,
        )


NOTHING_RECORDED = Progress()


def encode_progress(rollout: Rollout, recorded: Progress = NOTHING_RECORDED) -> Record:
    """Encodes a rollout's state, and the tokens that it has gained since `recorded`."""
    if recorded.restarts != rollout.restarts:
        recorded = NOTHING_RECORDED
    record = _encode_sequence(rollout, recorded.sequences[0])
    record |= {"verdict": _encode_verdict(rollout.verdict), "error": rollout.error}
    later, known = [], dict(enumerate(recorded.sequences))
    for index, sequence in enumerate(rollout.later_sequences, start=1):
        if known.get(index) != SequenceProgress.of(sequence):
            added = _encode_sequence(sequence, known.get(index, SequenceProgress()))
            later.append({"index": index, "seed": sequence.seed, **added})
    episode = {
        "sequences": later,
        "last_sequence": rollout.last_sequence,
        "step_rewards": rollout.step_rewards,
        "outcome": _encode_verdict(rollout.outcome),
        "has_default_reward": rollout.has_default_reward,
        "restarts": rollout.restarts,
        "discarded": rollout.num_discarded,
    }
    return record | {key: value for key, value in episode.items() if value}


def apply_progress(rollout: Rollout, record: Record) -> int:
    """Adds an encoded part to a rollout, and returns how many generated tokens that added."""
    before = rollout.num_generated
    if (restarts := record.get("restarts", 0)) != rollout.restarts:
        rollout.restart()
        rollout.restarts = restarts
    _apply_to_sequence(rollout, record)
    for item in record.get("sequences", ()):
        if item["index"] == len(rollout.sequences):
            rollout.later_sequences += (TokenSequence(item["seed"], rollout.temperature),)
        _apply_to_sequence(rollout.sequences[item["index"]], item)
    rollout.verdict, rollout.error = _decode_verdict(record["verdict"]), record["error"]
    rollout.last_sequence = record.get("last_sequence", 0)
    rollout.step_rewards = tuple(record.get("step_rewards", ()))
    rollout.outcome = _decode_verdict(record.get("outcome"))
    rollout.has_default_reward = record.get("has_default_reward", False)
    rollout.num_discarded = record.get("discarded", 0)
    return rollout.num_generated - before


def _encode_sequence(sequence: TokenSequence, recorded: SequenceProgress) -> Record:
    start = recorded.tokens
    record: Record = {
        **{name: _view(getattr(sequence, name)[start:], kind) for name, kind in _ARRAYS.items()},
        "versions": list(sequence.versions),
        "finish": sequence.finish,
    }
    if sequence.own_prompt and not recorded.has_prompt:
        record["prompt"] = sequence.own_prompt.messages, _view(sequence.own_prompt.ids, "<i4")
    if observations := [item for item in sequence.observations if item.start >= start]:
        record["replies"] = observations
    if requests := sequence.requests[recorded.requests :]:
        record["requests"] = requests
    if sequence.routes is not None and len(routes := sequence.routes[recorded.routes :]):
        kind = f"<u{routes.itemsize}"
        record["routes"] = kind, routes.shape, _view(routes.reshape(-1), kind)
    return record


def _apply_to_sequence(sequence: TokenSequence, record: Record) -> None:
    for name, kind in _ARRAYS.items():
        added = np.frombuffer(record[name], kind)
        setattr(sequence, name, np.concatenate([getattr(sequence, name), added]))
    sequence.versions = [(version, count) for version, count in record["versions"]]
    sequence.finish = FinishReason(record["finish"]) if record["finish"] else None
    if "prompt" in record:
        messages, ids = record["prompt"]
        sequence.own_prompt = Prompt(messages, np.frombuffer(ids, "<i4").astype(np.int32))
    for start, stop, messages in record.get("replies", ()):
        if isinstance(messages, str):  # format 2 has the text of one user message
            messages = [{"role": "user", "content": messages}]
        sequence.observations += (Observation(start, stop, messages),)
    sequence.requests += tuple(record.get("requests", ()))
    if "routes" in record:
        kind, shape, values = record["routes"]
        sequence.add_routes(np.frombuffer(values, kind).reshape(shape))


def _encode_verdict(verdict: Verdict | None) -> Record | None:
    return vars(verdict) | {"parts": dict(verdict.parts)} if verdict else None


def _decode_verdict(record: Record | None) -> Verdict | None:
    return Verdict(**record) if record else None


def encode_group(group: Group) -> Record:
    """Encodes a group without copying its arrays, which are replaced but never changed."""
    problem = group.problem
    return {
        "number": group.number,
        "problem": {"id": problem.id, "messages": problem.messages, "answer": problem.answer},
        "prompt": _view(problem.prompt, "<i4"),
        "rollouts": [
            {"seed": rollout.seed, "temperature": rollout.temperature, **encode_progress(rollout)}
            | ({"bonus": rollout.progress_bonus} if rollout.progress_bonus else {})
            for rollout in group.rollouts
        ],
    } | ({"chance": group.chance} if group.chance < 1 else {})


def decode_group(record: Record, problems: Mapping[str, Problem]) -> Group:
    """Rebuilds a group. Its problem's other columns are not stored, and come from `problems`."""
    prompt = np.frombuffer(record["prompt"], "<i4").astype(np.int32)
    stored = {**record["problem"], "prompt": prompt}
    known = problems.get(stored["id"])
    rollouts = [Rollout(item["seed"], item["temperature"]) for item in record["rollouts"]]
    for rollout, item in zip(rollouts, record["rollouts"], strict=True):
        rollout.progress_bonus = item.get("bonus", 0.0)
        apply_progress(rollout, item)
    problem = replace(known, **stored) if known else Problem(**stored)
    return Group(record["number"], problem, rollouts, record.get("chance", 1.0))


def _view(array: NDArray[Any], kind: str) -> memoryview:
    return np.ascontiguousarray(array, kind).view(np.uint8).data
