"""Finds and checks a model, and builds it with its weights or without them."""

import copy
import json
import logging
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from xdapo.config import LoRA, Model
from xdapo.config.messages import unknown_name_message
from xdapo.errors import InputError
from xdapo.model.hub import Commits, fetch_small_files, fetch_weights, pin_name
from xdapo.model.lora import ADAPTER, add_adapters, require_peft, with_adapter_merged
from xdapo.model.stored_weights import StoredWeights, weight_files
from xdapo.model.weights import assign, is_head_tied
from xdapo.types import Ids

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_OWN_FORMAT_KEYS = ("quantization_config", "transformers_weights")  # of a config
# While it builds a model, transformers patches its own classes and torch's default dtype.
_building = threading.RLock()

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """Holds a model's config and tokenizer, and loads its weights on request."""

    path: str  # a folder, or a name on the hub
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    trust_remote_code: bool
    adapter: str | None = None  # a folder, to be merged into the weights at `path`
    chat_template: str | None = None  # that of the run's exports, if it is not the tokenizer's
    commits: Commits = field(default_factory=dict)  # of a model on the hub: its one entry

    @property
    def commit(self) -> str | None:
        """The commit that a model on the hub is read from."""
        return next(iter(self.commits.values()), None)

    @cached_property
    def folder(self) -> Path:
        """The folder that holds the model's files, though perhaps not yet its weights."""
        return _folder_of(self.path, self.commit, self.trust_remote_code)

    def fetch_weights(self) -> Path:
        """Returns `folder`, once the weights of a model on the hub are there."""
        if self.folder != Path(self.path):
            own_file = getattr(self.config, "transformers_weights", None)
            fetch_weights(self.path, self.folder, own_file)
        return self.folder

    @property
    def max_positions(self) -> int | None:
        """The most tokens that the model can read, if its config says so."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocab_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    @property
    def hidden_size(self) -> int:
        return int(self.config.get_text_config().hidden_size)

    @property
    def is_recurrent(self) -> bool:
        kinds = getattr(self.config.get_text_config(), "layer_types", None)
        return "linear_attention" in (kinds or ())

    @cached_property
    def _tokenizer_size(self) -> int:
        return len(self.tokenizer)

    def decode(self, ids: Ids | list[int]) -> str:
        """Returns the text of these ids, less those in the padded part of the vocabulary."""
        tokens = np.asarray(ids, np.int64)
        known = tokens[tokens < self._tokenizer_size].tolist()
        return str(self.tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def load_weights(
        self, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> PreTrainedModel:
        """Returns the model in `dtype`, whatever the checkpoint holds, and with dropout off."""
        if device.type == "meta":
            return self.without_weights(device, dtype)
        folder = self.fetch_weights()
        try:
            with _building:
                model, report = AutoModelForCausalLM.from_pretrained(
                    folder,
                    config=self.config,
                    dtype=dtype,
                    trust_remote_code=self.trust_remote_code,
                    output_loading_info=True,
                )
        except Exception as error:
            raise _load_error("weights", self.path, error) from None
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self.path} lacks {len(missing)} weights, such as {missing[0]}")
        if self.adapter:
            try:
                with _building:
                    model = with_adapter_merged(model, self.adapter)
            except Exception as error:
                raise _load_error("adapter", self.adapter, error) from None
        return model.to(device).eval()

    @property
    def is_read_in_parts(self) -> bool:
        """Whether single weights can be read from the files. If not, the model loads only whole."""
        is_pickled = any(self.folder.glob("*.bin")) and not weight_files(self.folder)
        has_own_format = any(getattr(self.config, key, None) for key in _OWN_FORMAT_KEYS)
        return not (self.adapter or is_pickled or has_own_format)

    def stored_weights(self) -> StoredWeights | None:
        """Returns a reader of single weights, or None if the model loads only whole."""
        folder = self.fetch_weights()
        return StoredWeights(folder, self.skeleton()) if self.is_read_in_parts else None

    def unties_head(self) -> bool:
        """Returns whether the files, or the adapter, hold a head that the config wrongly ties."""
        if not is_head_tied(self.skeleton()):
            return False
        if stored := self.stored_weights():
            return stored.breaks_a_tie()
        return not is_head_tied(self.load_weights(torch.device("cpu"), torch.bfloat16))

    def load_for_training(
        self, device: torch.device, dtype: torch.dtype, lora: LoRA | None, seed: int
    ) -> PreTrainedModel:
        """Returns the model for a trainer, with adapters if `lora` is given.

        Trainable weights are fp32, and frozen ones `dtype`. On the meta device no weight is read.
        """
        model = self.load_weights(device, dtype if lora else torch.float32)
        if lora:
            with _building:
                add_adapters(model, lora, seed)
            settings = model.peft_config[ADAPTER]
            settings.base_model_name_or_path = absolute_if_local(self.path)
            settings.revision = self.commit
        return model

    def without_weights(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        """Returns the model with its weights unset, and reads none.

        Its buffers, such as the rotary frequencies, are computed. With the meta device they are on
        the CPU.
        """
        model = self.skeleton(dtype)
        for name, buffer in model.named_buffers(remove_duplicate=False):
            assign(model, name, torch.zeros_like(buffer, device="cpu"))
        with _building:
            model.initialize_weights()
        if device.type == "meta":
            return model
        for weight in model.parameters():  # in place, so that tied weights stay tied
            unset = nn.Parameter(torch.empty_like(weight, device=device), weight.requires_grad)
            torch.utils.swap_tensors(weight, unset)
        return model.to(device)

    def skeleton(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """Returns the model on the meta device, where it takes no memory."""
        try:
            with _building, torch.device("meta"):
                return AutoModelForCausalLM.from_config(
                    copy.deepcopy(self.config),
                    dtype=dtype,
                    trust_remote_code=self.trust_remote_code,
                ).eval()
        except Exception as error:
            raise _load_error("architecture", self.path, error) from None


def find_model(
    config: Model,
    needs_weights: bool = True,
    uses_adapter_tokenizer: bool = True,
    pinned: Mapping[str, str] | None = None,
) -> ModelSource:
    """Reads the config and tokenizer of a model folder, an adapter folder or a hub name.

    An adapter's own tokenizer, chat template and stop ids come before those of its base.
    `pinned` holds the commits that the run has used before.
    """
    if config.path is None:
        raise InputError("no model: set MODEL_PATH or model.path")
    transformers.logging.disable_progress_bar()
    path, adapter = base_and_adapter(config.path, needs_weights)
    revision = config.revision or (_adapter_settings(adapter).get("revision") if adapter else None)
    trust, pin = config.trust_remote_code, pin_name(path, revision)
    is_local = Path(path).is_dir()
    if is_local and config.revision:
        log.warning("the revision %s is not used, since %s is a folder", config.revision, path)
    folder = str(_folder_of(path, (pinned or {}).get(pin, revision), trust))
    try:
        model_config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        if changes := _merge_overrides(model_config, config.config_overrides):
            model_config = AutoConfig.from_pretrained(folder, trust_remote_code=trust, **changes)
    except InputError:
        raise
    except Exception as error:
        raise _load_error("config", path, error) from None
    own = adapter if uses_adapter_tokenizer else None
    tokenizer = _adapter_tokenizer(own, folder, trust) if own else _load_tokenizer(folder, trust)
    return ModelSource(
        path=path,
        config=model_config,
        tokenizer=tokenizer,
        stop_ids=_stop_ids(
            tokenizer, model_config.get_text_config(), read_generation_config(folder, own)
        ),
        trust_remote_code=trust,
        adapter=adapter,
        commits={} if is_local else {pin: Path(folder).name},
    )


def _folder_of(path: str, revision: str | None, trust_remote_code: bool) -> Path:
    if Path(path).is_absolute() or Path(path).is_dir():
        return Path(path)
    return fetch_small_files(path, revision, with_code=trust_remote_code)


def _load_tokenizer(path: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise _load_error("tokenizer", path, error) from None
    # With its files missing, a tokenizer is built empty.
    if not tokenizer.encode("1 + 1", add_special_tokens=False):
        raise InputError(f"the model at {path} has no tokenizer files")
    return tokenizer


def _adapter_tokenizer(adapter: str, base: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """Returns the adapter's tokenizer and chat template, or the base's where it has none."""
    if any(Path(adapter, name).exists() for name in _VOCABULARY_FILES):
        tokenizer = _load_tokenizer(adapter, trust_remote_code)
        if not tokenizer.chat_template:
            with suppress(InputError):  # the base need not have a tokenizer at all
                tokenizer.chat_template = _load_tokenizer(base, trust_remote_code).chat_template
        return tokenizer
    tokenizer = _load_tokenizer(base, trust_remote_code)
    if (settings := Path(adapter, "tokenizer_config.json")).is_file():
        own = json.loads(settings.read_bytes()).get("chat_template")
        tokenizer.chat_template = own if isinstance(own, str) else tokenizer.chat_template
    if (template := Path(adapter, "chat_template.jinja")).is_file():
        tokenizer.chat_template = template.read_text(encoding="utf-8")
    return tokenizer


def absolute_if_local(path: str) -> str:
    """Returns a model's path in a form that holds in any working directory."""
    return str(Path(path).absolute()) if Path(path).is_dir() else path


