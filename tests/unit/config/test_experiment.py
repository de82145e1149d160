import re

import pytest
from pydantic import ValidationError

from xdapo import config as c
from xdapo.config.messages import explain
from xdapo.config.overrides import apply_overrides


def test_callbacks_become_a_tuple_and_outlive_overrides():
    async def later(metrics): ...

    seen = []
    experiment = c.Experiment(name="x", steps=1, callbacks=[seen.append, later])
    assert apply_overrides(experiment, [("steps", "2")]).callbacks == (seen.append, later)
    assert apply_overrides(experiment, [("callbacks", "none")]).callbacks == ()
    assert experiment.replace(callbacks=later).callbacks == (later,)


@pytest.mark.parametrize(
    ("callback", "cause"),
    [("log", "f.metrics. after each step, and 'log' cannot be called"), (dict, r"as in dict\(\)")],
)
def test_what_is_no_callback_is_refused(callback, cause):
    with pytest.raises(ValueError, match=cause):
        c.Experiment(name="x", steps=1, callbacks=[print, callback])


@pytest.mark.parametrize(
    ("engine", "sampler", "comparable"),
    [
        (c.Embedded(), c.Sampler(temperature=0.7, top_p=0.9), True),
        (c.VLLM(), c.Sampler(temperature=0.7, top_p=0.9), False),
        (c.VLLM(), c.Sampler(temperature=0.7), True),
        (c.VLLM(), c.Sampler(top_p=0.9), True),
    ],
)
def test_the_engine_decides_whether_logprobs_are_comparable(engine, sampler, comparable):
    loss = c.PolicyLoss(tis_cap=None)
    experiment = c.Experiment(name="x", steps=1, engine=engine, sampler=sampler, loss=loss)
    assert experiment.logprobs_are_comparable == comparable


@pytest.mark.parametrize(
    "field",
    [
        *("sampler.samples", "sampler.prompts", "schedule.oversample", "evaluator.samples"),
        *("engine.max_requests", "model.lora.rank", "trainer.passes"),
        *("resources.nodes", "resources.workers_per_node"),
    ],
)
def test_a_size_that_no_machine_could_hold_is_refused_with_its_limit(field):
    with pytest.raises(ValidationError) as caught:
        apply_overrides(c.Experiment(name="x", steps=1), [(field, "1000000000")])
    assert re.search(
        rf"{field.split('.')[-1]}.*(less than or equal to|the limit of) \d", explain(caught.value)
    )
