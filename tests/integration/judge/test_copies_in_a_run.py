"""A real run, whose model boxes either the question's formula or its value."""

import json
from pathlib import Path

import pytest
import torch
from project import CONFIG, lines, train
from tiny import make_tokenizer, save_model
from transformers import AutoModelForCausalLM

BOXES = ["\\boxed{17*23}", "\\boxed{391}"]


def save_boxer(folder):
    """Saves a random model that often writes one of `BOXES`, since each is one token."""
    model = AutoModelForCausalLM.from_pretrained(save_model(folder, eos_bias=2.0))
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(BOXES)
    with torch.no_grad():
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(BOXES), 0] = 2.0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.mark.usefixtures("project")
def test_a_copy_is_wrong_in_training_and_evaluation_with_one_gold_or_several(monkeypatch):
    save_boxer(Path("boxer"))
    monkeypatch.setenv("MODEL_PATH", "boxer")
    Path("tiny.py").write_text(CONFIG.replace("judger=starts_low", "judger=c.MathJudger()"))
    for name in ("data", "eval"):
        rows = [
            {"question": f"{start} {question} {name} {n}", "answer": gold}
            for start, gold in (("One:", "391"), ("Any:", ["5", "391"]))
            for question in ("Compute 17*23.", "17 rows of 23?")
            for n in range(4)
        ]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    overrides = ["steps=1", "sampler.prompts=16", "sampler.samples=16", "data.eval=eval.jsonl"]
    overrides += ["judger.cut_off=judge", "sampler.max_tokens=8"]
    assert train(*overrides, "evaluator.temperature=1", "evaluator.samples=8") == 0
    for files in ("step-*", "eval-*"):
        verdicts = {
            (s["problem"][:3], "Compute" in s["problem"], s["answer"], s["correct"])
            for s in lines(f"samples/{files}")
            if s["answer"] in ("17*23", "391")
        }
        assert verdicts == {
            (start, is_asked, answer, answer == "391" or not is_asked)
            for start in ("One", "Any")
            for is_asked in (True, False)
            for answer in ("17*23", "391")
        }
