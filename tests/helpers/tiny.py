"""Real transformers models and a real tokenizer, tiny and random."""

import string

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from xdapo.algo.advantages import compute_advantages
from xdapo.config import Experiment, PolicyLoss
from xdapo.trainer.samples import plan_update
from xdapo.types import FinishReason, Generation, Group, Problem, Rollout, Verdict

EOS = 0
VOCABULARY = 288  # above the tokenizer's size, as in real models
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if think %}<think>{% endif %}{% endif %}"
)
MIXED_LAYERS = ["sliding_attention", "full_attention"]

# In memory their experts are fused. Mixtral's are also renamed, and GLM's router has a buffer.
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
MOE = {
    "qwen3_moe": ("qwen3_moe", {**_EXPERTS, "num_experts": 4}),
    "mixtral": ("mixtral", {"num_experts_per_tok": 2, "num_local_experts": 4}),
    "glm4_moe": ("glm4_moe", {**_EXPERTS, "n_routed_experts": 4, "head_dim": 32}),
}
FAST = {
    "glm4_moe": MOE["glm4_moe"],
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "mistral_sliding": ("mistral", {"sliding_window": 4}),
    "qwen3_mixed_sliding": (
        "qwen3",
        {
            "head_dim": 8,
            "use_sliding_window": True,
            "sliding_window": 5,
            "layer_types": MIXED_LAYERS,
        },
    ),
}
# Each computes something that the fast path does not.
PLAIN = {
    "gemma2_soft_caps": ("gemma2", {"head_dim": 8}),
    "granite_scaled_logits": ("granite", {"logits_scaling": 4.0}),
}
# The trainer packs them, but the engine runs them one at a time.
RECURRENT = {
    "qwen3_5_recurrent": (
        "qwen3_5_text",
        {
            "head_dim": 16,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
    ),
}
ALL = FAST | PLAIN | RECURRENT
# Their keys and values differ in shape: from each other, or from layer to layer.
UNEVEN = {
    "deepseek_v3": (
        "deepseek_v3",
        {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8},
    ),
    "gemma4": (
        "gemma4_text",
        {
            "head_dim": 16,
            "global_head_dim": 32,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 8,
        },
    ),
}


def make_model(name="llama", seed=0, **changes):
    """`name` is one of the above, or a model type of transformers."""
    model_type, own = (ALL | MOE | UNEVEN).get(name, (name, {}))
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,  # so that attention matters and a wrong mask shows
        "attention_dropout": 0.3,  # must stay off
        "eos_token_id": EOS,
        "pad_token_id": EOS,
        "bos_token_id": None,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **(shape | own | changes))
    model = AutoModelForCausalLM.from_config(config).eval()
    for path, buffer in model.named_buffers():
        if path.endswith("correction_bias"):
            buffer.normal_(std=0.2)
    return model


def make_tokenizer():
    """Bytes, and one merge: "ab" has a canonical split and another."""
    tokens = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>", chat_template=CHAT_TEMPLATE
    )


def with_bos(tokenizer):
    """Makes the tokenizer begin plain text with `<s>`, and its chat template too."""
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    return tokenizer


def save_model(folder, name="llama", dtype=torch.float32, eos_bias=1.3, **changes):
    """A model that ends its responses at uneven lengths, and often writes digits."""
    model, tokenizer = make_model(name, tie_word_embeddings=False, **changes), make_tokenizer()
    with torch.no_grad():  # one hidden unit is constant, and its column of the head is a bias
        model.get_input_embeddings().weight[:, 0] = 4.0
        head = model.get_output_embeddings().weight
        head[:, 0] = 0.0
        head[tokenizer.convert_tokens_to_ids(list(string.digits)), 0] = 1.0
        head[EOS, 0] = eos_bias
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_teacher(name="mistral", **changes):
    """Wider and deeper than the student, and with more padding in its vocabulary."""
    larger = {"hidden_size": 64, "num_hidden_layers": 3, "vocab_size": VOCABULARY + 32}
    return make_model(name, seed=1, **(larger | changes))


def save_teacher(folder, name="mistral", **changes):
    make_teacher(name, **changes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def save_with_vision(folder, **changes):
    """Qwen3.5 as it is published: the text model inside a multimodal one."""
    text = AutoModelForCausalLM.from_pretrained(save_model(folder, "qwen3_5_recurrent", **changes))
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=text.config.to_dict(), vision_config=vision
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder)
    return folder


@torch.no_grad()
def own_logprobs(model, prompt, response, temperature=1.0):
    """By transformers' own forward pass. The model must not be one that xdapo has used."""
    ids = torch.tensor([*prompt, *response], device=model.device)
    logits = model(ids[None]).logits[0, len(prompt) - 1 : -1].float()
    return (
        (logits / temperature)
        .log_softmax(-1)
        .gather(1, ids[len(prompt) :, None])[:, 0]
        .cpu()
        .numpy()
    )


def ids(values):
    return np.array(values, np.int32)


def make_rollout(
    tokens, reward=None, correct=None, logprobs=None, finish=FinishReason.STOP, temperature=1.0
):
    rollout = Rollout(seed=0, temperature=temperature)
    logprobs = np.full(len(tokens), -1.0) if logprobs is None else logprobs
    rollout.extend(Generation(ids(tokens), np.array(logprobs, np.float32), 0, finish))
    if reward is not None:
        rollout.verdict = Verdict(reward, correct)
    return rollout


def make_problem(answer="1", prompt=(1, 2, 3), **columns):
    return Problem("p", [{"role": "user", "content": "?"}], answer, columns, ids(prompt))


def make_group(rollouts, number=0, prompt=(1, 2, 3)):
    return Group(number, make_problem(prompt=prompt), rollouts)


def one_update(groups):
    return plan_update(compute_advantages(groups, PolicyLoss()), Experiment(name="x", steps=1))
