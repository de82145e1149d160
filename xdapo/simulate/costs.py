"""The simulator's cost model, in seconds of one engine or one training device."""

from statistics import fmean
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from xdapo.config.base import Section

FORWARD_FRACTION = 1 / 3  # the cost of a pass with no gradient, relative to a trained token's
_NEARLY_FULL = 0.9  # an engine that held this fraction of its limit was not short of memory


class Costs(Section):
    """The seconds that each piece of work takes, and how much an engine holds.

    The defaults are estimates for a 7B model on H100s, not measurements.
    """

    # A decoding step takes `decode_s`, and more for each sequence and each cached token in it.
    decode_s: NonNegativeFloat = 7e-3
    sequence_s: NonNegativeFloat = 31e-6
    cached_token_s: NonNegativeFloat = 23e-9
    prefill_token_s: NonNegativeFloat = 31e-6
    sequences: PositiveInt = 256  # the most that an engine holds
    cached_tokens: PositiveInt = 780_000
    train_token_s: NonNegativeFloat = 151e-6
    update_s: NonNegativeFloat = 0.0
    teacher_size: NonNegativeFloat = 1.0  # a teacher's pass, relative to the model's own
    # One weight sync.
    colocated_load_s: NonNegativeFloat = 10.0
    disaggregated_load_s: NonNegativeFloat = 3.0


def measured_costs(steps: list[dict[str, Any]], max_requests: int) -> Costs:
    """Returns the costs that fit a run's metrics rows and its `engine.max_requests`."""

    def total(key: str) -> float:
        return float(sum(row.get(key, 0) for row in steps))

    engine = {
        key.removeprefix("cost/"): value
        for key, value in steps[-1].items()
        if key.startswith("cost/")
    }
    held = engine.pop("sequences", None) or max_requests
    trainers = steps[-1]["train/ranks"]
    passes_s = total("time/train_s") - total("time/optimizer_s")
    tokens = total("train/tokens") + FORWARD_FRACTION * total("train/forward_tokens")
    weight_sync_s = fmean(row["time/load_s"] for row in steps)
    return Costs(
        **engine,
        sequences=held if held < _NEARLY_FULL * max_requests else 10**9,
        cached_tokens=10**15,
        train_token_s=passes_s * trainers / max(tokens, 1),
        update_s=total("time/optimizer_s") * trainers / max(total("train/updates"), 1),
        colocated_load_s=weight_sync_s,
        disaggregated_load_s=weight_sync_s,
    )
