"""AdamW on fp32 master weights, whatever the model computes in, and its learning rate."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from xdapo.config import Trainer
from xdapo.trainer.checkpoint_io import local_shard
from xdapo.trainer.moments import Moments, MomentSpan
from xdapo.trainer.parallel_dims import ParallelDims

_EPSILON = 1e-8


def learning_rate(config: Trainer, step: int, total_steps: int) -> float:
    """Returns the rate of the step that follows `step` finished ones. It is never zero."""
    warmup = config.warmup if isinstance(config.warmup, int) else round(config.warmup * total_steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    progress = (step - warmup) / max(total_steps - warmup, 1)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}
    return config.lr * factors[config.lr_schedule]


class MasterOptimizer:
    """Runs AdamW on fp32 master weights, since updates to bf16 weights would be rounded away.

    It is given the model's fp32 parameters. On one device, in bf16 or with offload, it keeps their
    data as the masters and leaves working copies in `dtype` in the model. Otherwise the parameters
    are the masters themselves.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        config: Trainer,
        dtype: torch.dtype,
        dims: ParallelDims,
        lr_overrides: Mapping[str, float],  # by weight: a base rate in place of `config.lr`
    ) -> None:
        self.updates = 0  # that were applied: Adam's step count
        self._dims = dims
        self._config = config
        self._working_copies: list[tuple[Tensor, Tensor]] = []  # (parameter, its master)
        self.masters = list(weights.values())
        for parameter in self.masters:
            if not parameter.is_contiguous():  # the update walks each weight as a flat row
                parameter.data = parameter.data.contiguous()
        # FSDP makes its own working copies. Parameters only: rotary frequencies must stay fp32.
        if (dtype != torch.float32 or config.offload) and not isinstance(self.masters[0], DTensor):
            for parameter in self.masters:
                master = parameter.detach().to("cpu" if config.offload else parameter.device)
                parameter.data = parameter.data.to(dtype, copy=True)
                parameter.register_post_accumulate_grad_hook(partial(_accumulate_in_master, master))
                self._working_copies.append((parameter, master))
            self.masters = [master for _, master in self._working_copies]
        self.shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        self._lr_scales = [lr_overrides.get(name, config.lr) / config.lr for name in weights]

    @cached_property
    def _moments(self) -> Moments:
        rows = [local_shard(master) for master in self.masters]
        return Moments(rows, bool(self._config.offload_optimizer))

    def allocate(self) -> None:
        """Makes the moments, if they are not there yet. Call it while the GPU's cache is empty.

        Made inside a large freed block, they would keep all of that block from being returned.
        """
        _ = self._moments

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clips, applies and clears the gradient, and returns its norm before clipping.

        If the norm is not finite, the weights and moments stay as they are.
        """
        gradients = [_local_gradient(master) for master in self.masters]
        local_norm = nn.utils.get_total_norm([g for g in gradients if g.numel()])
        norm = self._dims.sum(local_norm.double().square()).sqrt().item()
        if math.isfinite(norm):
            max_norm = self._config.max_grad_norm
            if max_norm is not None and norm > max_norm:
                for gradient in gradients:
                    gradient.mul_(max_norm / (norm + 1e-6))
            for spans in self._moments.on_device():
                by_scale = defaultdict(list)
                for span in spans:
                    by_scale[self._lr_scales[span.weight_index]].append(span)
                for scale, group in by_scale.items():
                    self._adamw(group, gradients, lr * scale)
            self.updates += 1
            self.refresh_model()
        for master in self.masters:
            master.grad = None
        return norm

    def _adamw(self, spans: list[MomentSpan], gradients: list[Tensor], lr: float) -> None:
        steps = spans[0].exp_avg.new_full((len(spans),), self.updates)
        adamw(
            [
                local_shard(self.masters[span.weight_index]).view(-1)[span.elements]
                for span in spans
            ],
            [gradients[span.weight_index].reshape(-1)[span.elements] for span in spans],
            [span.exp_avg for span in spans],
            [span.exp_avg_sq for span in spans],
            max_exp_avg_sqs=[],
            state_steps=list(steps),
            fused=True,
            amsgrad=False,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            lr=lr,
            weight_decay=self._config.weight_decay,
            eps=_EPSILON,
            maximize=False,
        )

    @torch.no_grad()
    def refresh_model(self) -> None:
        """Copies the masters into the model's working copies, if it has any."""
        for parameter, master in self._working_copies:
            parameter.copy_(master)

    def tensors(self, weights_only: bool = False) -> dict[str, dict[str, Tensor]]:
        """Returns this rank's shards of the masters and of both moments, by kind and by name.

        They are views, so a restore writes into them. With `weights_only` no moments are made.
        """
        kinds = {"weights": [local_shard(master) for master in self.masters]}
        if not weights_only:
            kinds["exp_avg"], kinds["exp_avg_sq"] = self._moments.by_weight()
        return {kind: dict(zip(self.shapes, shards, strict=True)) for kind, shards in kinds.items()}

    @contextmanager
    def masters_in_model(self) -> Iterator[None]:
        """Puts the fp32 masters in place of the working copies for the block, to export them."""
        working = [parameter.data for parameter, _ in self._working_copies]
        for parameter, master in self._working_copies:
            parameter.data = master
        try:
            yield
        finally:
            for (parameter, _), data in zip(self._working_copies, working, strict=True):
                parameter.data = data


def _local_gradient(master: Tensor) -> Tensor:
    """Returns this rank's rows of a master's gradient."""
    if master.grad is None:  # a zero gradient still moves weights, by momentum and decay
        master.grad = torch.zeros_like(master)
    return local_shard(master.grad)


def _accumulate_in_master(master: Tensor, parameter: Tensor) -> None:
    """Moves a working copy's gradient to its master, so that the packs' are summed in fp32."""
    assert parameter.grad is not None
    gradient = parameter.grad.to(master.device)
    if master.grad is None:
        master.grad = gradient.float()
    else:
        master.grad.add_(gradient)
    parameter.grad = None
