"""The policy loss and the KL estimators, against their formulas in helpers/reference.py."""

import pytest
import reference
import torch
from loss_cases import ESTIMATORS, LOSSES
from tiny import make_model
from training import batch, experiment, train

from xdapo import config as c
from xdapo.algo.loss import LossInputs, kl_estimate, policy_loss
from xdapo.errors import InputError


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


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_kl_estimates_hold_at_the_extremes(estimator):
    x = torch.tensor([-100.0, -21, -3, -2, -1e-3, 0, 0.5, 9, 12, 100], requires_grad=True)
    ours, expected = kl_estimate(estimator, x), reference.kl(x, estimator)
    assert torch.allclose(ours, expected, atol=1e-6)
    assert torch.allclose(
        *(torch.autograd.grad(y.sum(), x)[0] for y in (ours, expected)), atol=1e-6
    )


@pytest.mark.parametrize(
    "function", [lambda new, *_: new.mean(), lambda _, old, __: old, lambda *_: 1]
)
def test_a_users_loss_of_the_wrong_form_is_refused(function):
    start = make_model()
    with pytest.raises(InputError, match="a loss for each of a response's"):
        train(start, experiment(c.PolicyLoss(type=function)), batch(start))


def test_a_type_brings_its_own_defaults_unless_they_are_given():
    gspo = c.PolicyLoss(clip_high=0.5, tis_cap=3).replace(type="gspo", clip_low=0.1)
    assert (gspo.clip_low, gspo.clip_high, gspo.dual_clip, gspo.tis_cap) == (0.1, 4e-4, None, 3)
    assert gspo.replace(type="vanilla") == c.PolicyLoss(tis_cap=3)
    assert (LOSSES["dr_grpo"].advantage, LOSSES["rloo"].advantage) == ("centred", "rloo")
    assert c.PolicyLoss(type="reference:reinforce") == LOSSES["custom"]
