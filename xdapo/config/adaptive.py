"""The configs of the parts that change which prompts are drawn, and how, as a run goes on."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from xdapo.config.base import Fraction, Section, Text


class TemperatureControl(Section):
    """Raises the sampling temperature while rewards are low, and lowers it while they are high.

    The rules are in docs/adaptive.md#temperature-control.
    """

    low: float = 0.3
    """Below this mean reward, each step divides the temperature by `factor`."""

    high: float = 0.8
    """Above this mean reward, each step multiplies the temperature by `factor`."""

    factor: Annotated[float, Field(gt=0, lt=1)] = 0.95
    """The ratio by which the temperature changes in one step."""

    bounds: tuple[PositiveFloat, PositiveFloat] = (0.5, 1.5)
    """The lowest and the highest temperature."""

    window: Annotated[int, Field(gt=10)] = 100
    """How many of the latest rewards are in the mean."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low}) is above high ({self.high})")
        return self


class Augmentation(Section):
    """Rephrases some prompts' last message with a template (docs/adaptive.md#augmentation)."""

    probability: Fraction = 0.3
    """The chance that a drawn prompt is rephrased, once for its whole group."""

    templates: Annotated[tuple[str, ...], Field(min_length=1)] = (
        "Here is a task for you. {problem}",
        "Read this with care, and then respond.\n{problem}",
        "I need help with the following.\n{problem}",
        "{problem}\nBe clear and precise.",
    )
    """The phrasings to choose from. Each holds `{problem}`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all("{problem}" in template for template in self.templates):
            raise ValueError("each of templates must contain {problem}")
        return self


class Curriculum(Section):
    """Draws from the easiest problems first, and widens evenly to all of them.

    The rules are in docs/adaptive.md#curriculum.
    """

    column: Text | None = None
    """The column of the difficulty: a number, text with one number (`Level 3`), or easy, medium or
    hard. `a.b` is b within a. `None` takes `difficulty` if the data has it, or else the results so
    far."""

    start: Fraction = 0.3
    """The fraction of the problems that is open at first."""

    widen_steps: PositiveInt | None = None
    """The step at which all problems are open. `None` is the end of the run."""
