"""Finds the files that a source names: a file, a folder, a glob or a data set on the hub."""

import glob
import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from xdapo.config import Source
from xdapo.data.files import SUFFIXES, suffix
from xdapo.data.splits import Splits, choose_split, data_files, in_subset, splits_by_name
from xdapo.errors import InputError

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+", re.ASCII)

log = logging.getLogger(__name__)


class DataFile(NamedTuple):
    """One file of a source, or a folder that `save_to_disk` wrote."""

    path: Path
    name: str  # for messages
    key: str | None = None  # the list or sheet to take, if it has several


def is_on_hub(source: Source) -> bool:
    """Returns whether the source looks like `owner/name`, and is no local file or folder."""
    name = source.path if isinstance(source.path, str) else ""
    return bool(_HUB_NAME.fullmatch(name)) and not (
        suffix(name) in SUFFIXES or os.path.exists(name)
    )


def locate(source: Source, *, held_out: bool, is_legacy: bool = False) -> list[DataFile]:
    """Returns a source's files in name order, after fetching them if they are on the hub."""
    if is_on_hub(source):
        from xdapo.data.hub import fetch  # slow to import

        folder, names = fetch(source, held_out, is_legacy)
        log.info("%s: from the hub, %s", source.name, _first_few(names))
        return [DataFile(folder / name, f"{source.path}/{name}") for name in names]
    root = os.path.expanduser(str(source.path))
    if os.path.isdir(root):
        files = _files_under(root)
    elif os.path.exists(root):
        if source.subset:
            raise InputError(f"subset={source.subset} has no effect: {source.path} is one file")
        return [DataFile(Path(root), str(source.path), source.split)]
    elif files := [f for match in glob.glob(root, recursive=True) for f in _files_under(match)]:
        root = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])
    else:
        raise InputError(
            f"no data file {'matches' if glob.has_magic(root) else 'at'} {source.path}"
        )
    paths = {Path(os.path.relpath(file, root)).as_posix(): file for file in files}
    if not (names := data_files(paths, is_legacy)):
        raise InputError(f"{source.path} holds no file that ends in {', '.join(SUFFIXES)}")
    names = in_subset(source, names)
    if all(name.endswith(".arrow") for name in names) and (saved := _saved_splits(source)):
        return [DataFile(Path(name), name) for name in saved[choose_split(source, saved, held_out)]]
    splits = splits_by_name(source, names, is_legacy)
    chosen = splits[choose_split(source, splits)]
    left = _first_few(sorted(paths.keys() - chosen))
    log.info("%s: reading %s%s", source.name, _first_few(chosen), left and f"; not {left}")
    return [DataFile(Path(paths[name]), paths[name]) for name in chosen]


def _saved_splits(source: Source) -> Splits:
    """Returns the folder of each split, if `save_to_disk` wrote the source."""
    folder = Path(str(source.path), source.subset or "").expanduser()
    if (folder / "dataset_dict.json").exists():
        return {state.parent.name: [str(state.parent)] for state in folder.glob("*/state.json")}
    return {"train": [str(folder)]} if (folder / "state.json").exists() else {}


def _files_under(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    if not os.access(path, os.R_OK | os.X_OK):
        raise InputError(f"cannot read the folder {path}")
    names = [name for name in os.listdir(path) if not name.startswith(".")]
    return [file for name in names for file in _files_under(os.path.join(path, name))]


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
