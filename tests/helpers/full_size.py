"""The public shapes of the models that the shipped configs are for. They have no weights."""

from tiny import EOS, make_tokenizer
from transformers import AutoConfig

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers")
_KEYS += ("num_attention_heads", "num_key_value_heads")
_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_RECURRENT = {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
MODELS = {
    "Qwen2.5-1.5B": ("qwen2", (1536, 8960, 28, 12, 2), {"tie_word_embeddings": True}),
    "Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8), {"head_dim": 128}),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        (2048, 6144, 48, 32, 4),
        {"head_dim": 128, "norm_topk_prob": True, **_EXPERTS},
    ),
    "Qwen2.5-32B": ("qwen2", (5120, 27648, 64, 40, 8), {"vocab_size": 152064}),
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        (1024, 3584, 24, 8, 2),
        {"head_dim": 256, "vocab_size": 248320, "tie_word_embeddings": True, **_RECURRENT},
    ),
}


def full_config(name):
    model_type, sizes, changes = MODELS[name]
    usual = {"vocab_size": 151936, "max_position_embeddings": 32768, "eos_token_id": EOS}
    return AutoConfig.for_model(
        model_type, **dict(zip(_KEYS, sizes, strict=True)), **(usual | changes)
    )


def save_without_weights(folder, name):
    """Saves the model's config and the tiny tokenizer: all that `xdapo check --gpu-gb` reads."""
    full_config(name).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)
