"""Finds the modules of a transformers model that the fused kernels can stand in for.

Modules are known by their exact class. Others with the same parts clamp, scale or add one to a
weight, and keep their own forward.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor, nn

from xdapo.kernels.cuda import experts, layers
from xdapo.kernels.forwards import Forwards
from xdapo.model.backbone import transformers_class

_DENSE = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")
_MIXTURES = ("Mixtral", "Qwen2Moe", "Qwen3Moe", "Glm4Moe")
_NORMS = {f"{family}RMSNorm" for family in (*_DENSE, *_MIXTURES)}
_MLPS = {f"{family}MLP" for family in (*_DENSE, *_MIXTURES, "Qwen3_5")}
_EXPERTS = {f"{family}Experts" for family in _MIXTURES}
# Where each class of attention keeps its sliding window.
_WINDOWS: dict[str, Callable[[Any], int | None]] = {
    "LlamaAttention": lambda module: None,
    "MistralAttention": lambda module: module.config.sliding_window,
    "MixtralAttention": lambda module: module.config.sliding_window,
    "Qwen2Attention": lambda module: module.sliding_window,
    "Qwen3Attention": lambda module: module.sliding_window,
    "Qwen3MoeAttention": lambda module: module.sliding_window,
}
_SILU = {"SiLU", "SiLUActivation"}


def fusable_modules(model: nn.Module) -> dict[nn.Module, str]:
    """Returns each module that a fused kernel can run, with the name of that kernel."""
    # What `trainer.compile` has compiled is left alone.
    compiled = [module for module in model.modules() if module._compiled_call_impl is not None]
    in_compiled = {inner for module in compiled for inner in module.modules()}
    return {
        module: name
        for module in model.modules()
        if module not in in_compiled
        and "forward" not in vars(module)
        and (name := _kernel_of(module))
    }


def fused_forwards(model: nn.Module, kernels: Collection[str]) -> Forwards:
    """Returns a forward for each module whose kernel is one of `kernels`."""
    forwards: dict[str, Callable[..., Any]] = {
        "rms_norm": _norm,
        "rotary": _attention,
        "swiglu": _mlp,
        "experts": _experts,
    }
    modules = fusable_modules(model).items()
    return {module: partial(forwards[name], module) for module, name in modules if name in kernels}


def _kernel_of(module: Any) -> str | None:
    kind = transformers_class(module)
    if kind in _NORMS:
        return "rms_norm"
    if kind in _WINDOWS:
        return "rotary"
    if kind in _MLPS | _EXPERTS and type(module.act_fn).__name__ in _SILU:
        return "swiglu" if kind in _MLPS else "experts"
    return None


def _norm(module: Any, x: Tensor) -> Tensor:
    return layers.rms_norm(x, module.weight, module.variance_epsilon)


def _mlp(module: Any, x: Tensor) -> Any:
    return module.down_proj(layers.swiglu(module.gate_proj(x), module.up_proj(x)))


def _experts(module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return experts.run_experts(hidden, chosen, weights, module.gate_up_proj, module.down_proj)


def _attention(module: Any, hidden_states: Tensor, **options: Any) -> Any:
    """Runs attention over a packed row. Any other call goes to the module's own forward."""
    if (attend := options.get("xdapo_attention")) is None:
        return type(module).forward(module, hidden_states, **options)
    x = hidden_states.squeeze(0)
    query, key, value = (
        project(x).unflatten(-1, (-1, module.head_dim))
        for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    cos, sin = (angles.squeeze(0) for angles in options["position_embeddings"])
    query, key = layers.rotary(query, cos, sin), layers.rotary(key, cos, sin)
    window = _WINDOWS[transformers_class(module)](module)
    output = attend(module.layer_idx, query, key, value, module.scaling, window)
    return module.o_proj(output.flatten(1))[None], None
