"""Warns of a run that is estimated not to fit, and refuses one that is far from fitting."""

import logging
import math

from xdapo.config import Experiment
from xdapo.errors import InputError
from xdapo.memory.estimate import MemoryEstimate, MemoryInputs, in_gb
from xdapo.memory.remedies import find_remedies

ESTIMATE_MARGIN = 1.15  # the estimate is held to within 15% of traced peaks
_REMEDIES_NAMED = 4

log = logging.getLogger(__name__)


def check_memory(
    estimate: MemoryEstimate, requested: Experiment, inputs: MemoryInputs, may_refuse: bool
) -> None:
    """Raises an InputError or logs a warning, with remedies, unless the run fits.

    `requested` is the config as the user gave it, to which the remedies apply.
    """
    if estimate.fits or estimate.available is None:
        return
    message = "; and ".join(_shortages(estimate, estimate.available))
    if not inputs.gpu:
        log.warning("by estimate %s", message)
        return
    remedies = find_remedies(requested, inputs)[:_REMEDIES_NAMED]
    if len(remedies) > 1:
        advice = "Any one of these would make it fit: " + ", or ".join(remedies)
    elif remedies:
        advice = f"This would make it fit: {remedies[0]}"
    elif "kv_cache_memory_bytes" in getattr(requested.engine, "args", ()):
        advice = "Leave out engine.args.kv_cache_memory_bytes, which overrules memory_fraction"
    else:
        advice = "It needs a smaller model, shorter sequences or larger GPUs"
    is_hopeless = estimate.peak > ESTIMATE_MARGIN * estimate.available
    is_hopeless |= estimate.weights_and_request > (estimate.vllm_budget or math.inf)
    if is_hopeless and may_refuse and requested.resources.check_memory:
        raise InputError(
            f"by estimate {message}. {advice} (resources.check_memory=false starts it as it is)"
        )
    log.warning("by estimate %s. %s", message, advice)


def _shortages(estimate: MemoryEstimate, available: float) -> list[str]:
    """Returns a clause for the message about each thing that does not fit."""
    shortages = []
    totals = {"training": estimate.training_total, "generating": estimate.generating_total}
    phase = max(totals, key=lambda name: totals[name])
    if totals[phase] > available:
        shortages.append(
            f"the run needs {in_gb(totals[phase]):g} GB on a device while {phase}, and has "
            f"{in_gb(available):g} GB"
        )
    if not estimate.vllm_starts:
        shortages.append(
            f"vLLM cannot start: its weights and one request take "
            f"{in_gb(estimate.weights_and_request):g} GB, its activations about "
            f"{in_gb(estimate.generating['engine_activations']):g} GB, and its budget is "
            f"{in_gb(estimate.vllm_budget or 0):g} GB"
        )
    return shortages
