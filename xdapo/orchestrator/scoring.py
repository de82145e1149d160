"""One evaluation of a model, on the devices and with the code of a run, and no training."""

import asyncio
from contextlib import closing, nullcontext
from pathlib import Path

from xdapo.cluster.connection import connect
from xdapo.config import Experiment
from xdapo.orchestrator.evaluator import Evaluation, Evaluator
from xdapo.orchestrator.orchestrator import open_devices
from xdapo.orchestrator.setup import Plan, make_plan


def score_model(experiment: Experiment, logs: Path) -> Evaluation:
    plan = make_plan(experiment, trains=False)
    if plan.device.type == "cuda":
        plan.check_memory(may_refuse=True)
    with connect(plan.device.type == "cuda") if plan.placement.on_ray else nullcontext():
        return asyncio.run(_score(plan, logs))


async def _score(plan: Plan, logs: Path) -> Evaluation:
    with closing(open_devices(plan, logs)) as devices:

        async def evaluate() -> Evaluation:
            await devices.start()
            return await Evaluator(plan, devices.engine).run()

        work, failure = asyncio.create_task(evaluate()), asyncio.create_task(devices.failure())
        try:
            await asyncio.wait([work, failure], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise failure.result()
            return work.result()
        finally:
            work.cancel()
            await devices.stop_engines()
            await plan.judger.close()
