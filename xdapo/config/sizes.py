"""The choice between a config's full recipe and its laptop size."""

import os

from xdapo.config.experiment import Experiment
from xdapo.errors import InputError


def by_size(*, full: Experiment, small: Experiment) -> Experiment:
    """Returns the experiment that the variable SIZE names.

    Without SIZE, that is `full` where there is a GPU and MODEL_PATH is set, and otherwise `small`.
    """
    size, reason = _choose_size()
    chosen = (full if size == "full" else small).model_copy()
    chosen._size = f"{size} size, because {reason}"
    return chosen


def _choose_size() -> tuple[str, str]:
    """Returns the size, and the reason for it."""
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
