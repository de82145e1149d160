"""The loss and its terms. docs/losses.md describes every field."""

import pkgutil
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from xdapo.config.base import BelowOne, Section, Share
from xdapo.config.messages import unknown
from xdapo.errors import describe

_CLIPS = {"clip_low": 0.2, "clip_high": 0.28, "dual_clip": 10.0}
_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "vanilla": {},
    "grpo": {},
    "dr_grpo": {"advantage": "centred"},
    "rloo": {"advantage": "rloo"},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "dual_clip": None},
    "cispo": {"dual_clip": None},
}


class Critic(Section):
    lr: PositiveFloat = 5e-6
    gamma: Share = 0.99
    lam: Annotated[float, Field(ge=0, le=1)] = 0.95
    coef: PositiveFloat = 0.5


class PolicyLoss(Section):
    type: str | Callable[..., Any] = "vanilla"
    advantage: Literal["group", "centred", "rloo", "batch"] = "group"
    critic: Critic | None = None
    clip_low: BelowOne = _CLIPS["clip_low"]
    clip_high: NonNegativeFloat = _CLIPS["clip_high"]
    dual_clip: Annotated[float, Field(gt=1)] | None = _CLIPS["dual_clip"]
    old_logprobs: Literal["trainer", "engine"] = "trainer"
    tis_cap: Annotated[float, Field(ge=1)] | None = 2.0
    tis_level: Literal["token", "sequence"] = "token"
    tis_mode: Literal["truncate", "mask"] = "truncate"
    kl_coef: NonNegativeFloat = 0.0
    kl_estimator: Literal["k1", "abs", "k2", "k3"] = "k3"
    entropy_coef: NonNegativeFloat = 0.0
    mode: Literal["chunk", "eager"] = "chunk"
    chunk_tokens: PositiveInt = 512

    @property
    def needs_every_response(self) -> bool:
        """Whether one with a zero advantage can still have a gradient."""
        return bool(self.kl_coef or self.entropy_coef or self.critic or callable(self.type))

    def replace(self, **changes: Any) -> Self:
        fields = retyped(dict(self), changes.get("type", self.type))
        return type(self)(**{**fields, **changes})

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_type(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return _own_defaults(fields.get("type", "vanilla")) | fields

    @field_validator("type", mode="plain")
    @classmethod
    def _name_or_function(cls, value: Any) -> Any:
        if isinstance(value, str) and ":" in value:
            try:
                value = pkgutil.resolve_name(value)
            except Exception as error:
                raise ValueError(f"cannot import {value}: {describe(error)}") from None
        if not callable(value) and str(value) not in _OWN_DEFAULTS:
            raise ValueError(unknown("loss", str(value), [*_OWN_DEFAULTS, "MODULE:FUNCTION"]))
        return value

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        if self.critic and self.type in ("gspo", "dr_grpo", "rloo"):
            raise ValueError(f"{self.type} has an advantage for each response, unlike a critic")
        causes = {
            "with a loss function of your own": list(_CLIPS) * callable(self.type),
            "without tis_cap": ["tis_level", "tis_mode"] * (self.tis_cap is None),
            "without kl_coef": ["kl_estimator"] * (not self.kl_coef),
            "with a critic, which makes the advantages": ["advantage"] * bool(self.critic),
        }
        if self.old_logprobs == "engine" and self.tis_cap is not None:
            tis = ["tis_cap", "tis_level", "tis_mode"]
            causes["with old_logprobs=engine, where every importance weight is 1"] = tis
        for cause, names in causes.items():
            for name in names:
                if getattr(self, name) != PolicyLoss.model_fields[name].default:
                    raise ValueError(f"{name} has no effect {cause}")
        if self.type == "cispo" and self.dual_clip is not None:
            raise ValueError("dual_clip has no effect on cispo")
        return self


def retyped(fields: dict[str, Any], new: Any) -> dict[str, Any]:
    """Without the fields whose default depends on the old or the new type, if those differ."""
    if new == (old := fields.get("type", "vanilla")):
        return fields
    dropped = _own_defaults(old) | _own_defaults(new)
    return {name: value for name, value in fields.items() if name not in dropped}


def _own_defaults(kind: Any) -> dict[str, Any]:
    return _OWN_DEFAULTS.get(kind, _CLIPS) if isinstance(kind, str) else _CLIPS
