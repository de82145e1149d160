"""The settings that a run is stored with, and how those of a later launch differ from them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xdapo.checkpoint.fingerprint import as_json, digest, legacy_descriptions
from xdapo.checkpoint.frames import Record
from xdapo.config import Experiment
from xdapo.config.resuming import OnResume, resume_mark
from xdapo.types import Problem

_DATA = "the training data"  # stands for a field's name: the data is compared by its digest
_UNSET = object()


@dataclass(frozen=True)
class Change:
    """One setting that differs between a stored run and this launch."""

    path: tuple[str, ...]
    old: Any
    new: Any

    @property
    def field(self) -> str:
        """The setting's dotted path, as an override writes it."""
        return ".".join(self.path)

    @property
    def alters_learning(self) -> bool:
        """Whether the change alters what is learnt, and so must be accepted by the user."""
        return resume_mark(Experiment, self.path) is not OnResume.FREE

    @property
    def alters_replay(self) -> bool:
        """Whether a step in the journal would be trained differently after the change."""
        return resume_mark(Experiment, self.path) is OnResume.REPLAYED

    def __str__(self) -> str:
        if self.field == _DATA:
            return f"{_DATA}: other problems, prompts, answers, columns or weights"
        old, new = ("unset" if v is _UNSET else json.dumps(v) for v in (self.old, self.new))
        return f"{self.field}: {old} -> {new}"


class Settings:
    """This launch's config and a digest of its data, in the form in which a run stores them.

    `record` goes into config.json, and `text`, its JSON, into checkpoints and the journal.
    """

    def __init__(self, experiment: Experiment, data_digest: str, problems: list[Problem]) -> None:
        values = experiment.model_dump()
        self.record: Record = {
            "experiment": as_json(values),
            "data_digest": data_digest,
            "order_digest": digest(" ".join(problem.id for problem in problems)),
        }
        self.text = json.dumps(self.record)  # msgpack has no room for a config's large integers
        self._not_default = as_json(experiment.model_dump(exclude_defaults=True))
        self._legacy_descriptions = legacy_descriptions(values)

    def changes_since(self, old: Record) -> list[Change]:
        """Returns each difference from a stored record, which an older release may have written."""
        stored = self._with_current_descriptions(old["experiment"])
        changes = list(_compare((), stored, self.record["experiment"], self._not_default))
        if old["data_digest"] != self.record["data_digest"]:
            changes.append(Change((_DATA,), old["data_digest"], self.record["data_digest"]))
        return changes

    def has_problems_of(self, old: Record) -> bool:
        """Returns whether a stored record is of the same problems, in the same order."""
        return bool(old["order_digest"] == self.record["order_digest"])

    def _with_current_descriptions(self, stored: Any) -> Any:
        """Returns stored JSON with today's description of each function that has not changed."""
        if isinstance(stored, dict):
            return {key: self._with_current_descriptions(item) for key, item in stored.items()}
        if isinstance(stored, list):
            return [self._with_current_descriptions(item) for item in stored]
        if isinstance(stored, str):
            for pattern, description in self._legacy_descriptions.items():
                if re.fullmatch(pattern, stored):
                    return description
        return stored


def _compare(path: tuple[str, ...], old: Any, new: Any, not_default: Any) -> Iterator[Change]:
    """Yields the differences between two JSON values, each at its innermost path.

    `not_default` is the part of `new` that differs from the config's defaults.
    """
    if _is_list_of_sections(old) and _is_list_of_sections(new) and len(old) == len(new):
        old, new, not_default = (dict(enumerate(items or ())) for items in (old, new, not_default))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield Change(path, old, new)
        return
    if not isinstance(not_default, dict):
        not_default = {}
    is_same_kind = old.get("kind") == new.get("kind")
    if is_same_kind and new.get("kind") == "weighted":  # the first judger decides what is correct
        old_order, new_order = list(old["judgers"]), list(new["judgers"])
        if old_order != new_order and set(old_order) == set(new_order):
            yield Change((*path, "judgers"), old_order, new_order)
    for key in old | new:
        if not is_same_kind and not (key in old and key in new):
            continue  # the change of kind stands for the fields that only one kind has
        if key not in old and key not in not_default:
            continue  # a field that the run's release lacked is no change while it has its default
        yield from _compare(
            (*path, str(key)), old.get(key, _UNSET), new.get(key, _UNSET), not_default.get(key)
        )


def _is_list_of_sections(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
