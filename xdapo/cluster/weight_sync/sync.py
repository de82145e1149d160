"""Gives engines the trainer's weights, and proves that they compute with them."""

import asyncio

import numpy as np
import torch

from xdapo.cluster.remote_trainer import RemoteTrainer
from xdapo.cluster.replica import Replica
from xdapo.cluster.weight_sync.channel import Channel
from xdapo.config import Embedded
from xdapo.engine.protocol import Request, Sampling
from xdapo.errors import RunError
from xdapo.model.checksum import Checksums
from xdapo.orchestrator.setup import Plan
from xdapo.trainer.packing import Pack
from xdapo.trainer.samples import Sample
from xdapo.types import NOTHING, Generation, Rollout

# The same prompt at every load, and longer than a block of vLLM's cache, so a stale one shows.
_PROBE_PROMPT, _PROBE_RESPONSE = 20, 4
# Of the mean absolute log-prob gap. Rounding alone gives about 1e-5 and 0.03.
_TOLERANCE = {torch.float32: 0.02, torch.bfloat16: 0.5}
_QUANTIZED_TOLERANCE = 1.5  # int8 alone gives about 0.2, and more on random text


async def load_weights(
    plan: Plan, trainer: RemoteTrainer, replicas: list[Replica], version: int
) -> float | None:
    """Returns the worst engine's log-prob gap. One that fails meanwhile is retired and left out."""
    for replica in replicas:
        replica.is_serving = False
    await _transfer(plan, trainer, replicas, version)
    gap = await _probe(plan, trainer, [r for r in replicas if not r.failure.done()])
    for replica in replicas:
        replica.is_serving = not replica.failure.done()
    return gap


async def _transfer(
    plan: Plan, trainer: RemoteTrainer, replicas: list[Replica], version: int
) -> None:
    by_rank: list[list[Channel]] = [[] for _ in trainer.ranks]
    loads = {}
    for replica in replicas:
        for device, channel in replica.channels.items():
            by_rank[plan.placement.sender_to(device)].append(channel)
        arguments = trainer.manifest, list(replica.channels.values()), version
        loads[replica] = asyncio.create_task(replica.attempt("load", *arguments))
    sent, failures = await trainer.send(by_rank)
    for replica in replicas:
        if causes := [failures[k.name] for k in replica.channels.values() if k.name in failures]:
            await asyncio.wait([replica.failure], timeout=1)  # its own account is the better one
            replica.retire(replica.actor.error(f"did not take its weights: {causes[0]}"))
    await asyncio.wait(loads.values(), timeout=plan.experiment.engine.stall_s)
    for replica, load in loads.items():
        if not load.done():
            replica.retire(replica.actor.error("stalled while loading its weights"))
        for held in await load or ():
            _compare(replica.actor.name, sent, held)


def _compare(engine: str, sent: Checksums, held: Checksums) -> None:
    for name in sorted(sent.keys() | held.keys()):
        if name not in sent:
            raise RunError(f"{engine} has a weight {name} that the trainer did not send")
        if held.get(name) != sent[name]:
            fault = "differs from the trainer's" if name in held else "never arrived"
            raise RunError(f"after a load of weights, {engine}'s {name} {fault}")


async def _probe(plan: Plan, trainer: RemoteTrainer, replicas: list[Replica]) -> float | None:
    """Each engine continues a short random prompt, and the trainer scores what it wrote."""
    count = min(_PROBE_RESPONSE, plan.max_length - 1)
    size = min(_PROBE_PROMPT, plan.max_length - count)
    prompt = np.random.default_rng(0).integers(plan.model.vocabulary, size=size, dtype=np.int32)
    sampling = Sampling(count, plan.sampling.temperature)
    results: dict[Replica, asyncio.Future[Generation]] = {r: asyncio.Future() for r in replicas}
    for replica, result in results.items():
        replica.submit([(Request(prompt, NOTHING.ids, sampling, seed=0, group=-1), result)])
    samples = {}
    for replica, result in results.items():
        if (generation := await result).finish:
            mask = np.ones(count, np.bool_)  # so that a NaN counts as a gap
            rollout = Rollout(0, sampling.temperature, generation.ids, mask=mask)
            samples[replica] = Sample(0, prompt, rollout, advantage=0.0, loss_weight=0.0)
    if not samples:
        return None
    if plan.placement.is_colocated and isinstance(plan.experiment.engine, Embedded):
        # Its cache took most of the free memory, and comes back with the next request.
        await asyncio.gather(*(replica.sleep() for replica in samples))
    scores = (await trainer.logprobs(Pack(list(samples.values())))).reshape(-1, count)
    gaps = []
    is_quantized = plan.experiment.engine.quantization
    for replica, own in zip(samples, scores, strict=True):
        gaps.append(float(np.abs(results[replica].result().logprobs - own).mean()))
        if not gaps[-1] < (_QUANTIZED_TOLERANCE if is_quantized else _TOLERANCE[plan.dtype]):
            raise RunError(
                f"{replica.actor.name}'s log-probs differ from the trainer's by {gaps[-1]:.2g} "
                "although every weight arrived whole: it computes with a stale copy or cache, or "
                "reads this model or its config in another way"
            )
    return max(gaps)
