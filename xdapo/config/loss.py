"""The config of the policy loss and its terms."""

import pkgutil
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from xdapo.config.base import BelowOne, Fraction, Section
from xdapo.config.messages import unknown_name_message
from xdapo.config.resuming import OnResume
from xdapo.errors import format_error

_DEFAULT_CLIPS = {"clip_low": 0.2, "clip_high": 0.28, "dual_clip": 10.0}
_DEFAULTS_BY_TYPE: dict[str, dict[str, Any]] = {
    "vanilla": {},
    "grpo": {},
    "dr_grpo": {"advantage": "centred"},
    "rloo": {"advantage": "rloo"},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "dual_clip": None},
    "cispo": {"dual_clip": None},
}


class Critic(Section):
    """Estimates each token's advantage with a value head, as in PPO (docs/losses.md#advantages)."""

    lr: PositiveFloat = 5e-6
    """The value head's learning rate. It follows the trainer's warm-up and decay."""

    gamma: Fraction = 0.99
    """The discount from one token to the next."""

    lam: Annotated[float, Field(ge=0, le=1)] = 0.95
    """The lambda of generalised advantage estimation."""

    coef: PositiveFloat = 0.5
    """The weight of the value loss, `(value - return)^2`."""


class PolicyLoss(Section):
    """The policy loss, its advantages and its other terms. docs/losses.md has the formulas."""

    type: str | Callable[..., Any] = "vanilla"
    """`"vanilla"` (DAPO's), `"grpo"`, `"dr_grpo"`, `"rloo"`, `"gspo"`, `"cispo"`, or a function,
    which `"MODULE:FUNCTION"` can name. Some types have other defaults for `advantage` and the clips
    (docs/losses.md#types)."""

    advantage: Literal["group", "centred", "rloo", "batch"] = "group"
    """How rewards become advantages: `"group"` normalises them within a group, `"centred"` only
    subtracts its mean, `"rloo"` subtracts the siblings' mean, and `"batch"` normalises over the
    whole batch."""

    critic: Critic | None = None
    """A `c.Critic` makes the advantages instead. As an override, give `loss.critic={}` or any of
    its fields."""

    clip_low: BelowOne = _DEFAULT_CLIPS["clip_low"]
    """The probability ratio is clipped below at `1 - clip_low`."""

    clip_high: NonNegativeFloat = _DEFAULT_CLIPS["clip_high"]
    """The probability ratio is clipped above at `1 + clip_high`."""

    dual_clip: Annotated[float, Field(gt=1)] | None = _DEFAULT_CLIPS["dual_clip"]
    """Where the advantage is negative, a token's loss is at most this many times its size. `None`
    sets no such bound."""

    old_logprobs: Literal["trainer", "engine"] = "trainer"
    """Where the old log-probs come from. `"trainer"` computes them before the step's first update.
    `"engine"` takes those recorded at sampling, as plain PPO does, and saves a forward pass over
    every update but the first. That changes the algorithm: the clip then also bounds staleness and
    the engine's rounding, and TIS has nothing left to correct."""

    tis_cap: Annotated[float, Field(ge=1)] | None = 2.0
    """The cap of truncated importance sampling (TIS). `None` leaves stale and quantized rollouts
    uncorrected."""

    tis_level: Literal["token", "sequence"] = "token"
    """Whether each `"token"` has its own importance weight, or a `"sequence"` has one, from the sum
    of its tokens' log-ratios."""

    tis_mode: Literal["truncate", "mask"] = "truncate"
    """What happens to a weight above the cap: `"truncate"` lowers it to the cap, and `"mask"` makes
    it 0. Masked tokens still count in the loss's denominator."""

    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL term. The reference is `model.path`, frozen. It costs a forward pass,
    and a copy of the model unless LoRA is on."""

    kl_estimator: Literal["k1", "abs", "k2", "k3"] = "k3"
    """With x the log-prob less the reference's: `"k1"` is x with k2's gradient, `"abs"` is its
    size, `"k2"` is x^2 / 2, and `"k3"` is exp(-x) + x - 1, at most 10."""

    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""

    mode: Annotated[Literal["chunk", "eager"], OnResume.FREE] = "chunk"
    """`"chunk"` holds the logits of `chunk_tokens` tokens at once, and `"eager"` those of a whole
    pack."""

    chunk_tokens: Annotated[PositiveInt, OnResume.FREE] = 512
    """The tokens whose logits are held at once, in the `"chunk"` mode."""

    @property
    def needs_every_response(self) -> bool:
        """Whether a response with a zero advantage can still have a gradient."""
        return bool(self.kl_coef or self.entropy_coef or self.critic or callable(self.type))

    def replace(self, **changes: Any) -> Self:
        """Returns a validated copy with some fields changed. A new `type` brings its defaults."""
        fields = without_type_defaults(dict(self), changes.get("type", self.type))
        return type(self)(**{**fields, **changes})

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_type(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return _defaults_of(fields.get("type", "vanilla")) | fields

    @field_validator("type", mode="plain")
    @classmethod
    def _name_or_function(cls, value: Any) -> Any:
        if isinstance(value, str) and ":" in value:
            try:
                value = pkgutil.resolve_name(value)
            except Exception as error:
                raise ValueError(f"cannot import {value}: {format_error(error)}") from None
        if not callable(value) and str(value) not in _DEFAULTS_BY_TYPE:
            raise ValueError(
                unknown_name_message("loss", str(value), [*_DEFAULTS_BY_TYPE, "MODULE:FUNCTION"])
            )
        return value

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        if self.critic and self.type in ("gspo", "dr_grpo", "rloo"):
            raise ValueError(f"{self.type} has an advantage for each response, unlike a critic")
        if callable(self.type):
            self._require_defaults(_DEFAULT_CLIPS, "with a loss function of your own")
        if self.tis_cap is None:
            self._require_defaults(["tis_level", "tis_mode"], "without tis_cap")
        if not self.kl_coef:
            self._require_defaults(["kl_estimator"], "without kl_coef")
        if self.critic:
            self._require_defaults(["advantage"], "with a critic, which makes the advantages")
        if self.old_logprobs == "engine" and self.tis_cap is not None:
            self._require_defaults(
                ["tis_cap", "tis_level", "tis_mode"],
                "with old_logprobs=engine, where every importance weight is 1",
            )
        if self.type == "cispo" and self.dual_clip is not None:
            raise ValueError("dual_clip has no effect on cispo")
        return self

    def _require_defaults(self, names: Iterable[str], cause: str) -> None:
        """Refuses any of these fields that is not at its default, since it would be ignored."""
        for name in names:
            if getattr(self, name) != PolicyLoss.model_fields[name].default:
                raise ValueError(f"{name} has no effect {cause}")


def without_type_defaults(fields: dict[str, Any], new_type: Any) -> dict[str, Any]:
    """Returns a loss's fields without those whose default depends on its old or its new type."""
    old_type = fields.get("type", "vanilla")
    if new_type == old_type:
        return fields
    dropped = _defaults_of(old_type) | _defaults_of(new_type)
    return {name: value for name, value in fields.items() if name not in dropped}


def _defaults_of(loss_type: Any) -> dict[str, Any]:
    """Returns the fields that a type of loss sets. A user's function resets the unused clips."""
    if isinstance(loss_type, str) and loss_type in _DEFAULTS_BY_TYPE:
        return _DEFAULTS_BY_TYPE[loss_type]
    return _DEFAULT_CLIPS
