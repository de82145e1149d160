"""What is due between steps: samples, the metrics' row, an evaluation, an export, a checkpoint.

Each is skipped if it is done, so the same code completes a step that a crash cut short.
"""

import asyncio
import logging
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from xdapo.checkpoint.checkpoints import best_step, checkpoint_steps
from xdapo.checkpoint.folder import RunFolder, sample_file
from xdapo.monitor.console import show_evaluation
from xdapo.monitor.metrics import eval_scores
from xdapo.monitor.monitor import Monitor
from xdapo.orchestrator.buffer.ledger import Settled
from xdapo.orchestrator.checkpoint_manager import CheckpointManager
from xdapo.orchestrator.evaluator import Evaluator
from xdapo.orchestrator.samples import sample_rows
from xdapo.orchestrator.setup import Plan
from xdapo.trainer.protocol import Trainer
from xdapo.types import Metrics
from xdapo.utils.disk import publishing, writing

log = logging.getLogger(__name__)


class Hooks:
    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        history: CheckpointManager,
        trainer: Trainer,
        evaluator: Evaluator,
        watch: Monitor,
    ) -> None:
        self._plan = plan
        self._folder = folder
        self._history = history
        self._trainer = trainer
        self._evaluator = evaluator
        self._watch = watch
        self._row: Metrics = {}  # the last step's line of metrics.jsonl
        self._launched = time.perf_counter()
        self._earlier_s: float = folder.rows[-1].get("time/wall_s", 0) if folder.rows else 0
        self._writing: asyncio.Task[None] | None = None

    async def after_replay(self, step: int, settled: list[Settled], row: Metrics) -> None:
        if step > self._folder.last_step():  # it was stopped before it could report
            await self.save_step_samples(settled, step)
            self._write_row(step, row)

    async def at_start(self, step: int, has_replayed: bool) -> None:
        if self._folder.rows and self._folder.last_step() == step:
            self._row = dict(self._folder.rows[-1])
        await self._do_what_is_due(step, checkpoint=has_replayed)

    async def after_step(self, step: int, settled: list[Settled], row: Metrics) -> None:
        async def report() -> None:
            await asyncio.to_thread(self._history.sync, step)
            await self.save_step_samples(settled, step)
            self._row = row

        await self._undisturbed(report())
        await self._do_what_is_due(step)

    async def at_end(self, step: int) -> Path:
        # With `epochs`, a step turns out to be the last only after its row is written.
        if self._plan.experiment.evaluator:
            await self._evaluate(step)
            self._flush()
        await self._save_checkpoint()
        return await self._export("final")

    async def at_stop(self, step: int, settled: list[Settled], trainer_answers: bool) -> None:
        """Saves what spares a replay, and what a run that ends early has to show."""
        if self._writing and not self._writing.done():
            await self._writing
        self._flush()
        await asyncio.to_thread(self._history.sync, step + 1)
        await self.save_step_samples(settled, step + 1)
        if step:
            log.info("the same command goes on after step %d", step)
        if not trainer_answers:
            return
        try:  # a checkpoint ends the replay, so it must not be ahead of the metrics and samples
            if self._folder.last_step() == step:
                await self._save_checkpoint()
        finally:  # there may be room for the weights alone
            if await self._trainer.has_learnt():
                log.info("the weights so far are in %s", await self._export("stopped"))

    async def _do_what_is_due(self, step: int, checkpoint: bool = False) -> None:
        experiment = self._plan.experiment
        saving, evaluator = experiment.checkpoint, experiment.evaluator

        def is_due(every: int | None) -> bool:
            return every is not None and step % every == 0

        is_first = "time/step_s" not in self._row  # of a run or a fork: nothing was trained
        if not is_first and is_due(saving.export_every):
            await self._export(f"step-{step}")
        if evaluator and (
            evaluator.at_start if is_first else is_due(evaluator.every) or step == experiment.steps
        ):
            await self._evaluate(step)
        self._flush()
        if saving.keep_best and "eval/reward" in self._row:
            rivals = [*checkpoint_steps(self._folder.path), step]
            checkpoint |= best_step(rivals, eval_scores(self._folder.rows)) == step
        if checkpoint or is_due(saving.every) or is_due(saving.keep_every):
            await self._save_checkpoint()

    def _flush(self) -> None:
        if self._row:
            self._write_row(int(self._row["step"] or 0), self._row)

    def _write_row(self, step: int, row: Metrics) -> None:
        if added := self._folder.write_row(row):
            self._watch.reported(step, added)

    @property
    def wall_s(self) -> float:
        """Of all the run's launches, up to the last report of each."""
        return self._earlier_s + time.perf_counter() - self._launched

    async def _undisturbed(self, work: Coroutine[Any, Any, None]) -> None:
        """If the run is stopped meanwhile, the work goes on, and `at_stop` waits for it."""
        self._writing = asyncio.create_task(work)
        await asyncio.shield(self._writing)

    async def _evaluate(self, step: int) -> None:
        if "eval/reward" in self._row:
            return
        self._watch.doing("evaluating")
        started = time.perf_counter()
        evaluation = await self._evaluator.run()
        for name, figures in evaluation.by_set.items():
            show_evaluation(f"{name if evaluation.has_names else 'eval'} at step {step}", figures)
        file = sample_file("eval", step)
        await asyncio.to_thread(self._folder.write_samples, file, evaluation.samples)
        times = {"time/eval_s": time.perf_counter() - started, "time/wall_s": self.wall_s}
        self._row |= {"step": step, **evaluation.metrics, **times}

    async def save_step_samples(self, settled: list[Settled], step: int) -> None:
        if samples := [(s.group, r, s.fate_of(r)) for s in settled for r in s.group.rollouts]:
            rows = sample_rows(self._plan, samples)
            await asyncio.to_thread(self._folder.write_samples, sample_file("step", step), rows)

    async def _save_checkpoint(self) -> None:
        self._watch.doing("saving")
        await self._undisturbed(self._history.save(eval_scores(self._folder.rows)))

    async def _export(self, name: str) -> Path:
        async def export() -> None:
            async with publishing(target) as scratch:
                await self._trainer.export(scratch)
                with writing(target):
                    self._plan.model.tokenizer.save_pretrained(scratch)

        if not (target := self._folder.export_path(name)).exists() or name == "stopped":
            self._watch.doing("saving")
            await self._undisturbed(export())
        return target
