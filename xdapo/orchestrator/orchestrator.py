"""Wires a run's parts together, and gives the loop its verbs."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from statistics import fmean

from xdapo.algo.advantages import compute_advantages
from xdapo.checkpoint.folder import RunFolder
from xdapo.checkpoint.resume_point import ResumePoint
from xdapo.judge.scorer import Scorer
from xdapo.monitor.monitor import Monitor
from xdapo.orchestrator.buffer.replay import ReplayBuffer
from xdapo.orchestrator.checkpoint_manager import CheckpointManager
from xdapo.orchestrator.evaluator import Evaluator
from xdapo.orchestrator.hooks import Hooks
from xdapo.orchestrator.local_runtime import LocalRuntime
from xdapo.orchestrator.metrics import buffer_metrics
from xdapo.orchestrator.producer import Producer
from xdapo.orchestrator.runtime import Runtime
from xdapo.orchestrator.setup import Plan
from xdapo.trainer.optimizer import learning_rate
from xdapo.types import Batch, Group, Metrics

_HAND_OVER_S = 20  # how long a run that is ending waits for the engines' unfinished responses

log = logging.getLogger(__name__)


class Run:
    def __init__(self, plan: Plan, folder: RunFolder, start: ResumePoint) -> None:
        self.experiment = experiment = plan.experiment
        self._plan = plan
        self._start = start
        self._has_started = False
        self.devices = open_devices(plan, folder.path / "logs")
        self.watch = Monitor(experiment, folder, start.settings.record["experiment"], start.step)
        engine, trainer = self.devices.engine, self.devices.trainer
        self._sampler = plan.sampler()
        self.buffer = ReplayBuffer(
            self._sampler, experiment.sampler.prompts, experiment.schedule, experiment.filter
        )
        self._history = CheckpointManager(plan, folder.path, start, self.buffer, trainer)
        agent = plan.agent(plan.sampling, experiment.trainer.routing_replay)
        judge = Scorer(
            plan.judger,
            experiment.judger,
            plan.last_turn_text,
            experiment.overlong,
            plan.sampling.max_tokens,
        )
        self.producer = Producer(self.buffer, engine, agent, judge, self._history.journal)
        evaluator = Evaluator(plan, engine)
        self._duties = Hooks(plan, folder, self._history, trainer, evaluator, self.watch)

    @property
    def step(self) -> int:
        return self.buffer.version

    @property
    def total_steps(self) -> int:
        """With `epochs` it is an estimate, which the filter's rate keeps changing."""
        return self.experiment.steps or self.step + (self.buffer.steps_left() or 0)

    async def start(self) -> None:
        self.watch.start(self._start.step, self.total_steps)
        self.watch.doing("starting")
        await self.devices.start()
        if self._start.checkpoint or self._start.segments:
            async with self.devices.trainer_turn():
                await self._recover()
                await self.devices.load(self.step)
        await self._history.open()
        self.producer.restart_open_groups()
        self._has_started = True
        await self._duties.at_start(self.step, has_replayed=bool(self._start.finished_segments))

    async def _recover(self) -> None:
        if checkpoint := self._start.checkpoint:
            log.info("%s %s", "forking" if self._start.is_fork else "resuming", checkpoint.path)
        if count := len(self._start.finished_segments):
            log.info("replaying %d steps from the journal (--no-replay would give them up)", count)
        self.watch.doing("recovering")
        async for settled, row in self._history.recover():
            log.info("replayed step %d", self.step)
            await self._duties.after_replay(self.step, settled, row)

    @asynccontextmanager
    async def trainer_turn(self) -> AsyncIterator[None]:
        if self._plan.placement.is_colocated:
            await self.producer.pause()
        else:
            self.producer.resume()
        async with self.devices.trainer_turn():
            yield

    def compute_advantages(self, groups: list[Group]) -> Batch:
        trainer = self.experiment.trainer
        lr = learning_rate(trainer, self.step, self.total_steps)
        return compute_advantages(groups, self.experiment.loss, trainer.updates, lr)

    async def train(self, batch: Batch) -> Metrics:
        self.watch.doing("training")
        busy_s = self.producer.busy_s
        metrics = await self.devices.trainer.step(batch)
        if not self.experiment.logprobs_are_comparable:
            metrics |= {key: None for key in metrics if key.startswith("mismatch/")}
        metrics["train/ranks"] = self._plan.placement.trainers
        return {**metrics, "train/lr": batch.lr, "time/overlap_s": self.producer.busy_s - busy_s}

    async def load_weights(self) -> Metrics:
        """Every running rollout first hands over its tokens, which so keep their version."""
        await self.producer.pause()
        return await self.devices.load(self.step + 1)

    async def finish_step(self, batch: Batch, metrics: Metrics) -> None:
        """The step counts from the moment that the journal has it."""
        metrics |= self._sampler.metrics()  # as they stood during the step
        record = self.producer.finish_step()
        if self.experiment.agent and (judged := [r for g in record.judged for r in g.rollouts]):
            metrics["rollout/mean_turns"] = fmean(len(r.observations) + 1 for r in judged)
        tokens = {f"tokens/{name}": count for name, count in self.buffer.totals().items()}
        row = {"step": self.step, **buffer_metrics(record, self.step - 1), **metrics, **tokens}
        row["time/wall_s"] = self._duties.wall_s
        self._history.record_step(batch, record, row)
        if record.shortfall:
            log.warning("step %d trained on a short batch: %s", self.step, record.shortfall)
        if not self._plan.placement.is_colocated and self.step != self.experiment.steps:
            self.producer.resume()
        self.watch.trained(self.step, self.total_steps, row)
        await self._duties.after_step(self.step, record.settled, row)

    async def finish(self) -> Path:
        await self._duties.save_step_samples(self.buffer.record.settled, self.step + 1)
        return await self._duties.at_end(self.step)

    async def stop_producing(self, engine_answers: bool) -> None:
        self.devices.trainer.abandon()
        if self._has_started and engine_answers:
            with suppress(Exception):  # the journal gets what it can; the first cause is reported
                await asyncio.wait_for(self.producer.pause(), _HAND_OVER_S)
        await self.producer.close()
        await self.devices.stop_engines()
        await self._plan.judger.close()

    async def rescue(self, trainer_answers: bool) -> None:
        if self._has_started:
            await self._duties.at_stop(self.step, self.buffer.record.settled, trainer_answers)

    def close(self) -> None:
        self.watch.display.stop()
        self._history.journal.close()
        self.devices.close()


def open_devices(plan: Plan, logs: Path) -> Runtime:
    if not plan.placement.on_ray:
        return LocalRuntime(plan, logs)
    from xdapo.cluster.runtime import RayRuntime  # one device never imports Ray

    return RayRuntime(plan, logs)
