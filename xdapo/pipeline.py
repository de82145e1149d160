"""The training loop, and how it ends."""

import asyncio
import logging
import signal
import time
from contextlib import closing

from xdapo.buffer.filtering import diagnose
from xdapo.config.loading import LoadedConfig
from xdapo.errors import RunError, SignalError, StallError, describe
from xdapo.plan import make_plan
from xdapo.report.folder import RunFolder
from xdapo.run import Run

log = logging.getLogger(__name__)


def train(config: LoadedConfig) -> None:
    folder = RunFolder(config)
    folder.check()
    plan = make_plan(config.experiment)
    folder.open()
    log.info("run folder: %s", folder.path)
    with closing(folder), closing(Run(plan, folder)) as run:
        asyncio.run(_supervise(run))


async def _loop(run: Run) -> None:
    await run.start()
    while run.step != run.experiment.steps:
        started = time.perf_counter()
        run.display.doing("generating")
        groups = await run.producer.next_batch()  # until enough fresh, informative groups exist
        await run.producer.pause()  # unfinished rollouts keep their tokens, and go on next step
        if not groups:
            break  # the data is used up
        generated = time.perf_counter()
        metrics = await run.train(groups)  # off the event loop
        await run.engine.load(version=run.step + 1)
        trained = time.perf_counter()
        metrics["time/rollout_s"] = generated - started
        metrics["time/train_s"] = trained - generated
        metrics["time/step_s"] = trained - started
        await run.finish_step(metrics)  # evaluation and export when due
    _require_learning(run)
    await run.save_step_samples(run.buffer.record, run.step + 1)  # those after the last batch
    log.info("done: the model is in %s", await run.finish())


def _require_learning(run: Run) -> None:
    if run.step == 0:
        cause = diagnose(run.buffer.record.outcomes, run.experiment.sampler.prompts)
        raise RunError(f"the data ended before the first update, with {cause}")
    if not run.worker.has_learnt:
        raise RunError(
            "the run made no update: in every group the responses had equal rewards or were masked "
            "out. The saved samples show them"
        )


async def _supervise(run: Run) -> None:
    """Runs the loop. However it ends, nothing is left running and what was learnt is saved."""
    events = asyncio.get_running_loop()
    loop = asyncio.create_task(_loop(run))

    def stop() -> None:
        loop.cancel()
        for number, second in repeats.items():
            events.remove_signal_handler(number)
            signal.signal(number, second)
        log.warning("stopping; a second signal ends the run at once, without saving")

    repeats = {signal.SIGINT: signal.SIG_DFL, signal.SIGTERM: signal.SIG_DFL}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        repeats[signal.SIGHUP] = signal.SIG_IGN  # a closing terminal sends it twice
    for number in repeats:
        events.add_signal_handler(number, stop)
    await asyncio.wait([loop])
    await run.stop_producing()
    error = SignalError("stopped by a signal") if loop.cancelled() else loop.exception()
    if error:
        try:
            await run.rescue(can_export=not isinstance(error, StallError))
        except Exception as second:  # the first cause is the one to report
            log.warning("could not save the run: %s", describe(second))
        raise error
