"""The vLLM backend. vLLM's core runs in this process, and `ServingEngine` steps it."""

import importlib
import itertools
import os
from typing import Any

from xdapo.config import VLLM
from xdapo.engine import int8
from xdapo.engine.backend import EngineSetup, WeightSource
from xdapo.engine.job import Job, RouteBuffer
from xdapo.engine.sampling import uniform
from xdapo.engine.stop_strings import Detokenize
from xdapo.errors import InputError
from xdapo.model.checksum import Checksums
from xdapo.model.routing import compact, expert_blocks
from xdapo.model.source import ModelSource
from xdapo.types import Routes

_DRAIN_STEPS = 4  # more than vLLM keeps in flight
# The tokens of one forward pass, which prefills share with decoding.
_GPU_STEP_TOKENS, _CPU_STEP_TOKENS = 16384, 2048
_CPU_CACHE_BYTES = 1 << 30
_VLLM_LARGEST_GRAPH = 512  # requests, on most GPUs
_GRAPHS_PER_DOUBLING = 8  # beyond that, so that padding adds at most an eighth to a batch
# The trainer sends no draft model, and the dummy loader refuses the options of other loaders.
_ARGS_THAT_NEED_FILES = (
    "speculative_config",
    "spec_method",
    "spec_model",
    "model_loader_extra_config",
)


def step_tokens(config: VLLM, max_length: int, on_gpu: bool) -> int:
    """Returns the most tokens of one forward pass, unless `engine.args` sets that."""
    default = _GPU_STEP_TOKENS if on_gpu else _CPU_STEP_TOKENS
    return max(default, config.max_requests, max_length)


def graph_sizes(max_requests: int) -> list[int]:
    """Returns the batch sizes to capture CUDA graphs for: vLLM's own, then sparser ones."""
    sizes = [1, 2, 4, *range(8, 256, 8), *range(256, _VLLM_LARGEST_GRAPH + 1, 16)]
    while sizes[-1] < max_requests:
        last = sizes[-1]
        sizes += [
            last + last * (n + 1) // _GRAPHS_PER_DOUBLING for n in range(_GRAPHS_PER_DOUBLING)
        ]
    return [*(size for size in sizes if size < max_requests), max_requests]


def _chooses_graphs(args: dict[str, Any]) -> bool:
    """Returns whether `engine.args` decides the graphs' sizes. vLLM refuses a second choice."""
    compilation = args.get("compilation_config")
    nested = compilation if isinstance(compilation, dict) else getattr(compilation, "__dict__", {})
    keys = ("cudagraph_capture_sizes", "max_cudagraph_capture_size")
    return (
        any(place.get(key) is not None for place in (args, nested) for key in keys)
        or bool(args.get("enforce_eager"))
        or args.get("performance_mode") == "interactivity"
    )


