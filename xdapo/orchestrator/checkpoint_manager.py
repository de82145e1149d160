"""Writes down what a resume needs while the run goes on, and brings a run back from that.

A checkpoint holds the trainer and the buffer as they were between two steps. The journal holds all
that happened since.
"""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Mapping
from dataclasses import asdict
from pathlib import Path

from xdapo.checkpoint.checkpoints import (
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

_REPLAY_TOLERANCE = 0.1  # of the gradient's norm; a GPU does not repeat itself exactly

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
        changes = point.settings.changes_since(point.last_settings)
        if point.is_fork or any(change.alters_learning for change in changes):
            is_same_data = point.settings.has_problems_of(point.last_settings)
            self._buffer.expire_pending(is_same_data, keep_totals=not point.is_fork)
            self._between_steps = self._snapshot()
            if point.is_fork:  # from now on it needs nothing of the other run
                await self.save({})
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

    async def save(self, eval_scores: Mapping[int, float]) -> None:
        """Writes a checkpoint of the last finished step, and removes those no longer kept.

        It does nothing if that checkpoint exists, or if the trainer has begun the next step.
        `eval_scores` are the evaluations by step, which decide the best checkpoint.
        """
        snapshot = self._between_steps
        step = snapshot["buffer"]["version"]
        if not step or (target := checkpoint_path(self._run, step)).exists():
            return
        async with atomic_folder(target) as scratch:
            if not (saved := await self._trainer.save(scratch, step)):
                return
            header = {"step": step, "settings": self._resume_point.settings.text, **saved}
            header["buffer"] = snapshot["buffer"]
            header["model"] = asdict(self._trainer.description)
            await asyncio.to_thread(write_state, scratch, header, snapshot["groups"])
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
