"""Decides where a launch starts, and then readies the folder. A refusal writes nothing."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from xdapo.checkpoint.checkpoints import (
    Checkpoint,
    DamageError,
    checkpoint_path,
    checkpoint_steps,
    is_checkpoint,
    open_checkpoint,
)
from xdapo.checkpoint.folder import RunFolder
from xdapo.checkpoint.frames import Record
from xdapo.checkpoint.journal import Journal, Segment
from xdapo.checkpoint.origin import Origin
from xdapo.checkpoint.settings import Change, Settings
from xdapo.config import Experiment
from xdapo.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumePoint:
    """Where a launch starts: a checkpoint, if there is one, and the journal after it."""

    settings: Settings
    checkpoint: Checkpoint | None  # None: the model's own weights
    segments: list[Segment]  # what the journal holds after that
    is_fork: bool = False  # the checkpoint is another run's, and this one has no past yet

    @property
    def finished_segments(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.is_finished]

    @property
    def step(self) -> int:
        return (self.checkpoint.step if self.checkpoint else 0) + len(self.finished_segments)

    @property
    def last_settings(self) -> Record:
        """The settings under which the rollouts in the recovered buffer were made."""
        headers = [item.header for item in (self.checkpoint, *self.segments) if item]
        return json.loads(headers[-1]["settings"]) if headers else self.settings.record


def saved_steps(run: Path) -> int:
    """Returns the last step that a run folder's checkpoints or journal hold, or 0."""
    finished = (step - 1 for step in Journal(run / "journal").steps())
    return max([0, *checkpoint_steps(run), *finished])


def prepare_resume(
    folder: RunFolder,
    experiment: Experiment,
    settings: Settings,
    origin: Origin,
    *,
    total_draws: int | None,
    accept_changes: bool,
    replay: bool,
    checks_files: bool = True,
    damaged: Collection[Path] = (),
) -> ResumePoint | None:
    """Readies the folder, and returns where this launch starts, or None if its run is finished.

    `total_draws` is how many problems the experiment's epochs hold, if it counts in epochs. Without
    `checks_files` the checkpoint's checksums are left to the trainer's ranks. If they find damage,
    call this again with that checkpoint among `damaged`.
    """
    journal, stored = Journal(folder.path / "journal"), folder.stored_config()
    reached = max(folder.last_step(), saved_steps(folder.path))
    changes = settings.changes_since(stored) if stored else []
    fields = {change.field for change in changes}
    if reached:
        _check_changes(changes, experiment, folder.path, accept_changes)
        if folder.export_path("final").exists() and not fields & {"steps", "epochs"}:
            log.info("the run finished at step %d; more steps or epochs would extend it", reached)
            return None
    # With no step finished there is no run to protect, and other settings just start again.
    is_reusable = reached or (stored and not any(c.alters_learning for c in changes))
    checkpoint = _newest_whole(folder.path, checks_files, damaged)
    is_from_other_run = not checkpoint and experiment.checkpoint.start_from is not None
    if is_from_other_run:
        checkpoint = _fork_point(
            Path(experiment.checkpoint.start_from or "").expanduser(), checks_files
        )
    base = checkpoint.step if checkpoint else 0
    segments = journal.segments_after(base) if replay and is_reusable else []
    point = ResumePoint(settings, checkpoint, segments, is_fork=is_from_other_run and not segments)
    if replay and reached > base and not journal.path(base + 1).exists():
        raise InputError(
            f"the run had reached step {reached}, but its newest whole checkpoint is of step "
            f"{base} and the journal from there is gone. --no-replay goes back to that step"
        )
    _check_replay(point, experiment)
    _check_length(point, experiment, total_draws)
    if checkpoint:
        _check_model(checkpoint, settings, experiment)

    folder.rename_final_export(reached)
    _set_aside_later_results(folder, journal, point, reached)
    if not reached and (changes or not stored):
        folder.discard_step_zero()
    folder.write_config(settings.record | {"origin": origin.as_record()})
    return point


def _check_changes(changes: list[Change], experiment: Experiment, run: Path, accept: bool) -> None:
    for change in changes:
        log.info("changed: %s", change)
    fields = [change.field for change in changes]
    if "checkpoint.start_from" in fields and experiment.checkpoint.start_from:
        raise InputError(f"{run} holds a run already: give the fork a WORK_DIR of its own")
    if not accept and (refused := [change.field for change in changes if change.alters_learning]):
        raise InputError(
            f"{run} holds a run with other settings for what is learnt ({', '.join(refused)}). "
            "Set WORK_DIR to a new folder, or add --accept-changes to go on with these"
        )


def _newest_whole(run: Path, checks_files: bool, damaged: Collection[Path]) -> Checkpoint | None:
    """Returns the run's newest checkpoint that is not known or found to be damaged."""
    for step in reversed(checkpoint_steps(run)):
        if (path := checkpoint_path(run, step)) in damaged:
            continue
        try:
            if checks_files:
                log.info("checking %s", path)
            return open_checkpoint(path, checks_files)
        except DamageError as error:
            log.warning("%s", error)
    return None


