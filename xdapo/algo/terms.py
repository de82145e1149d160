"""The seam for algorithms that add a term to each token's advantage, as distillation does.

A new one is a class like the one in `distillation.py`, with a config section that
`advantage_terms` and `Experiment.has_advantage_terms` read. The trainer checks, loads, shards and
runs the frozen models that it names, and counts their memory.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from xdapo.algo.distillation import Distillation
from xdapo.algo.loss import LossInputs
from xdapo.config import Experiment, Teacher


class AdvantageTerm(Protocol):
    """Gives each sampled token a term that is added to the advantage from the rewards."""

    @property
    def models(self) -> Mapping[str, Teacher]:
        """The frozen models whose log-probs it reads, by the name of their config section."""

    def __call__(
        self, inputs: LossInputs, frozen_logprobs: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the term, and values whose means are reported as `train/NAME`. All are [tokens].

        It is called with no gradient, on whole responses.
        """


def advantage_terms(experiment: Experiment) -> list[AdvantageTerm]:
    """Returns the terms that the experiment turns on."""
    return [Distillation(experiment.teacher)] if experiment.teacher else []


def frozen_models(terms: Iterable[AdvantageTerm]) -> dict[str, Teacher]:
    """Returns the frozen models that any of these terms reads, by name."""
    return {name: config for term in terms for name, config in term.models.items()}


@torch.no_grad()
def add_terms(
    terms: Iterable[AdvantageTerm], inputs: LossInputs, frozen_logprobs: Mapping[str, Tensor]
) -> tuple[LossInputs, dict[str, Tensor]]:
    """Returns the inputs with each term added to their advantages, and the values to report."""
    reported: dict[str, Tensor] = {}
    for term in terms:
        added, values = term(inputs, frozen_logprobs)
        inputs = replace(inputs, advantages=inputs.advantages + added, has_token_advantages=True)
        reported |= values
    return inputs, reported
