"""Fetches one commit of a model on the Hugging Face hub into the cache.

Everything then loads from that folder, and never by name. A commit that is in the cache takes no
request, so the launcher's requests are all that a run makes, however many processes it has.
"""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import list_repo_files, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from xdapo.errors import InputError
from xdapo.utils.hub import http_error, waiting_out_rate_limit

Commits = dict[str, str]  # by `pin_name`

_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "tokenizer*")
# The first that matches is fetched: a repository may hold its weights in several formats.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors")

log = logging.getLogger(__name__)


def pin_name(name: str, revision: str | None) -> str:
    """Returns the key under which a run stores the commit that a revision led to."""
    return f"{name}@{revision or 'main'}"


def fetch_small_files(name: str, revision: str | None, with_code: bool) -> Path:
    """Returns the folder of a model's config and tokenizer. The folder's name is the commit."""
    patterns = [*_SMALL_FILES, "*.py"] if with_code else list(_SMALL_FILES)
    try:
        return _download(name, revision, patterns)
    except Exception as error:
        # What `from_pretrained` has cached is enough, though it is not all that we ask for.
        config = None
        with suppress(ValueError):  # no valid name
            config = try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(error, LocalEntryNotFoundError) and isinstance(config, str):
            return Path(config).parent
        raise _fetch_error("config", name, revision, error) from None


def fetch_weights(name: str, folder: Path) -> None:
    """Adds the weights to the folder that `fetch_small_files` returned."""
    commit = folder.name
    cached = [pattern for pattern in _WEIGHTS if any(folder.glob(pattern))]
    if not cached:
        log.info("downloading the weights of %s to %s", name, folder)
    try:
        for pattern in cached or _WEIGHTS:
            if any(_download(name, commit, [pattern]).glob(pattern)):
                return
        # If the hub refused, its client went by the cache in silence. This call says why.
        if any(file.endswith((".safetensors", ".bin")) for file in _listed(name, commit)):
            _download(name, commit, list(_WEIGHTS))
    except Exception as error:
        raise _fetch_error("weights", name, commit, error) from None
    if not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        raise InputError(f"the model {name} holds no weights")


def _listed(name: str, commit: str) -> list[str]:
    return waiting_out_rate_limit(partial(list_repo_files, name, revision=commit))


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    disable_progress_bars()
    # A pattern's star matches a slash too. Of subfolders, only further chat templates are wanted.
    nested = [f"*/*{pattern.lstrip('*')}" for pattern in patterns if pattern != "*.jinja"]
    call = partial(
        snapshot_download, name, revision=revision, allow_patterns=patterns, ignore_patterns=nested
    )
    return Path(waiting_out_rate_limit(call))


def _fetch_error(part: str, name: str, revision: str | None, error: Exception) -> InputError:
    cause = " ".join(filter(None, str(http_error(error) or error).splitlines()[:3]))
    if isinstance(error, LocalEntryNotFoundError) and not http_error(error):
        cause = "the hub is out of reach, and the cache lacks it. "
        cause += "`xdapo check CONFIG --download` fetches it on a machine with a network"
    model = f"{name} at revision {revision}" if revision else name
    return InputError(
        f"cannot load the {part} of the model {model} (no such folder, so taken as a hub name): "
        f"{cause}"
    )
