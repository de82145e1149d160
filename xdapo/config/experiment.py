"""The config of a whole experiment, and the checks that span its sections."""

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

from xdapo.config.adaptive import Augmentation, Curriculum, TemperatureControl
from xdapo.config.agents import Agent, AnyAgent, EpisodeSection
from xdapo.config.base import Section, Text, is_function
from xdapo.config.checkpoint import Checkpoint
from xdapo.config.data import Data
from xdapo.config.engine import VLLM, Embedded
from xdapo.config.judging import AnyJudger, JudgerSection, MathJudger, NoJudger
from xdapo.config.loss import PolicyLoss
from xdapo.config.model import Model
from xdapo.config.reporting import DEFAULT_SET, EvalSet, Evaluator, Trackers
from xdapo.config.resources import Resources
from xdapo.config.resuming import OnResume
from xdapo.config.rollout import DynamicSampling, Overlong, Sampler
from xdapo.config.schedule import Colocated, Disaggregated, Synchronous
from xdapo.config.teacher import Teacher
from xdapo.config.trainer import Trainer

_MAX_RESPONSES = 2_000_000  # in flight; each takes a few kilobytes before its first token
Schedule = Colocated | Synchronous | Disaggregated


class Experiment(Section):
    """Everything that defines a run: its model, data, rewards, algorithm and devices."""

    name: Annotated[str, Field(pattern=r"^\w[\w.+-]*$"), OnResume.FREE]
    """The run's name, which names its folder."""

    steps: Annotated[PositiveInt | None, OnResume.FREE] = None
    """The run's length in training steps. Set exactly one of `steps` and `epochs`."""

    epochs: Annotated[PositiveInt | None, OnResume.FREE] = None
    """The run's length in passes over the data."""

    seed: NonNegativeInt = 0
    """The seed of the problem order and of sampling."""

    work_dir: Annotated[Text | None, OnResume.FREE] = None
    """The run folder. `None` is `runs/NAME`."""

    model: Annotated[Model, OnResume.REPLAYED] = Model()
    """The model to train."""

    data: Annotated[Data, OnResume.FREE] = Data()
    """The problems, and how they become prompts. On a resume its fields may change as long as the
    training problems, prompts, answers, columns and weights stay the same."""

    resources: Annotated[Resources, OnResume.FREE] = Resources()
    """The devices to use."""

    engine: Annotated[Embedded | VLLM, Field(discriminator="kind"), OnResume.FREE] = Embedded()
    """What generates the rollouts: `c.Embedded` or `c.VLLM`."""

    sampler: Sampler = Sampler()
    """A step's batch size, and how its responses are sampled."""

    agent: AnyAgent | None = None
    """Gives a rollout several turns: `c.Environment`, `c.Agent`, `c.Tools`, `c.Dialogue`, or a
    function that replies. `None` is one turn."""

    temperature_control: TemperatureControl | None = None
    """A `c.TemperatureControl` adapts the sampling temperature to the rewards."""

    augmentation: Augmentation | None = None
    """A `c.Augmentation` rephrases some prompts."""

    curriculum: Curriculum | None = None
    """A `c.Curriculum` draws easy problems first."""

    progress_bonus: NonNegativeFloat = 0.0
    """This times the last rise in a problem's mean reward is added to its rewards
    (docs/adaptive.md#rewards). It needs `loss.advantage="batch"` or a critic."""

    schedule: Annotated[Schedule, Field(discriminator="kind")] = Colocated()
    """How generation and training share the devices: `c.Colocated`, `c.Synchronous` or
    `c.Disaggregated`."""

    filter: DynamicSampling | None = DynamicSampling()
    """Which groups are trained on: `c.DynamicSampling`, or a function that says so. `None` trains
    on all, as does a run with a `teacher` and no rewards."""

    judger: AnyJudger | None = MathJudger()
    """What gives each response its reward: a reward function, or one of the judgers of
    docs/judging.md. It adds to the reward of a `c.Environment` or a `c.Agent`, and with those or
    a `teacher` it may be `None`."""

    teacher: Annotated[Teacher | None, OnResume.REPLAYED] = None
    """A `c.Teacher` distils another model into this one, alone or beside the rewards."""

    overlong: Annotated[Overlong | None, OnResume.REPLAYED] = None
    """A `c.Overlong` penalises long responses, or masks those cut off."""

    loss: Annotated[PolicyLoss, OnResume.REPLAYED] = PolicyLoss()
    """The policy loss."""

    trainer: Annotated[Trainer, OnResume.REPLAYED] = Trainer()
    """The optimizer, and the trainer's use of memory."""

    evaluator: Annotated[Evaluator | None, OnResume.FREE] = Evaluator()
    """When and on what the run evaluates. `None` turns evaluation off."""

    checkpoint: Annotated[Checkpoint, OnResume.FREE] = Checkpoint()
    """When checkpoints and exports are written."""

    trackers: Annotated[Trackers, OnResume.FREE] = Trackers()
    """Sends the metrics to TensorBoard or Weights & Biases too."""

    # Left out of dumps, and so of the stored settings: a callback's state is no setting.
    callbacks: Annotated[tuple[Callable[..., Any], ...], Field(exclude=True), OnResume.FREE] = ()
    """Functions, sync or async, that are each called as `f(metrics)` after every step. One that
    raises `xdapo.StopTraining` ends the run as finished (docs/python.md)."""

    _size: str | None = None  # which size `by_size` chose, and why
    _overrides: tuple[str, ...] = ()  # those that `load_config` applied, as shown to the user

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
        return DynamicSampling(keep=value) if is_function(value) else value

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
    def has_episodes(self) -> bool:
        """Whether an environment or an agent gives each rollout its prompt and a reward."""
        return isinstance(self.agent, EpisodeSection)

    @property
    def has_rewards(self) -> bool:
        """Whether a judger, an environment or an agent scores the responses."""
        return self.judger is not None or self.has_episodes

    @property
    def has_advantage_terms(self) -> bool:
        """Whether something other than a reward adds to each token's advantage."""
        return self.teacher is not None

    @property
    def applied_filter(self) -> DynamicSampling | None:
        """The filter, unless there is no reward for it to go by."""
        return self.filter if self.has_rewards else None

    @property
    def trains_every_response(self) -> bool:
        """Whether a response whose reward gives it no advantage can still have a gradient."""
        return self.loss.needs_every_response or self.has_advantage_terms

    @property
    def judging(self) -> JudgerSection:
        """The judger's settings, or with no judger those that leave an episode's reward alone."""
        return self.judger or NoJudger()

    @property
    def episode_error_rate(self) -> float:
        """The fraction of an environment's or an agent's episodes that may fail."""
        if isinstance(self.agent, EpisodeSection) and self.agent.max_error_rate is not None:
            return self.agent.max_error_rate
        return self.judging.max_error_rate

    @property
    def rests(self) -> bool:
        """Whether problems whose groups keep being filtered are drawn less often."""
        return self.filter is not None and self.filter.rest

    @property
    def has_temperature(self) -> bool:
        """Whether training rollouts may be sampled at a temperature other than 1."""
        return self.sampler.temperature != 1 or self.temperature_control is not None

    @property
    def logprobs_are_comparable(self) -> bool:
        """Whether the engine's log-probs are of the same distribution as the trainer's."""
        if self.engine.reports_tempered_uncut_logprobs:
            return True
        sampler = self.sampler
        cuts = sampler.top_p < 1 or sampler.top_k is not None or sampler.min_tokens > 0
        return not (cuts and self.has_temperature)

    @property
    def eval_sets(self) -> dict[str, EvalSet]:
        """The sets that are evaluated, by name, the headline first.

        Named sets take the place of a held-out slice, but not of `data.eval`.
        """
        if not self.evaluator:
            return {}
        if self.evaluator.sets and self.data.eval is None:
            return dict(self.evaluator.sets)
        return {DEFAULT_SET: self.evaluator.default_set} | self.evaluator.sets

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        sampler, trainer = self.sampler, self.trainer
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set exactly one of steps and epochs")
        if sampler.prompts * sampler.samples > _MAX_RESPONSES / (1 + self.schedule.oversample):
            raise ValueError(
                f"sampler.prompts ({sampler.prompts}) x sampler.samples ({sampler.samples}) x (1 + "
                f"schedule.oversample ({self.schedule.oversample:g})) is above the limit of "
                f"{_MAX_RESPONSES:,} responses at once"
            )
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
        return self

    @model_validator(mode="after")
    def _check_teacher_alone(self) -> Self:
        """Refuses what needs siblings with one sample, and what needs rewards with none."""
        is_alone = self.has_advantage_terms and self.judger is None
        if self.sampler.samples == 1 and not is_alone:
            raise ValueError(
                "sampler.samples must be at least 2, since a reward counts only against its "
                "siblings'. One is enough with a teacher and judger=None"
            )
        if self.applied_filter and self.sampler.samples == 1:
            raise ValueError("the filter compares siblings: raise sampler.samples, or filter=none")
        if self.has_rewards or not self.has_advantage_terms:
            return self
        needs_rewards = {
            "filter": self.filter not in (None, DynamicSampling()),
            "loss.critic": self.loss.critic,
            "temperature_control": self.temperature_control,
            "progress_bonus": self.progress_bonus,
            "overlong.buffer_tokens": self.overlong and self.overlong.buffer_tokens,
        }
        for name, value in needs_rewards.items():
            if value:
                raise ValueError(f"{name} needs rewards, and with judger=None there are none")
        return self

    @model_validator(mode="after")
    def _check_scoring(self) -> Self:
        if not (self.has_rewards or self.has_advantage_terms):
            raise ValueError(
                "with judger=None nothing gives a reward: that needs agent=c.Environment or "
                "c.Agent, or a teacher"
            )
        self.judging.check_as_outermost()
        metric = self.filter.metric if self.filter else "correct"
        known = ["correct", "reward"]
        if self.has_episodes and self.judger:
            known.append("environment")
        if not (metric in known or self.judging.may_give(metric) or isinstance(self.agent, Agent)):
            giver = f"the {self.judger.kind} judger" if self.judger else "the environment"
            raise ValueError(
                f"filter.metric is {metric!r}, which is not a part of every verdict of {giver}: "
                "it can be correct, reward or such a part"
            )
        evaluator = self.evaluator
        if evaluator and DEFAULT_SET not in self.eval_sets and evaluator.default_set != EvalSet():
            raise ValueError(
                "the evaluator's own sampling is for data.eval, which is not set: each of "
                "evaluator.sets has its own"
            )
        return self

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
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
        if self.augmentation and self.has_episodes:
            raise ValueError("augmentation cannot rephrase an environment's or an agent's prompts")
        if self.curriculum and any(source.weight for source in self.data.sources("train")):
            raise ValueError("a curriculum chooses the problems, so sources cannot have weights")
        return self
