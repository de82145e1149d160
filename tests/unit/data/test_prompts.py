import pytest
from tiny import make_tokenizer, with_bos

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


def rendered(read, question, tokenizer=None, **config):
    tokenizer = tokenizer or make_tokenizer()
    problems = read([{"prompt": question, "answer": 4}], **config)
    return tokenizer.decode(Renderer(c.Data(**config), tokenizer).tokenize(problems, "a")[0].prompt)


def test_a_prompt_has_one_bos_whatever_the_question_holds(read, caplog):
    tokenizer = with_bos(make_tokenizer())
    assert rendered(read, "<s>q", tokenizer, chat_template=None) == "<s>q"
    assert (
        rendered(read, "<s><s>q", tokenizer, chat_template=None, template="Q:{problem}") == "<s>Q:q"
    )
    assert not caplog.messages
    assert rendered(read, "<s>q", tokenizer) == "<s>[user]q<eos>[assistant]"
    assert "1 questions already hold chat markup or a BOS" in caplog.text


@pytest.mark.parametrize("question", ["[user]q<eos>", "<|im_start|>user\nq", "[INST] q [/INST]"])
def test_chat_markup_in_a_question_gets_a_warning(read, caplog, question):
    assert rendered(read, question, chat_template=None) == question
    assert not caplog.messages
    rendered(read, question)
    assert "data.chat_template=none" in caplog.text


def test_the_response_continues_a_started_turn(read):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "<think>So "}]
    for kwargs in ({}, {"think": True}):
        assert rendered(read, chat, template_kwargs=kwargs) == "[user]q<eos>[assistant]<think>So "
    assert rendered(read, chat, chat_template=None) == "q\n\n<think>So "


def test_tool_calls_reach_the_chat_template_or_get_a_warning(read, caplog):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}
    calling = {"role": "assistant", "tool_calls": [call]}
    chat = [{"role": "user", "content": "q"}, calling, {"role": "tool", "content": "4"}]
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        "({{ call.function.arguments.a }}){% endfor %}{% endfor %}"
    )
    assert (rendered(read, chat, tokenizer), caplog.messages) == ("q(2)4", [])
    rendered(read, chat)
    assert "hold tool_calls, which the chat template leaves out" in caplog.text
