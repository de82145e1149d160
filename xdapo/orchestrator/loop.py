"""The training loop. One step moves data round this circle:

    problems --> Producer ----------------> ReplayBuffer --> compute_advantages --> Trainer
                 generates and judges       filters groups,                         updates the
                    ^                       bounds staleness                        weights
                    |                                                                  |
                 engines <------------------- Runtime.sync_weights <-------------------+

Every schedule runs this same loop. They differ in whether the producer goes on while the trainer
works. What happens between steps (logging, evaluation, checkpoints, callbacks) is in `hooks.py`.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from statistics import fmean

from xdapo.algo.advantages import compute_advantages
from xdapo.errors import RunError, StallError, TrainerLostError, format_error
from xdapo.monitor.monitor import Monitor
from xdapo.monitor.postmortem import why_no_update
from xdapo.orchestrator.buffer.filtering import diagnose
from xdapo.orchestrator.buffer.replay import ReplayBuffer
from xdapo.orchestrator.checkpoint_manager import CheckpointManager
from xdapo.orchestrator.hooks import Hooks
from xdapo.orchestrator.metrics import StepTimer, buffer_metrics, resting_metrics
from xdapo.orchestrator.producer import Producer
from xdapo.orchestrator.runtime import Runtime, open_runtime, supervise
from xdapo.orchestrator.setup import PreparedRun
from xdapo.trainer.optimizer import learning_rate
from xdapo.types import Batch, Group, Metrics
from xdapo.user_code.watchdog import guarding_user_code
from xdapo.utils.tasks import run_to_completion

_HAND_OVER_S = 20  # how long a run that is ending waits for the engines' unfinished responses

log = logging.getLogger(__name__)


async def train_run(run: PreparedRun) -> None:
    """Trains an open run to its end, unless it is finished already, and then releases it."""
    try:
        if run.resume_point:
            logs = run.folder.path / "logs"
            with guarding_user_code(logs):
                async with open_runtime(run.spec, logs) as runtime:
                    await Orchestrator(run, runtime).run()
    finally:
        await run_to_completion(asyncio.to_thread(run.resources.close))


class Orchestrator:
    """Connects the producer, the buffer, the trainer and the hooks, and steps them in turn."""

    def __init__(self, run: PreparedRun, runtime: Runtime) -> None:
        spec, task, folder, resume_point = run.spec, run.task, run.folder, run.resume_point
        assert resume_point
        self._find_resume_point = run.find_resume_point
        self._experiment = experiment = spec.experiment
        self._placement = spec.placement
        self._task = task
        self._folder = folder
        self._runtime = runtime
        self._resume_point = resume_point
        self._has_started = False
        self._timer = StepTimer()
        self._sampler = task.build_sampler()
        self._buffer = ReplayBuffer(
            self._sampler,
            experiment.sampler.prompts,
            experiment.schedule,
            experiment.applied_filter,
        )
        self._checkpoints = CheckpointManager(
            experiment, task.corpus.train, folder.path, resume_point, self._buffer, runtime.trainer
        )
        self._producer = Producer(
            self._buffer, runtime.engine, task.build_training_runner(), self._checkpoints.journal
        )
        described = resume_point.settings.record["experiment"]
        self._monitor = Monitor(experiment.trackers, folder, described, resume_point.step)
        self._hooks = Hooks(
            experiment,
            folder=folder,
            runtime=runtime,
            checkpoints=self._checkpoints,
            evaluator=task.build_evaluator(),
            monitor=self._monitor,
            sample_formatter=task.sample_formatter,
        )

    @property
    def step(self) -> int:
        """The number of finished steps, which is also the version of the current weights."""
        return self._buffer.version

    @property
    def total_steps(self) -> int:
        """The run's length. With `epochs` it is an estimate that moves with the filter's rate."""
        if self._experiment.steps:
            return self._experiment.steps
        return self.step + (self._buffer.steps_left() or 0)

    async def run(self) -> None:
        """Runs the loop. However that ends, nothing is left running and the run is saved."""
        error = None
        try:
            await supervise(self._runtime, self._loop())
        except BaseException as raised:  # a cancellation too
            error = raised
        await run_to_completion(self._shut_down(error))

    async def _loop(self) -> None:
        await self._start()
        while self.step != self._experiment.steps and not self._hooks.stop_requested:
            groups = await self._next_groups()  # until enough fresh, informative groups exist
            if not groups:
                break  # the data is used up
            async with self._training():  # colocated: rollouts pause, and go on next step
                batch = self._make_batch(groups)  # computes the advantages
                metrics = await self._train(batch)
                metrics |= await self._sync_weights()
            await self._finish_step(batch, metrics)  # journals it, and runs the hooks
        await self._finish_run()

    async def _start(self) -> None:
        """Starts the runtime, and brings a resumed run back to where it was."""
        point = self._resume_point
        self._monitor.start(point.step, self.total_steps)
        self._monitor.set_activity("starting")
        await self._runtime.start()
        if self._placement.on_ray:  # otherwise this process has checked the files already
            point = await self._checkpoints.skip_damaged(self._find_resume_point)
        if point.checkpoint or point.segments:
            async with self._runtime.training():
                self._monitor.set_activity("recovering")
                async for settled, row in self._checkpoints.recover():
                    await self._hooks.after_replayed_step(self.step, settled, row)
                await self._runtime.sync_weights(self.step)
        await self._checkpoints.open_journal()
        self._producer.restart_open_groups()
        self._has_started = True
        await self._hooks.on_start(self.step, has_replayed=bool(point.finished_segments))

    async def _next_groups(self) -> list[Group]:
        self._timer.restart()
        self._monitor.set_activity("generating", self._producer.describe_progress)
        return await self._producer.next_batch()

    @asynccontextmanager
    async def _training(self) -> AsyncIterator[None]:
        """Gives the trainer its devices. Engines that have their own keep generating."""
        if self._placement.is_colocated:
            await self._producer.pause()
        else:
            self._producer.resume()
        async with self._runtime.training():
            self._timer.lap("time/rollout_s")
            yield
        self._timer.lap("time/load_s")

    def _make_batch(self, groups: list[Group]) -> Batch:
        trainer = self._experiment.trainer
        lr = learning_rate(trainer, self.step, self.total_steps)
        return Batch.split(compute_advantages(groups, self._experiment.loss), trainer.updates, lr)

    async def _train(self, batch: Batch) -> Metrics:
        self._monitor.set_activity("training")
        busy_before_s = self._producer.busy_s
        metrics = await self._runtime.trainer.step(batch)
        self._timer.lap("time/train_s")
        if not self._experiment.logprobs_are_comparable:
            metrics |= {key: None for key in metrics if key.startswith("mismatch/")}
        return metrics | {
            "train/ranks": self._placement.trainers,
            "train/lr": batch.lr,
            "time/overlap_s": self._producer.busy_s - busy_before_s,
        }

    async def _sync_weights(self) -> Metrics:
        """Sends the new weights to the engines.

        Running rollouts first hand over their tokens, so each token is of one known version.
        """
        await self._producer.pause()
        return await self._runtime.sync_weights(self.step + 1)

    async def _finish_step(self, batch: Batch, metrics: Metrics) -> None:
        """Journals the step, after which it survives a crash, and reports it."""
        metrics |= self._timer.metrics() | self._sampler.metrics()  # before the sampler adapts
        record = self._producer.finish_step()
        judged = [rollout for group in record.judged for rollout in group.rollouts]
        if self._experiment.agent and judged:
            metrics["rollout/mean_turns"] = fmean(rollout.num_turns for rollout in judged)
        if not self._experiment.has_rewards:
            metrics["rollout/reward"] = None
        if self._experiment.rests:
            metrics |= resting_metrics(record)
        tokens = {f"tokens/{name}": count for name, count in self._buffer.totals().items()}
        row = {"step": self.step, **buffer_metrics(record, self.step - 1), **metrics, **tokens}
        row["time/wall_s"] = self._hooks.wall_s
        self._checkpoints.record_step(batch, record, row)
        if record.shortfall:
            log.warning("step %d trained on a short batch: %s", self.step, record.shortfall)
        if not self._placement.is_colocated and self.step != self._experiment.steps:
            self._producer.resume()
        self._monitor.show_step(self.step, self.total_steps, row)
        await self._hooks.after_step(self.step, record.settled, row)

    async def _finish_run(self) -> None:
        """Exports the final model, unless the run has learnt nothing."""
        await self._producer.pause()
        record = self._buffer.record
        if self.step == 0:
            cause = diagnose(record.outcomes, self._experiment.sampler.prompts, record.judged)
            raise RunError(f"the data ended before the first update, with {cause}")
        if not await self._runtime.trainer.has_learnt():
            cause = why_no_update(self._folder, has_teacher=bool(self._experiment.teacher))
            raise RunError(f"the run made no update: {cause}")
        log.info("done: the model is in %s", await self._hooks.on_finish(self.step, record.settled))

    async def _shut_down(self, error: BaseException | None) -> None:
        """Stops all work and saves a run that ends early. Then it raises what ended the run."""
        try:
            await self._stop_producing(engine_is_alive=not isinstance(error, StallError))
            if error and self._has_started:
                await self._save_on_stop(error)
        finally:
            self._checkpoints.journal.close()
            await self._monitor.close(error)
        if error:
            raise error

    async def _stop_producing(self, engine_is_alive: bool) -> None:
        self._runtime.trainer.abandon()
        if self._has_started and engine_is_alive:
            with suppress(Exception):  # the journal gets what it can; the first cause is reported
                await asyncio.wait_for(self._producer.pause(), _HAND_OVER_S)
        await self._producer.close()
        await self._runtime.stop_engines()
        await self._task.close()

    async def _save_on_stop(self, cause: BaseException) -> None:
        try:  # one that is under way counts even if no other can be written
            await self._checkpoints.wait()
        except Exception as error:
            log.warning("could not finish a checkpoint: %s", format_error(error))
        has_failed = isinstance(cause, Exception)  # and was not cancelled by a signal
        try:
            await self._hooks.on_abort(
                self.step,
                self._buffer.record.settled,
                trainer_is_alive=not isinstance(cause, StallError | TrainerLostError),
                exports=has_failed or self._experiment.checkpoint.export_on_stop,
            )
        except Exception as error:  # the first cause is the one to report
            log.warning("could not save the run: %s", format_error(error))
