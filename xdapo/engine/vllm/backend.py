"""vLLM as an engine. Its core runs in this process and is stepped like the embedded batcher."""

import importlib
import itertools
import os
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from xdapo.config import VLLM
from xdapo.engine import int8
from xdapo.engine.backend import EngineSetup, WeightSource
from xdapo.engine.job import Decode, Job
from xdapo.engine.sampling import uniform
from xdapo.errors import InputError
from xdapo.model.checksum import Checksums
from xdapo.model.routing import compact, expert_blocks
from xdapo.model.source import ModelSource

_DRAIN_STEPS = 4  # more than vLLM keeps in flight
_STEP_TOKENS = {True: 16384, False: 2048}  # by whether on a GPU; prefills share it with decoding
_CPU_CACHE_BYTES = 1 << 30


def step_tokens(config: VLLM, max_length: int, on_gpu: bool) -> int:
    """Returns the most tokens of one forward pass, unless `engine.args` sets that."""
    return max(_STEP_TOKENS[on_gpu], config.max_requests, max_length)


def engine_arguments(setup: EngineSetup, model: ModelSource) -> dict[str, Any]:
    config = setup.config
    assert isinstance(config, VLLM)
    defaults: dict[str, Any] = {"disable_log_stats": True}
    defaults["max_num_batched_tokens"] = step_tokens(config, setup.max_length, setup.on_gpu)
    if not setup.on_gpu:
        defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": _CPU_CACHE_BYTES}
        # After part of a prefill vLLM rewinds the request's generator, which a CPU's cannot do.
        defaults["enable_chunked_prefill"] = False
        if model.is_recurrent:  # caching their state needs prefills in parts
            defaults["enable_prefix_caching"] = False
    overrides = {key: getattr(model.config, key) for key in setup.model.config_overrides}
    if model.config.get_text_config() is not model.config:  # only its text model is trained
        overrides["architectures"] = [type(model.skeleton()).__name__]
        defaults["load_format"] = "dummy"  # the files hold more, and the trainer sends the weights
    if config.quantization == "int8":
        overrides["quantization_config"] = int8.VLLM_FORMAT
        defaults["load_format"] = "dummy"  # the files are not int8: the trainer sends the weights
    if config.quantization == "fp8":
        defaults["quantization"] = "fp8_per_channel"
    return {
        **defaults,
        **config.args,
        "model": model.path,
        "trust_remote_code": model.trust_remote_code,
        "hf_overrides": overrides,
        "enable_return_routed_experts": setup.records_routes,
        "dtype": str(setup.dtype).removeprefix("torch."),
        "max_model_len": setup.max_length,
        "max_num_seqs": config.max_requests,
        "tensor_parallel_size": config.resolved_tensor_parallel,
        "enable_expert_parallel": config.expert_parallel > 1,
        "gpu_memory_utilization": config.resolved_memory_fraction,
        "enable_sleep_mode": setup.is_colocated and setup.on_gpu,
        # Raw log-probs ignore the temperature; processed ones include the cuts as well.
        "logprobs_mode": "processed_logprobs" if setup.has_temperature else "raw_logprobs",
        "generation_config": "vllm",  # not the model's own sampling defaults
        "skip_tokenizer_init": True,
        "distributed_executor_backend": "mp" if config.resolved_tensor_parallel > 1 else "uni",
        "worker_extension_cls": "xdapo.engine.vllm.worker.WeightLoader",
    }


def _environment(on_gpu: bool, address: str) -> dict[str, str]:
    on_cpu = {"TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": address,  # or it finds one by way of a public address
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has threads
        **({} if on_gpu else on_cpu),
    }


