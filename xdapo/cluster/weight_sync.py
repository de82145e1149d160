"""Gives engines the trainer's weights, and proves that they compute with them."""

import asyncio

import numpy as np
import torch

from xdapo.cluster.remote_trainer import RemoteTrainer
from xdapo.cluster.replica import Replica
from xdapo.cluster.weight_transfer.channel import Channel
from xdapo.config import Embedded
from xdapo.engine.protocol import Request, SamplingParams
from xdapo.errors import RunError
from xdapo.model.checksum import Checksums
from xdapo.resources.spec import RuntimeSpec
from xdapo.trainer.packing import Pack
from xdapo.trainer.samples import Sample
from xdapo.types import EMPTY_GENERATION, Generation, Rollout

# The same prompt at every sync, and longer than a block of vLLM's cache, so a stale one shows.
_PROMPT_TOKENS, _RESPONSE_TOKENS = 20, 4
# Of the mean absolute log-prob gap. Rounding alone gives about 1e-5 and 0.03.
_TOLERANCE = {torch.float32: 0.02, torch.bfloat16: 0.5}
_QUANTIZED_TOLERANCE = 1.5  # int8 alone gives about 0.2, and more on random text


async def sync_weights(
    spec: RuntimeSpec, trainer: RemoteTrainer, replicas: list[Replica], version: int
) -> float | None:
    """Sends the weights to these engines, and returns the worst one's log-prob gap to the trainer.

    An engine that fails meanwhile is retired and left out.
    """
    for replica in replicas:
        replica.is_serving = False
    await _transfer(spec, trainer, replicas, version)
    gap = await _check_logprobs(spec, trainer, [r for r in replicas if not r.failure.done()])
    for replica in replicas:
        replica.is_serving = not replica.failure.done()
    return gap


async def _transfer(
    spec: RuntimeSpec, trainer: RemoteTrainer, replicas: list[Replica], version: int
) -> None:
    """Has each engine receive while the ranks send, and compares the two sides' checksums."""
    by_rank: list[list[Channel]] = [[] for _ in trainer.ranks]
    receiving = {}
    for replica in replicas:
        for device, channel in replica.channels.items():
            by_rank[spec.placement.sender_to(device)].append(channel)
        arguments = trainer.manifest, list(replica.channels.values()), version
        receiving[replica] = asyncio.create_task(replica.try_call("receive_weights", *arguments))
    sent, failures = await trainer.send_weights(by_rank)
    for replica in replicas:
        if causes := [failures[c.name] for c in replica.channels.values() if c.name in failures]:
            await asyncio.wait([replica.failure], timeout=1)  # prefer the engine's own error
            replica.retire(replica.actor.error(f"did not take its weights: {causes[0]}"))
    await asyncio.wait(receiving.values(), timeout=spec.experiment.engine.stall_s)
    for replica, task in receiving.items():
        if not task.done():
            replica.retire(replica.actor.error("stalled while loading its weights"))
        by_worker = await task
        for held in by_worker or []:  # None if the engine has failed
            _check_checksums(replica.actor.name, sent, held)


def _check_checksums(engine: str, sent: Checksums, held: Checksums) -> None:
    for name in sorted(sent.keys() | held.keys()):
        if name not in sent:
            raise RunError(f"{engine} has a weight {name} that the trainer did not send")
        if held.get(name) != sent[name]:
            fault = "differs from the trainer's" if name in held else "never arrived"
            raise RunError(f"after a load of weights, {engine}'s {name} {fault}")


async def _check_logprobs(
    spec: RuntimeSpec, trainer: RemoteTrainer, replicas: list[Replica]
) -> float | None:
    """Has each engine continue a short random prompt, and the trainer score what it wrote.

    It returns the largest mean gap between their log-probs, or raises if one is too large.
    """
    config = spec.experiment.engine
    count = min(_RESPONSE_TOKENS, spec.max_length - 1)
    size = min(_PROMPT_TOKENS, spec.max_length - count)
    prompt = np.random.default_rng(0).integers(spec.model.vocab_size, size=size, dtype=np.int32)
    sampling = SamplingParams(count, spec.experiment.sampler.temperature)
    results: dict[Replica, asyncio.Future[Generation]] = {r: asyncio.Future() for r in replicas}
    for replica, result in results.items():
        replica.submit(
            [(Request(prompt, EMPTY_GENERATION.ids, sampling, seed=0, group=-1), result)]
        )
    samples = {}
    for replica, result in results.items():
        if (generation := await result).finish:
            mask = np.ones(count, np.bool_)  # so that a NaN counts as a gap
            rollout = Rollout(0, sampling.temperature, generation.ids, mask=mask)
            samples[replica] = Sample(0, prompt, rollout, advantage=0.0, loss_weight=0.0)
    if not samples:
        return None
    if spec.placement.is_colocated and isinstance(config, Embedded):
        # Its cache took most of the free memory, and comes back with the next request.
        await asyncio.gather(*(replica.sleep() for replica in samples))
    expected = (await trainer.logprobs(Pack(list(samples.values())))).reshape(-1, count)
    tolerance = _QUANTIZED_TOLERANCE if config.quantization else _TOLERANCE[spec.hardware.dtype]
    gaps = []
    for replica, logprobs in zip(samples, expected, strict=True):
        gap = float(np.abs(results[replica].result().logprobs - logprobs).mean())
        if not gap < tolerance:
            raise RunError(
                f"{replica.actor.name}'s log-probs differ from the trainer's by {gap:.2g} "
                "although every weight arrived whole: it computes with a stale copy or cache, or "
                "reads this model or its config in another way"
            )
        gaps.append(gap)
    return max(gaps)
