"""The probe after a weight sync: what each engine is asked, and when its answers show a fault.

Checksums prove that the weights arrived. The probe is for gross faults in their use, such as a
stale copy of a tied head. Those move the log-probs of most responses, whereas rounding now and then
moves one response's a long way. So the rule goes by the median response.
"""

import numpy as np
import torch

from xdapo.engine.protocol import Request, SamplingParams
from xdapo.types import EMPTY_GENERATION, Floats

PROMPTS = 7  # odd, so that a fault takes a majority

# A prompt is longer than a block of vLLM's cache, so a stale one shows.
_PROMPT_TOKENS, _RESPONSE_TOKENS = 20, 4
# Rounding alone gives about 1e-5 and 0.06.
_TOLERANCE = {torch.float32: 0.02, torch.bfloat16: 0.5}
_QUANTIZED_TOLERANCE = 1.5  # int8 alone gives about 0.3


def probe_requests(
    vocab_size: int, max_length: int, temperature: float, count: int = PROMPTS
) -> list[Request]:
    """Returns requests to continue short random prompts, which are the same at every sync."""
    sampling = SamplingParams(min(_RESPONSE_TOKENS, max_length - 1), temperature)
    shape = count, min(_PROMPT_TOKENS, max_length - sampling.max_tokens)
    prompts = np.random.default_rng(0).integers(vocab_size, size=shape, dtype=np.int32)
    return [
        Request(prompt, EMPTY_GENERATION.ids, sampling, seed, group=-1)
        for seed, prompt in enumerate(prompts)
    ]


def median_gap(differences: Floats) -> float:
    """Returns the median response's mean absolute difference, from [responses, tokens] of them.

    It is infinite if any difference is not finite, since rounding never explains that.
    """
    if not np.isfinite(differences).all():
        return np.inf
    return float(np.median(np.abs(differences).mean(1)))


def gap_tolerance(dtype: torch.dtype, is_quantized: bool) -> float:
    """Returns the median gap from which an engine counts as faulty."""
    return _QUANTIZED_TOLERANCE if is_quantized else _TOLERANCE[dtype]
