"""The checks that take several processes: collectives, weight sync, and vLLM's sleep."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from xdapo.cluster.store import StoreAddress, serve_store
from xdapo.cluster.weight_transfer.channel import Channel
from xdapo.cluster.weight_transfer.stream import Manifest, receive_weights, send_weights
from xdapo.config import VLLM, Model
from xdapo.doctor import workloads
from xdapo.doctor.machine import CheckResult, Target
from xdapo.doctor.parity import rounding_gap
from xdapo.doctor.workloads import TINY, hf_logprobs, random_model
from xdapo.engine.backend import EngineSetup
from xdapo.engine.vllm.backend import VllmBackend
from xdapo.errors import StallError
from xdapo.kernels.compare import Comparison
from xdapo.model.checksum import Checksums, checksum
from xdapo.model.source import find_model
from xdapo.model.weights import named_weights

_HOST = "127.0.0.1"
_TIMEOUT_S = 120
_ELEMENTS = 2**22  # that each rank sends to each rank
_BUCKET_BYTES = 300_000  # so that weights straddle buckets


def _in_processes(*calls: Callable[[], Any]) -> list[Any]:
    """Makes each call in a new process. All of them end at the first error, or after a time."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + _TIMEOUT_S
    with context.Pool(len(calls), initializer=_keep_off_standard_output) as pool:
        results = [pool.apply_async(call) for call in calls]
        while not all(result.ready() for result in results):
            for result in results:
                if result.ready():
                    result.get()  # raises its error
            if time.monotonic() > deadline:
                raise StallError(f"a process hung or died: no result in {_TIMEOUT_S} s")
            time.sleep(0.1)
        return [result.get() for result in results]


