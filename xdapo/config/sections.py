"""The sections of an experiment. docs/config.md describes the fields, or links to them."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from xdapo.config.base import BelowOne, Section, Share, Text


class LoRA(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32.0
    targets: Annotated[tuple[Text, ...], Field(min_length=1)] | None = None  # None: all
    export: Literal["merged", "adapter"] = "merged"

    @field_validator("targets", mode="before")
    @classmethod
    def _names_in_one_text(cls, value: Any) -> Any:
        return re.findall(r"\w+", value) if isinstance(value, str) else value


class Model(Section):
    path: Text | None = None  # None leaves it to MODEL_PATH
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"  # of compute; master weights are fp32
    trust_remote_code: bool = False
    config_overrides: dict[str, Any] = {}
    lora: LoRA | None = None
    kernels: Literal["auto", "fused", "plain"] = "auto"  # auto: fused on a GPU
    allow_fallback: bool = False  # on a GPU, to one sequence at a time after a failed probe


class Resources(Section):
    nodes: PositiveInt = 1
    workers_per_node: PositiveInt | Literal["all"] = 1  # "all": every visible GPU, or one CPU
    device: Literal["auto", "cpu", "cuda"] = "auto"
    wait_s: NonNegativeFloat = 120.0  # for a cluster's devices to join and be free
    collective_timeout_s: PositiveFloat = 1800.0
    bucket_mb: PositiveFloat = 256.0  # of weights on their way to the engines
    check_memory: bool = True  # refuse a new GPU run that is estimated not to fit


class EngineSection(Section):
    memory_fraction: Share | Literal["auto"]
    max_requests: PositiveInt = 256
    stall_s: PositiveFloat = 900.0  # the longest that a step, or a load of weights, may take

    @property
    def resolved_memory_fraction(self) -> float:
        """The fraction as a number. A GPU run's plan replaces "auto"; else it is the default."""
        if self.memory_fraction == "auto":
            return float(type(self).model_fields["memory_fraction"].default)
        return self.memory_fraction


class Embedded(EngineSection):
    kind: Literal["embedded"] = "embedded"
    memory_fraction: Share | Literal["auto"] = 0.5  # of the device's free memory, for the KV cache
    quantization: Literal["int8"] | None = None
    cuda_graphs: bool = True


_OWN_VLLM_ARGS = {
    *("model", "trust_remote_code", "hf_overrides", "dtype", "quantization", "max_model_len"),
    *("max_num_seqs", "gpu_memory_utilization", "enable_sleep_mode", "logprobs_mode"),
    *("generation_config", "skip_tokenizer_init", "worker_extension_cls"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("enable_expert_parallel", "distributed_executor_backend", "enable_return_routed_experts"),
}


class VLLM(EngineSection):
    kind: Literal["vllm"] = "vllm"
    memory_fraction: Share | Literal["auto"] = 0.6  # of the whole GPU, for weights and the KV cache
    quantization: Literal["int8", "fp8"] | None = None
    tensor_parallel: PositiveInt | Literal["auto"] = 1
    expert_parallel: PositiveInt = 1
    args: dict[str, Any] = {}  # more of vLLM's engine arguments

    @property
    def resolved_tensor_parallel(self) -> int:
        """An engine's devices. A GPU run's plan replaces "auto"; else it is the fewest allowed."""
        return self.expert_parallel if self.tensor_parallel == "auto" else self.tensor_parallel

    @model_validator(mode="after")
    def _check(self) -> Self:
        if taken := sorted(self.args.keys() & _OWN_VLLM_ARGS):
            raise ValueError(f"args cannot set {taken[0]}: it follows from the config's own fields")
        if self.expert_parallel not in (1, self.resolved_tensor_parallel):
            raise ValueError(
                "vLLM spreads experts over an engine's devices: expert_parallel must be 1 or "
                f"equal to tensor_parallel ({self.tensor_parallel})"
            )
        return self


class Sampler(Section):
    prompts: PositiveInt = 8
    samples: Annotated[int, Field(ge=2)] = 8  # an advantage needs a sibling to compare with
    max_tokens: PositiveInt = 1024
    min_tokens: NonNegativeInt = 0
    temperature: PositiveFloat = 1.0
    top_p: Share = 1.0
    top_k: PositiveInt | None = None
    stop: tuple[Text | NonNegativeInt, ...] = ()  # strings and token ids, beside the model's own

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str | int) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_tokens >= self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) must be below max_tokens ({self.max_tokens})"
            )
        return self


class Colocated(Section):
    kind: Literal["colocated"] = "colocated"
    oversample: NonNegativeFloat = 0.2
    partial_rollouts: bool = True
    max_staleness: NonNegativeInt = 1
    tail_batch: PositiveInt | None = None


class Synchronous(Section):
    kind: Literal["synchronous"] = "synchronous"
    oversample: NonNegativeFloat = 0.0


class Disaggregated(Section):
    kind: Literal["disaggregated"] = "disaggregated"
    oversample: NonNegativeFloat = 1.0
    max_staleness: NonNegativeInt = 1
    # The devices that train. None is about a third, or more if memory needs it.
    trainers: PositiveInt | None = None


class DynamicSampling(Section):
    kind: Literal["dynamic"] = "dynamic"
    metric: Text = "correct"  # or "reward", or the name of a reward part
    keep: Callable[..., Any] | None = None  # decides in the metric's place
    max_batches: PositiveInt = 30
    on_exhausted: Literal["stop", "train"] = "stop"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.keep and self.metric != "correct":
            raise ValueError("metric has no effect with keep")
        return self


class Overlong(Section):
    buffer_tokens: PositiveInt | None = None  # None: no penalty
    penalty: NonNegativeFloat = 1.0
    filter: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.buffer_tokens is None and not self.filter:
            raise ValueError("set buffer_tokens, filter=True or both; overlong=None turns it off")
        if self.buffer_tokens is None and self.penalty != 1.0:
            raise ValueError("penalty has no effect without buffer_tokens")
        return self


class Trainer(Section):
    lr: PositiveFloat = 1e-6
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup: NonNegativeInt | BelowOne = 0  # steps, or a share of the run
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 0.1
    max_grad_norm: PositiveFloat | None = 1.0
    updates: PositiveInt = 1
    passes: PositiveInt = 1
    pack_tokens: PositiveInt = 32768
    activation_checkpointing: bool = True
    checkpointed_layers: NonNegativeInt | None = None  # None: as many as memory needs
    sequence_parallel: PositiveInt = 1
    offload: bool = False
    offload_optimizer: bool | None = None  # None: where memory needs it
    compile: bool = False
    routing_replay: bool = False
    profile_step: PositiveInt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.routing_replay and self.compile:
            raise ValueError("routing_replay cannot steer a router that compile has traced")
        if self.checkpointed_layers is not None and not self.activation_checkpointing:
            raise ValueError("checkpointed_layers has no effect without activation_checkpointing")
        if self.offload and self.offload_optimizer is not None:
            raise ValueError("offload_optimizer has no effect with offload, which includes it")
        return self


class Checkpoint(Section):
    every: PositiveInt | None = 10  # None: no regular ones
    keep_last: PositiveInt = 2
    keep_every: PositiveInt | None = None
    keep_best: bool = True
    start_from: Text | None = None
    export_every: PositiveInt | None = None
