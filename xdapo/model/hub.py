"""Fetches one commit of a model on the Hugging Face hub into the cache.

Everything then loads from that folder, and never by name. A commit that is in the cache takes no
request, so the launcher's requests are all that a run makes, however many processes it has.
"""

import glob
import json
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import disable_progress_bars

from xdapo.errors import InputError
from xdapo.utils.hub import http_error, waiting_out_rate_limit

Commits = dict[str, str]  # by `pin_name`

_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "tokenizer*")
# The first that a repository has is fetched: it may hold its weights in several formats.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

log = logging.getLogger(__name__)


def pin_name(name: str, revision: str | None) -> str:
    """Returns the key under which a run stores the commit that a revision led to."""
    return f"{name}@{revision or 'main'}"


def fetch_small_files(name: str, revision: str | None, with_code: bool) -> Path:
    """Returns the folder of a model's config and tokenizer. The folder's name is the commit."""
    patterns = [*_SMALL_FILES, "*.py"] if with_code else list(_SMALL_FILES)
    # A pattern's star matches a slash too. Of subfolders, only further chat templates are wanted.
    nested = [f"*/*{pattern.lstrip('*')}" for pattern in patterns if pattern != "*.jinja"]
    try:
        return _download(name, revision, patterns, ignored=nested)
    except Exception as error:
        # What `from_pretrained` has cached is enough, though it is not all that we ask for.
        config = None
        with suppress(ValueError):  # no valid name
            config = try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(error, LocalEntryNotFoundError) and isinstance(config, str):
            return Path(config).parent
        raise _fetch_error("config", name, revision, error) from None


def fetch_weights(name: str, folder: Path, own_file: str | None) -> None:
    """Adds the weights to the folder that `fetch_small_files` returned.

    `own_file` is the file or index that the model's config names for them, if it names one.
    """
    choices = [own_file] if own_file else _WEIGHTS
    cached = next((file for file in choices if (folder / file).is_file()), None)  # loading takes it
    if cached and not _missing(folder, cached):
        return
    log.info("downloading the weights of %s to %s", name, folder)
    try:
        list_files = partial(HfApi().list_repo_files, name, revision=folder.name)
        listed = waiting_out_rate_limit(list_files)
        file = next((file for file in choices if file in listed), None)
        for _ in range(2):  # an index first, and then the files that it names
            if file and (missing := _missing(folder, file)):
                _download(name, folder.name, [glob.escape(path) for path in missing], ignored=[])
    except Exception as error:
        raise _fetch_error("weights", name, folder.name, error) from None
    if lacking := _missing(folder, file or choices[0]):
        raise InputError(f"the model {name} holds no weights in {lacking[0]}")


def _missing(folder: Path, file: str) -> list[str]:
    """Returns which of a file of weights, or of an index and its files, the folder lacks."""
    files = {file}
    if file.endswith(".json") and (folder / file).is_file():
        with suppress(ValueError, LookupError):  # loading says what is wrong with it
            files = set(json.loads((folder / file).read_bytes())["weight_map"].values())
    return sorted(name for name in files if not (folder / name).is_file())


def _download(name: str, revision: str | None, wanted: list[str], ignored: list[str]) -> Path:
    disable_progress_bars()
    call = partial(
        snapshot_download, name, revision=revision, allow_patterns=wanted, ignore_patterns=ignored
    )
    return Path(waiting_out_rate_limit(call))


def _fetch_error(part: str, name: str, revision: str | None, error: Exception) -> InputError:
    cause = " ".join(filter(None, str(http_error(error) or error).splitlines()[:3]))
    if isinstance(error, LocalEntryNotFoundError | OfflineModeIsEnabled) and not http_error(error):
        cause = "the hub is out of reach, and the cache lacks it. "
        cause += "`xdapo check CONFIG --download` fetches it on a machine with a network"
    model = f"{name} at revision {revision}" if revision else name
    return InputError(
        f"cannot load the {part} of the model {model} (no such folder, so taken as a hub name): "
        f"{cause}"
    )
