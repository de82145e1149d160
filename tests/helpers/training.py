"""Builds a batch and a train worker for a tiny model, takes a step, and gives its reference."""

import copy

import numpy as np
import reference
import torch
from tiny import VOCABULARY, make_group, make_rollout, own_logprobs

from xdapo import config as c
from xdapo.algo.advantages import compute_advantages
from xdapo.trainer.rank_assignment import RankAssigner
from xdapo.trainer.stats import step_metrics
from xdapo.trainer.worker import TrainWorker
from xdapo.types import Batch, FinishReason


def experiment(loss=None, overlong=None, **trainer):
    return c.Experiment(
        name="test",
        steps=1,
        data=c.Data(max_prompt_tokens=12),
        sampler=c.Sampler(max_tokens=40),
        loss=loss or c.PolicyLoss(),
        overlong=overlong,
        trainer=c.Trainer(**trainer),
    )


def batch(model, seed=0):
    """Returns groups with unequal lengths, shared starts, twins, zero advantages and staleness."""
    rng = np.random.default_rng(seed)

    def tokens(count):
        return rng.integers(1, VOCABULARY, count).tolist()

    system, groups = tokens(3), []
    for number, lengths in enumerate([(1, 40, 7, 2), (9, 9, 3, 25), (5, 6, 1, 1), (30, 2, 12, 4)]):
        prompt = system + tokens(2 * number + 1)
        responses = [tokens(length) for length in lengths]
        responses += [responses[1][:4] + tokens(3), responses[1][:2], responses[2]]
        rollouts = []
        for response in responses:
            temperature = (1.0, 0.7)[number % 2]
            logprobs = own_logprobs(model, prompt, response, temperature)
            rollouts.append(
                make_rollout(
                    response,
                    reward=0.7 if number == 2 else float(rng.normal()),
                    logprobs=logprobs + rng.normal(0, 0.6, len(response)),
                    finish=FinishReason.LENGTH if len(response) > 20 else FinishReason.STOP,
                    temperature=temperature,
                )
            )
        groups.append(make_group(rollouts, number, prompt))
    return groups


def make_worker(model, config, dtype=torch.float32, **options):
    return TrainWorker(model, config.trainer, config.loss, dtype, **options)


def take_step(worker, config, groups, lr):
    assigner = RankAssigner(config, hidden_size=32, packs_sequences=worker.policy.packs_sequences)
    scored = Batch.split(compute_advantages(groups, config.loss), config.trainer.updates, lr)
    [microbatches] = assigner.assign_to_ranks(scored)
    return step_metrics([worker.step(microbatches, lr)])


def train(model, config, groups, lr=1e-3, dtype=torch.float32, **options):
    """Steps a copy. Returns the worker, its metrics, and each update's weights and raw gradient."""
    worker = make_worker(copy.deepcopy(model), config, dtype, **options)
    updates, step = [], worker.optimizer.step

    def spy(lr):
        masters = worker.optimizer.masters
        gradients = [torch.zeros_like(m) if m.grad is None else m.grad for m in masters]
        updates.append((reference.flat(masters), reference.flat(gradients)))
        return step(lr)

    worker.optimizer.step = spy
    return worker, take_step(worker, config, groups, lr), updates


def expected_gradient(model, config, groups, **options):
    loss = reference.update_loss(model, model, groups, config.loss, **options)
    return reference.gradient(model, loss), loss.item()


def plain_varlen(query, key, value, q_bounds, k_bounds, max_q, max_k, *, scale, window_size, **_):
    """Flash attention's contract, written out, for machines that cannot run its kernel."""
    assert (q_bounds.diff().max(), k_bounds.diff().max()) == (max_q, max_k)
    assert q_bounds.dtype == k_bounds.dtype == torch.int32
    left, right = window_size
    outputs = []
    for q, k, v in zip(
        query.split(q_bounds.diff().tolist()),
        key.split(k_bounds.diff().tolist()),
        value.split(k_bounds.diff().tolist()),
        strict=True,
    ):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        back = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
        seen = (back >= -right) & ((back <= left) | (left == -1))
        scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~seen, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs)
