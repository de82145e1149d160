import pytest
from tiny import make_tokenizer

from xdapo import config as c
from xdapo.data.prompts import Renderer
from xdapo.errors import InputError

DAPO = {
    "data_source": "math_dapo",
    "prompt": [{"content": "Two and two?", "role": "user"}],
    "reward_model": {"ground_truth": "4", "style": "rule"},
}


def test_the_prompt_is_under_full_control(read, tmp_path):
    row = {**DAPO, "prompt": [{"role": "system", "content": "old"}, *DAPO["prompt"]]}

    def prompt(**config):
        renderer = Renderer(c.Data(**config), make_tokenizer())
        [problem] = renderer.tokenize(read([row], **config), "data")
        assert make_tokenizer().decode(problem.prompt) == renderer.render(problem)
        return renderer.render(problem)

    assert prompt() == "[system]old<eos>[user]Two and two?<eos>[assistant]"
    assert prompt(
        system="new", template="{problem} \\boxed{}", template_kwargs={"think": True}
    ) == ("[system]new<eos>[user]Two and two? \\boxed{}<eos>[assistant]<think>")
    assert prompt(chat_template=None, template="Q: {problem}\nA:") == "old\n\nQ: Two and two?\nA:"
    (tmp_path / "own.jinja").write_text("<{{ messages[-1].content }}>")
    assert prompt(chat_template=str(tmp_path / "own.jinja")) == "<Two and two?>"
    with pytest.raises(InputError, match="thinking, which the chat template never reads"):
        prompt(template_kwargs={"thinking": True})


def test_a_model_with_no_chat_template_is_told_how_to_go_without():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(InputError, match=r"data\.chat_template=none"):
        Renderer(c.Data(), tokenizer)


def test_a_prompt_that_the_chat_template_makes_too_long_is_dropped_with_a_count(read, caplog):
    problems = read([{"question": "x" * length, "answer": length} for length in (2, 3)])
    [kept] = Renderer(c.Data(max_prompt_tokens=20), make_tokenizer()).tokenize(problems, "data")
    assert (kept.answer, len(kept.prompt)) == ("2", 20)
    assert "dropped 1 of 2 prompts" in caplog.text


def test_a_huge_prompt_is_dropped_unread_and_a_long_one_that_fits_is_whole(read):
    tokenizer, lengths = make_tokenizer(), []
    tokenizer.add_tokens(["w" * 50])

    def measuring(texts, **options):
        lengths.extend(map(len, texts))
        return tokenizer(texts, **options)

    problems = read([{"question": text, "answer": 1} for text in ("x" * 10**6, "w" * 50 * 300)])
    config = c.Data(max_prompt_tokens=300, chat_template=None)
    [kept] = Renderer(config, measuring).tokenize(problems, "data")
    assert (len(kept.prompt), max(lengths)) == (300, 15_000)
