"""The loss settings whose gradients are checked, on one rank and on several."""

import reference

from xdapo import config as c

ESTIMATORS = ("k1", "abs", "k2", "k3")
CRITIC = c.Critic(lr=0.03, gamma=0.9, lam=0.8)
LOSSES = {
    **{kind: c.PolicyLoss(type=kind) for kind in ("grpo", "dr_grpo", "rloo", "gspo", "cispo")},
    "custom": c.PolicyLoss(type=reference.reinforce),
    "batch_advantage": c.PolicyLoss(advantage="batch"),
    "masked_tis": c.PolicyLoss(tis_mode="mask"),
    "sequence_tis": c.PolicyLoss(tis_level="sequence"),
    "masked_sequence_tis": c.PolicyLoss(tis_level="sequence", tis_mode="mask"),
    **{f"kl_{name}": c.PolicyLoss(kl_coef=0.3, kl_estimator=name) for name in ESTIMATORS},
    "entropy": c.PolicyLoss(entropy_coef=0.2),
    "critic": c.PolicyLoss(critic=CRITIC),
    "engines_logprobs": c.PolicyLoss(old_logprobs="engine", tis_cap=None),
    "engines_logprobs_critic": c.PolicyLoss(old_logprobs="engine", tis_cap=None, critic=CRITIC),
    "everything": c.PolicyLoss(critic=CRITIC, kl_coef=0.3, entropy_coef=0.2),
}
