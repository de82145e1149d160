"""Defines the problem sampler that learns from each step's verdicts."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from xdapo.config import Experiment
from xdapo.data.adaptive.curriculum import Curriculum
from xdapo.data.adaptive.temperature import TemperatureController
from xdapo.data.messages import with_template
from xdapo.data.prompts import Renderer
from xdapo.data.sampler import MixturePart, ProblemSampler, derive_seed
from xdapo.types import Group, Problem


class ProblemResult(NamedTuple):
    """Says how the latest group of a problem did."""

    reward: float  # the mean, without the bonus
    improvement: float  # on the group before
    ease: float  # the pass rate, or the reward if the judger calls nothing correct


def is_adaptive(experiment: Experiment) -> bool:
    parts = experiment.temperature_control, experiment.augmentation, experiment.curriculum
    return any(parts) or experiment.progress_bonus > 0


class AdaptiveSampler(ProblemSampler):
    """Applies the curriculum, augmentation, temperature control and progress bonus to each draw.

    It changes only between steps, in `observe`.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        experiment: Experiment,
        mixture: Sequence[MixturePart],
        renderer: Renderer,
    ) -> None:
        super().__init__(
            problems,
            experiment.sampler,
            seed=experiment.seed,
            epochs=experiment.epochs,
            mixture=mixture,
            rests=experiment.rests,
        )
        self._experiment = experiment
        self._renderer = renderer
        self._by_id = {problem.id: problem for problem in problems}
        self._results: dict[str, ProblemResult] = {}
        control, curriculum = experiment.temperature_control, experiment.curriculum
        self._temperature = (
            TemperatureController(control, experiment.sampler.temperature) if control else None
        )
        self._curriculum = Curriculum(curriculum, problems, experiment.seed) if curriculum else None
        self._reorder_curriculum()

    def draw(self, again: Problem | None = None) -> Group:
        group = super().draw(again)
        if self._curriculum and again:
            group.problem = self._by_id[again.id]
        group.problem = self._augmented(group.problem, group.number)
        result = self._results.get(group.problem.id)
        for rollout in group.rollouts:
            if self._temperature:
                rollout.temperature = self._temperature.value
            if result and result.improvement > 0:
                rollout.progress_bonus = self._experiment.progress_bonus * result.improvement
        return group

    def _turn(self, number: int) -> tuple[Problem, int]:
        return self._curriculum.turn(number) if self._curriculum else super()._turn(number)

    def _augmented(self, problem: Problem, number: int) -> Problem:
        """Returns the problem, for some draws rephrased, unless that makes its prompt too long."""
        config, rng = self._experiment.augmentation, random.Random(derive_seed(self._seed, number))
        if not config or rng.random() >= config.probability:
            return problem
        if not problem.question:
            return problem
        template = rng.choice(config.templates)
        changed = replace(problem, messages=with_template(problem.messages, template))
        [prompt] = self._renderer.encode([changed])
        fits = len(prompt) <= self._experiment.data.max_prompt_tokens
        return replace(changed, prompt=prompt) if fits else problem

    def observe(self, judged: list[Group], steps: int) -> None:
        super().observe(judged, steps)
        groups = sorted(judged, key=lambda group: group.number)
        if self._temperature:
            verdicts = [(group, verdict) for group in groups for _, verdict in group.verdicts()]
            weights = [1 / group.chance for group, _ in verdicts]
            self._temperature.observe([verdict.reward for _, verdict in verdicts], weights)
        if self._curriculum or self._experiment.progress_bonus:
            for group in groups:
                if group.verdicts():
                    self._record_result(group)
        if self._curriculum and (config := self._experiment.curriculum):
            if widen_steps := config.widen_steps or self._experiment.steps:
                progress = steps / max(widen_steps - 1, 1)
            else:  # by the end of the next batch, which should find all that it needs open
                batch = max(self._config.prompts, self.drawn - self._curriculum.first_draw)
                progress = (self.drawn + batch) / (self.total_turns or 1)
            self._curriculum.advance(self.drawn, progress)
            self._reorder_curriculum()

    def _record_result(self, group: Group) -> None:
        key, verdicts = group.problem.id, group.verdicts()
        reward = fmean(verdict.reward - rollout.progress_bonus for rollout, verdict in verdicts)
        correct = [verdict.correct for _, verdict in verdicts if verdict.correct is not None]
        before = self._results[key].reward if key in self._results else reward
        ease = fmean(correct) if len(correct) == len(verdicts) else reward
        self._results[key] = ProblemResult(reward, reward - before, ease)

    def _reorder_curriculum(self) -> None:
        if self._curriculum:
            self._curriculum.reorder({key: result.ease for key, result in self._results.items()})

    def metrics(self) -> dict[str, float | None]:
        metrics: dict[str, float | None] = {}
        if self._temperature:
            metrics["adaptive/temperature"] = self._temperature.value
        if self._curriculum:
            metrics["adaptive/open_share"] = self._curriculum.open_fraction
        return metrics

    def state(self) -> dict[str, Any]:
        state = super().state() | {"results": dict(self._results)}
        if controller := self._temperature:
            state["thermostat"] = self._config.temperature, controller.value, controller.rewards
            state["reward_weights"] = controller.weights
        if curriculum := self._curriculum:
            state["curriculum"] = (
                curriculum.open_fraction,
                curriculum.first_draw,
                curriculum.laps_done,
                dict(curriculum.last_lap),
            )
        return state

    def restore(self, state: dict[str, Any]) -> None:
        """Loads a `state`. A part that was off, or a temperature with a new start, begins anew."""
        super().restore(state)
        self._results = {
            k: ProblemResult(*values) for k, values in state.get("results", {}).items()
        }
        start, value, rewards = state.get("thermostat", (None, None, []))
        if self._temperature and start == self._config.temperature:
            self._temperature.rewards = rewards
            self._temperature.weights = state.get("reward_weights", [1.0] * len(rewards))
            self._temperature.set(value)
        if curriculum := self._curriculum:
            initial = curriculum.open_fraction, self.drawn, 0, Counter[str]()
            open_fraction, first_draw, laps_done, last_lap = state.get("curriculum", initial)
            curriculum.open_fraction, curriculum.first_draw = open_fraction, first_draw
            curriculum.laps_done, curriculum.last_lap = laps_done, Counter(last_lap)
            self._reorder_curriculum()
