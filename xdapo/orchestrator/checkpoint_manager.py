"""Writes down what a resume needs while the run goes on, and brings a run back from that.

A checkpoint holds the trainer and the buffer as they were between two steps. The journal holds all
that happened since. A checkpoint is written in the background, one at a time, and gets its name
only once it is whole. Nothing older is removed before that, so a resume can always replay its step.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from xdapo.checkpoint.checkpoints import (
    Checkpoint,
    DamageError,
    checkpoint_path,
    checkpoint_steps,
    steps_to_keep,
    write_state,
)
from xdapo.checkpoint.codec import apply_progress, decode_group, encode_group
from xdapo.checkpoint.frames import Record, read_frames
from xdapo.checkpoint.journal import Journal, Segment
from xdapo.checkpoint.resume_point import ResumePoint
from xdapo.config import Experiment
from xdapo.orchestrator.buffer.ledger import GroupFate
from xdapo.orchestrator.buffer.replay import ReplayBuffer, StepRecord
from xdapo.trainer.protocol import Trainer
from xdapo.types import Batch, Fate, Group, GroupAdvantages, Metrics, Problem
from xdapo.utils.disk import atomic_folder, explain_write_errors, fsync, remove
from xdapo.utils.tasks import run_to_completion

_REPLAY_TOLERANCE = 0.1  # of the gradient's norm; a GPU does not repeat itself exactly
_NOTABLE_S = 10  # a checkpoint that takes longer is worth a line

log = logging.getLogger(__name__)


class CheckpointManager:
    """Writes a run's journal and checkpoints, and recovers from them. `Hooks` says when to save."""

    def __init__(
        self,
        experiment: Experiment,
        problems: list[Problem],
        run: Path,
        resume_point: ResumePoint,
        buffer: ReplayBuffer,
        trainer: Trainer,
    ) -> None:
        self.journal = Journal(run / "journal")
        self._config = experiment.checkpoint
        self._max_error_rate = min(experiment.judging.max_error_rate, experiment.episode_error_rate)
        self._problems = {problem.id: problem for problem in problems}
        self._run = run
        self._resume_point = resume_point
        self._buffer = buffer
        self._trainer = trainer
        self._between_steps = self._snapshot()
        self._writing: asyncio.Task[None] | None = None  # the checkpoint that was begun last
        self._written_step = 0  # its step
        self._has_failed = False
        self._settings = resume_point.settings.text  # those of the last finished step

    @property
    def steps(self) -> list[int]:
        """The steps that have a checkpoint, with the one that is being written."""
        is_writing = self._writing and not self._writing.done()
        return checkpoint_steps(self._run) + ([self._written_step] if is_writing else [])

    async def skip_damaged(self, find_again: Callable[..., ResumePoint | None]) -> ResumePoint:
        """Has the trainer's ranks check the checkpoint, and goes back until one is whole."""
        damaged = []
        while checkpoint := self._resume_point.checkpoint:
            try:
                await verify(checkpoint, self._trainer)
                break
            except DamageError as error:
                if checkpoint.path.parent.parent != self._run:  # that of a fork has no alternative
                    raise
                log.warning("%s", error)
            damaged.append(checkpoint.path)
            point = await run_to_completion(asyncio.to_thread(find_again, damaged=damaged))
            assert point  # the run was not finished
            self._resume_point = point
        return self._resume_point

    async def recover(self) -> AsyncIterator[tuple[list[GroupFate], Metrics]]:
        """Loads the checkpoint, and trains again each step that the journal holds after it.

        It yields each replayed step's groups and metrics. Nothing is generated or judged.
        """
        point = self._resume_point
        if checkpoint := point.checkpoint:
            log.info("%s %s", "forking" if point.is_fork else "resuming", checkpoint.path)
            await self._trainer.restore(checkpoint.path, checkpoint.header["trainer"])
            self._restore({"buffer": checkpoint.header["buffer"], "groups": checkpoint.groups})
        if count := len(point.finished_segments):
            log.info("replaying %d steps from the journal (--no-replay would give them up)", count)
        for segment in point.segments:
            if "snapshot" in segment.header:
                self._restore(segment.header["snapshot"])
            groups, last = await asyncio.to_thread(self._read_into_buffer, segment)
            if segment.is_finished:
                minibatches = [
                    [GroupAdvantages(groups[number], advantages) for number, advantages in update]
                    for update in last["updates"]
                ]
                metrics = await self._trainer.step(Batch(minibatches, last["lr"]))
                _warn_if_replay_differs(segment.step, last["metrics"], metrics)
                self._buffer.restore(last["buffer"], groups)
                self._between_steps = self._snapshot()
                self._settings = segment.header["settings"]
                log.info("replayed step %d", segment.step)
                settled = [GroupFate(groups[n], Fate(fate)) for n, fate in last["settled"]]
                yield settled, last["metrics"]

    def _read_into_buffer(self, segment: Segment) -> tuple[dict[int, Group], Record]:
        """Adds a segment's tokens to the buffer, and returns all groups and the last record."""
        groups = {group.number: group for group in self._buffer.pending()}
        for record, _ in read_frames(segment.path):
            if record["kind"] == "group":
                group = groups[record["number"]] = decode_group(record, self._problems)
                self._buffer.reopen(group)
            elif record["kind"] == "rollout":
                rollout = groups[record["group"]].rollouts[record["sibling"]]
                self._buffer.ledger.generated += apply_progress(rollout, record)
        return groups, record

    async def open_journal(self) -> None:
        """Opens the journal for new records. Call it after `recover`."""
        point, header = self._resume_point, {"settings": self._resume_point.settings.text}
        self._settings = point.settings.text
        changes = point.settings.changes_since(point.last_settings)
        if point.is_fork or any(change.alters_learning for change in changes):
            is_same_data = point.settings.has_problems_of(point.last_settings)
            self._buffer.expire_pending(is_same_data, keep_totals=not point.is_fork)
            self._between_steps = self._snapshot()
            if point.is_fork:  # from now on it needs nothing of the other run
                await self.save({}, in_background=False)
            self.journal.begin(point.step + 1, {**header, "snapshot": self._between_steps})
        elif point.segments and not point.segments[-1].is_finished:
            self.journal.reopen(point.segments[-1])
        else:
            self.journal.begin(point.step + 1, header)
        judged = [r for g in self._buffer.open_groups() for r in g.rollouts if r.is_judged]
        failed = [rollout for rollout in judged if rollout.error is not None]
        if len(failed) > self._max_error_rate * len(judged):  # it was broken, and may be mended
            for rollout in failed:
                rollout.error = None
        self.journal.mark_recorded(self._buffer.pending())

    def record_step(self, batch: Batch, record: StepRecord, metrics: Metrics) -> None:
        """Journals a step. Call it after the buffer's `finish_step`, with no await between."""
        snapshot = self._snapshot()
        self.journal.append(
            {
                "kind": "step",
                "updates": [
                    [(group.number, advantages) for group, advantages in minibatch]
                    for minibatch in batch.minibatches
                ],
                "lr": batch.lr,
                "settled": [(settled.group.number, settled.fate) for settled in record.settled],
                "buffer": snapshot["buffer"],
                "metrics": metrics,
            }
        )
        self._between_steps = snapshot
        self.journal.begin(self._buffer.version + 1, {"settings": self._resume_point.settings.text})

    def flush_journal(self, step: int) -> None:
        """Puts a step's segment of the journal beyond the reach of a power cut."""
        fsync(self.journal.path(step), self.journal.folder)

    async def save(self, eval_scores: Mapping[int, float], in_background: bool) -> bool:
        """Writes a checkpoint of the last finished step, and removes those no longer kept.

        In the background, it returns as soon as training may go on. It returns False and writes
        nothing if that checkpoint is there, or if the trainer has begun the next step.
        `eval_scores` are the evaluations by step, which decide the best checkpoint.
        """
        snapshot = self._between_steps
        step = snapshot["buffer"]["version"]
        if in_background and step in self.steps:
            return False
        await self.wait()
        # A newer checkpoint would keep a resume from replaying the step whose own has failed.
        is_ahead = self._has_failed and step > self._written_step
        if not step or is_ahead or checkpoint_path(self._run, step).exists():
            return False
        if in_background and not await self._trainer.has_room_for_copy():
            log.warning("training waits for the checkpoint: too little host memory is free")
            in_background = False
        begun: asyncio.Future[bool] = asyncio.Future()
        writing = asyncio.create_task(self._write(snapshot, eval_scores, in_background, begun))
        self._writing, self._written_step = writing, step
        ends: list[asyncio.Future[Any]] = [writing, begun]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if writing.done() or not in_background:
            await self.wait()
        return begun.result()

    async def wait(self) -> None:
        """Waits for the checkpoint that is being written, and raises its failure, once."""
        if writing := self._writing:
            await asyncio.wait([writing])
            self._writing, self._has_failed = None, writing.exception() is not None
            writing.result()

    async def raise_if_failed(self) -> None:
        """Raises the failure of a checkpoint in the background, and waits for none."""
        if self._writing and self._writing.done():
            await self.wait()

    async def _write(
        self,
        snapshot: Record,
        eval_scores: Mapping[int, float],
        in_background: bool,
        begun: asyncio.Future[bool],
    ) -> None:
        step, started = snapshot["buffer"]["version"], time.perf_counter()
        async with atomic_folder(checkpoint_path(self._run, step)) as scratch:
            begun.set_result(await self._trainer.begin_save(scratch, step, in_background))
            if not begun.result():
                return
            saved = await self._trainer.finish_save()
            header = {"step": step, "settings": self._settings, **saved}
            header["buffer"] = snapshot["buffer"]
            header["model"] = asdict(self._trainer.description)
            await asyncio.to_thread(write_state, scratch, header, snapshot["groups"])
        if (seconds := time.perf_counter() - started) > _NOTABLE_S:
            log.info("the checkpoint of step %d took %.0f s to write", step, seconds)
        await asyncio.to_thread(self._prune, eval_scores)

    def _prune(self, eval_scores: Mapping[int, float]) -> None:
        steps, last = checkpoint_steps(self._run), self._config.keep_last
        with explain_write_errors(self._run):
            for step in set(steps) - steps_to_keep(steps, self._config, eval_scores):
                remove(checkpoint_path(self._run, step))
            # Until there are that many checkpoints, the model's own weights count as the oldest.
            for step in self.journal.steps():
                if len(steps) >= last and step <= steps[-last]:
                    self.journal.path(step).unlink()

    def _snapshot(self) -> Record:
        """Returns the buffer's state, with the groups that it still holds."""
        groups = [encode_group(group) for group in self._buffer.pending()]
        return {"buffer": self._buffer.state(), "groups": groups}

    def _restore(self, snapshot: Record) -> None:
        groups = (decode_group(record, self._problems) for record in snapshot["groups"])
        self._buffer.restore(snapshot["buffer"], {group.number: group for group in groups})
        self._between_steps = self._snapshot()


async def verify(checkpoint: Checkpoint, trainer: Trainer) -> None:
    """Raises DamageError unless the trainer's ranks find each file as it was written."""
    log.info("checking %s", checkpoint.path)
    if damage := await trainer.find_damage(checkpoint.path, checkpoint.header["files"]):
        raise DamageError.of(checkpoint.path, damage)


def _warn_if_replay_differs(step: int, recorded: Metrics, replayed: Metrics) -> None:
    then, now = (metrics["train/grad_norm"] or 0.0 for metrics in (recorded, replayed))
    if not math.isclose(then, now, rel_tol=_REPLAY_TOLERANCE):
        log.warning(
            "replayed, step %d has a gradient norm of %.3g, where it had %.3g: have the model's "
            "files or the libraries changed?",
            step,
            now,
            then,
        )
