"""Fetches the files of one split of a data set on the Hugging Face hub, and no others.

`datasets` says which files those are. It does not parse them, since it would make 25 of "025".
"""

import glob
import logging
import os
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from datasets import load_dataset_builder
from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns
from datasets.naming import filenames_for_dataset_split
from datasets.utils.metadata import MetadataConfigs
from huggingface_hub import DatasetCard, get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError

from xdapo.config import Source
from xdapo.data.splits import Splits, choose_split, data_files, in_subset, splits_by_name
from xdapo.errors import InputError
from xdapo.utils.hub import http_error, waiting_out_rate_limit

_NOT_CACHED = (LocalEntryNotFoundError, CachedRepoTreeNotFoundError)

log = logging.getLogger(__name__)


def fetch(source: Source, held_out: bool, is_legacy: bool) -> tuple[Path, list[str]]:
    """Returns the folder in the cache, and the files' names. Once fetched, they work offline."""
    name = str(source.path)
    try:
        # This also caches the list of files. Every repository has the second, if not the first.
        folder = _download(name, ["README.md", ".gitattributes"])
        listed = [file.path for file in get_cached_repo_tree(name, repo_type="dataset")]
        chosen = _choose_files(source, folder, listed, held_out, is_legacy)
        return _download(name, chosen), chosen
    except InputError:
        raise
    except Exception as error:
        failure = http_error(error) or error
    cause = " ".join(filter(None, str(failure).splitlines()[:3]))
    if isinstance(failure, _NOT_CACHED):
        with suppress(OSError, ValueError):
            return _left_by_load_dataset(source, held_out)
        cause = "the hub is out of reach, and the cache lacks it. "
        cause += "`xdapo check CONFIG --download` fetches it on a machine with a network"
    raise InputError(f"no data file at {name}, and as a name on the hub it fails: {cause}")


def _download(name: str, files: list[str]) -> Path:
    patterns = [glob.escape(file) for file in files]
    call = partial(snapshot_download, name, repo_type="dataset", allow_patterns=patterns)
    return Path(waiting_out_rate_limit(call))


def _left_by_load_dataset(source: Source, held_out: bool) -> tuple[Path, list[str]]:
    """Finds a split in the cache of `datasets`: its own files if they are kept, else the copy."""
    builder = load_dataset_builder(str(source.path), source.subset)
    with suppress(OSError, InputError):
        own = Path(snapshot_download(str(source.path), repo_type="dataset", local_files_only=True))
        listed = [str(file.relative_to(own)) for file in own.rglob("*")]
        return own, _choose_files(source, own, listed, held_out, is_legacy=False)
    if builder.info.builder_name in ("json", "csv"):
        log.warning("%s: only the copy of `datasets` is cached, where 025 may be 25", source.name)
    split = choose_split(source, {name: ["cached"] for name in builder.info.splits}, held_out)
    shards = builder.info.splits[split].shard_lengths
    names = filenames_for_dataset_split("", builder.dataset_name, split, "arrow", shards)
    return Path(builder.cache_dir), names


def _choose_files(
    source: Source, folder: Path, listed: list[str], held_out: bool, is_legacy: bool
) -> list[str]:
    names = data_files((name for name in listed if "/." not in f"/{name}"), is_legacy)
    splits = _splits(source, folder / "README.md", names, is_legacy) if names else {}
    if not splits or not (chosen := splits[choose_split(source, splits, held_out)]):
        raise InputError(f"{source.name} on the hub has no JSON, parquet, CSV or TSV files")
    return chosen


def _splits(source: Source, card: Path, names: list[str], is_legacy: bool) -> Splits:
    """Returns the splits of the source's subset, as `datasets` finds them."""
    subset, metadata = {}, DatasetCard.load(card).data if card.exists() else {}
    if subsets := MetadataConfigs.from_dataset_card_data(metadata):
        if (subset := subsets.get(source.subset or subsets.get_default_config_name())) is None:
            lack = f"has no subset {source.subset}" if source.subset else "needs a subset"
            raise InputError(f"{source.path} {lack}: choose one of {', '.join(subsets)}")
    else:
        names = in_subset(source, names)
    declared = subset.get("data_files")
    # Empty files stand in for the repository's, so that the result is the same with no network.
    with TemporaryDirectory() as root:
        for name in names:
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, name).touch()
        base = str(Path(root, subset.get("data_dir") or ""))

        def resolve(patterns: object) -> Splits:
            found = DataFilesDict.from_patterns(sanitize_patterns(patterns), base).items()
            return {str(k): sorted(os.path.relpath(file, root) for file in v) for k, v in found}

        splits = resolve(declared or get_data_patterns(base))
        if isinstance(declared, list) and isinstance(declared[0], dict):
            return splits
        names = resolve(declared or "**")["train"]
    # Where no card names the splits, `datasets` may merge them, or leave files out.
    is_whole = len(splits) > 1 and sorted(chain(*splits.values())) == names
    if is_whole and not is_legacy and source.split in (None, *splits):
        return splits
    return splits_by_name(source, names, is_legacy)
