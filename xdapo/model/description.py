"""Describes a run's model by all but its trained weights. Exports and checkpoints hold this."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from xdapo.model.compatibility import Json, compatible_config, compatible_tokenizer_config
from xdapo.model.hub import pin_name
from xdapo.model.source import ModelSource, absolute_if_local, read_generation_config
from xdapo.utils.disk import explain_write_errors

_DIGEST_SAMPLES = 64  # of each file


@dataclass(frozen=True)
class ModelDescription:
    """Holds an export's small files, and says where the weights that the run began with are."""

    files: dict[str, bytes]  # the config, generation config, tokenizer and chat template, by name
    path: str  # of the base model: an absolute folder, or a name on the hub
    adapter: str | None  # a folder that was merged into the base before training
    dtype: str  # of compute, to which LoRA rounds its base
    trust_remote_code: bool
    base_digest: str | None = None  # of the weights at `path` and `adapter`, if those are folders
    commit: str | None = None  # of a model on the hub

    def has_base_changed(self) -> bool:
        """Returns whether other weights are now there, as when a run has replaced its hf/best."""
        now = _weights_digest(self.path, self.adapter)
        return bool(now and self.base_digest and now != self.base_digest)

    def write(self, folder: Path, dtype: str = "float32") -> None:
        """Writes the files beside a model's weights, which are in `dtype`, or an adapter's."""
        # With a config.json, transformers would look for the base model in an adapter's folder.
        is_adapter = (folder / "adapter_config.json").exists()
        with explain_write_errors(folder):
            for name, content in self.files.items():
                if not (is_adapter and name == "config.json"):
                    (folder / name).parent.mkdir(exist_ok=True)
                    (folder / name).write_bytes(content)
            if not is_adapter and dtype != "float32":
                _edit(folder / "config.json", lambda config: config | {"dtype": dtype})

    def source(self, folder: Path) -> ModelSource:
        """Writes the files into a scratch folder, and returns the base model as they set it up."""
        self.write(folder)
        trust = self.trust_remote_code
        return ModelSource(
            path=self.path,
            config=AutoConfig.from_pretrained(folder, trust_remote_code=trust),
            tokenizer=AutoTokenizer.from_pretrained(folder, trust_remote_code=trust),
            stop_ids=frozenset(),
            trust_remote_code=trust,
            adapter=self.adapter,
            commits={pin_name(self.path, self.commit): self.commit} if self.commit else {},
        )


def describe_model(
    source: ModelSource, stop: Iterable[int | str], dtype: torch.dtype
) -> ModelDescription:
    """Returns the description of a model that a run trains. `stop` is its `sampler.stop`."""
    added = source.tokenizer.get_added_vocab()  # a stop string may be just one of these tokens
    given = (item if isinstance(item, int) else added.get(item) for item in stop)
    stop_ids = source.stop_ids | {token for token in given if token is not None}
    with explain_write_errors(Path("a temporary folder")), TemporaryDirectory() as name:
        folder = Path(name)
        _save_config(source, folder)
        _save_generation_config(source, {i for i in stop_ids if i < source.vocab_size}, folder)
        _save_tokenizer(source, folder)
        paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    return ModelDescription(
        files=files,
        path=absolute_if_local(source.path),
        adapter=absolute_if_local(source.adapter) if source.adapter else None,
        dtype=str(dtype).removeprefix("torch."),
        trust_remote_code=source.trust_remote_code,
        base_digest=_weights_digest(source.path, source.adapter),
        commit=source.commit,
    )


def _weights_digest(base: str, adapter: str | None) -> str | None:
    """Returns a hash of samples from the weights' files, which is quick at any size."""
    digest = hashlib.blake2b(digest_size=8)
    if not (files := sorted(Path(base).glob("*.safetensors"))):
        return None
    for path in [*files, *sorted(Path(adapter).glob("*.safetensors") if adapter else ())]:
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(_DIGEST_SAMPLES):
                file.seek(size * sample // _DIGEST_SAMPLES)
                digest.update(file.read(4096))
    return digest.hexdigest()


def _save_config(source: ModelSource, folder: Path) -> None:
    model = source.skeleton()  # of a multimodal model, its config is that of the part trained
    config = model.config
    config.architectures, config.dtype = [type(model).__name__], torch.float32
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    _edit(folder / "config.json", partial(compatible_config, config=config))


def _save_generation_config(source: ModelSource, stop_ids: set[int], folder: Path) -> None:
    config = read_generation_config(str(source.folder), source.adapter)
    config = config or GenerationConfig.from_model_config(source.config)
    own = config.eos_token_id
    ordered = [own] if isinstance(own, int) else list(own or ())
    if stop_ids != set(ordered):
        kept = [token for token in ordered if token in stop_ids]
        config.eos_token_id = kept + sorted(stop_ids - set(ordered))
        config._from_model_config = False  # or transformers may make it again from config.json
    # Not `save_pretrained`, which validates more strictly than loading did.
    config.to_json_file(folder / "generation_config.json")


def _save_tokenizer(source: ModelSource, folder: Path) -> None:
    tokenizer = source.tokenizer
    if source.chat_template is not None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = source.chat_template
    tokenizer.save_pretrained(folder)
    _edit(
        folder / "tokenizer_config.json", partial(compatible_tokenizer_config, tokenizer=tokenizer)
    )


def _edit(path: Path, change: Callable[[Json], Json]) -> None:
    path.write_text(json.dumps(change(json.loads(path.read_bytes())), indent=2) + "\n")
