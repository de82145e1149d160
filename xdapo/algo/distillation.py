"""On-policy distillation: a token is better the likelier the teacher finds it than the student."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from xdapo.algo.loss import LossInputs
from xdapo.config import Teacher


@dataclass(frozen=True)
class Distillation:
    """Implements `AdvantageTerm` with the reverse KL to the teacher, at each sampled token."""

    teacher: Teacher

    @property
    def models(self) -> dict[str, Teacher]:
        return {"teacher": self.teacher}

    def __call__(
        self, inputs: LossInputs, frozen_logprobs: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        kl = inputs.old_logprobs - frozen_logprobs["teacher"]
        return -self.teacher.coef * kl, {"teacher_kl": kl}
