"""Reinforcement learning for language models with asynchronous DAPO and GRPO."""

from xdapo.types import Verdict

__version__ = "0.1.0"

__all__ = ["Verdict"]
