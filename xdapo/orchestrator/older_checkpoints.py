"""Describes the model of a checkpoint from a release that stored only the paths of its files."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from xdapo.checkpoint.frames import Record
from xdapo.config import Data, Model
from xdapo.data.chat_template import exported_chat_template
from xdapo.errors import InputError
from xdapo.model.description import ModelDescription, describe_model
from xdapo.model.source import find_model

log = logging.getLogger(__name__)


def describe_from_settings(
    checkpoint: Path, experiment: Record, base: str | None
) -> ModelDescription:
    """Returns the description that the stored `experiment` gives. `base` replaces its model."""
    model, data = experiment["model"], experiment["data"]
    run = checkpoint.resolve().parent.parent
    path = base or _find(model["path"], run, experiment)
    if not base and not model["lora"] and not Path(path).is_dir():
        # The run's own exports have the same config and tokenizer, and need no network.
        path = next((str(file.parent) for file in run.glob("hf/[!.]*/config.json")), path)
    if not base and "/" not in path:  # far likelier a folder that has moved than a name on the hub
        path = f"./{path}"
    config = Model(
        path=path,
        trust_remote_code=model["trust_remote_code"],
        config_overrides=model["config_overrides"],
    )
    try:
        source = find_model(config, needs_weights=False, uses_adapter_tokenizer=False)
    except InputError as error:
        raise InputError(
            f"{checkpoint} needs the config and tokenizer of the model that its run began with, "
            f"whose place --base can give: {error}"
        ) from None
    template = data["chat_template"]
    if template not in (None, "model"):
        template = _find(template, run, experiment)
    prompts = Data(chat_template=template, template_kwargs=data["template_kwargs"])
    source = replace(source, chat_template=exported_chat_template(prompts, source.tokenizer))
    dtype = torch.bfloat16 if model["dtype"] == "bfloat16" else torch.float32
    log.info("an older checkpoint: going by %s, with the template of %s", path, template)
    return describe_model(source, experiment["sampler"]["stop"], dtype)


def _find(name: str, run: Path, experiment: Record) -> str:
    """Returns where a stored path leads, although the launch's working directory is unknown."""
    work_dir = Path(experiment["work_dir"] or f"runs/{experiment['name']}").parts
    likeliest = []
    if run.parts[-len(work_dir) :] == work_dir and work_dir != run.parts:
        likeliest.append(Path(*run.parts[: -len(work_dir)]))
    paths = (folder / Path(name).expanduser() for folder in (*likeliest, Path.cwd(), *run.parents))
    return next((str(path) for path in paths if path.exists()), name)
