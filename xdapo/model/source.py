"""Finds and checks a model, and loads it. Nothing but `load_weights` reads a weight."""

import copy
import json
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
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
from xdapo.model.lora import add_adapters, require_peft, with_adapter_merged
from xdapo.types import Ids

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
# While it builds a model, transformers patches its own classes and torch's default dtype.
_building = threading.RLock()

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """Holds a model's config and tokenizer, and loads its weights on request."""

    path: str
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    trust_remote_code: bool
    adapter: str | None = None  # a folder, to be merged into the weights at `path`
    chat_template: str | None = None  # that of the run's exports, if it is not the tokenizer's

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
        try:
            with _building:
                model, report = AutoModelForCausalLM.from_pretrained(
                    self.path,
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

    def load_for_training(
        self, device: torch.device, dtype: torch.dtype, lora: LoRA | None, seed: int
    ) -> PreTrainedModel:
        """Returns the model for a trainer, with adapters if `lora` is given.

        Trainable weights are fp32, and frozen ones `dtype`. On the meta device no weight is read.
        """
        base_dtype = dtype if lora else torch.float32
        if device.type == "meta":
            model = self.skeleton(base_dtype)
        else:
            model = self.load_weights(device, base_dtype)
        if lora:
            with _building:
                add_adapters(model, lora, seed)
        return model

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
    config: Model, needs_weights: bool = True, uses_adapter_tokenizer: bool = True
) -> ModelSource:
    """Reads the config and tokenizer of a model folder, an adapter folder or a hub name.

    An adapter's own tokenizer, chat template and stop ids come before those of its base.
    """
    if config.path is None:
        raise InputError("no model: set MODEL_PATH or model.path")
    transformers.logging.disable_progress_bar()
    path, adapter = base_and_adapter(config.path, needs_weights)
    trust = config.trust_remote_code
    try:
        model_config = AutoConfig.from_pretrained(path, trust_remote_code=trust)
        if changes := _merge_overrides(model_config, config.config_overrides):
            model_config = AutoConfig.from_pretrained(path, trust_remote_code=trust, **changes)
    except InputError:
        raise
    except Exception as error:
        raise _load_error("config", path, error) from None
    own = adapter if uses_adapter_tokenizer else None
    tokenizer = _adapter_tokenizer(own, path, trust) if own else _load_tokenizer(path, trust)
    return ModelSource(
        path=path,
        config=model_config,
        tokenizer=tokenizer,
        stop_ids=_stop_ids(
            tokenizer, model_config.get_text_config(), read_generation_config(path, own)
        ),
        trust_remote_code=trust,
        adapter=adapter,
    )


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


def download(config: Model) -> None:
    """Puts a hub model's files in the cache: one format of its weights, and no subfolder."""
    if config.path is None:
        return
    path, _ = base_and_adapter(config.path, needs_weights=False)
    if Path(path).is_dir():
        return
    small_files = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt"]
    if config.trust_remote_code:
        small_files.append("*.py")
    for weights in ("*.safetensors", "pytorch_model*.bin"):
        try:
            folder = snapshot_download(
                path, allow_patterns=[*small_files, weights], ignore_patterns="*/*"
            )
        except Exception as error:
            raise _load_error("files", path, error) from None
        if any(Path(folder).glob(weights)):
            log.info("downloaded %s to %s", path, folder)
            return
    raise InputError(f"the model {path} holds no weights")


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
        base = json.loads(settings.read_bytes())["base_model_name_or_path"]
        return _locate(base, needs_weights), str(folder)
    except (InputError, OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot find the base model that {settings} names: {error}") from None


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
    where = "" if Path(path).is_dir() else " (no such folder, so taken as a hub name)"
    cause, *rest = str(error).strip().split("\n")
    if cause.endswith(":") and rest:  # as in torch's list of weights whose sizes differ
        cause = f"{cause} {rest[0].strip()}"
    return InputError(f"cannot load the {part} of the model {path}{where}: {cause}")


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
