"""The configs of the judgers, which give each response its reward."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from xdapo.config.base import BelowOne, Section, Text, is_function
from xdapo.config.resuming import OnResume

_OUTERMOST_ONLY = {"cut_off", "max_error_rate"}  # they are about a whole response, or a whole run
_RESERVED_PARTS = ("correct", "reward", "overlong")


class JudgerSection(Section):
    """The settings that every judger has, and what a judger needs and gives."""

    after: Text | None = None
    """A marker such as `"</think>"`. Only the text after the last one is judged, and without it
    there is no answer."""

    cut_off: Literal["wrong", "judge"] = "wrong"
    """What a response that was cut at the limit gets: `"wrong"` without being read, or `"judge"` to
    judge it."""

    max_error_rate: Annotated[BelowOne, OnResume.FREE] = 0.1
    """The run stops if the judger fails on more than this fraction of 200 calls."""

    @property
    def needs_stated_answer(self) -> bool:
        """Whether the judger finds answers only in a set format, which prompts must ask for."""
        return False

    def needs_gold(self, columns: Mapping[str, Any]) -> bool:
        """Returns whether a problem with these columns is of no use without a short gold answer."""
        return True

    def may_give(self, part: str) -> bool:
        """Returns whether every verdict could hold a part of this name."""
        return False

    def check_as_outermost(self) -> None:
        """Raises a ValueError if the judger lacks a setting that only an inner one may lack."""


class NoJudger(JudgerSection):
    """Stands in for `judger=None`: an episode's own reward counts, however the episode ends."""

    cut_off: Literal["wrong", "judge"] = "judge"
    """No response gets a default reward for being cut off."""

    def needs_gold(self, columns: Mapping[str, Any]) -> bool:
        return False


class MathJudger(JudgerSection):
    """Compares the meaning of a response's answer with the gold
    (docs/judging.md#the-math-judger)."""

    kind: Literal["math"] = "math"
    """Names the kind, as in the override `judger=math`. It is never set by hand."""

    extract: Literal["stated", "last_number"] = "stated"
    """Which answer is taken: the last `"stated"` one (in a box or `<answer>` tags, or after
    `Answer:` or `####`), or the `"last_number"`."""

    workers: Annotated[PositiveInt, OnResume.FREE] = 2
    """The processes that compare expressions. They start when first needed."""

    timeout_s: Annotated[PositiveFloat, OnResume.FREE] = 5.0
    """The most seconds for one answer, once it has a worker."""

    too_hard: Literal["error", "wrong"] = "error"
    """What an answer that runs out of time or memory is: an `"error"`, or `"wrong"`."""

    @property
    def needs_stated_answer(self) -> bool:
        return self.extract == "stated"


class StrictJudger(JudgerSection):
    """Matches the text after the last `Answer:` with the gold, as the DAPO release does.

    The rules are in docs/judging.md#the-papers-string-match.
    """

    kind: Literal["strict"] = "strict"
    """Names the kind, as in the override `judger=strict`. It is never set by hand."""

    @property
    def needs_stated_answer(self) -> bool:
        return True


class StyleJudger(JudgerSection):
    """Rewards a response's ending, length and variety, with no gold (docs/adaptive.md#rewards)."""

    kind: Literal["style"] = "style"
    """Names the kind, as in the override `judger=style`. It is never set by hand."""

    cut_off: Literal["wrong", "judge"] = "judge"
    """What a response that was cut at the limit gets: `"judge"` to judge it, or `"wrong"` without
    being read."""

    def needs_gold(self, columns: Mapping[str, Any]) -> bool:
        return False

    def may_give(self, part: str) -> bool:
        return part in ("ending", "length", "variety")


class UserJudger(JudgerSection):
    """The settings of every judger that calls your own functions."""

    workers: Annotated[PositiveInt, OnResume.FREE] = 16
    """The most calls that run at once."""

    timeout_s: Annotated[PositiveFloat, OnResume.FREE] = 60.0
    """A call that takes more seconds than this is an error."""

    processes: Annotated[bool | None, OnResume.FREE] = False
    """Runs the calls in worker processes, which a timeout kills. `None` does so only for a function
    that calls math-verify (docs/judging.md#threads-and-processes)."""

    def needs_gold(self, columns: Mapping[str, Any]) -> bool:
        return False

    def may_give(self, part: str) -> bool:
        return True


