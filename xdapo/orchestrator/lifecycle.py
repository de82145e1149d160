"""The training loop, and how it ends."""

import asyncio
import logging
import signal
import time
from contextlib import closing, nullcontext

from xdapo.checkpoint.folder import RunFolder
from xdapo.checkpoint.resume_point import ResumePoint, find_resume_point, saved_steps
from xdapo.cluster.connection import connect
from xdapo.config.loading import LoadedConfig
from xdapo.errors import RunError, SignalError, StallError, TrainerLostError, describe
from xdapo.orchestrator.buffer.filtering import diagnose
from xdapo.orchestrator.orchestrator import Run
from xdapo.orchestrator.setup import Plan, make_plan

log = logging.getLogger(__name__)


def train(config: LoadedConfig, accept_changes: bool = False, replay: bool = True) -> None:
    folder = RunFolder(config)
    folder.stored_config()  # a folder that cannot be used is refused before the slow checks
    plan = make_plan(config.experiment)
    if plan.device.type == "cuda":  # a run that has made a step has shown that it fits
        plan.check_memory(may_refuse=not saved_steps(folder.path))
    folder.open()
    with closing(folder):
        log.info("run folder: %s", folder.path)
        # The cluster first: other nodes give up on it sooner than a large checkpoint is checked.
        with connect(plan.device.type == "cuda") if plan.placement.on_ray else nullcontext():
            if start := find_resume_point(folder, plan, accept_changes, replay):
                asyncio.run(_supervise(plan, folder, start))


async def _loop(run: Run) -> None:
    await run.start()  # from the newest checkpoint and the journal, if there are any
    while run.step != run.experiment.steps:
        started = time.perf_counter()
        run.watch.doing("generating")
        groups = await run.producer.next_batch()  # until enough fresh, informative groups exist
        if not groups:
            break  # the data is used up
        async with run.trainer_turn():  # colocated: rollouts are interrupted, and go on next step
            generated = time.perf_counter()
            metrics = await run.train(batch := run.compute_advantages(groups))  # off the event loop
            trained = time.perf_counter()
            metrics |= await run.load_weights()
        loaded = time.perf_counter()
        metrics["time/rollout_s"] = generated - started
        metrics["time/train_s"] = trained - generated
        metrics["time/load_s"] = loaded - trained
        metrics["time/step_s"] = loaded - started
        await run.finish_step(batch, metrics)  # journalled; evaluation and saving when due
    await run.producer.pause()
    await _require_learning(run)
    log.info("done: the model is in %s", await run.finish())


async def _require_learning(run: Run) -> None:
    if run.step == 0:
        cause = diagnose(run.buffer.record.outcomes, run.experiment.sampler.prompts)
        raise RunError(f"the data ended before the first update, with {cause}")
    if not await run.devices.trainer.has_learnt():
        raise RunError(
            "the run made no update: in every group the responses had equal rewards or were masked "
            "out. The saved samples show them"
        )


async def _supervise(plan: Plan, folder: RunFolder, start: ResumePoint) -> None:
    """Runs the loop. However it ends, nothing is left running and what was learnt is saved."""
    with closing(Run(plan, folder, start)) as run:
        loop = asyncio.create_task(_loop(run))
        failure = asyncio.create_task(run.devices.failure())
        failure.add_done_callback(lambda _: loop.cancel())
        _cancel_on_signals(loop)
        await asyncio.wait([loop])
        if not loop.cancelled():
            error = loop.exception()
        else:
            error = failure.result() if failure.done() else SignalError("stopped by a signal")
        await run.stop_producing(engine_answers=not isinstance(error, StallError))
        if error:
            try:
                await run.rescue(not isinstance(error, StallError | TrainerLostError))
            except Exception as second:  # the first cause is the one to report
                log.warning("could not save the run: %s", describe(second))
        await run.watch.end(error)
        if error:
            raise error


def _cancel_on_signals(loop: asyncio.Task[None]) -> None:
    events = asyncio.get_running_loop()

    def stop() -> None:
        loop.cancel()
        for number, second in repeats.items():
            events.remove_signal_handler(number)
            signal.signal(number, second)
        log.warning("stopping; a second signal ends the run at once, and a resume replays more")

    repeats = {signal.SIGINT: signal.SIG_DFL, signal.SIGTERM: signal.SIG_DFL}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        repeats[signal.SIGHUP] = signal.SIG_IGN  # a closing terminal sends it twice
    for number in repeats:
        events.add_signal_handler(number, stop)
