"""Reinforcement learning for language models with asynchronous DAPO and GRPO."""

from xdapo.rollout import Verdict

__all__ = ["Verdict"]
