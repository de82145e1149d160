"""The math judger's mistakes on labelled responses, beside Math-Verify's, and its speed.

XDAPO_TEST_DATA=FOLDER python benchmarks/judger.py [--only mistakes|math500|copies|speed]
"""

import argparse
import asyncio
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import math_verify

from xdapo import config as c
from xdapo.judge.judgers import build_judger
from xdapo.judge.math.extract import read_answer
from xdapo.judge.math.plain import plain_number
from xdapo.judge.scorer import Scorer
from xdapo.types import FinishReason, Problem, Rollout

REPEATS = 20
BATCH = 8192  # responses in a full-size step
OTHERS = 8  # rows whose answers each MATH-500 solution is also judged against
FORMULA = re.compile(
    r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$|\\\[(.+?)\\\]|\\\((.+?)\\\)", re.DOTALL
)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@cache
def problem(gold, question=None):
    return Problem("", [{"role": "user", "content": question}] if question else [], gold)


async def score(pairs):
    """As training does, with a task for each response. Returns each rollout's `correct`.

    A pair is a gold and a response, and may have the question as a third item.
    """
    config = c.MathJudger()
    judger = build_judger(config)
    decoder = SimpleNamespace(last_turn=lambda rollout: pairs[rollout.seed][1], turns=lambda *_: [])
    scorer = Scorer(judger, config, decoder)
    rollouts = [Rollout(index, 1.0, finish=FinishReason.STOP) for index in range(len(pairs))]
    problems = [problem(gold, *question) for gold, _, *question in pairs]
    for start in range(0, len(pairs), BATCH):
        batch = rollouts[start : start + BATCH]
        await asyncio.gather(*(scorer.score_response(problems[r.seed], r, 0) for r in batch))
    await judger.close()
    return [rollout.verdict and rollout.verdict.correct for rollout in rollouts]


def plain_math_verify(gold, response, _question):
    gold = gold if "$" in gold.replace("\\$", "") else f"${gold}$"
    return math_verify.verify(math_verify.parse(gold), math_verify.parse(response))


def mistakes(folder):
    for name in ("judge_gsm8k", "judge_math", "judge_hard", "judge_field"):
        rows = read(folder / f"{name}.jsonl")
        pairs = [(row["gold"], row["response"], row.get("question")) for row in rows]
        for judger, verdicts in (
            ("xdapo", asyncio.run(score(pairs))),
            ("Math-Verify", [plain_math_verify(*pair) for pair in pairs]),
        ):
            marks = [(row["correct"], verdict) for row, verdict in zip(rows, verdicts, strict=True)]
            accepted = [line for line, mark in enumerate(marks, 1) if mark == (False, True)]
            print(
                f"{name}, {judger}: {marks.count((True, False))} right rejected, "
                f"{len(accepted)} wrong accepted {accepted}, {verdicts.count(None)} errors"
            )


def math500(folder):
    rows = read(folder / "math500.jsonl")
    own = asyncio.run(score([(row["answer"], row["solution"], row["problem"]) for row in rows]))
    print(f"math500: {own.count(True)} of {len(rows)} solutions match their own answer")
    rows.sort(key=lambda row: row["answer"])  # so that neighbours look alike
    rows = list({row["answer"]: row for row in rows}.values())
    others = [
        (rows[index - step], row) for index, row in enumerate(rows) for step in range(1, OTHERS + 1)
    ]
    verdicts = asyncio.run(score([(one["answer"], other["solution"]) for one, other in others]))
    print(
        f"math500: {len(others)} against another answer, {verdicts.count(None)} errors; accepted:"
    )
    for (one, other), verdict in zip(others, verdicts, strict=True):
        if verdict:
            print(f"    {other['answer']}  for  {one['answer']}")


def copies(folder):
    """Boxes each formula of each MATH-500 question, but for one that is the gold's own text."""
    cases = [
        (row["answer"], f"\\boxed{{{formula}}}", row["problem"])
        for row in read(folder / "math500.jsonl")
        for formula in dict.fromkeys(
            m[m.lastindex].strip() for m in FORMULA.finditer(row["problem"])
        )
        if formula != row["answer"]
    ]
    for name, pairs in (("without", [case[:2] for case in cases]), ("with", cases)):
        verdicts = asyncio.run(score(pairs))
        won = {case[2]: case for case, verdict in zip(cases, verdicts, strict=True) if verdict}
        print(f"copies, judged {name} the question: {len(cases)} boxes win {len(won)} problems")
    for gold, response, _ in won.values():
        print(f"    {response}  for  {gold}")


def speed(folder):
    """On the responses whose answer is a plain number, or missing."""
    rows = read(folder / "judge_gsm8k.jsonl")
    answers = (read_answer(row["response"], "stated") or "0" for row in rows)
    rows = [row for row, a in zip(rows, answers, strict=True) if plain_number(a) is not None]
    rows *= REPEATS
    start = time.perf_counter()
    asyncio.run(score([(row["gold"], row["response"]) for row in rows]))
    print(f"training's scorer: {len(rows) / (time.perf_counter() - start):,.0f} responses a second")
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
        file.flush()
        command = [sys.executable, "-c", "from xdapo.cli import main; main()", "judge", file.name]
        start = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
    print(f"xdapo judge, start-up included: {len(rows) / (time.perf_counter() - start):,.0f}")


def main():
    parts = {part.__name__: part for part in (mistakes, math500, copies, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    if not (folder := os.environ.get("XDAPO_TEST_DATA")):
        print("skipped: XDAPO_TEST_DATA does not name the folder of labelled responses")
        return
    logging.disable()
    for name in [only] if only else parts:
        parts[name](Path(folder))


if __name__ == "__main__":
    main()
