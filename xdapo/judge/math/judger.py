"""The default judger, which compares the final answer of a response with the gold answer."""

import re

from xdapo import config as c
from xdapo.judge.math.extract import read_answer
from xdapo.judge.math.plain import (
    LONGEST_ANSWER,
    compare_plainly,
    is_surely_worked_out,
    plain_number,
    tidy,
)
from xdapo.judge.math.symbolic import SymbolicPool
from xdapo.judge.protocol import TextJudger, right_or_wrong
from xdapo.types import Problem, Verdict

_MAX_INLINE_CHARACTERS = 100_000  # a longer response is read by a worker, under a deadline
# What `\frac`, `\text` and `\right` become where `\` was not escaped.
_UNESCAPED = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f]|\t(?:ext|imes|heta|an)|\right")


class MathJudger(TextJudger):
    """Gives +1 if a response's final answer equals the gold and is no copy, or else -1.

    Equal text and plain numbers are compared in this process. Algebra can take any time, so it runs
    in worker processes that a deadline can kill.
    """

    def __init__(self, config: c.MathJudger) -> None:
        self._config = config
        self._pool = SymbolicPool(config.workers, config.timeout_s)

    def accepts(self, problem: Problem) -> bool:
        """Returns whether the gold is a bare answer, which a response could state and match."""
        gold = tidy(problem.answer)
        if plain_number(gold) is not None:
            return True
        if self._config.extract == "last_number":
            return False
        is_worked_solution = len(gold) > LONGEST_ANSWER or "\\boxed" in gold
        if not gold or is_worked_solution or _UNESCAPED.search(problem.answer):
            return False
        return read_answer(f"\\boxed{{{problem.answer}}}", "stated") == gold

    async def judge(self, response: str, problem: Problem) -> Verdict:
        gold, extract = tidy(problem.answer), self._config.extract
        answer = correct = None
        try:
            if len(response) > _MAX_INLINE_CHARACTERS:
                answer, correct = await self._pool.judge(
                    response, gold, extract, _question(problem)
                )
            else:
                answer = read_answer(response, extract)
                correct = compare_plainly(answer, gold)
                may_be_copy = correct and not is_surely_worked_out(answer, gold)
                if correct is None or (may_be_copy and problem.messages):
                    _, correct = await self._pool.judge(answer, gold, question=_question(problem))
        except (TimeoutError, MemoryError):
            if self._config.too_hard == "error":
                raise
        return right_or_wrong(bool(correct), answer)

    async def close(self) -> None:
        await self._pool.close()


def _question(problem: Problem) -> str:
    """Returns all that the prompt tells the model, without the assistant's own turns."""
    told = (message for message in problem.messages if message["role"] != "assistant")
    return "\n\n".join(message["content"] for message in told)
