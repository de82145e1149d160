"""Judgers that wrap or combine other judgers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xdapo.errors import InputError
from xdapo.judge.protocol import Judger, Response, Result, UnscoredError, at_most
from xdapo.types import Problem, Verdict

_ANY_SOURCE = "*"


@dataclass(frozen=True)
class AfterMarker(Judger):
    """Shows a judger only the text after the last marker, such as `</think>`."""

    judger: Judger
    marker: str
    waits_for_group: bool  # to lower its default to the lowest reward that it gives a sibling

    def accepts(self, problem: Problem) -> bool:
        return self.judger.accepts(problem)

    def needs_group(self, problem: Problem) -> bool:
        return self.waits_for_group or self.judger.needs_group(problem)

    async def score(self, responses: Sequence[Response], problem: Problem) -> list[Result]:
        excerpts = [
            replace(response, text=response.text.rpartition(self.marker)[2], is_excerpt=True)
            for response in responses
            if self.marker in response.text
        ]
        judged = await self.judger.score(excerpts, problem) if excerpts else []
        unmarked = replace(at_most(self.default_verdict(problem), judged), answer="")
        results = iter(judged)
        return [next(results) if self.marker in each.text else unmarked for each in responses]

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

    def needs_group(self, problem: Problem) -> bool:
        return any(judger.needs_group(problem) for judger in self.judgers.values())

    async def score(self, responses: Sequence[Response], problem: Problem) -> list[Result]:
        verdicts: list[dict[str, Verdict]] = [{} for _ in responses]
        errors: dict[int, Exception] = {}
        for name, judger in self.judgers.items():
            if len(errors) == len(responses):
                break
            for index, result in enumerate(await judger.score(responses, problem)):
                if isinstance(result, Verdict):
                    verdicts[index][name] = result
                elif not isinstance(result, UnscoredError):  # that leaves out only this judger
                    errors.setdefault(index, result)
        return [errors.get(index) or self._sum_if_any(v) for index, v in enumerate(verdicts)]

    def _sum_if_any(self, verdicts: dict[str, Verdict]) -> Result:
        return self._sum(verdicts) if verdicts else UnscoredError("every judger gave None")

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

    def needs_group(self, problem: Problem) -> bool:
        return self._choose(problem).needs_group(problem)

    async def score(self, responses: Sequence[Response], problem: Problem) -> list[Result]:
        return await self._choose(problem).score(responses, problem)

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
