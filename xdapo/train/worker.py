"""The train worker: one step of optimizer updates on a batch of groups."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from xdapo.config import Experiment
from xdapo.errors import RunError
from xdapo.rollout import Group
from xdapo.train.forward import Policy
from xdapo.train.loss import LossInputs, policy_loss
from xdapo.train.optimizer import MasterOptimizer
from xdapo.train.packing import Pack, fill_packs
from xdapo.train.samples import Update, plan_updates
from xdapo.train.stats import StepStats

_MAX_NON_FINITE = 3  # updates in a row

log = logging.getLogger(__name__)


class TrainWorker:
    def __init__(self, model: Any, experiment: Experiment, dtype: torch.dtype) -> None:
        self.version = 0
        self.has_learnt = False  # whether any update had a gradient
        self.abandoned = False  # set from another thread, to end a step at its next pack
        self.optimizer = MasterOptimizer(model, experiment.trainer, dtype)
        self.policy = Policy(model, experiment.loss)
        self._model = model
        self._config = experiment.trainer
        self._loss = experiment.loss
        self._mask_cut_off = bool(experiment.overlong and experiment.overlong.filter)
        self._non_finite = 0
        self._checkpointed = (
            _enable_checkpointing(model) if self._config.activation_checkpointing else []
        )

    def step(self, groups: list[Group], lr: float) -> dict[str, float | None]:
        updates = plan_updates(groups, self._config.updates, self._loss, self._mask_cut_off)
        packed = [(update, self._pack(update)) for update in updates]
        # The first update's old log-probs are its own new ones, so only later ones need a pass.
        with torch.no_grad():
            old = {pack: self._forward(pack)[0] for _, packs in packed[1:] for pack in packs}
        stats = StepStats()
        for update, packs in packed * self._config.passes:
            if update.tokens:
                self._apply(sum(self._backward(pack, old, stats) for pack in packs), lr, stats)
            else:
                stats.skipped += 1
        self.version += 1
        return {**stats.metrics(), "train/lr": lr, "train/packs": sum(len(p) for _, p in packed)}

    def _pack(self, update: Update) -> list[Pack]:
        # The plain path keeps whole logits for backward, so it takes one response at a time.
        size = self._config.pack_tokens if self.policy.packs_sequences else 0
        return fill_packs(update.samples, size)

    def _forward(self, pack: Pack) -> tuple[Tensor, Tensor]:
        if self.abandoned:
            raise RunError("the step was abandoned")
        logprobs, entropy = self.policy(pack)
        return logprobs, entropy

    def _backward(self, pack: Pack, old: dict[Pack, Tensor], stats: StepStats) -> float:
        # A layer recomputes only in training mode. Its children stay out of it: dropout is off.
        for layer in self._checkpointed:
            layer.training = True
        new, entropy = self._forward(pack)
        for layer in self._checkpointed:
            layer.training = False
        inputs = LossInputs(
            new=new,
            old=old.setdefault(pack, new.detach()),
            engine=new.new_tensor(pack.per_token(lambda sample: sample.rollout.logprobs)),
            advantages=new.new_tensor(pack.per_token(lambda sample: sample.advantage)),
            shares=new.new_tensor(pack.per_token(lambda sample: sample.share)),
        )
        output = policy_loss(self._loss, inputs)
        output.loss.backward()
        fresh = pack.per_token(lambda sample: sample.rollout.token_versions()) == self.version
        stats.add_pack(inputs, output, entropy, torch.as_tensor(fresh, device=new.device))
        return output.loss.item()

    def _apply(self, loss: float, lr: float, stats: StepStats) -> None:
        norm = self.optimizer.step(lr)
        if math.isfinite(norm):
            self._non_finite = 0
            self.has_learnt |= norm > 0
            stats.losses.append(loss)
            stats.grad_norms.append(norm)
            return
        stats.skipped += 1
        self._non_finite += 1
        log.warning("step %d: skipped an update whose gradient is not finite", self.version + 1)
        if self._non_finite == _MAX_NON_FINITE:
            raise RunError(f"the gradient was not finite in {_MAX_NON_FINITE} updates in a row")

    def export(self, folder: Path) -> None:
        """Writes the fp32 master weights in the Hugging Face format."""
        # Saving validates the generation config more strictly than loading did, so it goes apart.
        generation = self._model.generation_config
        self._model.generation_config = GenerationConfig()
        try:
            with self.optimizer.masters_in_model():
                self._model.save_pretrained(folder)
        finally:
            self._model.generation_config = generation
        generation.to_json_file(folder / "generation_config.json")


def _enable_checkpointing(model: Any) -> list[torch.nn.Module]:
    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    if not layers or not model.supports_gradient_checkpointing:
        log.warning("this model cannot checkpoint activations, so training keeps them all")
        return []
    # Renamed within the releases of transformers that we support.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})
    return layers