def open_start_checkpoint(experiment: Experiment, checks_files: bool = True) -> Checkpoint | None:
    """Opens `checkpoint.start_from`, if it is set, and checks that the model's settings fit it."""
    if not (path := experiment.checkpoint.start_from):
        return None
    checkpoint = _fork_point(Path(path).expanduser(), checks_files)
    _check_model(checkpoint, Settings(experiment, data_digest="", problems=[]), experiment)
    return checkpoint


def _fork_point(path: Path, checks_files: bool) -> Checkpoint:
    """Opens the checkpoint of another run that `checkpoint.start_from` names."""
    if steps := checkpoint_steps(path):
        choices = ", ".join(str(checkpoint_path(path, step)) for step in steps)
        raise InputError(f"checkpoint.start_from names a run: choose one of {choices}")
    if not is_checkpoint(path):
        raise InputError(
            f"checkpoint.start_from: no checkpoint at {path}. They are in a run's checkpoints/; "
            "an exported model goes in MODEL_PATH"
        )
    return open_checkpoint(path, checks_files)


def _check_model(checkpoint: Checkpoint, settings: Settings, experiment: Experiment) -> None:
    """Refuses a checkpoint with other LoRA settings, and warns of one from another model."""
    for change in settings.changes_since(json.loads(checkpoint.header["settings"])):
        if change.field.startswith("model.lora") and change.alters_learning:
            raise InputError(
                f"{checkpoint.path} does not fit {change}. To change LoRA, start a new run with "
                "MODEL_PATH set to an export"
            )
        if change.field == "model.path":
            use = "is not used for weights"
            if experiment.model.lora:
                use = "is the base under the adapters: it must hold the same weights"
            elif experiment.loss.kl_coef:
                use = "is the KL reference from now on"
            log.warning("%s was made from %s; %s %s", checkpoint.path, change.old, change.new, use)


def _check_replay(point: ResumePoint, experiment: Experiment) -> None:
    """Refuses to replay a step under settings that would train it differently."""
    loss, lora = experiment.loss, experiment.model.lora
    also_read = {  # by the trainer, under these settings alone
        "seed": lora and not point.checkpoint,
        "trainer.lr": loss.critic,
        "sampler.max_tokens": loss.type == "dr_grpo",
    }
    needs_base = lora or loss.kl_coef
    for segment in point.finished_segments:
        changes = point.settings.changes_since(json.loads(segment.header["settings"]))
        fields = [c.field for c in changes if c.alters_replay or also_read.get(c.field)]
        if point.checkpoint and "model.path" in fields and not needs_base:  # it is not used
            fields.remove("model.path")
        if fields:
            last = json.loads(point.finished_segments[-1].header["settings"])
            way = ""
            if any(change.field in fields for change in point.settings.changes_since(last)):
                way = (
                    f"First run with the old values and steps={point.step}, for a checkpoint. Or: "
                )
            raise InputError(
                f"step {segment.step} is only in the journal, and replaying it needs its own "
                f"{', '.join(fields)}. {way}--no-replay gives the journal's steps up"
            )


def _check_length(point: ResumePoint, experiment: Experiment, total_draws: int | None) -> None:
    """Refuses a number of steps or epochs that the run is already past."""
    steps, epochs = experiment.steps, experiment.epochs
    if steps and (steps < point.step or (point.is_fork and steps == point.step)):
        raise InputError(f"steps is {steps}, but {point.step} are done already: it counts them too")
    if epochs and point.settings.has_problems_of(point.last_settings):
        drawn = [segment.drawn for segment in point.segments]
        if point.checkpoint:
            drawn.append(point.checkpoint.header["buffer"]["drawn"])
        if max(drawn, default=0) > (total_draws or 0):
            raise InputError(f"epochs is {epochs}, but the run is past that: it counts them all")


def _set_aside_later_results(
    folder: RunFolder, journal: Journal, point: ResumePoint, reached: int
) -> None:
    """Moves what lies beyond the resume point to abandoned/, or it would pass for new results."""
    last_segment = point.segments[-1] if point.segments else None
    last_kept_step = last_segment.step if last_segment else point.step
    if last_segment and (extra := last_segment.path.stat().st_size - last_segment.size):
        log.warning("the last %d bytes of %s are torn or damaged", extra, last_segment.path)
    damaged = [checkpoint_path(folder.path, n).absolute() for n in checkpoint_steps(folder.path)]
    if point.checkpoint and point.checkpoint.path in damaged:  # then only the newer ones are
        damaged = damaged[damaged.index(point.checkpoint.path) + 1 :]
    later_segments = [journal.path(step) for step in journal.steps() if step > last_kept_step]
    if not reached:
        for path in later_segments:
            path.unlink()
    elif damaged or point.step < reached or (later_segments and not last_segment):
        if point.step < reached:
            log.warning("the run goes back from step %d to step %d", reached, point.step)
        copied = [last_segment.path] if last_segment and not last_segment.is_finished else []
        aside = folder.rewind(point.step, [*damaged, *later_segments], copied)
        log.warning("what cannot be used is now in %s", aside)
