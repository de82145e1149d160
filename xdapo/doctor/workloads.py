"""Random models, and work for them. The doctor's checks download nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from xdapo.engine.job import Job
from xdapo.engine.protocol import Request, SamplingParams
from xdapo.engine.serving import Scheduler
from xdapo.trainer.samples import Sample
from xdapo.types import EMPTY_GENERATION, Generation, Ids, Rollout

Sizes = dict[str, Any]  # a transformers config's fields

TINY: Sizes = {
    "model_type": "qwen3",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 320,
    "initializer_range": 0.1,  # so that attention matters, and a wrong mask shows
    "eos_token_id": 0,
}
# Each token takes every expert, or rounding would change the choice and swamp a comparison.
TINY_MOE = TINY | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
}
QWEN_1_5B: Sizes = {
    "model_type": "qwen2",
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
_CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}<eos>{% endfor %}"


def model_config(sizes: Sizes) -> PreTrainedConfig:
    return AutoConfig.for_model(**sizes)


def random_model(sizes: Sizes, device: torch.device, seed: int = 0) -> PreTrainedModel:
    """Returns a model in fp32. The same arguments give the same weights."""
    torch.manual_seed(seed)
    with device:
        return AutoModelForCausalLM.from_config(model_config(sizes)).eval()


def save_with_tokenizer(model: PreTrainedModel, folder: Path) -> None:
    """Saves a model, with a tokenizer that has one token for each byte."""
    tokens = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", chat_template=_CHAT_TEMPLATE
    ).save_pretrained(folder)
    model.save_pretrained(folder)


def random_ids(sizes: Sizes, length: int, seed: int) -> Ids:
    return np.random.default_rng(seed).integers(sizes["vocab_size"], size=length, dtype=np.int32)


def random_group(
    sizes: Sizes, number: int, prompt_length: int, lengths: Sequence[int]
) -> list[Sample]:
    """Returns responses of these lengths to one prompt, with advantages of both signs."""
    samples, prompt = [], random_ids(sizes, prompt_length, seed=number)
    for index, length in enumerate(lengths):
        ids = random_ids(sizes, length, seed=1000 * (number + 1) + index)
        rollout = _rollout(Generation(ids, np.zeros(length, np.float32), version=0, finish=None))
        advantage, loss_weight = (-1.0) ** index, 1 / sum(lengths)
        samples.append(Sample(number, prompt, rollout, advantage, loss_weight))
    return samples


def generate(scheduler: Scheduler, prompts: list[Ids], lengths: Sequence[int]) -> list[Sample]:
    """Returns the engine's responses to each prompt: one of each length."""
    jobs = [
        Job(
            Request(
                prompt,
                EMPTY_GENERATION.ids,
                SamplingParams(length),
                group * len(lengths) + index,
                group,
            )
        )
        for group, prompt in enumerate(prompts)
        for index, length in enumerate(lengths)
    ]
    scheduler.step(jobs)
    while not all(job.finish for job in jobs):
        scheduler.step([])
    scheduler.clear()
    return [
        Sample(job.request.group, job.request.prompt, _rollout(job.generation(0)), 0.0, 0.0)
        for job in jobs
    ]


def hf_logprobs(model: PreTrainedModel, sample: Sample) -> Tensor:
    """Returns a response's log-probs by transformers' own forward pass."""
    inputs, targets = (
        torch.tensor(ids, dtype=torch.long, device=model.device)
        for ids in (sample.inputs, sample.rollout.ids)
    )
    logits: Tensor = model(inputs[None], use_cache=False).logits[0, -len(targets) :]
    return logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]


def _rollout(generation: Generation) -> Rollout:
    mask = np.ones(len(generation.ids), np.bool_)  # a NaN must show, and not be masked out
    versions = [(0, len(generation.ids))]
    return Rollout(
        seed=0,
        temperature=1.0,
        ids=generation.ids,
        logprobs=generation.logprobs,
        mask=mask,
        versions=versions,
    )
