"""Loads models in whichever transformers this process finds, and saves what they compute.

    python in_transformers.py FOLDER...

It imports nothing of xdapo, so that it runs under transformers 4.57 too.
"""

import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "ab What is 12 + 30?\n<tool> It is 42, or é€ thereabouts. " * 2


@torch.no_grad()
def behaviour(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": TEXT}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    return {
        "prompt": {name: value.tolist() for name, value in prompt.items()},
        "plain": dict(tokenizer(TEXT)),
        "decoded": tokenizer.decode(prompt["input_ids"][0], skip_special_tokens=True),
        "stop_ids": model.generation_config.eos_token_id,
        "logits": model(**prompt).logits,
    }


if __name__ == "__main__":
    results = {}
    for folder in sys.argv[1:]:
        try:
            results[Path(folder).name] = behaviour(folder)
        except Exception as error:
            results[Path(folder).name] = repr(error)
    torch.save((transformers.__version__, results), "behaviour.pt")
