"""The head, the loss, advantages, packing and the learning rate, each on its own."""

import numpy as np
import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import ids, make_group, make_rollout, one_update
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xdapo import config as c
from xdapo.algo.advantages import group_advantages
from xdapo.algo.loss import LossInputs, policy_loss
from xdapo.model.layout import lay_out
from xdapo.trainer.head import score_in_chunks
from xdapo.trainer.optimizer import learning_rate
from xdapo.trainer.packing import fill_packs
from xdapo.trainer.rank_assignment import assign_packs

seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize("chunk_tokens", [1, 4, 100])
@pytest.mark.parametrize(("uses_logprobs", "uses_entropy"), [(1, 0), (0, 1), (1, 1)])
def test_chunked_head_has_the_values_and_gradients_of_whole_logits(
    chunk_tokens, uses_logprobs, uses_entropy
):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 2500), torch.randn(11, 8, requires_grad=True)
    targets, temperatures, weights = (
        torch.randint(2500, (11,)),
        torch.rand(11) + 0.5,
        torch.randn(2, 11),
    )
    whole = torch.distributions.Categorical(logits=head(hidden) / temperatures[:, None])
    results = []
    for scores in (
        score_in_chunks(hidden, head, targets, temperatures, chunk_tokens),
        (whole.log_prob(targets), whole.entropy()),
    ):
        terms = zip(scores, weights, (uses_logprobs, uses_entropy), strict=True)
        loss = sum(score @ weight for score, weight, is_used in terms if is_used)
        inputs = [hidden, *head.parameters()]
        first = torch.autograd.grad(loss, inputs, retain_graph=True)
        results.append([*scores, *first, *torch.autograd.grad(loss, inputs)])
    torch.testing.assert_close(*results)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


def test_no_pass_of_the_head_makes_or_keeps_more_than_a_chunk_of_logits():
    tokens, vocabulary, chunk = 512, 1000, 16
    head, hidden = torch.nn.Linear(4, vocabulary), torch.randn(tokens, 4, requires_grad=True)
    kept = []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    )
    with LargestTensor() as largest, hooks:
        targets = torch.randint(vocabulary, (tokens,))
        logprobs, entropy = score_in_chunks(hidden, head, targets, torch.ones(tokens), chunk)
        (logprobs + entropy).sum().backward()
    assert largest.elements == chunk * vocabulary
    assert sum(kept) < chunk * vocabulary


@pytest.mark.parametrize("config", [c.PolicyLoss(), c.PolicyLoss(dual_clip=None, tis_cap=None)])
def test_loss_is_the_plain_formula_in_every_clipping_region(config):
    grid = torch.cartesian_prod(
        torch.tensor([-100, -1, -0.1, 0, 0.1, 0.23, 0.3, 3, 100]),  # logprobs - old_logprobs
        torch.tensor([-100.0, -0.5, 0.5, 1, 100]),  # old_logprobs - rollout_logprobs
        torch.tensor([-1.5, 0, 2]),
    )
    logprobs = grid[:, 0].clone().requires_grad_()
    for index, (_, gap, advantage) in enumerate(grid.tolist()):
        one = slice(index, index + 1)
        inputs = LossInputs(
            logprobs=logprobs[one],
            old_logprobs=torch.zeros(1),
            rollout_logprobs=-grid[one, 1],
            advantages=grid[one, 2],
            loss_weights=torch.ones(1),
            lengths=[1],
            entropy=torch.ones(1),
        )
        ours = policy_loss(config, inputs).loss
        expected = reference.token_loss(logprobs[index], 0.0, -gap, advantage, config)
        gradients = [torch.autograd.grad(loss, logprobs)[0] for loss in (ours, expected)]
        torch.testing.assert_close(ours, expected)
        torch.testing.assert_close(*gradients)
        assert gradients[0].isfinite().all()


def test_advantages_use_the_sample_deviation_and_are_exactly_zero_for_equal_rewards():
    assert group_advantages([1, -1, -1, -1]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert not group_advantages([0.7] * 16).any()
    assert not group_advantages([0.1] * 3).any()


def test_a_response_that_the_judger_failed_on_is_left_out_of_its_groups_statistics():
    failed = make_rollout([7, 7, 7])
    failed.error = "boom"
    group = make_group([make_rollout([5], 1.0), failed, make_rollout([6], -1.0)])
    update = one_update([group])
    assert [s.advantage for s in update.samples] == pytest.approx([0.5**0.5, -(0.5**0.5)], abs=1e-5)
    assert update.tokens == 2


@seeded
@given(st.lists(st.lists(st.integers(255, 257), min_size=1, max_size=6), min_size=1, max_size=8))
def test_a_layout_holds_every_sequence_and_each_distinct_beginning_once(sequences):
    layout = lay_out([ids(sequence) for sequence in sequences])
    for sequence, path in zip(sequences, layout.paths, strict=True):
        assert layout.ids[path].tolist() == sequence
        assert layout.positions[path].tolist() == list(range(len(sequence)))
    assert len(layout.ids) == len({tuple(s[: n + 1]) for s in sequences for n in range(len(s))})


@seeded
@given(st.integers(0, 10**6), st.integers(60, 400))
def test_packs_hold_each_sample_once_within_their_size(seed, pack_tokens):
    rng = np.random.default_rng(seed)
    groups = [
        make_group(
            [
                make_rollout(rng.integers(999, size=rng.integers(1, 41)), rng.normal())
                for _ in range(6)
            ],
            number,
            rng.integers(999, size=rng.integers(1, 21)),
        )
        for number in range(5)
    ]
    update = one_update(groups)
    packs = fill_packs(update.samples, pack_tokens)
    assert sorted(id(s) for pack in packs for s in pack.samples) == sorted(map(id, update.samples))
    for pack in packs:
        assert len(lay_out([s.inputs for s in pack.samples]).ids) <= pack.tokens <= pack_tokens


@pytest.mark.parametrize("rank_count", [2, 8, 32])
def test_the_packs_of_a_pass_take_about_equally_long_on_every_rank(rank_count):
    rng = np.random.default_rng(rank_count)
    lengths = (1490 * rng.lognormal(0, 0.7, (32, 1)) * rng.lognormal(0, 0.5, (32, 16))).astype(int)
    groups = [
        make_group([make_rollout([1] * min(n, 8192), rng.normal()) for n in row], number, [1] * 200)
        for number, row in enumerate(lengths)
    ]
    update = one_update(groups)
    by_rank = assign_packs(update.samples, 32768, rank_count, hidden_size=4096)
    packs = [pack for microbatches in by_rank for pack in microbatches]
    assert sorted(id(s) for pack in packs for s in pack.samples) == sorted(map(id, update.samples))
    assert max(pack.tokens for pack in packs) <= 32768
    work = np.array([[pack.work for pack in microbatches] for microbatches in by_rank])
    assert work.sum() / (rank_count * work.max(axis=0).sum()) > 0.93


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup": 3}, [1 / 3, 2 / 3, 1, 1]),
        ({"warmup": 0.5, "lr_schedule": "linear"}, [0.5, 1, 1, 0.5]),
        ({"lr_schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_learning_rate_schedules(options, expected):
    config = c.Trainer(lr=1.0, **options)
    assert [learning_rate(config, step, 4) for step in range(4)] == pytest.approx(
        expected, abs=1e-6
    )
