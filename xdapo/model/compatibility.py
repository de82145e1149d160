"""Makes the files that transformers 5 saves mean the same to transformers 4.57.

Version 5 renamed keys that the older one needs. Without them it falls back on its defaults in
silence, such as a `rope_theta` of 10,000.
"""

from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

Json = dict[str, Any]

_ROPE_BY_LAYER_TYPE = ("gemma3_text", "gemma3n_text", "olmo3")  # those that 4.57 has
_ROPE_KEY_NAMES = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
}


def compatible_config(saved: Json, config: PreTrainedConfig) -> Json:
    """Returns a saved config.json with the older names of its keys beside the newer ones."""
    result = saved | _older_rope_keys(saved)
    for alias, name in config.attribute_map.items():  # such as num_experts
        if name in saved:
            result[alias] = saved[name]
    for name in config.sub_configs:
        if isinstance(saved.get(name), dict):
            result[name] = compatible_config(saved[name], getattr(config, name))
    return result


def _older_rope_keys(saved: Json) -> Json:
    """Returns `rope_parameters` as `rope_theta`, `rope_scaling` and their like."""
    model_type, rope = saved.get("model_type", ""), saved.get("rope_parameters") or {}
    keys = {}
    if model_type in _ROPE_BY_LAYER_TYPE and "full_attention" in rope:
        if model_type != "olmo3":
            keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return {}
    scaling = dict(rope)
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in scaling:
            keys[_ROPE_KEY_NAMES.get(model_type, {}).get(name, name)] = scaling.pop(name)
    if scaling.keys() <= {"rope_type", "type"} and scaling.get("rope_type") == "default":
        return keys
    if model_type == "phi3":  # it refuses any key but `type` and the two lists of factors
        scaling["type"] = scaling.pop("rope_type")
        scaling.pop("original_max_position_embeddings", None)
    return keys | {"rope_scaling": scaling}


def compatible_tokenizer_config(saved: Json, tokenizer: PreTrainedTokenizerBase) -> Json:
    """Returns a saved tokenizer_config.json from which both versions build the same tokenizer."""
    result = {key: value for key, value in saved.items() if key != "extra_special_tokens"}
    if extra := saved.get("extra_special_tokens"):
        is_list = isinstance(extra, list)
        result["additional_special_tokens" if is_list else "extra_special_tokens"] = extra
    if tokenizer.is_fast and "auto_map" not in saved:
        # This class takes tokenizer.json as it is. A model's own rebuilds parts of it, and each
        # version in its own way.
        result |= {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": tokenizer.model_input_names,
            "padding_side": tokenizer.padding_side,
        }
        pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
        if hasattr(pre_tokenizer, "add_prefix_space"):  # 4.57 would turn it off
            result["add_prefix_space"] = pre_tokenizer.add_prefix_space
    return result
