"""Decides where a launch starts, and readies the folder. A refusal leaves it as it was."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from xdapo.checkpoint.checkpoints import (
    Checkpoint,
    DamageError,
    checkpoint_path,
    checkpoint_steps,
    open_checkpoint,
)
from xdapo.checkpoint.folder import RunFolder
from xdapo.checkpoint.frames import Record
from xdapo.checkpoint.journal import Journal, Segment
from xdapo.checkpoint.settings import Change, Settings
from xdapo.config import Experiment
from xdapo.errors import InputError
from xdapo.orchestrator.setup import Plan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumePoint:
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
        """Those under which the rollouts in the buffer were made."""
        headers = [item.header for item in (self.checkpoint, *self.segments) if item]
        return json.loads(headers[-1]["settings"]) if headers else self.settings.record


def saved_steps(run: Path) -> int:
    """Returns the last step that a run folder's checkpoints or journal hold, or 0."""
    finished = (step - 1 for step in Journal(run / "journal").steps())
    return max([0, *checkpoint_steps(run), *finished])


def find_resume_point(
    folder: RunFolder, plan: Plan, accept: bool, replay: bool
) -> ResumePoint | None:
    """None if the run is finished."""
    experiment, settings = plan.experiment, Settings(plan.requested, plan.data_digest, plan.train)
    journal, stored = Journal(folder.path / "journal"), folder.stored_config()
    reached = max(folder.last_step(), saved_steps(folder.path))
    changes = settings.changes_since(stored) if stored else []
    fields = {change.field for change in changes}
    if reached:
        _check_changes(changes, experiment, folder.path, accept)
        if folder.export_path("final").exists() and not fields & {"steps", "epochs"}:
            log.info("the run finished at step %d; more steps or epochs would extend it", reached)
            return None
    # With no step finished there is no run to protect, and other settings just start again.
    is_reusable = reached or (stored and not any(c.alters_learning for c in changes))
    checkpoint = _newest_whole(folder.path)
    is_foreign = not checkpoint and experiment.checkpoint.start_from is not None
    if is_foreign:
        checkpoint = _fork_point(Path(experiment.checkpoint.start_from or "").expanduser())
    base = checkpoint.step if checkpoint else 0
    segments = journal.segments_after(base) if replay and is_reusable else []
    start = ResumePoint(settings, checkpoint, segments, is_fork=is_foreign and not segments)
    if replay and reached > base and not journal.path(base + 1).exists():
        raise InputError(
            f"the run had reached step {reached}, but its newest whole checkpoint is of step "
            f"{base} and the journal from there is gone. --no-replay goes back to that step"
        )
    _check_replay(start, experiment)
    _check_length(start, plan)
    if checkpoint:
        _check_model(checkpoint, settings, experiment)

    folder.reopen_final(reached)
    _set_aside_the_rest(folder, journal, start, reached)
    if not reached and (changes or not stored):
        folder.forget_false_start()
    folder.write_config(settings.record)
    return start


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


def _newest_whole(run: Path) -> Checkpoint | None:
    for step in reversed(checkpoint_steps(run)):
        try:
            log.info("checking %s", checkpoint_path(run, step))
            return open_checkpoint(checkpoint_path(run, step))
        except DamageError as error:
            log.warning("%s", error)
    return None


def _fork_point(path: Path) -> Checkpoint:
    if steps := checkpoint_steps(path):
        choices = ", ".join(str(checkpoint_path(path, step)) for step in steps)
        raise InputError(f"checkpoint.start_from names a run: choose one of {choices}")
    if not any(path.glob("*.msgpack")) and not any(path.glob("weights-*")):
        raise InputError(
            f"checkpoint.start_from: no checkpoint at {path}. They are in a run's checkpoints/; "
            "an exported model goes in MODEL_PATH"
        )
    return open_checkpoint(path)


def _check_model(checkpoint: Checkpoint, settings: Settings, experiment: Experiment) -> None:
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


def _check_replay(start: ResumePoint, experiment: Experiment) -> None:
    loss, lora = experiment.loss, experiment.model.lora
    also_read = {  # by the trainer, under these settings alone
        "seed": lora and not start.checkpoint,
        "trainer.lr": loss.critic,
        "sampler.max_tokens": loss.type == "dr_grpo",
    }
    needs_base = lora or loss.kl_coef
    for segment in start.finished_segments:
        changes = start.settings.changes_since(json.loads(segment.header["settings"]))
        fields = [c.field for c in changes if c.alters_replay or also_read.get(c.field)]
        if start.checkpoint and "model.path" in fields and not needs_base:  # it is not used
            fields.remove("model.path")
        if fields:
            last = json.loads(start.finished_segments[-1].header["settings"])
            has_way = any(change.field in fields for change in start.settings.changes_since(last))
            way = f"First run with the old values and steps={start.step}, for a checkpoint. Or: "
            raise InputError(
                f"step {segment.step} is only in the journal, and replaying it needs its own "
                f"{', '.join(fields)}. {way * has_way}--no-replay gives the journal's steps up"
            )


def _check_length(start: ResumePoint, plan: Plan) -> None:
    steps, epochs = plan.experiment.steps, plan.experiment.epochs
    if steps and steps < start.step + start.is_fork:
        raise InputError(f"steps is {steps}, but {start.step} are done already: it counts them too")
    if epochs and start.settings.has_problems_of(start.last_settings):
        drawn = [start.checkpoint.header["buffer"]["drawn"]] if start.checkpoint else []
        if max([0, *drawn, *(segment.drawn for segment in start.segments)]) > (
            plan.sampler().remaining or 0
        ):
            raise InputError(f"epochs is {epochs}, but the run is past that: it counts them all")


def _set_aside_the_rest(
    folder: RunFolder, journal: Journal, start: ResumePoint, reached: int
) -> None:
    """Whatever lies beyond the start would be mistaken for the run's own future."""
    base, last = (
        start.step - len(start.finished_segments),
        start.segments[-1] if start.segments else None,
    )
    used = last.step if last else base
    if last and (extra := last.path.stat().st_size - last.size):
        log.warning("the last %d bytes of %s are torn or damaged", extra, last.path)
    own = [checkpoint_path(folder.path, step).absolute() for step in checkpoint_steps(folder.path)]
    chosen = start.checkpoint.path if start.checkpoint else None
    unused = own[own.index(chosen) + 1 :] if chosen in own else own  # all were found damaged
    segments = [journal.path(step) for step in journal.steps() if step > used]
    if not reached:
        for path in segments:
            path.unlink()
    elif unused or start.step < reached or (segments and not last):
        if start.step < reached:
            log.warning("the run goes back from step %d to step %d", reached, start.step)
        copied = [last.path] if last and not last.is_finished else []
        aside = folder.rewind(start.step, [*unused, *segments], copied)
        log.warning("what cannot be used is now in %s", aside)
