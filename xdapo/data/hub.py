"""Fetches the files of one split of a data set on the Hugging Face hub, and no others.

They are read like any other files. The `datasets` library would guess types, and make 25 of "025".
"""

import glob
import logging
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
)
from huggingface_hub.repocard import metadata_load

from xdapo.config import Source
from xdapo.data.splits import (
    Splits,
    choose_split,
    data_files,
    default_splits,
    in_subset,
    splits_by_name,
)
from xdapo.errors import InputError

_CARD = "README.md"

log = logging.getLogger(__name__)


def fetch(source: Source, *, held_out: bool) -> tuple[Path, list[str]]:
    """Returns the folder in the cache, and the files' names. Once fetched, they work offline."""
    try:
        folder, names = _fetch(source, default_splits(held_out=held_out))
    except InputError:
        raise
    except Exception as error:
        cause = _cause(error)
        raise InputError(
            f"no data file at {source.path}, and as a name on the hub it fails: {cause}"
        ) from None
    shown = f"{names[0]}, ..." if len(names) > 1 else names[0]
    log.info("%s: from the hub, %s", source.name, shown)
    return folder, names


def _cause(error: BaseException) -> str:
    """Returns, in one line, why the hub's client failed."""
    if isinstance(error.__cause__, HfHubHTTPError):
        # The hub answered with an error, and only then was the cache tried.
        error = error.__cause__
    elif isinstance(error, LocalEntryNotFoundError | CachedRepoTreeNotFoundError):
        return (
            "the hub is out of reach, and the cache lacks it. "
            "`xdapo check CONFIG --download` fetches it on a machine with a network"
        )
    return " ".join(line for line in str(error).splitlines()[:3] if line)


def _fetch(source: Source, defaults: tuple[str, ...]) -> tuple[Path, list[str]]:
    # This also caches the list of files. The second name is in every repository, and spares one
    # that has no card a warning that nothing matched.
    repository = str(source.path)
    card = _download(repository, [_CARD, ".gitattributes"]) / _CARD
    tree = get_cached_repo_tree(repository, repo_type="dataset")
    names = data_files(file.path for file in tree if "/." not in f"/{file.path}")
    metadata = metadata_load(card) if card.exists() else None
    if metadata and (subsets := metadata.get("configs")):
        splits = _declared_splits(_choose_subset(source, subsets), names, source.split)
    else:
        splits = splits_by_name(in_subset(source, names), source.split)
    chosen = splits[choose_split(source, splits, defaults)] if splits else []
    if not chosen:
        raise InputError(f"{source.name} on the hub has no JSON, parquet, CSV or TSV files")
    return _download(repository, chosen), chosen


def _download(name: str, files: list[str]) -> Path:
    patterns = [glob.escape(file) for file in files]
    return Path(snapshot_download(name, repo_type="dataset", allow_patterns=patterns))


def _choose_subset(source: Source, subsets: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the card's entry for the source's subset; else for the only or the default one."""
    by_name = {str(subset.get("config_name", "default")): subset for subset in subsets}
    defaults = [name for name in by_name if len(by_name) == 1 or by_name[name].get("default")]
    name = source.subset or (defaults[0] if defaults else "default")
    if name not in by_name:
        lack = f"has no subset {name}" if source.subset else "needs a subset"
        raise InputError(f"{source.path} {lack}: choose one of {', '.join(by_name)}")
    return by_name[name]


def _declared_splits(subset: dict[str, Any], names: list[str], wanted: str | None) -> Splits:
    """Returns a subset's splits. Its `data_files` is patterns, splits with patterns, or absent."""
    folder = f"{subset['data_dir'].strip('/')}/" if subset.get("data_dir") else ""

    def matching(patterns: str | list[str]) -> list[str]:
        listed = [patterns] if isinstance(patterns, str) else patterns
        return [n for n in names if any(_matches(n, folder + pattern) for pattern in listed)]

    declared = subset.get("data_files")
    if not declared:
        return splits_by_name(matching("**"), wanted)
    if isinstance(declared, list) and isinstance(declared[0], dict):
        return {str(entry["split"]): matching(entry["path"]) for entry in declared}
    return splits_by_name(matching(declared), wanted)


def _matches(name: str, pattern: str) -> bool:
    """Returns whether a name matches a glob in which only `**` crosses a slash."""
    pattern = pattern.removeprefix("./")
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**/", "*"))
    return fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")
