"""Groups and rollouts as records. Arrays are their little-endian bytes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xdapo.checkpoint.frames import Record
from xdapo.types import FinishReason, Group, Observation, Problem, Rollout, Verdict

_ARRAYS = {"ids": "<i4", "logprobs": "<f4", "mask": "?"}


def encode_progress(rollout: Rollout, start: int = 0, routed: int = 0) -> Record:
    """Encodes a rollout's tokens from `start` on, its routes from `routed` on, and its state."""
    verdict = rollout.verdict
    record: Record = {
        **{name: _view(getattr(rollout, name)[start:], kind) for name, kind in _ARRAYS.items()},
        "versions": list(rollout.versions),
        "finish": rollout.finish,
        "verdict": vars(verdict) | {"parts": dict(verdict.parts)} if verdict else None,
        "error": rollout.error,
    }
    if observations := [
        observation for observation in rollout.observations if observation.start >= start
    ]:
        record["replies"] = observations
    if rollout.routes is not None and len(routes := rollout.routes[routed:]):
        kind = f"<u{routes.itemsize}"
        record["routes"] = kind, routes.shape, _view(routes.reshape(-1), kind)
    return record


def apply_progress(rollout: Rollout, record: Record) -> int:
    """Adds an encoded part to a rollout, and returns how many generated tokens that added."""
    before = rollout.num_generated
    for name, kind in _ARRAYS.items():
        added = np.frombuffer(record[name], kind)
        setattr(rollout, name, np.concatenate([getattr(rollout, name), added]))
    rollout.versions = [(version, count) for version, count in record["versions"]]
    rollout.finish = FinishReason(record["finish"]) if record["finish"] else None
    rollout.verdict = Verdict(**record["verdict"]) if record["verdict"] else None
    rollout.error = record["error"]
    rollout.observations += tuple(
        Observation(*observation) for observation in record.get("replies", ())
    )
    if "routes" in record:
        kind, shape, values = record["routes"]
        rollout.add_routes(np.frombuffer(values, kind).reshape(shape))
    return rollout.num_generated - before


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
    }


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
    return Group(record["number"], problem, rollouts)


def _view(array: NDArray[Any], kind: str) -> memoryview:
    return np.ascontiguousarray(array, kind).view(np.uint8).data
