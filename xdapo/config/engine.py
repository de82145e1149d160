"""The configs of the two engines that can generate rollouts."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from xdapo.config.base import Fraction, Section
from xdapo.config.resuming import OnResume


class EngineSection(Section):
    """The settings that every engine has, and what an engine can do."""

    memory_fraction: Fraction | Literal["auto"]
    """The fraction of memory that the engine takes. Each engine says of what."""

    max_requests: Annotated[PositiveInt, Field(le=131_072)] = 256
    """The most responses that one engine generates at once, up to 131,072."""

    stall_s: PositiveFloat = 900.0
    """An engine whose step or weight sync takes more seconds than this is replaced. Without Ray,
    the run ends."""

    @property
    def reports_tempered_uncut_logprobs(self) -> bool:
        """Whether the engine can report log-probs after the temperature but before top-p or top-k.

        Those are the ones that the trainer computes.
        """
        return True

    @property
    def resolved_memory_fraction(self) -> float:
        """The fraction as a number: the default, unless a GPU run's set-up has replaced "auto"."""
        if self.memory_fraction == "auto":
            return float(type(self).model_fields["memory_fraction"].default)
        return self.memory_fraction


class Embedded(EngineSection):
    """Generates with xdapo's own engine, which is written in torch and needs no other package."""

    kind: Literal["embedded"] = "embedded"
    """Names the kind, as in the override `engine=embedded`. It is never set by hand."""

    memory_fraction: Fraction | Literal["auto"] = 0.5
    """The most that the KV cache takes, as a fraction of the device's free memory. Fewer requests
    run at once if their tokens fill it. `"auto"` is the most that fits, up to 0.8
    (docs/memory.md#settings-that-follow-from-memory)."""

    quantization: Annotated[Literal["int8"] | None, OnResume.LEARNING] = None
    """`"int8"` generates with quantized weights (docs/models.md#quantized-rollouts)."""

    cuda_graphs: bool = True
    """On a GPU, decodes dense models with CUDA graphs, which need the `paged_attention` kernel
    (docs/gpu.md#fused-kernels). Without it, or if a graph cannot be captured, the engine says so
    and goes on without them."""


# xdapo sets these itself, from the config's fields.
_RESERVED_VLLM_ARGS = {
    *("model", "trust_remote_code", "hf_overrides", "dtype", "quantization", "max_model_len"),
    *("max_num_seqs", "gpu_memory_utilization", "enable_sleep_mode", "logprobs_mode"),
    *("generation_config", "skip_tokenizer_init", "worker_extension_cls"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("enable_expert_parallel", "distributed_executor_backend", "enable_return_routed_experts"),
}


class VLLM(EngineSection):
    """Generates with vLLM, on Ray.

    vLLM reports log-probs before both the temperature and the cuts (`top_p`, `top_k`,
    `min_tokens`), or after both. With both in use, `loss.tis_cap` must be `None`, and the mismatch
    on rollouts is unmeasured.
    """

    kind: Literal["vllm"] = "vllm"
    """Names the kind, as in the override `engine=vllm`. It is never set by hand."""

    memory_fraction: Fraction | Literal["auto"] = 0.6
    """The fraction of each whole GPU for weights and the KV cache. `"auto"` is the most that fits,
    up to 0.8 (docs/memory.md#settings-that-follow-from-memory). On a CPU the cache is
    `args.kv_cache_memory_bytes`, 1 GiB by default."""

    quantization: Annotated[Literal["int8", "fp8"] | None, OnResume.LEARNING] = None
    """`"int8"` or `"fp8"` generates with quantized weights (docs/models.md#quantized-rollouts)."""

    tensor_parallel: PositiveInt | Literal["auto"] = 1
    """The devices of each engine, all on one node. `"auto"` takes the fewest that fit."""

    expert_parallel: PositiveInt = 1
    """1, or equal to `tensor_parallel`, which spreads the experts over all of an engine's devices.
    That needs GPUs."""

    args: dict[str, Any] = {}
    """More of vLLM's engine arguments, which win over xdapo's defaults
    (docs/vllm.md#engine-arguments). Those that follow from other fields are refused."""

    @property
    def reports_tempered_uncut_logprobs(self) -> bool:
        return False

    @property
    def resolved_tensor_parallel(self) -> int:
        """The devices of one engine. An "auto" that set-up has not replaced is the fewest."""
        return self.expert_parallel if self.tensor_parallel == "auto" else self.tensor_parallel

    @model_validator(mode="after")
    def _check(self) -> Self:
        if taken := sorted(self.args.keys() & _RESERVED_VLLM_ARGS):
            raise ValueError(f"args cannot set {taken[0]}: it follows from the config's own fields")
        if self.expert_parallel not in (1, self.resolved_tensor_parallel):
            raise ValueError(
                "vLLM spreads experts over an engine's devices: expert_parallel must be 1 or "
                f"equal to tensor_parallel ({self.tensor_parallel})"
            )
        return self
