"""Judgers that wrap or combine other judgers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from xdapo.errors import InputError
from xdapo.judge.protocol import Judger
from xdapo.types import Problem, Verdict

_ANY_SOURCE = "*"


@dataclass(frozen=True)
class AfterMarker(Judger):
    """Shows a judger only the text after the last marker, such as `</think>`."""

    judger: Judger
    marker: str

    def accepts(self, problem: Problem) -> bool:
        return self.judger.accepts(problem)

    async def judge(self, response: str, problem: Problem) -> Verdict:
        _, found, text = response.rpartition(self.marker)
        if not found:
            return replace(self.default_verdict(problem), answer="")
        return await self.judger.judge(text, problem)

    def default_verdict(self, problem: Problem) -> Verdict:
        return self.judger.default_verdict(problem)

    async def close(self) -> None:
        await self.judger.close()


@dataclass(frozen=True)
class _Combination(Judger):
    """The base of the judgers that hold several others by name."""

    judgers: Mapping[str, Judger]

    async def close(self) -> None:
        for judger in self.judgers.values():
            await judger.close()


@dataclass(frozen=True)
class WeightedJudger(_Combination):
    """Gives the weighted sum of several judgers' rewards, and keeps each as a named part."""

    weights: Mapping[str, float]

    def accepts(self, problem: Problem) -> bool:
        return all(judger.accepts(problem) for judger in self.judgers.values())

    async def judge(self, response: str, problem: Problem) -> Verdict:
        return self._sum({n: await j.judge(response, problem) for n, j in self.judgers.items()})

    def default_verdict(self, problem: Problem) -> Verdict:
        """Sums the judgers' defaults, or being cut off could score above a wrong answer."""
        return self._sum(
            {name: judger.default_verdict(problem) for name, judger in self.judgers.items()}
        )

    def _sum(self, verdicts: dict[str, Verdict]) -> Verdict:
        """Combines the verdicts. The first that says right or wrong decides `correct`."""
        parts = {}
        for name, verdict in verdicts.items():
            parts[name] = verdict.reward
            parts |= {f"{name}/{part}": value for part, value in verdict.parts.items()}
        deciding = next((v for v in verdicts.values() if v.correct is not None), Verdict(0.0))
        reward = sum(self.weights.get(name, 1.0) * parts[name] for name in verdicts)
        return Verdict(reward, deciding.correct, parts, deciding.answer)


class SourceJudger(_Combination):
    """Chooses a judger for each problem by its `data_source` column, as verl does."""

    def accepts(self, problem: Problem) -> bool:
        return self._choose(problem).accepts(problem)

    async def judge(self, response: str, problem: Problem) -> Verdict:
        return await self._choose(problem).judge(response, problem)

    def default_verdict(self, problem: Problem) -> Verdict:
        return self._choose(problem).default_verdict(problem)

    def _choose(self, problem: Problem) -> Judger:
        source = problem.columns.get("data_source")
        for name in (str(source), _ANY_SOURCE):
            if name in self.judgers:
                return self.judgers[name]
        cause = "has no data_source" if source is None else f"has data_source {source!r:.80}"
        raise InputError(
            f"a problem {cause}, but there are judgers only for {', '.join(self.judgers)}: "
            f"add one for it to judger.judgers, or one named {_ANY_SOURCE!r} for all the rest"
        )
