"""Writes a run's models to hf/, and keeps hf/best the model of the best evaluation."""

import json
import logging
import os
import shutil
from pathlib import Path

from xdapo.checkpoint.checkpoints import (
    best_step,
    checkpoint_path,
    checkpoint_steps,
    open_checkpoint,
)
from xdapo.checkpoint.folder import RunFolder, export_step, write_export_step
from xdapo.checkpoint.origin import read_origin
from xdapo.config import Experiment
from xdapo.errors import InputError
from xdapo.model.description import ModelDescription, describe_model
from xdapo.monitor.metrics import eval_scores
from xdapo.orchestrator.export_checkpoint import export_checkpoint
from xdapo.resources.spec import RuntimeSpec
from xdapo.trainer.offline_export import export_base
from xdapo.trainer.protocol import Trainer
from xdapo.utils.disk import atomic_folder, explain_write_errors
from xdapo.utils.threads import in_own_thread

log = logging.getLogger(__name__)


class Exporter:
    """Writes the models in hf/. Two exports of one step share their weights' files on disk."""

    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        description: ModelDescription,
        trainer: Trainer | None,  # None: the run is finished, and only its files are left
    ) -> None:
        self._experiment = experiment
        self._folder = folder
        self._description = description
        self._trainer = trainer
        self._dtype = experiment.checkpoint.export_dtype
        self._best = folder.export_path("best")
        self._lost_steps: set[int] = set()  # whose weights turned out to be gone

    async def export(self, name: str, step: int | None) -> None:
        """Writes the trainer's model to hf/`name`. `step` is None if it may be between two."""
        assert self._trainer
        async with atomic_folder(self._folder.export_path(name)) as scratch:
            if step is not None and (twin := self._twin(step)):
                await in_own_thread(self._copy, twin, step, scratch)
                return
            await self._trainer.export(scratch)
            self._description.write(scratch, self._dtype)
            if step is not None:
                write_export_step(scratch, step)

    def wanted_best(self, is_finished: bool = False) -> int | None:
        """Returns the step that hf/best should hold, if that is not the one that it holds.

        Step 0 waits for the end: it means loading the base, which a running job has no room for.
        """
        scores = eval_scores(self._folder.rows)
        best = best_step(scores.keys() - self._lost_steps, scores)
        may_wait = best == 0 and not is_finished
        return None if may_wait or best == export_step(self._best) else best

    async def update_best(self, step: int, is_finished: bool = False) -> None:
        """Makes hf/best the best evaluated model that can be had. The trainer is at `step`."""
        while (best := self.wanted_best(is_finished)) is not None:
            if best == step and self._trainer:
                await self.export("best", step)
                return
            try:
                async with atomic_folder(self._best) as scratch:
                    await in_own_thread(self._export_earlier, best, scratch)
            except Exception as error:  # the run's own model and checkpoints matter more
                log.warning("hf/best cannot be the model of step %d: %s", best, error)
                self._lost_steps.add(best)

    def _export_earlier(self, step: int, scratch: Path) -> None:
        """Writes the model of a step that the trainer is past, or raises `InputError`."""
        experiment, run = self._experiment, self._folder.path
        origin = read_origin(run)
        if twin := self._twin(step):
            self._copy(twin, step, scratch)
        elif step in checkpoint_steps(run):
            checkpoint = open_checkpoint(checkpoint_path(run, step))
            export_checkpoint(checkpoint, scratch, dtype=self._dtype)
        elif step == 0 and origin and origin.model_path == experiment.model.path:
            if self._description.has_base_changed():
                raise InputError(f"{self._description.path} now holds other weights")
            export_base(
                self._description, experiment.model.lora, experiment.seed, scratch, self._dtype
            )
            write_export_step(scratch, step)
        else:
            raise InputError("its weights are no longer kept")

    def _twin(self, step: int) -> Path | None:
        """Returns an export of this step that is like a new one: an adapter, or of its dtype."""
        lora = self._experiment.model.lora
        kind = "adapter" if lora and lora.export == "adapter" else self._dtype
        return next((path for path in self._folder.exports_of(step) if _kind(path) == kind), None)

    def _copy(self, export: Path, step: int, scratch: Path) -> None:
        with explain_write_errors(scratch):
            shutil.copytree(export, scratch, copy_function=_link_or_copy, dirs_exist_ok=True)
        if export_step(export) is None:  # an earlier release wrote it, with the base's template
            self._description.write(scratch)
            write_export_step(scratch, step)


async def add_missing_best(spec: RuntimeSpec, folder: RunFolder) -> None:
    """Writes hf/best for a finished run that lacks it, as one from an earlier release does."""
    if eval_scores(folder.rows) and not folder.export_path("best").exists():
        description = describe_model(spec.model, spec.experiment.sampler.stop, spec.hardware.dtype)
        exporter = Exporter(spec.experiment, folder, description, trainer=None)
        await exporter.update_best(folder.last_step(), is_finished=True)


def _kind(export: Path) -> str | None:
    """Returns "adapter", or the dtype of a whole model."""
    if (export / "adapter_config.json").exists():
        return "adapter"
    try:
        return str(json.loads((export / "config.json").read_bytes())["dtype"])
    except (OSError, ValueError, LookupError):  # someone has edited it
        return None


def _link_or_copy(source: str, target: str) -> None:
    """Hard-links weights where the file system can. Other files are copied, as people edit them."""
    if source.endswith(".safetensors"):
        try:
            os.link(source, target)
            return
        except OSError as error:
            log.debug("cannot link %s: %s", source, error)
    shutil.copyfile(source, target)