def _merge_overrides(stored: PreTrainedConfig, overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns the config values to set. A dict keeps the keys that its override does not name."""
    merged = {}
    for name, value in overrides.items():
        if not hasattr(stored, name):
            message = unknown_name_message("key", name, stored.to_dict())
            raise InputError(f"model.config_overrides: {message}")
        current = getattr(stored, name)
        if isinstance(current, dict) and isinstance(value, dict):
            merged[name] = current | value
        else:
            merged[name] = value
    return merged


def base_and_adapter(path: str, needs_weights: bool) -> tuple[str, str | None]:
    """Returns the base model's path or hub name, and the adapter's folder if `path` is one."""
    folder = Path(path).expanduser()
    if not (settings := folder / "adapter_config.json").is_file():
        return _locate(path, needs_weights), None
    require_peft(f"the adapter {folder}")
    try:
        base = _adapter_settings(folder)["base_model_name_or_path"]
        return _locate(base, needs_weights), str(folder)
    except (InputError, OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot find the base model that {settings} names: {error}") from None


def _adapter_settings(folder: str | Path) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(Path(folder, "adapter_config.json").read_bytes())
    return settings


def _locate(path: str, needs_weights: bool) -> str:
    """Returns a checked model folder, or `path` as it is if it may be a name on the hub."""
    folder = Path(path).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            advice = ""
            if (folder / "state.msgpack").exists():
                advice = ". It is a checkpoint, which `xdapo export` turns into a model"
            raise InputError(f"{folder} is no model folder: it has no config.json{advice}")
        if (
            needs_weights
            and not any(folder.glob("*.safetensors"))
            and not any(folder.glob("*.bin"))
        ):
            raise InputError(f"the model folder {folder} holds no weights")
        return str(folder)
    if folder.exists() or path.startswith(("/", ".", "~")) or path.count("/") > 1:
        raise InputError(f"no model folder at {path}")
    return path  # a name on the hub


def _load_error(part: str, path: str, error: Exception) -> InputError:
    cause, *rest = str(error).strip().split("\n")
    if cause.endswith(":") and rest:  # as in torch's list of weights whose sizes differ
        cause = f"{cause} {rest[0].strip()}"
    return InputError(f"cannot load the {part} of the model {path}: {cause}")


def read_generation_config(path: str, adapter: str | None) -> GenerationConfig | None:
    """Returns the adapter's generation_config.json, else the model's, else None."""
    if adapter and Path(adapter, "generation_config.json").is_file():
        path = adapter
    try:
        return GenerationConfig.from_pretrained(path)
    except OSError:
        log.debug("%s has no generation_config.json", path)
        return None
    except ValueError as error:
        raise _load_error("generation_config.json", path, error) from None


def _stop_ids(*holders: object) -> frozenset[int]:
    """Returns every end-of-sequence id of a tokenizer and configs."""
    ids: set[int] = set()
    for holder in holders:
        if (value := getattr(holder, "eos_token_id", None)) is not None:
            ids.update([value] if isinstance(value, int) else value)
    return frozenset(ids)
