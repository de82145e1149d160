"""Turns a checkpoint into a model, with no run, config file or trainer."""

import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from xdapo.checkpoint.checkpoints import (
    Checkpoint,
    best_step,
    checkpoint_path,
    checkpoint_steps,
    is_checkpoint,
    open_checkpoint,
)
from xdapo.checkpoint.folder import read_metrics, write_export_step
from xdapo.config import LoRA
from xdapo.errors import InputError
from xdapo.model.description import ModelDescription
from xdapo.model.source import absolute_if_local, base_and_adapter
from xdapo.monitor.metrics import eval_scores
from xdapo.orchestrator.older_checkpoints import describe_from_settings
from xdapo.trainer.offline_export import export_saved
from xdapo.utils.disk import explain_write_errors, fsync

log = logging.getLogger(__name__)


def export_to_new_folder(
    path: Path, out: Path, base: str | None, merge: bool, dtype: str | None = None
) -> None:
    """Exports a checkpoint, or a run's best, to a folder that appears whole or not at all."""
    out = out.absolute()
    _check_is_new(out)
    checkpoint = open_checkpoint(_choose_checkpoint(path))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(".partial", f".{out.name}.", out.parent)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error}") from None
    with scratch:
        folder = Path(scratch.name, "model")  # with the usual permissions, unlike its parent
        folder.mkdir()
        export_checkpoint(checkpoint, folder, base, merge, dtype)
        fsync(*folder.rglob("*"), folder)
        _check_is_new(out)
        with explain_write_errors(out):
            folder.rename(out)
    fsync(out.parent)
    log.info("the model of step %d is in %s", checkpoint.step, out)


def export_checkpoint(
    checkpoint: Checkpoint,
    folder: Path,
    base: str | None = None,
    merge: bool = False,
    dtype: str | None = None,
) -> None:
    """Fills a folder with a checkpoint's model.

    `base` is where the model that the run began with is now. With `merge`, LoRA's adapters are
    merged whatever `model.lora.export` was. `dtype` replaces the run's `checkpoint.export_dtype`.
    """
    settings = json.loads(checkpoint.header["settings"])["experiment"]
    lora = LoRA(**stored) if (stored := settings["model"]["lora"]) else None
    if lora and merge:
        lora = lora.replace(export="merged")
    if "model" in checkpoint.header:
        description = ModelDescription(**checkpoint.header["model"])
        if lora:
            description = _with_base(description, base, needs_weights=lora.export == "merged")
        elif base:
            log.warning("--base is not used: the checkpoint holds the whole model")
    else:
        description = describe_from_settings(checkpoint.path, settings, base)
    ranks = checkpoint.header["trainer"]["ranks"]
    dtype = dtype or settings["checkpoint"].get("export_dtype", "float32")
    export_saved(description, lora, checkpoint.path, ranks, folder, dtype)
    write_export_step(folder, checkpoint.step)


def _with_base(
    description: ModelDescription, base: str | None, needs_weights: bool
) -> ModelDescription:
    """Returns the description with `base` in it, and checks that a needed base is there."""
    if base:
        path, adapter = base_and_adapter(base, needs_weights)
        commit = description.commit if path == description.path else None
        description = replace(
            description, path=absolute_if_local(path), adapter=adapter, commit=commit
        )
        if description.has_base_changed():
            log.warning("the files of %s are not those that the run began with", base)
        return description
    if needs_weights and description.has_base_changed():
        raise InputError(
            f"the checkpoint holds only LoRA's adapters, and {description.path} no longer holds "
            "the base model that they were trained on: give its place with --base"
        )
    for needed in filter(None, (description.path, description.adapter)):
        if needs_weights and Path(needed).is_absolute() and not Path(needed).is_dir():
            raise InputError(
                f"the checkpoint holds only LoRA's adapters, and their base model is no longer at "
                f"{needed}: give its place with --base"
            )
    return description


def _check_is_new(out: Path) -> None:
    is_empty_folder = out.is_dir() and not out.is_symlink() and not any(out.iterdir())
    if os.path.lexists(out) and not is_empty_folder:
        raise InputError(f"{out} exists, and is left as it is: name a new folder")


def _choose_checkpoint(path: Path) -> Path:
    """Returns `path` if it is a checkpoint, and of a run its best checkpoint, else its last."""
    if is_checkpoint(path):
        return path
    if not path.is_dir():
        raise InputError(f"no run or checkpoint at {path}: it is no folder")
    if not (steps := checkpoint_steps(path)):
        models = ", ".join(map(str, sorted(path.glob("hf/[!.]*"))))
        advice = f". These are models already: {models}" if models else ""
        raise InputError(f"{path} is no checkpoint, and has none in checkpoints/{advice}")
    scores = eval_scores(read_metrics(path)[0])
    step = best_step(steps, scores)
    if step is None:
        step = steps[-1]
        log.info("no checkpoint was evaluated, so this is the last: step %d", step)
    else:
        log.info("the checkpoint with the best evaluation is of step %d", step)
    if (best := best_step(scores, scores)) not in (None, step):
        log.warning("the best evaluation, of step %d, has no checkpoint: see hf/best", best)
    return checkpoint_path(path, step)
