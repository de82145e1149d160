"""An engine and a trainer need a model and devices, and no data set or judger."""

import numpy as np
from generation import request
from tiny import make_group, make_rollout

from xdapo import config as c
from xdapo.algo.advantages import compute_advantages
from xdapo.model.source import find_model
from xdapo.orchestrator.runtime import open_runtime
from xdapo.resources.hardware import choose_hardware
from xdapo.resources.placement import place
from xdapo.resources.spec import RuntimeSpec
from xdapo.types import Batch


async def test_an_engine_generates_from_the_weights_that_a_trainer_updates(model_dir, tmp_path):
    experiment = c.Experiment(
        name="parts", steps=1, model=c.Model(path=model_dir), resources=c.Resources(device="cpu")
    )
    model, hardware = find_model(experiment.model), choose_hardware(experiment)
    spec = RuntimeSpec(experiment, model, hardware, place(experiment, gpus=0), max_length=128)
    group = make_group([make_rollout([5, 6], reward=1.0), make_rollout([7, 8], reward=-1.0)])
    async with open_runtime(spec, tmp_path) as runtime:
        await runtime.start()
        before = await runtime.engine.generate(request())
        batch = Batch([compute_advantages([group], experiment.loss)], lr=1e-2)
        assert (await runtime.trainer.step(batch))["train/grad_norm"] > 0
        await runtime.sync_weights(version=1)
        after = await runtime.engine.generate(request())
    assert (before.version, after.version) == (0, 1)
    assert not np.isclose(before.logprobs[0], after.logprobs[0])
