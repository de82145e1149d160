"""Tells from their names which of a data set's files belong to a subset and a split."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from xdapo.config import Source
from xdapo.data.files import SUFFIXES, suffix
from xdapo.errors import InputError

Splits = dict[str, list[str]]  # the names of each split's files

_ENDING = "(?:set|sets|data|dataset|split|mini|small|full|easy|hard|val|dev)?"
_SPLIT_WORDS = re.compile(
    rf"(?:(?P<train>train|training)|(?P<validation>val|valid|validation|dev)"
    rf"|(?P<test>tests?|testing|evals?|evaluation|heldout|holdout)){_ENDING}"
)
_LEGACY_SPLIT_WORDS = re.compile(  # these also take `evaluate` and `testimony` for splits
    r"(?P<train>train.*)|(?P<validation>(?:val|dev)(?:set)?|valid.*)"
    r"|(?P<test>(?:test|eval).*|held(?:out)?|holdout)"
)
_LEGACY_SUFFIX = re.compile(r".*\.(?:jsonl?|ndjson|csv|tsv|parquet)(?:\.gz)?", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_USUAL_NAMES = {"train": "train", "test": "test", "eval": "test"}
_USUAL_NAMES |= dict.fromkeys(("val", "valid", "validation", "dev"), "validation")
# What `datasets` keeps beside its data, and Excel beside an open workbook.
_METADATA = re.compile(r"(?:dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow|~\$.*")


def data_files(names: Iterable[str], is_legacy: bool) -> list[str]:
    """Returns, sorted, the names that have a data file's suffix and are not metadata."""
    kept = (name for name in names if not _METADATA.fullmatch(PurePosixPath(name).name))
    found = sorted(name for name in kept if suffix(name) in SUFFIXES)
    return [name for name in found if is_legacy and _LEGACY_SUFFIX.fullmatch(name)] or found


def splits_by_name(source: Source, names: list[str], is_legacy: bool) -> Splits:
    """Groups files into splits by words such as `train` or `test`; the last in a path counts.

    Files with no such word are `train`, unless others are named so. If the source wants a split of
    another name, that is the files that have that word.
    """
    splits: Splits = {}
    pattern, wanted = _LEGACY_SPLIT_WORDS if is_legacy else _SPLIT_WORDS, source.split
    for name in names:
        words = map(str.lower, _WORD.findall(re.sub("(?i)held.?out", "Heldout", name)))
        found = [str(match.lastgroup) for match in map(pattern.fullmatch, words) if match]
        splits.setdefault(found[-1] if found else "other", []).append(name)
    if wanted and wanted not in _USUAL_NAMES:  # such as 2024, or train_hard
        word = re.compile(rf"(?<![^\W_]){re.escape(wanted)}(?![^\W_])")
        matches = [files for split in splits.values() if (files := [*filter(word.search, split)])]
        if len(matches) == 1:  # else it would merge two splits
            return {wanted: matches[0]}
    if "other" in splits and "train" not in splits:
        splits["train"] = splits.pop("other")
    if wanted and not is_legacy and _USUAL_NAMES.get(wanted) not in splits:
        return splits_by_name(source, names, is_legacy=True)  # split=test finds evaluate.jsonl
    return splits


def in_subset(source: Source, names: list[str]) -> list[str]:
    """Returns the names within the folder that the source's `subset` names, if it names one."""
    chosen = [name for name in names if source.subset in name.split("/")[:-1]]
    if source.subset and not chosen:
        folders = ", ".join(sorted({part for name in names for part in name.split("/")[:-1]}))
        raise InputError(f"{source.path} has no subset {source.subset}; it has {folders or 'none'}")
    return chosen or names


def choose_split(source: Source, splits: Splits, held_out: bool | None = None) -> str:
    """Returns the split that the source names, or the only one.

    Of a published data set, `held_out` says whether to default to its test or its training split.
    """
    defaults = {None: [], False: ["train"], True: ["test", "validation"]}[held_out]
    if source.split:
        defaults = [source.split, _USUAL_NAMES.get(source.split, "")]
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
