"""Finds the files that a source names: a file, a folder, a glob or a data set on the hub."""

import glob
import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from xdapo.config import Source
from xdapo.data.files import SUFFIXES, suffix
from xdapo.data.splits import choose_split, data_files, in_subset, splits_by_name
from xdapo.errors import InputError

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+", re.ASCII)

log = logging.getLogger(__name__)


class DataFile(NamedTuple):
    """One file of a source."""

    path: Path
    name: str  # for messages
    key: str | None = None  # the list to take, if it is a JSON object with several


def is_on_hub(source: Source) -> bool:
    """Returns whether the source looks like `owner/name`, and is no local file or folder."""
    name = source.path
    return (
        isinstance(name, str)
        and bool(_HUB_NAME.fullmatch(name))
        and suffix(name) not in SUFFIXES
        and not os.path.exists(name)
    )


def locate(source: Source, *, held_out: bool) -> list[DataFile]:
    """Returns a source's files in name order, after fetching them if they are on the hub."""
    path = os.path.expanduser(str(source.path))
    if is_on_hub(source):
        from xdapo.data.hub import fetch  # slow to import

        folder, names = fetch(source, held_out=held_out)
        return [DataFile(folder / name, f"{source.path}/{name}") for name in names]
    if os.path.isdir(path):
        return _files_of_split(source, path, _files_under(path))
    if os.path.exists(path):
        if source.subset:
            raise InputError(f"subset={source.subset} has no effect: {source.path} is one file")
        return [DataFile(Path(path), str(source.path), source.split)]
    if not glob.has_magic(path):
        raise InputError(f"no data file at {source.path}")
    matches = glob.glob(path, recursive=True)
    if not (found := {file for match in matches for file in _files_under(match)}):
        raise InputError(f"no data file matches {source.path}")
    root = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in found])
    return _files_of_split(source, root, list(found))


def _files_under(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    if not os.access(path, os.R_OK | os.X_OK):
        raise InputError(f"cannot read the folder {path}")
    names = [name for name in os.listdir(path) if not name.startswith(".")]
    return [file for name in names for file in _files_under(os.path.join(path, name))]


def _files_of_split(source: Source, root: str, files: list[str]) -> list[DataFile]:
    """Returns the data files of the source's subset and split, and logs those that it leaves."""
    paths = {Path(os.path.relpath(file, root)).as_posix(): file for file in files}
    names = data_files(paths)
    if not names:
        raise InputError(f"{source.path} holds no file that ends in {', '.join(SUFFIXES)}")
    splits = splits_by_name(in_subset(source, names), source.split)
    chosen = splits[choose_split(source, splits, defaults=())]
    if left := sorted(paths.keys() - chosen):
        log.info("%s: reading %s; not %s", source.name, _first_few(chosen), _first_few(left))
    else:
        log.info("%s: reading %s", source.name, _first_few(chosen))
    return [DataFile(Path(paths[name]), paths[name]) for name in chosen]


def _first_few(names: list[str]) -> str:
    shown = ", ".join(names[:4])
    return f"{shown} and {len(names) - 4} more" if len(names) > 4 else shown
