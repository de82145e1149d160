"""Tells from their names which of a data set's files belong to a subset and a split."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from xdapo.config import Source
from xdapo.data.files import SUFFIXES, suffix
from xdapo.errors import InputError

Splits = dict[str, list[str]]  # the names of each split's files

_SPLIT_WORDS = {
    "train": re.compile(r"train.*"),
    "validation": re.compile(r"(?:val|dev)(?:set)?|valid.*"),
    "test": re.compile(r"(?:test|eval).*|held(?:out)?|holdout"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_USUAL_NAMES = {
    **{split: split for split in _SPLIT_WORDS},
    **dict.fromkeys(("val", "valid", "dev"), "validation"),
    "eval": "test",
}
_UNNAMED = "other"
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def data_files(names: Iterable[str]) -> list[str]:
    """Returns, sorted, the names that have a data file's suffix and are not metadata."""
    kept = (name for name in names if PurePosixPath(name).name not in _METADATA)
    return sorted(name for name in kept if suffix(name) in SUFFIXES)


def in_subset(source: Source, names: list[str]) -> list[str]:
    """Returns the names within the folder that the source's `subset` names, if it names one."""
    if not source.subset:
        return names
    if chosen := [name for name in names if source.subset in name.split("/")[:-1]]:
        return chosen
    folders = sorted({part for name in names for part in name.split("/")[:-1]})
    raise InputError(
        f"{source.path} has no subset {source.subset}; it has {', '.join(folders) or 'none'}"
    )


def splits_by_name(names: list[str], wanted: str | None) -> Splits:
    """Groups files into splits by words such as `train` or `test`; the last in a path counts.

    Files with no such word are `train`, unless others are named so. A `wanted` split of another
    name is the files that have that word.
    """
    splits: Splits = {}
    for name in names:
        found = (_split_of(word) for word in reversed(_WORD.findall(name)))
        splits.setdefault(next(filter(None, found), _UNNAMED), []).append(name)
    if wanted and wanted not in _USUAL_NAMES:  # such as 2024, or train_hard
        word = re.compile(rf"(?<![^\W_]){re.escape(wanted)}(?![^\W_])")
        matches = [list(filter(word.search, files)) for files in splits.values()]
        matches = [files for files in matches if files]
        if len(matches) == 1:  # else it would merge two splits
            return {wanted: matches[0]}
    if _UNNAMED in splits and "train" not in splits:
        splits["train"] = splits.pop(_UNNAMED)
    return splits


def _split_of(word: str) -> str | None:
    for split, pattern in _SPLIT_WORDS.items():
        if pattern.fullmatch(word.lower()):
            return split
    return None


def default_splits(*, held_out: bool) -> tuple[str, ...]:
    """Returns the splits of a published data set to look for, the likeliest first."""
    return ("test", "validation") if held_out else ("train",)


def choose_split(source: Source, splits: Splits, defaults: Sequence[str]) -> str:
    """Returns the split that the source names; else the only one, or the first of `defaults`."""
    if source.split:
        defaults = (source.split, _USUAL_NAMES.get(source.split, ""))
    elif len(splits) == 1:
        defaults = list(splits)
    for split in defaults:
        if split in splits:
            return split
    shown = ", ".join(f"{split} ({''.join(names[:1])})" for split, names in splits.items())
    if source.split:
        raise InputError(f"{source.path} has no split {source.split}; it has {shown}")
    raise InputError(
        f"{source.path} holds several splits, which are never merged: {shown}. "
        "Name the files of one, or choose it, as with split=train"
    )
