"""What a run was started with, and how a later start differs from that."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xdapo.checkpoint.describe import as_json, digest
from xdapo.checkpoint.frames import Record
from xdapo.config import Experiment
from xdapo.types import Problem

_DATA = "the training data"
# These change how fast, where or for how long a run learns, or what it reports. Any field that is
# not listed counts as changing what is learnt. The data's fields count through its digest.
_NEUTRAL = re.compile(
    r"name|steps|epochs|work_dir|(data|resources|evaluator|checkpoint|trackers)(\..*)?"
    r"|engine(?!\.quantization)(\..*)?|agent\.(workers|timeout_s)"
    r"|model\.(trust_remote_code|lora\.export|kernels|allow_fallback)"
    r"|schedule\.trainers|filter\.max_batches|loss\.(mode|chunk_tokens)"
    r"|judger\.(.*\.)?(workers|timeout_s|max_error_rate)"
    r"|trainer\.(pack_tokens|activation_checkpointing|sequence_parallel|offload|compile)"
    r"|trainer\.(checkpointed_layers|offload_optimizer|profile_step)"
)
# What the trainer reads that the journal does not hold.
_REPLAYED = re.compile(r"(model|loss)(\..*)?|overlong(\.filter)?|trainer\.(?!lr|warmup|updates).*")
_UNSET = object()


@dataclass(frozen=True)
class Change:
    field: str
    old: Any
    new: Any

    @property
    def alters_learning(self) -> bool:
        return not _NEUTRAL.fullmatch(self.field)

    @property
    def alters_replay(self) -> bool:
        return self.alters_learning and bool(_REPLAYED.fullmatch(self.field))

    def __str__(self) -> str:
        if self.field == _DATA:
            return f"{_DATA}: other problems, prompts, answers, columns or weights"
        old, new = ("unset" if v is _UNSET else json.dumps(v) for v in (self.old, self.new))
        return f"{self.field}: {old} -> {new}"


class Settings:
    def __init__(self, experiment: Experiment, data_digest: str, problems: list[Problem]) -> None:
        self.record: Record = {
            "experiment": as_json(experiment.model_dump()),
            "data_digest": data_digest,
            "order_digest": digest(" ".join(problem.id for problem in problems)),
        }
        self.text = json.dumps(self.record)  # msgpack has no room for a config's large integers
        self._not_default = as_json(experiment.model_dump(exclude_defaults=True))

    def changes_since(self, old: Record) -> list[Change]:
        experiment, data = self.record["experiment"], self.record["data_digest"]
        changes = list(_compare("", old["experiment"], experiment, self._not_default))
        return changes + [Change(_DATA, old["data_digest"], data)] * (old["data_digest"] != data)

    def has_problems_of(self, old: Record) -> bool:
        return bool(old["order_digest"] == self.record["order_digest"])


def _compare(field: str, old: Any, new: Any, not_default: Any) -> Iterator[Change]:
    if _holds_sections(old) and _holds_sections(new) and len(old) == len(new):
        old, new, not_default = (dict(enumerate(items or ())) for items in (old, new, not_default))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield Change(field, old, new)
        return
    given = not_default if isinstance(not_default, dict) else {}
    is_same_kind = old.get("kind") == new.get("kind")
    if is_same_kind and new.get("kind") == "weighted":  # the first judger decides what is correct
        before, now = list(old["judgers"]), list(new["judgers"])
        if before != now and set(before) == set(now):
            yield Change(f"{field}.judgers", before, now)
    for key in old | new:
        # A field that the run's release lacked is no change while it has its default.
        if (key in old and key in new) or (is_same_kind and (key in old or key in given)):
            values = old.get(key, _UNSET), new.get(key, _UNSET), given.get(key)
            yield from _compare(f"{field}.{key}".lstrip("."), *values)


def _holds_sections(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
