"""Turns the config's sampler and evaluation sets into the engine's sampling parameters."""

import json
import logging
from dataclasses import replace

from xdapo.config import Experiment
from xdapo.engine.protocol import SamplingParams
from xdapo.errors import InputError
from xdapo.model.source import ModelSource

log = logging.getLogger(__name__)


def training_sampling(experiment: Experiment, model: ModelSource) -> SamplingParams:
    """Returns the parameters of training rollouts, with the model's own stop tokens added."""
    sampler = experiment.sampler
    _check_context(experiment, model, sampler.max_tokens, "sampler.max_tokens")
    given_ids = {stop for stop in sampler.stop if isinstance(stop, int)}
    if beyond := [token for token in given_ids if token >= model.vocab_size]:
        raise InputError(f"sampler.stop has id {beyond[0]}, beyond the model's vocabulary")
    stop_ids = frozenset(token for token in model.stop_ids | given_ids if token < model.vocab_size)
    if not stop_ids and not sampler.stop:
        raise InputError("the model names no end-of-sequence token: set sampler.stop")
    return SamplingParams(
        max_tokens=sampler.max_tokens,
        temperature=sampler.temperature,
        top_p=sampler.top_p,
        top_k=sampler.top_k,
        min_tokens=sampler.min_tokens,
        stop_ids=stop_ids,
        stop_strings=tuple(stop for stop in sampler.stop if isinstance(stop, str)),
    )


def evaluation_sampling(
    experiment: Experiment, model: ModelSource, training: SamplingParams
) -> dict[str, SamplingParams]:
    """Returns the parameters of each evaluation set. Its responses stop as they do in training."""
    by_set = {}
    for name, config in experiment.eval_sets.items():
        max_tokens = config.max_tokens or training.max_tokens
        _check_context(experiment, model, max_tokens, "the evaluator's max_tokens")
        by_set[name] = replace(
            training,
            max_tokens=max_tokens,
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=config.top_k,
        )
    return by_set


def check_end_of_turn(ending: str, experiment: Experiment, model: ModelSource) -> None:
    """Warns if `ending`, which the chat template puts after an answer, would stop no response."""
    stop, tokenizer = experiment.sampler.stop, model.tokenizer
    if not ending.strip() or any(isinstance(item, str) and item in ending for item in stop):
        return
    ids = tokenizer.encode(ending, add_special_tokens=False)
    added = tokenizer.added_tokens_decoder
    # Only the first marker counts: a model is not taught to write what follows the end of its turn.
    marker = next((i for i in ids if i in added and added[i].content.strip()), None)
    if marker is not None:
        ids = ids[: ids.index(marker) + 1]
    if any(token in model.stop_ids or token in stop for token in ids):
        return
    text = ending.strip() if marker is None else added[marker].content
    log.warning(
        "the chat template ends a turn with %r, which is no stop token, so responses may all run "
        "to sampler.max_tokens. To stop at it, set 'sampler.stop=%s'",
        text,
        json.dumps([*stop, text if marker is None else marker], separators=(",", ":")),
    )


def _check_context(experiment: Experiment, model: ModelSource, max_tokens: int, field: str) -> None:
    prompt_tokens = experiment.data.max_prompt_tokens
    if model.max_positions and prompt_tokens + max_tokens > model.max_positions:
        raise InputError(
            f"data.max_prompt_tokens ({prompt_tokens}) plus {field} ({max_tokens}) exceeds the "
            f"model's context of {model.max_positions} tokens"
        )
