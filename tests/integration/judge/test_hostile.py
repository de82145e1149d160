"""Responses that would hold, exhaust or take over the judger."""

import asyncio
import subprocess
import sys

import psutil
import pytest

from xdapo import Verdict
from xdapo import config as c
from xdapo.judge import judgers
from xdapo.judge.math import judger as math_module
from xdapo.judge.math.extract import last_number, stated_answer
from xdapo.types import Problem

TOWER = "\\boxed{9^{9^{9^9}}}"
SEVEN = Problem("p", [], "7")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's process limits")


@pytest.fixture
async def math_judger():
    built = []

    def build(**settings):
        built.append(judgers.build_judger(c.MathJudger(workers=1, **settings)))
        return built[-1]

    before = psutil.Process().children()
    yield build
    for judger in built:
        await judger.close()
    assert psutil.Process().children() == before


async def test_more_towers_than_workers_time_out_and_later_answers_are_still_judged(math_judger):
    judger = math_judger(timeout_s=1)
    calls = [judger.judge(text, SEVEN) for text in (TOWER, TOWER, "\\boxed{7 \\text{ cm}}")]
    *towers, later = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(result) for result in towers] == [TimeoutError, TimeoutError]
    assert later.correct


async def test_an_answer_that_times_out_can_be_made_wrong(math_judger):
    verdict = await math_judger(timeout_s=0.2, too_hard="wrong").judge(TOWER, SEVEN)
    assert verdict == Verdict(-1.0, False, answer="9^{9^{9^9}}")


@on_linux
async def test_a_workers_memory_is_bounded_and_running_out_is_an_error(math_judger):
    judger, before = math_judger(timeout_s=30), psutil.Process().children()
    await judger.judge("Answer: x", SEVEN)
    [worker] = [child for child in psutil.Process().children() if child not in before]
    used = worker.memory_info().vms
    assert used < worker.rlimit(psutil.RLIMIT_AS)[1] < used + 1.1e9
    worker.rlimit(psutil.RLIMIT_AS, (used + 10**6,) * 2)  # a whole gigabyte takes long to fill
    with pytest.raises(MemoryError):
        await judger.judge("Answer: 2^{10^{10}}", SEVEN)


async def test_a_huge_response_is_read_whole_and_not_by_the_launcher(math_judger, monkeypatch):
    monkeypatch.delattr(math_module, "read_answer")
    judger, prose = math_judger(timeout_s=60), "And so on, é \ud800 \0. " * 500_000
    assert (await judger.judge(f"Answer: 7\n{prose}", SEVEN)).correct
    verdict = await judger.judge(f"\\boxed{{{prose}}}", SEVEN)
    assert (verdict.correct, len(verdict.answer)) == (False, 1003)


async def test_nonsense_is_wrong_and_is_never_run(math_judger, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    judger, code = math_judger(timeout_s=60), "open(chr(99),chr(119))"  # would write the file `c`
    forms = ["%s", "\\text{%s}", "\\variable{%s}", "x_{%s}", "\\operatorname{%s}(1)", "f(%s)"]
    answers = [form % code for form in forms]
    answers += [
        "7\0",
        "7\ud800",
        "(" * 400 + "x" + ")" * 400,
        "9" * 5000,
        "\\frac{" * 90 + "}" * 90,
    ]
    answers += ["\\pm 1" * 150, "1 " + "ab " * 300 + "1", "x=" * 400, "{" * 400 + "7x" + "}" * 400]
    for answer in answers:
        assert (await judger.judge(f"\\boxed{{{answer}}}", SEVEN)).correct is False, answer
    assert not list(tmp_path.iterdir())


def test_a_worker_cannot_evaluate_text_by_any_of_sympys_doors(tmp_path):
    script = """
import contextlib, sympy
from math_verify.parser import parse_expr_cached
from xdapo.judge.math.symbolic_worker import confine
sympy.sympify("open('control', 'w').close()")
confine()
for door in (sympy.sympify, sympy.S, sympy.Number, sympy.sin, sympy.parse_expr, parse_expr_cached):
    with contextlib.suppress(Exception):
        door("open('canary', 'w').close()")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["control"]


@on_linux
def test_a_busy_worker_dies_with_a_launcher_that_is_killed():
    script = f"""
import asyncio
from xdapo.judge.math.symbolic import SymbolicPool
async def main():
    pool = SymbolicPool(1, 600)
    await pool.judge("x", "7")
    tower = asyncio.create_task(pool.judge({TOWER[7:-1]!r}, "7"))
    await asyncio.sleep(0.1)
    print(flush=True)
    await tower
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as launcher:
        try:
            launcher.stdout.readline()
            [worker] = psutil.Process(launcher.pid).children()
        finally:
            launcher.kill()
    for _ in range(300):
        if not psutil.wait_procs([worker], 0.1)[1] or worker.status() == psutil.STATUS_ZOMBIE:
            return
    worker.kill()
    pytest.fail("the worker outlived its launcher")


@pytest.mark.parametrize(
    "piece",
    [
        "\\boxed{",
        "{",
        "}",
        "Answer:",
        "#### a",
        "1,",
        " ",
        "\\boxed{1}",
        "Answer: 1}\n",
        "Answer: 1, \\boxed{1} or ",
        "x = \\boxed{1} and ",
        "<answer>1",
        "</think>",
    ],
)
def test_a_huge_repetitive_response_is_still_read(piece):
    text = piece * 100_000 + "\nAnswer: 7"
    assert (stated_answer(text), last_number(text)) == ("7", "7")


@pytest.mark.parametrize(
    "piece", [" or", " ", "wait, ", "1", "1.", "\\text{", ". The answer is 7", " I forgot, so 7"]
)
def test_a_huge_repetitive_text_after_the_answer_is_still_read(piece):
    assert stated_answer("\\boxed{7} apples" + piece * 20_000 + ". Scratch that.") is None
