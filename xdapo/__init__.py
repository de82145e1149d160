"""Reinforcement learning for language models with asynchronous DAPO and GRPO.

    import xdapo
    from xdapo import config as c

    result = xdapo.train(c.Experiment(name="my_run", steps=100, model=..., data=..., judger=...))

To read the code, start at `xdapo/orchestrator/loop.py`, which holds the training step.
"""

from xdapo.api import TrainResult, evaluate, load_config, train, train_async
from xdapo.errors import InputError, RunError, StopTraining, XdapoError
from xdapo.types import Step, Verdict
from xdapo.version import __version__

__all__ = [
    "InputError",
    "RunError",
    "Step",
    "StopTraining",
    "TrainResult",
    "Verdict",
    "XdapoError",
    "__version__",
    "evaluate",
    "load_config",
    "train",
    "train_async",
]
