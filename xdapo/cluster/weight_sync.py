"""Gives engines the trainer's weights, and proves that they compute with them."""

import asyncio

import numpy as np

from xdapo.cluster.remote_trainer import RemoteTrainer
from xdapo.cluster.replica import Replica
from xdapo.cluster.sync_probe import gap_tolerance, median_gap, probe_requests
from xdapo.cluster.weight_transfer.channel import Channel
from xdapo.config import Embedded
from xdapo.engine.protocol import Request
from xdapo.errors import RunError
from xdapo.model.checksum import Checksums
from xdapo.resources.spec import RuntimeSpec
from xdapo.trainer.packing import Pack
from xdapo.trainer.samples import Sample
from xdapo.types import Floats, Generation, Rollout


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
    timeout_s = spec.experiment.engine.stall_s
    if not all(replica.has_weights for replica in replicas):  # its start-up checks come only now
        timeout_s = max(timeout_s, spec.experiment.resources.collective_timeout_s)
    await asyncio.wait(receiving.values(), timeout=timeout_s)
    for replica, task in receiving.items():
        if not task.done():
            replica.retire(replica.actor.error("stalled while loading its weights"))
        by_worker, replica.has_weights = await task, True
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
    """Has each engine answer the probe's requests, and the trainer score what it wrote.

    It returns the largest mean gap between their log-probs, or raises if an engine is faulty.
    """
    config, temperature = spec.experiment.engine, spec.experiment.sampler.temperature
    requests = probe_requests(spec.model.vocab_size, spec.max_length, temperature)
    answers = await asyncio.gather(*(_generate(replica, requests) for replica in replicas))
    finished = {
        replica: generations
        for replica, generations in zip(replicas, answers, strict=True)
        if all(generation.finish for generation in generations)
    }
    if not finished:
        return None
    if spec.placement.is_colocated and isinstance(config, Embedded):
        # Its cache took most of the free memory, and comes back with the next request.
        await asyncio.gather(*(replica.sleep() for replica in finished))
    expected = await _score(trainer, requests, list(finished.values()))
    tolerance, gaps = gap_tolerance(spec.hardware.dtype, config.quantization is not None), []
    for (replica, generations), logprobs in zip(finished.items(), expected, strict=True):
        differences = np.stack([generation.logprobs for generation in generations]) - logprobs
        if (gap := median_gap(differences)) >= tolerance:
            raise RunError(
                f"{replica.actor.name}'s log-probs differ from the trainer's by {gap:.2g} "
                "although every weight arrived whole: it computes with a stale copy or cache, or "
                "reads this model or its config in another way"
            )
        gaps.append(float(np.abs(differences).mean()))
    return max(gaps)


async def _generate(replica: Replica, requests: list[Request]) -> list[Generation]:
    results: list[asyncio.Future[Generation]] = [asyncio.Future() for _ in requests]
    replica.submit(list(zip(requests, results, strict=True)))
    return await asyncio.gather(*results)


async def _score(
    trainer: RemoteTrainer, requests: list[Request], by_engine: list[list[Generation]]
) -> Floats:
    """Returns the trainer's log-probs of the engines' responses: [engines, requests, tokens].

    Most engines write the same, and each distinct response is scored once.
    """
    responses = [(n, *g.ids) for generations in by_engine for n, g in enumerate(generations)]
    distinct, inverse = np.unique(np.array(responses, np.int32), axis=0, return_inverse=True)
    samples = []
    for number, ids in zip(distinct[:, 0].tolist(), distinct[:, 1:], strict=True):
        request, mask = requests[number], np.ones(len(ids), np.bool_)  # so that a NaN counts
        rollout = Rollout(0, request.sampling.temperature, ids, mask=mask)
        samples.append(Sample(number, request.prompt, rollout, advantage=0.0, loss_weight=0.0))
    logprobs = (await trainer.logprobs(Pack(samples))).reshape(len(samples), -1)
    return logprobs[inverse.reshape(len(by_engine), len(requests))]