class FunctionJudger(UserJudger):
    """Scores with your own reward function (docs/judging.md#your-own-judger).

    A plain `judger=f` is short for `c.FunctionJudger(function=f)`.
    """

    kind: Literal["function"] = "function"
    """Names the kind, as in the override `judger=function`. It is never set by hand."""

    function: Callable[..., Any]
    """`function(response, answer, **columns)`, sync or async, returns a bool, a number or an
    `xdapo.Verdict`."""


class GroupJudger(UserJudger):
    """Scores a prompt's responses together (docs/judging.md#a-whole-group)."""

    kind: Literal["group"] = "group"
    """Names the kind, as in the override `judger=group`. It is never set by hand."""

    function: Callable[..., Any]
    """`function(responses, answer, **columns)`, sync or async, returns a bool, a number or an
    `xdapo.Verdict` for each response."""


class _PortedJudger(UserJudger):
    """A judger that runs another tool's functions, and like that tool judges every response."""

    cut_off: Literal["wrong", "judge"] = "judge"
    """What a response that was cut at the limit gets: `"judge"` to judge it, or `"wrong"` without
    being read."""

    processes: Annotated[bool | None, OnResume.FREE] = None
    """Runs the calls in worker processes, which a timeout kills. `None` does so only for a function
    that calls math-verify (docs/judging.md#threads-and-processes)."""


class TRLJudger(_PortedJudger):
    """Runs TRL's reward functions unchanged (docs/from_trl_and_verl.md#reward-functions)."""

    kind: Literal["trl"] = "trl"
    """Names the kind, as in the override `judger=trl`. It is never set by hand."""

    functions: Annotated[tuple[Callable[..., Any], ...], Field(min_length=1)]
    """TRL's `reward_funcs`, sync or async. One that gives `None` for a completion is left out of
    that completion's reward."""

    weights: tuple[float, ...] | None = None
    """TRL's `reward_weights`, one for each function. `None` is 1 for each."""

    conversational: bool | None = None
    """Whether prompts and completions are lists of messages, or else strings. `None` goes by the
    data, as TRL does."""

    @field_validator("functions", mode="before")
    @classmethod
    def _check_functions(cls, value: Any) -> Any:
        functions = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, str) or hasattr(item, "save_pretrained") for item in functions):
            raise ValueError("xdapo hosts no reward model: call it from a function of your own")
        return functions

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.functions):
            raise ValueError(f"{len(self.functions)} functions have {len(self.weights)} weights")
        if self.weights and not any(self.weights):
            raise ValueError("every weight is 0, so every reward would be")
        return self

    @property
    def names(self) -> list[str]:
        """Each function's name as a part of the reward. A name that is taken gets a number."""
        names: list[str] = []
        for function in self.functions:
            inner = function.func if isinstance(function, partial) else function
            name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
            numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
            names.append(next(n for n in numbered if n not in (*names, "overlong", "progress")))
        return names


class VerlJudger(_PortedJudger):
    """Runs verl's `compute_score` unchanged (docs/from_trl_and_verl.md#reward-functions)."""

    kind: Literal["verl"] = "verl"
    """Names the kind, as in the override `judger=verl`. It is never set by hand."""

    function: Callable[..., Any]
    """`function(data_source, solution_str, ground_truth, extra_info)`, sync or async, returns a
    number, or a dict with `score`."""


