"""A whole experiment, and the checks that span its sections."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from xdapo.config import sections as s
from xdapo.config.adaptive import Augmentation, Curriculum, TemperatureControl
from xdapo.config.agents import AnyAgent
from xdapo.config.base import Section, Text, is_function
from xdapo.config.data import Data
from xdapo.config.judging import AnyJudger, MathJudger, StyleJudger
from xdapo.config.loss import PolicyLoss
from xdapo.config.reporting import DEFAULT_SET, EvalSet, Evaluator, Trackers

Schedule = s.Colocated | s.Synchronous | s.Disaggregated


class Experiment(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    seed: NonNegativeInt = 0
    work_dir: Text | None = None  # None: runs/<name>
    model: s.Model = s.Model()
    data: Data = Data()
    resources: s.Resources = s.Resources()
    engine: Annotated[s.Embedded | s.VLLM, Field(discriminator="kind")] = s.Embedded()
    sampler: s.Sampler = s.Sampler()
    agent: AnyAgent | None = None  # None: one turn
    temperature_control: TemperatureControl | None = None
    augmentation: Augmentation | None = None
    curriculum: Curriculum | None = None
    progress_bonus: NonNegativeFloat = 0.0
    schedule: Annotated[Schedule, Field(discriminator="kind")] = s.Colocated()
    filter: s.DynamicSampling | None = s.DynamicSampling()
    judger: AnyJudger = MathJudger()
    overlong: s.Overlong | None = None
    loss: PolicyLoss = PolicyLoss()
    trainer: s.Trainer = s.Trainer()
    evaluator: Evaluator | None = Evaluator()
    checkpoint: s.Checkpoint = s.Checkpoint()
    trackers: Trackers = Trackers()
    # Left out of dumps, and so of the stored settings: a callback's state is no setting.
    callbacks: Annotated[tuple[Callable[..., Any], ...], Field(exclude=True)] = ()

    _size: str | None = None  # which size `by_size` chose, and why

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        changed._size = self._size
        return changed

    @field_validator("engine", mode="before")
    @classmethod
    def _embedded_by_default(cls, value: Any) -> Any:
        return {"kind": "embedded", **value} if isinstance(value, dict) else value

    @field_validator("filter", mode="before")
    @classmethod
    def _function_as_filter(cls, value: Any) -> Any:
        return s.DynamicSampling(keep=value) if is_function(value) else value

    @field_validator("callbacks", mode="before")
    @classmethod
    def _check_callbacks(cls, value: Any) -> tuple[Any, ...]:
        if value is None:
            return ()
        callbacks = tuple(value) if isinstance(value, list | tuple) else (value,)
        for callback in callbacks:
            if isinstance(callback, type):
                name = callback.__name__
                raise ValueError(f"{name} is a class: pass an instance of it, as in {name}()")
            if not callable(callback):
                raise ValueError(
                    f"a callback is called as f(metrics) after each step, and {callback!r} "
                    "cannot be called"
                )
        return callbacks

    @property
    def has_temperature(self) -> bool:
        return self.sampler.temperature != 1 or self.temperature_control is not None

    @property
    def logprobs_are_comparable(self) -> bool:
        """vLLM reports log-probs before both the temperature and the cuts, or after both."""
        sampler = self.sampler
        cuts = sampler.top_p < 1 or sampler.top_k is not None or sampler.min_tokens > 0
        return not (isinstance(self.engine, s.VLLM) and cuts and self.has_temperature)

    @property
    def eval_sets(self) -> dict[str, EvalSet]:
        """Named sets take the place of a held-out slice, but not of `data.eval`."""
        if not self.evaluator:
            return {}
        has_default = self.data.eval or not self.evaluator.sets
        default = {DEFAULT_SET: self.evaluator.default_set} if has_default else {}
        return default | self.evaluator.sets

    @model_validator(mode="after")
    def _check(self) -> Self:
        sampler, trainer = self.sampler, self.trainer
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set exactly one of steps and epochs")
        if trainer.updates > sampler.prompts:
            raise ValueError(
                f"trainer.updates ({trainer.updates}) exceeds sampler.prompts "
                f"({sampler.prompts}): each update needs a whole group"
            )
        if self.data.max_prompt_tokens + sampler.max_tokens > trainer.pack_tokens:
            raise ValueError(
                f"trainer.pack_tokens ({trainer.pack_tokens}) cannot hold data.max_prompt_tokens "
                f"({self.data.max_prompt_tokens}) plus sampler.max_tokens ({sampler.max_tokens})"
            )
        if self.overlong and (self.overlong.buffer_tokens or 0) > sampler.max_tokens:
            raise ValueError(
                f"overlong.buffer_tokens ({self.overlong.buffer_tokens}) exceeds "
                f"sampler.max_tokens ({sampler.max_tokens})"
            )
        metric = self.filter.metric if self.filter else "correct"
        if metric not in ("correct", "reward") and not self.judger.may_give(metric):
            raise ValueError(
                f"filter.metric is {metric!r}, which is not a part of every verdict of the "
                f"{self.judger.kind} judger: it can be correct, reward or such a part"
            )
        evaluator = self.evaluator
        if evaluator and DEFAULT_SET not in self.eval_sets and evaluator.default_set != EvalSet():
            raise ValueError(
                "the evaluator's own sampling is for data.eval, which is not set: each of "
                "evaluator.sets has its own"
            )
        if self.loss.old_logprobs == "engine" and not self.logprobs_are_comparable:
            raise ValueError(
                "with a temperature and also top_p, top_k or min_tokens, vLLM cannot report the "
                "log-probs that loss.old_logprobs=engine needs"
            )
        if self.loss.tis_cap is not None and not self.logprobs_are_comparable:
            raise ValueError(
                "with a temperature and also top_p, top_k or min_tokens, vLLM cannot report the "
                "log-probs that importance sampling needs: drop one, or set loss.tis_cap=none"
            )
        return self

    @model_validator(mode="after")
    def _check_adaptive_parts(self) -> Self:
        control = self.temperature_control
        if control and not control.bounds[0] <= self.sampler.temperature <= control.bounds[1]:
            raise ValueError(
                f"temperature_control starts at sampler.temperature "
                f"({self.sampler.temperature}), which is outside its bounds {control.bounds}"
            )
        if self.progress_bonus and not (self.loss.critic or self.loss.advantage == "batch"):
            raise ValueError(
                "progress_bonus is the same for a whole group, so it cancels out: it needs "
                "loss.advantage=batch or loss.critic"
            )
        if self.curriculum and any(source.weight for source in self.data.sources("train")):
            raise ValueError("a curriculum chooses the problems, so sources cannot have weights")
        by_correct = self.filter and not self.filter.keep and self.filter.metric == "correct"
        if by_correct and isinstance(self.judger, StyleJudger):
            raise ValueError(
                "the style judger calls no response correct: set filter.metric=reward or "
                "filter=none"
            )
        return self
