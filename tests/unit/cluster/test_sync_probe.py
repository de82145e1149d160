"""The probe's rule, on made-up gaps and on real engines with real faults."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from generation import gaps, run
from tiny import VOCABULARY, ids, make_model, own_logprobs

from xdapo import config as c
from xdapo.cluster.sync_probe import PROMPTS, gap_tolerance, median_gap, probe_requests
from xdapo.cluster.weight_sync import _score
from xdapo.engine.embedded.backend import EmbeddedBackend


@pytest.mark.parametrize("wild", range(PROMPTS + 1))
def test_it_takes_a_majority_of_the_responses_to_move_the_gap(wild):
    differences = np.tile([0.25, -0.25, 0.5, 0.0], (PROMPTS, 1))
    differences[:wild] = [40, -40, 0, 0]
    assert median_gap(differences) == (20 if wild > PROMPTS / 2 else 0.25)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_log_prob_that_is_not_finite_is_a_fault(value):
    differences = np.zeros((PROMPTS, 4))
    differences[3, 1] = value
    assert median_gap(differences) >= gap_tolerance(torch.bfloat16, is_quantized=True)


@pytest.mark.parametrize("max_length", [2, 5, 10, 4096])
def test_the_requests_fit_the_context_and_are_the_same_at_every_sync(max_length):
    first, second = (probe_requests(50_000, max_length, 1.0) for _ in range(2))
    assert [r.prompt.tolist() for r in first] == [r.prompt.tolist() for r in second]
    assert len({r.prompt.tobytes() for r in first}) == len({r.seed for r in first}) == PROMPTS
    assert all(0 < len(r.prompt) <= max_length - r.sampling.max_tokens < max_length for r in first)


def stale_tied_head(model):
    model.lm_head.weight = make_model(seed=1).to(model.dtype).lm_head.weight


def wrong_layers(model):
    model.model.layers.load_state_dict(make_model(seed=1).model.layers.state_dict())


@pytest.mark.parametrize("fault", [None, stale_tied_head, wrong_layers])
@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, "int8")],
    ids=["fp32", "bf16", "int8"],
)
def test_gross_faults_are_caught_and_rounding_is_not(dtype, quantization, fault):
    trainer = make_model().to(dtype)
    trainer.model.norm.weight.data *= 2  # for a distribution as peaked as a trained model's
    model = deepcopy(trainer)
    if fault:
        fault(model)
    engine = EmbeddedBackend(model, c.Embedded(quantization=quantization), 24, str)
    jobs = run(engine.scheduler, probe_requests(VOCABULARY, 24, 1.0))
    gap = median_gap(gaps(trainer, jobs).reshape(PROMPTS, -1))
    assert (gap >= gap_tolerance(dtype, bool(quantization))) == bool(fault), gap


async def test_each_engine_gets_the_scores_of_its_own_responses_and_none_is_scored_twice():
    model, requests, scored = make_model(), probe_requests(VOCABULARY, 24, 1.0, count=2), []

    async def logprobs(pack):
        scored.extend(pack.samples)
        return pack.per_token(lambda s: own_logprobs(model, s.prompt, s.rollout.ids))

    responses = [[[9, 8], [9, 8]], [[3, 4], [9, 8]], [[9, 8], [1, 2]]]
    by_engine = [[SimpleNamespace(ids=ids(response)) for response in its] for its in responses]
    expected = [
        [own_logprobs(model, r.prompt, response) for r, response in zip(requests, its, strict=True)]
        for its in responses
    ]
    scores = await _score(SimpleNamespace(logprobs=logprobs), requests, by_engine)
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    assert len(scored) == 4
