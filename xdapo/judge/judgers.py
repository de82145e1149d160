"""The math judger, and the building of any judger from its config."""

import re

from xdapo import config as c
from xdapo.config.judging import AnyJudger
from xdapo.judge.combined import AfterMarker, SourceJudger, WeightedJudger
from xdapo.judge.function import FunctionJudger
from xdapo.judge.math.extract import read_answer
from xdapo.judge.math.plain import LONGEST_ANSWER, compare_plainly, plain_number, tidy
from xdapo.judge.math.strict import StrictJudger
from xdapo.judge.math.symbolic import SymbolicPool
from xdapo.judge.protocol import Judger, right_or_wrong
from xdapo.judge.style import StyleJudger
from xdapo.types import Problem, Verdict

_READ_AT_ONCE = 100_000  # characters; a longer response is read where a deadline can stop it
# What `\frac`, `\text` and `\right` become where `\` was not escaped.
_UNESCAPED = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f]|\t(?:ext|imes|heta|an)|\right")


def build_judger(config: AnyJudger) -> Judger:
    judger: Judger
    match config:
        case c.MathJudger():
            judger = MathJudger(config)
        case c.StrictJudger():
            judger = StrictJudger()
        case c.StyleJudger():
            judger = StyleJudger()
        case c.FunctionJudger():
            judger = FunctionJudger(config)
        case c.WeightedJudger():
            judger = WeightedJudger(_build_each(config.judgers), config.weights)
        case c.SourceJudger():
            judger = SourceJudger(_build_each(config.judgers))
    return judger if config.after is None else AfterMarker(judger, config.after)


def _build_each(configs: dict[str, AnyJudger]) -> dict[str, Judger]:
    return {name: build_judger(config) for name, config in configs.items()}


class MathJudger(Judger):
    def __init__(self, config: c.MathJudger) -> None:
        self._config = config
        self._pool = SymbolicPool(config.workers, config.timeout_s)

    def accepts(self, problem: Problem) -> bool:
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
            if len(response) > _READ_AT_ONCE:
                answer, correct = await self._pool.judge(response, gold, extract)
            else:
                answer = read_answer(response, extract)
                if (correct := compare_plainly(answer, gold)) is None:
                    _, correct = await self._pool.judge(answer, gold)
        except (TimeoutError, MemoryError):
            if self._config.too_hard == "error":
                raise
        return right_or_wrong(bool(correct), answer)

    async def close(self) -> None:
        await self._pool.close()
