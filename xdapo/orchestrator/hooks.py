"""What happens between steps: samples, metrics, exports, evaluations, checkpoints and callbacks.

A checkpoint is written
- after each step that `checkpoint.every` or `checkpoint.keep_every` divides,
- after the best evaluation so far, with `checkpoint.keep_best`,
- after a resume has replayed steps from the journal, and at the start of a fork,
- and when the run finishes, fails or is interrupted.

Training goes on while it is written, except at the start of a fork and at the end.

An evaluation's row is written before hf/best, which a resume then brings up to date.

Each hook skips what is done already, so the same code completes a step that a crash cut short.
"""

import asyncio
import inspect
import logging
import time
from pathlib import Path

from xdapo.checkpoint.checkpoints import best_step
from xdapo.checkpoint.folder import RunFolder, sample_file
from xdapo.config import Experiment
from xdapo.errors import RunError, StopTraining
from xdapo.monitor.console import show_evaluation
from xdapo.monitor.metrics import eval_scores, has_evaluation, is_training_row
from xdapo.monitor.monitor import Monitor
from xdapo.orchestrator.buffer.ledger import GroupFate
from xdapo.orchestrator.checkpoint_manager import CheckpointManager
from xdapo.orchestrator.evaluator import Evaluator
from xdapo.orchestrator.exporter import Exporter
from xdapo.orchestrator.runtime import Runtime
from xdapo.orchestrator.samples import SampleFormatter
from xdapo.types import Metrics
from xdapo.utils.tasks import run_to_completion
from xdapo.utils.threads import in_own_thread

log = logging.getLogger(__name__)