def engine_arguments(setup: EngineSetup, model: ModelSource) -> dict[str, Any]:
    """Returns vLLM's `EngineArgs`: our defaults, then `engine.args`, then what a run relies on."""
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
    elif config.max_requests > _VLLM_LARGEST_GRAPH and not _chooses_graphs(config.args):
        defaults["cudagraph_capture_sizes"] = graph_sizes(config.max_requests)
    overrides = {key: getattr(model.config, key) for key in setup.model.config_overrides}
    if model.config.get_text_config() is not model.config:  # only its text model is trained
        overrides["architectures"] = [type(model.skeleton()).__name__]
    if config.quantization == "int8":
        overrides["quantization_config"] = int8.VLLM_FORMAT
    if config.quantization == "fp8":
        defaults["quantization"] = "fp8_per_channel"
    files_differ = "architectures" in overrides or config.quantization == "int8"
    if files_differ or not any(map(config.args.get, _ARGS_THAT_NEED_FILES)):
        defaults["load_format"] = "dummy"  # the trainer sends the weights before the engine serves
    return {
        **defaults,
        **config.args,
        "model": str(model.folder),  # a name would have each of its processes ask the hub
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
    """Returns the environment variables that vLLM must be imported with."""
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": address,  # or it finds one by way of a public address
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has threads
    }
    if not on_gpu:
        variables |= {"TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return variables


class VllmBackend:
    """Implements `EngineBackend` with vLLM. `address` is the IP address that its workers use.

    Its weights are random until the first `load`. The methods that it calls by name, through
    `collective_rpc`, are those of `WeightLoader`.
    """

    def __init__(self, setup: EngineSetup, model: ModelSource, address: str) -> None:
        os.environ.update(_environment(setup.on_gpu, address))
        vllm = importlib.import_module("vllm")  # only now, since it reads its environment on import
        settings = engine_arguments(setup, model)
        if settings.get("load_format") != "dummy":
            model.fetch_weights()
        try:
            arguments = vllm.EngineArgs(**settings)
        except TypeError as error:
            raise InputError(f"engine.args: {error}") from None
        self._engine = vllm.LLMEngine.from_engine_args(arguments)
        self._engine.collective_rpc("xdapo_start", args=(setup.model, setup.config.quantization))
        self._is_asleep = False
        self.scheduler = VllmScheduler(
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
        """Aborts all requests, and runs the batches in flight out, since they hold cache blocks."""
        self.scheduler.clear()
        for _ in range(_DRAIN_STEPS):
            self.scheduler.step([])


class VllmScheduler:
    """Implements `Scheduler` by passing jobs to vLLM's `LLMEngine`, which does the batching.

    It reads the tokens straight from the engine's core. The front end would build several objects
    for each token and keep two of them, and would give no experts before a request's end.
    """

    def __init__(self, engine: Any, detokenize: Detokenize, expert_blocks: dict[int, Any]) -> None:
        self._engine = engine
        self._detokenize = detokenize
        self._sampling_params = importlib.import_module("vllm.sampling_params")
        self._jobs: dict[str, Job] = {}  # by the core's request id
        self._request_ids = map(str, itertools.count())
        self._expert_layers = list(expert_blocks)
        experts = max((b.experts.num_experts for b in expert_blocks.values()), default=1)
        self._route_dtype = compact([], experts).dtype

    def step(self, arrivals: list[Job]) -> list[Job]:
        for job in arrivals:
            self._add(job)
        batch, finished = self._engine.engine_core.get_output(), []
        for output in batch.outputs:
            job = self._jobs[output.request_id]
            for row, token in enumerate(output.new_token_ids):
                if not job.finish:
                    job.append(token, output.new_logprobs.logprobs.item(row, 0), self._detokenize)
            if (routes := output.routed_experts) is not None:
                if job.route_buffer:
                    job.route_buffer.data += routes.tobytes()
                elif job.request.routes_from is not None:
                    job.route_buffer = RouteBuffer(routes, self._convert_routes)
            if job.finish:
                finished.append(output.request_id)
            elif output.finish_reason is not None:
                raise RuntimeError(f"vLLM ended a request with {str(output.finish_reason)!r}")
        if self._engine.log_stats:
            self._log_stats(batch)
        if finished:  # the front end holds them still, as does the core after a stop string
            self._engine.abort_request(finished, internal=True)
        return [self._jobs.pop(request_id) for request_id in finished]

    def _convert_routes(self, routes: Routes) -> Routes:
        """Returns vLLM's routes without the rows that it keeps for dense layers."""
        if routes.shape[1] > len(self._expert_layers):
            routes = routes.take(self._expert_layers, axis=1)
        return routes.astype(self._route_dtype, copy=False)

    def _log_stats(self, batch: Any) -> None:
        """Steps the front end, which keeps vLLM's statistics, on a batch that has been read."""
        for output in batch.outputs:
            output.routed_experts = None  # or it would keep them too
        core = self._engine.engine_core
        core.get_output = lambda: batch
        try:
            self._engine.step()
        finally:
            del core.get_output

    def clear(self) -> None:
        self._engine.abort_request(list(self._jobs), internal=True)
        self._jobs.clear()

    def _add(self, job: Job) -> None:
        request, sampling = job.request, job.request.sampling
        parameters = self._sampling_params.SamplingParams(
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
            flat_logprobs=True,  # for `_log_stats`, whose front end keeps them all
            detokenize=False,
            routed_experts_prompt_start=request.routes_from or 0,
        )
        prompt = {"prompt_token_ids": job.sequence().tolist()}
        self._jobs[self._engine.add_request(next(self._request_ids), prompt, parameters)] = job
