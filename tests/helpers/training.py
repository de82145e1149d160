"""Builds a batch and a train worker for a tiny model, takes a step, and gives its reference."""

import copy

import numpy as np
import reference
import torch
from tiny import VOCABULARY, ids, make_group, make_rollout, own_logprobs

from xdapo import config as c
from xdapo.algo.advantages import compute_advantages
from xdapo.algo.terms import advantage_terms
from xdapo.trainer.rank_assignment import RankAssigner
from xdapo.trainer.stats import step_metrics
from xdapo.trainer.worker import TrainWorker
from xdapo.types import Batch, FinishReason, Generation, Prompt, Rollout, TokenSequence, Verdict


def experiment(loss=None, overlong=None, teacher=None, **trainer):
    return c.Experiment(
        name="test",
        steps=1,
        data=c.Data(max_prompt_tokens=12),
        sampler=c.Sampler(max_tokens=40),
        loss=loss or c.PolicyLoss(),
        overlong=overlong,
        teacher=teacher,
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


def episodes(model, seed=0):
    """Returns groups of episodes with several turns, several sequences and prompts of their own."""
    rng = np.random.default_rng(seed)

    def tokens(count):
        return ids(rng.integers(1, VOCABULARY, count))

    def play(sequence, prompt, turns):
        sequence.own_prompt = Prompt([], prompt)
        for turn in range(turns):
            if turn:
                sequence.add_observation([], tokens(rng.integers(1, 5)))
            new, context = tokens(rng.integers(1, 7)), [*prompt, *sequence.ids]
            logprobs = own_logprobs(model, context, new) + rng.normal(0, 0.6, len(new))
            sequence.extend(Generation(new, np.float32(logprobs), 0, FinishReason.STOP))
        return sequence

    groups = []
    for number in range(4):
        rollouts, shared = [], tokens(5)
        for sibling, turns_by_sequence in enumerate([(3,), (1, 2, 1), (2, 4), (1, 1)]):
            first, *later = turns_by_sequence
            rollout = play(Rollout(0, 1.0), tokens(3) if sibling == 2 else shared, first)
            # A rewritten history keeps some sampled tokens, which must not be trained again.
            rewritten = np.concatenate([rollout.own_prompt.ids, rollout.ids[:3], tokens(2)])
            prompts = [rewritten, shared]
            rollout.later_sequences = tuple(
                play(TokenSequence(0, 1.0), *pair) for pair in zip(prompts, later, strict=False)
            )
            rollout.verdict = Verdict(float(rng.normal()))
            rollouts.append(rollout)
        groups.append(make_group(rollouts, number, prompt=()))
    return groups


def make_worker(model, config, dtype=torch.float32, **options):
    terms = advantage_terms(config)
    return TrainWorker(model, config.trainer, config.loss, dtype, terms=terms, **options)


def take_step(worker, config, groups, lr):
    assigner = RankAssigner(config, hidden_size=32, packs_sequences=worker.packs_sequences)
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