class Hooks:
    """Does what is due at the start of a run, after each step, and at the end."""

    def __init__(
        self,
        experiment: Experiment,
        *,
        folder: RunFolder,
        runtime: Runtime,
        checkpoints: CheckpointManager,
        evaluator: Evaluator,
        monitor: Monitor,
        sample_formatter: SampleFormatter,
    ) -> None:
        self.stop_requested = False  # a callback has raised StopTraining
        self._experiment = experiment
        self._folder = folder
        self._runtime = runtime
        self._checkpoints = checkpoints
        self._evaluator = evaluator
        self._monitor = monitor
        self._sample_formatter = sample_formatter
        self._exporter = Exporter(experiment, folder, runtime.trainer.description, runtime.trainer)
        self._row: Metrics = {}  # the last step's line of metrics.jsonl
        self._launched = time.perf_counter()
        self._earlier_s: float = folder.rows[-1].get("time/wall_s", 0) if folder.rows else 0

    @property
    def wall_s(self) -> float:
        """The run's duration so far. An earlier launch counts up to its last row of metrics."""
        return self._earlier_s + time.perf_counter() - self._launched

    async def after_replayed_step(self, step: int, settled: list[GroupFate], row: Metrics) -> None:
        """Reports a step from the journal, if the run was killed before it could."""
        if step > self._folder.last_step():
            await self._save_samples(settled, step)
            self._write_row(row)
        if self._exporter.wanted_best() == step:  # its weights may be nowhere else
            await self._update_best(step)
        if self._is_checkpoint_kept(step):  # the run may have ended while it was being written
            await self._save_checkpoint(in_background=False)

    async def on_start(self, step: int, has_replayed: bool) -> None:
        """Evaluates a new run's model, or completes the step that a resumed run stopped in."""
        if self._folder.rows and self._folder.last_step() == step:
            self._row = dict(self._folder.rows[-1])
        await self._export_evaluate_and_checkpoint(step)
        if has_replayed:
            await self._save_checkpoint(in_background=True)
        called = self._folder.read_callback_state() if self._experiment.callbacks else None
        if called and called["step"] < step:
            await self._call_callbacks(step)
        else:
            self.stop_requested = called == {"step": step, "stop": True}
            self._record_callbacks(step)

    async def after_step(self, step: int, settled: list[GroupFate], row: Metrics) -> None:
        """Saves the step's samples and metrics, does what is due, and calls the callbacks."""

        async def report() -> None:
            await asyncio.to_thread(self._checkpoints.flush_journal, step)
            await self._save_samples(settled, step)
            self._row = row

        await run_to_completion(report())
        if save_s := await self._export_evaluate_and_checkpoint(step):
            self._row["time/save_s"] = save_s
            self._write_row(self._row)
        await self._checkpoints.raise_if_failed()
        await self._call_callbacks(step)

    async def on_finish(self, step: int, settled: list[GroupFate]) -> Path:
        """Evaluates and saves a finished run, and returns the folder of its final model."""
        await self._save_samples(settled, step + 1)
        # With `epochs` or a callback, a step turns out to be the last only after its hooks.
        if self._experiment.evaluator:
            await self._evaluate(step)
            self._write_row(self._row)
        await self._update_best(step)
        await self._save_checkpoint(in_background=False)
        final = await self._export("final", step)
        await self._update_best(step, is_finished=True)  # last, since it may load the base model
        self._folder.write_callback_state(None)  # a stop does not hold for a longer run
        return final

    async def on_abort(
        self, step: int, settled: list[GroupFate], trainer_is_alive: bool, exports: bool
    ) -> None:
        """Saves a run that ends early: a checkpoint that spares a replay, and its model so far."""
        self._write_row(self._row)
        await asyncio.to_thread(self._checkpoints.flush_journal, step + 1)
        await self._save_samples(settled, step + 1)
        if step:
            log.info("the same command goes on after step %d", step)
        if not trainer_is_alive:
            return
        try:  # a checkpoint ends the replay, so it must not be ahead of the metrics and samples
            if self._folder.last_step() == step:
                await self._save_checkpoint(in_background=False)
        finally:  # there may be room for the weights alone
            if exports and await self._runtime.trainer.has_learnt():
                log.info("the weights so far are in %s", await self._export("stopped", None))

    async def _export_evaluate_and_checkpoint(self, step: int) -> float | None:
        """Does what is due at this step, and returns how long a checkpoint held the run up."""
        if is_training_row(self._row) and _divides(self._experiment.checkpoint.export_every, step):
            await self._export(f"step-{step}", step)
        if self._is_evaluation_due(step):
            await self._evaluate(step)
        self._write_row(self._row)
        await self._update_best(step)
        every = self._experiment.checkpoint.every
        if not (_divides(every, step) or self._is_checkpoint_kept(step)):
            return None
        return await self._save_checkpoint(in_background=step != self._experiment.steps)

    def _is_evaluation_due(self, step: int) -> bool:
        config = self._experiment.evaluator
        if not config:
            return False
        if not is_training_row(self._row):  # a new run or a fork, which has trained nothing yet
            return config.at_start
        return _divides(config.every, step) or step == self._experiment.steps

    def _is_checkpoint_kept(self, step: int) -> bool:
        """Returns whether a step's checkpoint is wanted for itself, and not only for a resume."""
        config = self._experiment.checkpoint
        best = best_step([*self._checkpoints.steps, step], eval_scores(self._folder.rows))
        return _divides(config.keep_every, step) or (config.keep_best and best == step)

    async def _call_callbacks(self, step: int) -> None:
        """Gives each callback its own copy of the step's row. Any error of theirs ends the run."""
        for callback in self._experiment.callbacks:
            self._monitor.set_activity("calling back")
            try:
                # On a thread, so that a slow one does not hold up the engines' heartbeats.
                result = await in_own_thread(callback, dict(self._folder.rows[-1]))
                if inspect.isawaitable(result):
                    await result
            except SystemExit as error:  # it would end the event loop, with the run unsaved
                raise RunError(f"a callback raised {error!r}; StopTraining ends a run") from None
            except StopTraining as stop:
                reason = f": {stop}" if str(stop) else ""
                log.info("a callback ends the run after step %d%s", step, reason)
                self.stop_requested = True
        self._record_callbacks(step)

    def _record_callbacks(self, step: int) -> None:
        """Notes that the callbacks have seen this step, so that a resume knows what they said."""
        state = {"step": step, "stop": self.stop_requested}
        self._folder.write_callback_state(state if self._experiment.callbacks else None)

    def _write_row(self, row: Metrics) -> None:
        if row and (added := self._folder.write_row(row)):
            self._monitor.log_metrics(int(row["step"] or 0), added)

    async def _evaluate(self, step: int) -> None:
        if has_evaluation(self._row):
            return
        self._monitor.set_activity("evaluating", self._evaluator.describe_progress)
        started = time.perf_counter()
        evaluation = await self._evaluator.run(self._runtime.engine, step)
        for title, figures in evaluation.by_title.items():
            show_evaluation(f"{title} at step {step}", figures)
        file = sample_file("eval", step)
        await asyncio.to_thread(self._folder.write_samples, file, evaluation.samples)
        times = {"time/eval_s": time.perf_counter() - started, "time/wall_s": self.wall_s}
        self._row |= {"step": step, **evaluation.metrics, **times}

    async def _save_samples(self, settled: list[GroupFate], step: int) -> None:
        if samples := [(s.group, r, s.fate_of(r)) for s in settled for r in s.group.rollouts]:
            rows = self._sample_formatter.rows(samples)
            await asyncio.to_thread(self._folder.write_samples, sample_file("step", step), rows)

    async def _save_checkpoint(self, in_background: bool) -> float | None:
        """Writes a checkpoint, unless it is there, and returns how long that held the run up."""
        self._monitor.set_activity("saving")
        in_background &= self._experiment.checkpoint.background
        started, scores = time.perf_counter(), eval_scores(self._folder.rows)
        is_new = await run_to_completion(self._checkpoints.save(scores, in_background))
        return time.perf_counter() - started if is_new else None

    async def _export(self, name: str, step: int | None) -> Path:
        """Writes the model to hf/`name`, unless that is there already and is not hf/stopped."""
        target = self._folder.export_path(name)
        if name == "stopped" or not target.exists():
            self._monitor.set_activity("saving")
            await run_to_completion(self._exporter.export(name, step))
        return target

    async def _update_best(self, step: int, is_finished: bool = False) -> None:
        best = self._exporter.wanted_best(is_finished)
        # A run that has made no update exports nothing, not even the model that it began with.
        if best is not None and await self._runtime.trainer.has_learnt():
            self._monitor.set_activity("saving")
            await run_to_completion(self._exporter.update_best(step, is_finished))


def _divides(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0