def _keep_off_standard_output() -> None:
    """Sends stdout to stderr, since NCCL and vLLM would log into the doctor's report."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def _set_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def check_collectives(devices: list[torch.device]) -> CheckResult:
    """Checks the collectives of FSDP and of sequence parallelism, with a rank on each device."""
    store, address = serve_store(_HOST, _TIMEOUT_S)
    calls = [partial(_run_collectives, address, devices, rank) for rank in range(len(devices))]
    by_rank = _in_processes(*calls)
    del store  # only now, since the ranks meet there
    if wrong := sorted({name for names, _ in by_rank for name in names}):
        return False, f"wrong results from {', '.join(wrong)}"
    rate = min(rate for _, rate in by_rank)
    return True, f"{len(devices)} ranks; each gathers {rate / 1e9:.3g} GB/s"


def _run_collectives(
    address: StoreAddress, devices: list[torch.device], rank: int
) -> tuple[list[str], float]:
    """Returns the collectives that gave a wrong result, and the bytes gathered in a second."""
    count, device = len(devices), devices[rank]
    _set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=address.connect(), rank=rank, world_size=count)
    # Rank i sends the value table[i, j] to rank j.
    table = torch.arange(count * count, device=device).float().view(count, count)
    sent = table[rank].repeat_interleave(_ELEMENTS)
    summed, exchanged, gathered = sent.clone(), torch.empty_like(sent), torch.empty_like(sent)
    scattered = sent.new_empty(_ELEMENTS)
    dist.all_reduce(summed)
    dist.all_to_all_single(exchanged, sent)
    dist.reduce_scatter_tensor(scattered, sent)
    scattered[0].item()  # waits for the device
    started = time.perf_counter()
    dist.all_gather_into_tensor(gathered, sent[:_ELEMENTS])
    gathered[0].item()
    rate = gathered.nbytes / (time.perf_counter() - started)
    pairs = {
        "all_reduce": (summed, table.sum(0)),
        "all_to_all": (exchanged, table[:, rank]),
        "reduce_scatter": (scattered, table[:, rank].sum(0, keepdim=True)),
        "all_gather": (gathered, table[:, 0]),
    }
    wrong = [
        name
        for name, (received, expected) in pairs.items()
        if not received.equal(expected.repeat_interleave(_ELEMENTS))
    ]
    dist.destroy_process_group()
    return wrong, rate


def check_weight_sync(devices: list[torch.device]) -> CheckResult:
    """Sends a model from the first device to a process on each device, as to engines."""
    store, address = serve_store(_HOST, _TIMEOUT_S)
    channels = [Channel(f"engine {n}", n == 0, address, _TIMEOUT_S) for n in range(len(devices))]
    weights = named_weights(random_model(TINY, torch.device("meta"))).items()
    manifest = Manifest({name: (tuple(w.shape), w.dtype) for name, w in weights}, _BUCKET_BYTES)
    receivers = (partial(_receive, manifest, *pair) for pair in zip(channels, devices, strict=True))
    sent, *received = _in_processes(partial(_send, manifest, channels, devices[0]), *receivers)
    del store
    ways = "within one device" + (" and between two" if len(devices) > 1 else "")
    if any(checksums != sent for checksums in received):
        return False, f"weights that were sent {ways} arrived changed"
    return True, f"{len(sent)} tensors arrived whole, {ways}"


def _send(manifest: Manifest, channels: list[Channel], device: torch.device) -> Checksums:
    _set_device(device)
    weights = ((name, w.detach()) for name, w in named_weights(random_model(TINY, device)).items())
    checksums, failures = send_weights(weights, manifest, channels, device, with_checksums=True)
    if failures:
        raise StallError("; ".join(failures.values()))
    return checksums


def _receive(manifest: Manifest, channel: Channel, device: torch.device) -> Checksums:
    _set_device(device)
    return {
        name: checksum(tensor) for name, tensor in receive_weights(manifest, [channel], 0, device)
    }


def check_vllm(target: Target) -> CheckResult:
    """Checks that vLLM frees its memory in its sleep, and wakes with the weights it is sent."""
    with tempfile.TemporaryDirectory(prefix="xdapo-doctor-") as folder:
        workloads.save_with_tokenizer(random_model(TINY, torch.device("cpu"), seed=1), Path(folder))
        outcome: CheckResult = _in_processes(partial(_sleep_and_wake, target, folder))[0]
    return outcome


@torch.no_grad()
def _sleep_and_wake(target: Target, folder: str) -> CheckResult:
    """Starts vLLM on the model in `folder`, and wakes it from sleep with another's weights."""
    model, on_gpu = Model(path=folder), target.device.type == "cuda"
    config = VLLM(max_requests=4, memory_fraction=0.2, args={"enforce_eager": True})
    setup = EngineSetup(model, config, target.dtype, on_gpu, True, 128, has_temperature=False)
    engine = VllmBackend(setup, find_model(model), _HOST)
    prompts = [workloads.random_ids(TINY, 40, seed=0)]
    workloads.generate(engine.scheduler, prompts, (4,))  # fills its prefix cache, on old weights

    awake, total = torch.cuda.mem_get_info() if on_gpu else (0, 0)
    engine.sleep()
    freed = torch.cuda.mem_get_info()[0] - awake if on_gpu else 0
    new_model = random_model(TINY, target.device)
    weights = [(name, weight.to(target.dtype)) for name, weight in named_weights(new_model).items()]
    engine.load(lambda *_: iter(weights))

    samples = workloads.generate(engine.scheduler, prompts, (8, 16))
    gaps = [hf_logprobs(new_model, s).cpu().numpy() - s.rollout.logprobs for s in samples]
    result = Comparison(float(np.abs(np.concatenate(gaps)).mean()), rounding_gap(target, samples))
    budget = config.resolved_memory_fraction * total
    detail = (
        f"sleep freed {freed / 1e9:.1f} of {budget / 1e9:.1f} GB; with new weights the mean "
        f"log-prob gap is {result.error:.1e}, where rounding alone gives {result.floor:.1e}"
    )
    return result.ok and freed >= budget / 2, detail
