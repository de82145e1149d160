"""Lets a judger that matches one gold answer take a list of them."""

from dataclasses import dataclass, replace

from xdapo.judge.protocol import TextJudger
from xdapo.types import Problem, Verdict


@dataclass(frozen=True)
class AnyGold(TextJudger):
    """Calls a response right if it matches any of a problem's `answers`."""

    judger: TextJudger

    def accepts(self, problem: Problem) -> bool:
        return bool(self._readable(problem)) if problem.answers else self.judger.accepts(problem)

    async def judge(self, response: str, problem: Problem) -> Verdict:
        for each in self._readable(problem) or [problem]:
            verdict = await self.judger.judge(response, each)
            if verdict.correct:
                break
        return verdict

    def _readable(self, problem: Problem) -> list[Problem]:
        """Returns the problem once for each of its answers that the judger could match."""
        each = (replace(problem, answer=answer, answers=()) for answer in problem.answers)
        return list(filter(self.judger.accepts, each))

    async def close(self) -> None:
        await self.judger.close()
