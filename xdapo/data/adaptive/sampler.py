"""A problem sampler that learns from each step's verdicts. It changes only between steps."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from xdapo.config import Experiment
from xdapo.data.adaptive.curriculum import Curriculum
from xdapo.data.adaptive.temperature import TemperatureController
from xdapo.data.prompts import Renderer
from xdapo.data.sampler import MixturePart, ProblemSampler, stream
from xdapo.types import Group, Problem


class Result(NamedTuple):
    """Of a problem's latest group."""

    reward: float  # the mean, without the bonus
    improvement: float  # on the group before
    ease: float  # the share of right responses, or the reward if the judger tells none


def is_adaptive(experiment: Experiment) -> bool:
    parts = experiment.temperature_control, experiment.augmentation, experiment.curriculum
    return any(parts) or experiment.progress_bonus > 0


class AdaptiveSampler(ProblemSampler):
    def __init__(
        self,
        problems: Sequence[Problem],
        experiment: Experiment,
        shares: Sequence[MixturePart],
        renderer: Renderer,
    ) -> None:
        super().__init__(problems, experiment.sampler, experiment.seed, experiment.epochs, shares)
        self._experiment = experiment
        self._renderer = renderer
        self._by_id = {problem.id: problem for problem in problems}
        self._results: dict[str, Result] = {}
        control, curriculum = experiment.temperature_control, experiment.curriculum
        self._thermostat = (
            TemperatureController(control, experiment.sampler.temperature) if control else None
        )
        self._curriculum = Curriculum(curriculum, problems, experiment.seed) if curriculum else None
        self._arrange()

    def draw(self, again: Problem | None = None) -> Group:
        group = super().draw()
        if self._curriculum:
            group.problem = (
                self._by_id[again.id] if again else self._curriculum.problem(group.number)
            )
        group.problem = self._augmented(group.problem, group.number)
        result = self._results.get(group.problem.id)
        for rollout in group.rollouts:
            if self._thermostat:
                rollout.temperature = self._thermostat.value
            if result and result.improvement > 0:
                rollout.bonus = self._experiment.progress_bonus * result.improvement
        return group

    def _augmented(self, problem: Problem, number: int) -> Problem:
        config, rng = self._experiment.augmentation, random.Random(stream(self._seed, number))
        if not config or rng.random() >= config.probability:
            return problem
        *earlier, last = problem.messages
        text = rng.choice(config.templates).replace("{problem}", last["content"])
        changed = replace(problem, messages=[*earlier, {**last, "content": text}])
        [prompt] = self._renderer.encode([changed])
        fits = len(prompt) <= self._experiment.data.max_prompt_tokens
        return replace(changed, prompt=prompt) if fits else problem

    def observe(self, judged: list[Group], steps: int) -> None:
        groups = [(g, [v for _, v in g.verdicts()]) for g in sorted(judged, key=lambda g: g.number)]
        if self._thermostat:
            self._thermostat.observe(v.reward for _, verdicts in groups for v in verdicts)
        for group, verdicts in groups:
            if verdicts and (self._curriculum or self._experiment.progress_bonus):
                self._note(group)
        if self._curriculum and (config := self._experiment.curriculum):
            if total := config.widen_steps or self._experiment.steps:
                progress = steps / max(total - 1, 1)
            else:  # by the end of the next batch, which should find all that it needs open
                batch = max(self._config.prompts, self.drawn - self._curriculum.first)
                progress = (self.drawn + batch) / (self._draws or 1)
            self._curriculum.advance(self.drawn, progress)
            self._arrange()

    def _note(self, group: Group) -> None:
        key, verdicts = group.problem.id, group.verdicts()
        reward = fmean(verdict.reward - rollout.bonus for rollout, verdict in verdicts)
        marks = [verdict.correct for _, verdict in verdicts if verdict.correct is not None]
        before = self._results[key].reward if key in self._results else reward
        ease = fmean(marks) if len(marks) == len(verdicts) else reward
        self._results[key] = Result(reward, reward - before, ease)

    def _arrange(self) -> None:
        if self._curriculum:
            self._curriculum.arrange({key: result.ease for key, result in self._results.items()})

    def metrics(self) -> dict[str, float | None]:
        figures: dict[str, float | None] = {}
        if self._thermostat:
            figures["adaptive/temperature"] = self._thermostat.value
        if self._curriculum:
            figures["adaptive/open_share"] = self._curriculum.share
        return figures

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"results": dict(self._results)}
        if thermostat := self._thermostat:
            state["thermostat"] = self._config.temperature, thermostat.value, thermostat.rewards
        if own := self._curriculum:
            state["curriculum"] = own.share, own.first, own.done, dict(own.laps)
        return state

    def restore(self, state: dict[str, Any]) -> None:
        """A part that was off until now begins anew, as does a temperature with a new start."""
        self._results = {key: Result(*values) for key, values in state.get("results", {}).items()}
        start, value, rewards = state.get("thermostat", (None, None, []))
        if self._thermostat and start == self._config.temperature:
            self._thermostat.rewards = rewards
            self._thermostat.set(value)
        if own := self._curriculum:
            new = own.share, self.drawn, 0, Counter[str]()
            own.share, own.first, own.done, laps = state.get("curriculum", new)
            own.laps = Counter(laps)
            self._arrange()
