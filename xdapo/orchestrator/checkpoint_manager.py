"""Writes down what a resume needs while the run goes on, and brings a run back from that.

A checkpoint holds the trainer and the buffer as they were between two steps. The journal holds all
that happened since.
"""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from xdapo.checkpoint.checkpoints import (
    checkpoint_path,
    checkpoint_steps,
    steps_to_keep,
    write_state,
)
from xdapo.checkpoint.codec import decode_group, encode_group
from xdapo.checkpoint.frames import Record
from xdapo.checkpoint.journal import Journal, follow
from xdapo.checkpoint.resume_point import ResumePoint
from xdapo.orchestrator.buffer.ledger import Settled
from xdapo.orchestrator.buffer.replay import ReplayBuffer, StepRecord
from xdapo.orchestrator.setup import Plan
from xdapo.trainer.protocol import Trainer
from xdapo.types import Batch, Fate, Metrics
from xdapo.utils.disk import publishing, remove, sync, writing

_REPLAY_TOLERANCE = 0.1  # of the gradient's norm; a GPU does not repeat itself exactly

log = logging.getLogger(__name__)


class CheckpointManager:
    def __init__(
        self, plan: Plan, run: Path, start: ResumePoint, buffer: ReplayBuffer, trainer: Trainer
    ) -> None:
        self.journal = Journal(run / "journal")
        self._config = plan.experiment.checkpoint
        self._max_error_rate = plan.experiment.judger.max_error_rate
        self._problems = {problem.id: problem for problem in plan.train}
        self._run = run
        self._start = start
        self._buffer = buffer
        self._trainer = trainer
        self._between_steps = self._snapshot()

    async def recover(self) -> AsyncIterator[tuple[list[Settled], Metrics]]:
        """Gives each replayed step's groups and metrics. Nothing is generated or judged."""
        if checkpoint := self._start.checkpoint:
            header = checkpoint.header
            await self._trainer.restore(checkpoint.path, header["trainer"])
            self._restore({"buffer": header["buffer"], "groups": checkpoint.groups})
        for segment in self._start.segments:
            if "snapshot" in segment.header:
                self._restore(segment.header["snapshot"])
            groups, last = await asyncio.to_thread(follow, segment, self._buffer, self._problems)
            if segment.is_finished:
                updates = [[(groups[n], scores) for n, scores in u] for u in last["updates"]]
                metrics = await self._trainer.step(Batch(updates, last["lr"]))
                _compare(segment.step, last["metrics"], metrics)
                self._buffer.restore(last["buffer"], groups)
                self._between_steps = self._snapshot()
                yield (
                    [Settled(groups[n], Fate(fate)) for n, fate in last["settled"]],
                    last["metrics"],
                )

    async def open(self) -> None:
        """After `recover`: the journal takes records again."""
        start, header = self._start, {"settings": self._start.settings.text}
        changes = start.settings.changes_since(start.last_settings)
        if start.is_fork or any(change.alters_learning for change in changes):
            is_same_data = start.settings.has_problems_of(start.last_settings)
            self._buffer.start_afresh(is_same_data, keep_totals=not start.is_fork)
            self._between_steps = self._snapshot()
            if start.is_fork:  # from now on it needs nothing of the other run
                await self.save({})
            self.journal.begin(start.step + 1, {**header, "snapshot": self._between_steps})
        elif start.segments and not start.segments[-1].is_finished:
            self.journal.go_on(start.segments[-1])
        else:
            self.journal.begin(start.step + 1, header)
        judged = [r for g in self._buffer.open_groups() for r in g.rollouts if r.is_judged]
        failed = [rollout for rollout in judged if rollout.error is not None]
        if len(failed) > self._max_error_rate * len(judged):  # it was broken, and may be mended
            for rollout in failed:
                rollout.error = None
        self.journal.already_holds(self._buffer.pending())

    def record_step(self, batch: Batch, record: StepRecord, metrics: Metrics) -> None:
        """At once after the buffer's `finish_step`, before anything else can happen to it."""
        snapshot = self._snapshot()
        self.journal.append(
            {
                "kind": "step",
                "updates": [[(g.number, scores) for g, scores in u] for u in batch.updates],
                "lr": batch.lr,
                "settled": [(settled.group.number, settled.fate) for settled in record.settled],
                "buffer": snapshot["buffer"],
                "metrics": metrics,
            }
        )
        self._between_steps = snapshot
        self.journal.begin(self._buffer.version + 1, {"settings": self._start.settings.text})

    def sync(self, step: int) -> None:
        sync(self.journal.path(step), self.journal.folder)

    async def save(self, scores: Mapping[int, float]) -> None:
        """A checkpoint of the last finished step, unless it exists or the trainer has moved on."""
        snapshot = self._between_steps
        step = snapshot["buffer"]["version"]
        if not step or (target := checkpoint_path(self._run, step)).exists():
            return
        async with publishing(target) as scratch:
            if not (saved := await self._trainer.save(scratch, step)):
                return
            header = {"step": step, "settings": self._start.settings.text, **saved}
            header["buffer"] = snapshot["buffer"]
            await asyncio.to_thread(write_state, scratch, header, snapshot["groups"])
        await asyncio.to_thread(self._prune, scores)

    def _prune(self, scores: Mapping[int, float]) -> None:
        steps, last = checkpoint_steps(self._run), self._config.keep_last
        with writing(self._run):
            for step in set(steps) - steps_to_keep(steps, self._config, scores):
                remove(checkpoint_path(self._run, step))
            # Until there are that many checkpoints, the model's own weights count as the oldest.
            for step in self.journal.steps():
                if len(steps) >= last and step <= steps[-last]:
                    self.journal.path(step).unlink()

    def _snapshot(self) -> Record:
        groups = [encode_group(group) for group in self._buffer.pending()]
        return {"buffer": self._buffer.state(), "groups": groups}

    def _restore(self, snapshot: Record) -> None:
        groups = (decode_group(record, self._problems) for record in snapshot["groups"])
        self._buffer.restore(snapshot["buffer"], {group.number: group for group in groups})
        self._between_steps = self._snapshot()


def _compare(step: int, recorded: Metrics, replayed: Metrics) -> None:
    then, now = (metrics["train/grad_norm"] or 0.0 for metrics in (recorded, replayed))
    if not math.isclose(then, now, rel_tol=_REPLAY_TOLERANCE):
        log.warning(
            "replayed, step %d has a gradient norm of %.3g, where it had %.3g: have the model's "
            "files or the libraries changed?",
            *(step, now, then),
        )
