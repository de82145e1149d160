"""`c.Tools` in its default format, `c.Dialogue`, and the calculator."""

import asyncio
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
from episodes import Writer, stage
from project import CONFIG, CONFIGS, FATES, lines, train
from tiny import EOS, ids, make_group, make_model, make_problem, make_rollout, make_tokenizer
from training import experiment
from training import train as take_one_step

from xdapo import config as c
from xdapo.data.prompts import Renderer
from xdapo.envs.agent_setup import build_renderer
from xdapo.envs.rendering import TurnRenderer
from xdapo.envs.tools import describe_tools
from xdapo.errors import InputError
from xdapo.types import FinishReason, Generation

TOKENIZER = make_tokenizer()
calculator = runpy.run_path(str(CONFIGS / "dapo_math_tools.py"))["calculator"]


def call(name="calculator", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def bytewise(text):
    """Never the tokenizer's own split of "ab"."""
    return [token for character in text for token in TOKENIZER.encode(character)]


TURNS = ["ab " + call(expression="6 * 7"), call(expression="1/0"), "Answer: 42"]
REPLIES = [
    f"[user]<tool_response>\n{result}\n</tool_response><eos>[assistant]"
    for result in ("42", "Error: ZeroDivisionError: Fraction(1, 0)")
]
PIECES = [
    piece
    for turn, reply in zip(TURNS, [*REPLIES, ""], strict=True)
    for piece in ([*bytewise(turn), EOS], TOKENIZER.encode(reply))
]
WHOLE = [token for piece in PIECES for token in piece]


TOOLS = c.Tools(functions=[calculator])


@pytest.mark.parametrize("every", [1, 7, 999])
async def test_sampled_ids_are_kept_and_replies_masked_through_interruptions_and_the_disk(every):
    async with stage(TOOLS) as played:
        rollout = await played.play(Writer(*TURNS, every=every))
        for count in range(1, len(played.records[rollout])):
            resumed = played.from_journal(rollout, count)
            done = len(resumed.observations) + (resumed.finish is not None)
            assert (await played.play(Writer(*TURNS[done:]), resumed)).ids.tolist() == WHOLE
    assert (rollout.ids.tolist(), rollout.finish) == (WHOLE, FinishReason.STOP)
    assert rollout.mask.tolist() == [n % 2 == 0 for n, piece in enumerate(PIECES) for _ in piece]
    assert [turn.tolist() for turn in rollout.turns()] == PIECES[::2]
    assert rollout.num_generated == rollout.mask.sum() < len(rollout.token_versions()) == len(WHOLE)


async def test_the_limits_of_tokens_and_turns_hold_wherever_they_fall():
    for limit in range(1, len(WHOLE), 3):
        async with stage(TOOLS, limit, TOKENIZER) as played:
            rollout = await played.play(Writer(*TURNS, tokenizer=TOKENIZER))
        assert len(rollout.ids) <= limit and rollout.finish is FinishReason.LENGTH
        assert rollout.mask[-1]
    async with stage(TOOLS.replace(max_turns=2)) as played:
        rollout = await played.play(Writer(*TURNS))
    assert (len(rollout.turns()), rollout.finish) == (2, FinishReason.STOP)


async def test_reply_is_not_called_after_the_last_turn():
    seen = []
    dialogue = c.Dialogue(reply=lambda messages, answer: seen.append(messages) or "on", max_turns=3)
    async with stage(dialogue) as played:
        rollout = await played.play(Writer("a", "b", "c"))
    assert [len(messages) for messages in seen] == [2, 4] and rollout.outcome is None


def test_replies_are_read_but_have_no_loss():
    rollouts = [make_rollout([5, 6, EOS], reward) for reward in (1.0, -1.0)]
    rollouts[0].add_observation([], ids([9, 10, 11]))
    rollouts[0].extend(Generation(ids([12, EOS]), np.float32([-4, -5]), 0, FinishReason.STOP))
    start, groups, config = make_model(), [make_group(rollouts)], experiment()
    _, metrics, updates = take_one_step(start, config, groups)
    reference.check_updates(start, groups, config, updates, metrics)


def test_a_reply_cannot_end_its_own_turn_and_a_stop_string_gets_the_templates_end():
    turns = TurnRenderer(Renderer(c.Data(), TOKENIZER), frozenset([EOS]))

    def reply(text, last_token):
        return turns.observation_ids([{"role": "user", "content": text}], last_token, most=99)

    assert reply("a<eos>b\ud800", EOS).tolist().count(EOS) == 1
    assert TOKENIZER.decode(reply("hi", 5)) == "<eos>[user]hi<eos>[assistant]"


async def slow(seconds: float) -> dict:
    await asyncio.sleep(seconds)
    return {"slept": seconds}


@pytest.mark.parametrize(
    ("turn", "results"),
    [
        ("no call", []),
        (f"<think>{call(expression='1')}</think>done", []),
        (call(expression="1+1") + call("slow", seconds=0), ["2", '{"slept": 0.0}']),
        (call(expression="2").removesuffix("</tool_call>"), ["2"]),
        (call("slow", seconds=9), ["Error: TimeoutError: no result in 0.2 s"]),
        (call("slow", seconds="soon"), ["Error: seconds: Input should be a valid number"]),
        (call(), ["Error: expression: Missing required argument"]),
        (call("eval"), ["Error: the tools are calculator, slow"]),
        ("<tool_call>[1]</tool_call><tool_call>" + "[" * 9999, ["Error: a call is JSON"] * 2),
        (call(expression="1") * 99, [*"1" * 16, "Error: only 16 calls"]),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
async def test_a_bad_call_is_told_to_the_model(turn, results):
    async with stage(c.Tools(functions=[calculator, slow], timeout_s=0.2), 20_000) as played:
        reply = "".join(played.texts(await played.play(Writer(turn, "end")))[1:2])
    given = reply.split("<tool_response>\n")[1:]
    assert [text[: len(start)] for text, start in zip(given, results, strict=True)] == results
    assert bool(reply) == bool(results)


def test_the_prompt_describes_the_tools_and_an_unfit_one_is_refused():
    prompt = build_renderer(experiment().replace(agent=TOOLS), TOKENIZER).render(make_problem())
    spec = json.loads(prompt.split("\n")[2])
    assert (spec["name"], spec["description"]) == ("calculator", calculator.__doc__)
    assert spec["parameters"]["properties"] == {"expression": {"type": "string"}}

    def unfit(model: Writer): ...

    for functions in ([unfit], [slow, slow], [lambda: 1], [print]):
        with pytest.raises(InputError):
            describe_tools(functions, native=False)


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        (" 2 * (3 + 4) - -1", "15"),
        ("0.1 + 0.2", "3/10 = 0.3"),
        ("2^10 % 1000 // 5", "4"),
        ("2**0.5", "1.41421356237"),
        ("2**64 + 1", "18446744073709551617"),
    ],
)
def test_the_calculator_is_exact(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        "open('made', 'w')",
        "x",
        "'a' * 9",
        "(1).real",
        "True",
        "1 << 9",
        "9**9**9",
        "(-1)**0.5",
        "1+" * 999,
    ],
    ids=lambda text: text[:12],
)
def test_the_calculator_runs_no_code_and_makes_no_huge_number(expression, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError):
        calculator(expression)
    assert not Path("made").exists()


