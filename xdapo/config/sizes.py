"""The choice between a config's full recipe and its laptop size."""

import os

from xdapo.config.experiment import Experiment
from xdapo.errors import InputError


def by_size(*, full: Experiment, small: Experiment) -> Experiment:
    """The one that SIZE names; by default `full` where there is a GPU and MODEL_PATH is set."""
    size, reason = _choose()
    chosen = (full if size == "full" else small).model_copy()
    chosen._size = f"{size} size, because {reason}"
    return chosen


def _choose() -> tuple[str, str]:
    if size := os.environ.get("SIZE"):
        if size not in ("full", "small"):
            raise InputError(f"SIZE is {size!r}: it must be full or small")
        return size, f"SIZE={size}"
    if not os.environ.get("MODEL_PATH"):
        return "small", "MODEL_PATH is not set"
    import torch  # slow, so only when the choice depends on it

    from xdapo.utils.cuda_driver import driver_problem

    if torch.cuda.is_available():
        return "full", "there is a GPU and MODEL_PATH is set"
    return "small", driver_problem() or "there is no GPU"