class VllmBackend:
    def __init__(self, setup: EngineSetup, model: ModelSource, address: str) -> None:
        os.environ.update(_environment(setup.on_gpu, address))
        vllm = importlib.import_module("vllm")  # only now, since it reads its environment on import
        try:
            arguments = vllm.EngineArgs(**engine_arguments(setup, model))
        except TypeError as error:
            raise InputError(f"engine.args: {error}") from None
        self._engine = vllm.LLMEngine.from_engine_args(arguments)
        self._engine.collective_rpc("xdapo_start", args=(setup.model, setup.config.quantization))
        self._is_asleep = False
        self.batcher = VllmBatcher(
            self._engine,
            model.decode,
            expert_blocks(model.skeleton()) if setup.records_routes else {},
        )

    def sleep(self) -> None:
        if not self._is_asleep:
            self._drain()
            self._engine.sleep(level=2)  # drops the weights too: new ones come before it wakes
            self._is_asleep = True

    def load(self, source: WeightSource) -> list[Checksums]:
        if self._is_asleep:
            self._engine.wake_up(["weights"])
        else:
            self._drain()
        checksums: list[Checksums] = self._engine.collective_rpc("xdapo_load", args=(source,))
        if self._is_asleep:
            self._engine.wake_up()
            self._is_asleep = False
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache from the old weights")
        return checksums

    def _drain(self) -> None:
        """vLLM schedules ahead, and a batch in flight holds cache blocks."""
        self.batcher.clear()
        for _ in range(_DRAIN_STEPS):
            self._engine.step()


class VllmBatcher:
    def __init__(self, engine: Any, decode: Decode, expert_blocks: dict[int, Any]) -> None:
        self._engine = engine
        self._decode = decode
        self._params = importlib.import_module("vllm.sampling_params")
        self._jobs: dict[str, Job] = {}
        self._blocks = expert_blocks
        self._routes: WeakKeyDictionary[Job, list[Any]] = WeakKeyDictionary()
        self._names = map(str, itertools.count())

    def step(self, arrivals: list[Job]) -> list[Job]:
        for job in arrivals:
            self._add(job)
        finished = []
        for output in self._engine.step():
            job, [new] = self._jobs[output.request_id], output.outputs
            for token, logprobs in zip(new.token_ids, new.logprobs or (), strict=True):
                if not job.finish:
                    job.append(token, logprobs[token].logprob, self._decode)
            self._take_routes(job)
            if job.finish:
                finished.append(self._jobs.pop(output.request_id))
                if not output.finished:  # on a stop string, of which vLLM knows nothing
                    self._engine.abort_request([output.request_id])
            elif output.finished:
                raise RuntimeError(f"vLLM ended a request with {new.finish_reason!r}")
        return finished

    def _take_routes(self, job: Job) -> None:
        if parts := self._routes.get(job):
            experts = next(iter(self._blocks.values())).experts.num_experts
            job.routes += [compact(part[:, list(self._blocks)], experts) for part in parts]
            parts.clear()

    def clear(self) -> None:
        self._engine.abort_request(list(self._jobs))
        self._jobs.clear()

    def _add(self, job: Job) -> None:
        request, sampling = job.request, job.request.sampling
        parameters = self._params.SamplingParams(
            max_tokens=sampling.max_tokens - job.position,
            min_tokens=max(0, min(sampling.min_tokens, sampling.max_tokens) - job.position),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            stop_token_ids=list(sampling.stop_ids),
            ignore_eos=True,  # ours are all among the stop ids
            # A resumed response must not draw its first numbers a second time.
            seed=int(uniform(request.seed, job.position) * 2**53),
            logprobs=0,  # the sampled token's alone
            detokenize=False,
            routed_experts_prompt_start=request.routed or 0,
            output_kind=self._params.RequestOutputKind.DELTA,
        )
        name, ids = next(self._names), np.concatenate([request.prompt, request.response])
        inner_name = self._engine.add_request(name, {"prompt_token_ids": ids.tolist()}, parameters)
        if request.routed is not None:  # outputs show them only at the end, and an abort has none
            state = self._engine.output_processor.request_states[inner_name]
            self._routes[job] = state.routed_experts_chunks
        self._jobs[name] = job