class _Combination(JudgerSection):
    """A judger that is made of other judgers."""

    judgers: Annotated[dict[Text, "AnyJudger"], Field(min_length=1)]
    """The inner judgers or functions: by name in a `c.WeightedJudger`, and by `data_source` in a
    `c.SourceJudger`."""

    @property
    def needs_stated_answer(self) -> bool:
        return any(judger.needs_stated_answer for judger in self.judgers.values())

    def _all_inner(self) -> Iterator[tuple[str, JudgerSection]]:
        """Yields each judger within this one, at any depth, with its name."""
        for name, judger in self.judgers.items():
            yield name, judger
            if isinstance(judger, _Combination):
                yield from judger._all_inner()

    def check_as_outermost(self) -> None:
        ported = [name for name, inner in self._all_inner() if isinstance(inner, _PortedJudger)]
        if ported and "cut_off" not in self.model_fields_set:
            raise ValueError(
                f"{ported[0]!r} judges cut-off responses, and by default a combination does not: "
                'set cut_off="judge" or cut_off="wrong" on the outermost judger'
            )

    @model_validator(mode="after")
    def _no_inner_setting_is_ignored(self) -> Self:
        for name, judger in self._all_inner():
            for field in sorted(_OUTERMOST_ONLY & judger.model_fields_set):
                if getattr(judger, field) != getattr(self, field):
                    raise ValueError(
                        f"{field} is set on the inner judger {name!r}, but holds for a whole "
                        "combination: set it on the outermost judger only"
                    )
            if self.after and judger.after and judger.after in self.after:
                raise ValueError(
                    f"the inner judger {name!r} would never see {judger.after!r}, which the "
                    "combination's own `after` removes: set it on only one of them"
                )
        return self

    @field_serializer("judgers")
    def _without_outermost_settings(self, judgers: dict[str, JudgerSection]) -> dict[str, Any]:
        """Dumps the inner judgers without the settings that have no effect on them."""
        return {name: inner.model_dump(exclude=_OUTERMOST_ONLY) for name, inner in judgers.items()}


class WeightedJudger(_Combination):
    """Adds up several judgers' weighted rewards (docs/judging.md#combining-judgers)."""

    kind: Literal["weighted"] = "weighted"
    """Names the kind, as in the override `judger=weighted`. It is never set by hand."""

    weights: dict[str, NonNegativeFloat] = {}
    """Each judger's weight, by name; 1 for one that is left out. With 0, a judger adds nothing to
    the reward but keeps its part."""

    def needs_gold(self, columns: Mapping[str, Any]) -> bool:
        return any(judger.needs_gold(columns) for judger in self.judgers.values())

    def may_give(self, part: str) -> bool:
        name, _, inner_part = part.partition("/")
        if name not in self.judgers:
            return False
        return name == part or self.judgers[name].may_give(inner_part)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.weights:
            if name not in self.judgers:
                raise ValueError(f"weights names {name!r}, not one of: {', '.join(self.judgers)}")
        for name in self.judgers:
            if name in _RESERVED_PARTS or "/" in name:
                raise ValueError(
                    f"{name!r} cannot name a part of the reward: use a name without a slash, "
                    f"other than {', '.join(_RESERVED_PARTS)}"
                )
        if not any(self.weights.get(name, 1.0) for name in self.judgers):
            raise ValueError("every weight is 0, so every reward would be")
        return self


class SourceJudger(_Combination):
    """Gives each problem to the judger that its `data_source` column names, or else to `"*"`."""

    kind: Literal["source"] = "source"
    """Names the kind, as in the override `judger=source`. It is never set by hand."""

    def needs_gold(self, columns: Mapping[str, Any]) -> bool:
        judger = self.judgers.get(str(columns.get("data_source"))) or self.judgers.get("*")
        return judger is not None and judger.needs_gold(columns)

    def may_give(self, part: str) -> bool:
        return all(judger.may_give(part) for judger in self.judgers.values())


def _expand_shorthand(value: Any) -> Any:
    """Turns a plain function, or a kind's name as an override gives it, into a judger."""
    if isinstance(value, str):
        return {"kind": value}
    return FunctionJudger(function=value) if is_function(value) else value


AnyJudger = Annotated[
    MathJudger
    | StrictJudger
    | StyleJudger
    | FunctionJudger
    | GroupJudger
    | TRLJudger
    | VerlJudger
    | WeightedJudger
    | SourceJudger,
    Field(discriminator="kind"),
    BeforeValidator(_expand_shorthand),
]
WeightedJudger.model_rebuild()
SourceJudger.model_rebuild()
