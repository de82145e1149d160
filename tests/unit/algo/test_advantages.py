"""Group advantages, and the critic's GAE."""

import pytest
import reference
import torch

from xdapo import config as c
from xdapo.algo.advantages import gae, group_advantages


def test_advantages_use_the_sample_deviation_and_are_exactly_zero_for_equal_rewards():
    assert group_advantages([1, -1, -1, -1]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert not group_advantages([0.7] * 16).any()
    assert not group_advantages([0.1] * 3).any()


def test_gae_is_the_recursion_and_never_crosses_responses():
    lengths, rewards = [1, 300, 2, 64, 65], [1.0, -1.0, 0.5, 2.0, 0.0]
    values = torch.randn(sum(lengths), generator=torch.Generator().manual_seed(0))
    per_token = torch.tensor(rewards).repeat_interleave(torch.tensor(lengths))
    for critic in (c.Critic(), c.Critic(gamma=1, lam=1), c.Critic(lam=0)):
        parts = zip(values.split(lengths), rewards, strict=True)
        expected = [a for v, reward in parts for a in reference.gae(v.tolist(), reward, critic)]
        assert gae(critic, values, per_token, lengths).tolist() == pytest.approx(expected, abs=1e-4)