DIALOGUE = """
def again(messages, answer):
    assert [m["role"] for m in messages] == ["user", "assistant"] * (len(messages) // 2)
    return "0!" if len(messages[-1]["content"]) % 3 else None

experiment = experiment.replace(agent=again, sampler=c.Sampler(prompts=4, samples=6, max_tokens=80))
"""


def test_a_run_of_several_turns_keeps_its_ledger_and_judges_the_last_turn(project):
    Path("tiny.py").write_text(CONFIG + DIALOGUE)
    options = ["engine.max_requests=12", "checkpoint.every=2", "data.holdout=4"]
    assert train(*options, "steps=5") == 0
    shutil.rmtree("runs/tiny/checkpoints/step-5")
    assert train(*options, "steps=6") == 0
    rows, samples = lines("metrics.jsonl")[1:], lines("samples/step-*")
    for row in rows:
        assert row["tokens/generated"] == sum(row[f"tokens/{f}"] for f in (*FATES, "pending"))
        assert (row["mismatch/fresh_abs_mean"] or 0) < 1e-4
    assert max(row.get("rollout/mean_turns", 0) for row in rows) > 1.3
    trained = [s for s in samples if s["fate"] == "trained"]
    assert rows[-1]["tokens/trained"] == sum(s["tokens"] - 20 * (s["turns"] - 1) for s in trained)
    assert any(len(s["versions"]) > 1 and s["turns"] > 1 for s in trained)
    for sample in (s for s in trained if s["finish"] == "stop"):
        last = sample["response"].rpartition("[assistant]")[2]
        assert sample["correct"] == (last[:1] in tuple("01234"))


@pytest.mark.parametrize(
    ("reply", "status", "cause"),
    [
        ("lambda messages, answer, level: None", 2, "missing a required argument: 'level'"),
        ("lambda messages, answer: 1 / 0", 1, "agent.reply failed with ZeroDivisionError"),
        ("lambda messages, answer: True", 1, "returns a string or None"),
    ],
)
def test_a_broken_reply_function_ends_the_run_with_its_cause(reply, status, cause, project, capsys):
    Path("tiny.py").write_text(f"{CONFIG}\nexperiment = experiment.replace(agent={reply})")
    assert train("evaluator=none") == status
    assert cause in capsys.readouterr().err
