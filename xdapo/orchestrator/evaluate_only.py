"""Evaluates a model once, on the devices and with the code of a run, and trains nothing."""

import logging
from contextlib import closing
from pathlib import Path

from xdapo.checkpoint.checkpoints import Checkpoint
from xdapo.checkpoint.folder import RunFolder
from xdapo.checkpoint.resume_point import open_start_checkpoint
from xdapo.config import Experiment
from xdapo.monitor.console import ProgressDisplay
from xdapo.orchestrator.checkpoint_manager import verify
from xdapo.orchestrator.evaluator import Evaluation
from xdapo.orchestrator.runtime import Runtime, join_cluster, open_runtime, supervise
from xdapo.orchestrator.setup import check_fits_memory, fetch_weights, prepare
from xdapo.orchestrator.task import TaskSetup
from xdapo.resources.spec import RuntimeSpec
from xdapo.user_code.watchdog import guarding_user_code
from xdapo.utils.tasks import run_blocking

log = logging.getLogger(__name__)


def evaluate_model(experiment: Experiment, logs: Path) -> Evaluation:
    """Scores the experiment's model or `checkpoint.start_from`. Ray's actors write to `logs`."""
    if _names_own_export(experiment):
        log.info("model.path is this fork's own export, so checkpoint.start_from is not used")
        experiment = experiment.replace(checkpoint=experiment.checkpoint.replace(start_from=None))
    checkpoint = open_start_checkpoint(experiment, checks_files=False)
    spec, task = prepare(experiment, trains=False)
    if spec.hardware.device.type == "cuda":
        check_fits_memory(experiment, spec, may_refuse=True)
    with join_cluster(spec):
        fetch_weights(spec)
        return run_blocking(_evaluate(spec, task, checkpoint, logs))


def _names_own_export(experiment: Experiment) -> bool:
    """Returns whether the experiment is a fork, and its model is in that fork's own hf/."""
    run, model = RunFolder(experiment).path.resolve(), Path(experiment.model.path or "")
    if not (start := experiment.checkpoint.start_from):
        return False
    is_fork = not Path(start).expanduser().resolve().is_relative_to(run)
    return is_fork and model.expanduser().resolve().is_relative_to(run / "hf")


async def _evaluate(
    spec: RuntimeSpec, task: TaskSetup, checkpoint: Checkpoint | None, logs: Path
) -> Evaluation:
    async with open_runtime(spec, logs) as runtime:
        try:
            with guarding_user_code(logs):
                return await supervise(runtime, _start_and_evaluate(runtime, task, checkpoint))
        finally:
            await runtime.stop_engines()
            await task.close()


async def _start_and_evaluate(
    runtime: Runtime, task: TaskSetup, checkpoint: Checkpoint | None
) -> Evaluation:
    evaluator = task.build_evaluator()
    with closing(ProgressDisplay()) as display:
        display.set_activity("starting")
        await runtime.start()
        if checkpoint:
            await verify(checkpoint, runtime.trainer)
            log.info("scoring %s", checkpoint.path)
            async with runtime.training():
                state = checkpoint.header["trainer"]
                await runtime.trainer.restore(checkpoint.path, state, weights_only=True)
                await runtime.sync_weights(checkpoint.step)
        display.set_activity("evaluating", evaluator.describe_progress)
        return await evaluator.run(runtime.engine)
