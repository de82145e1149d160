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
from xdapo.trainer.moments import Moments, Piece
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.trainer.shards import own_rows

_EPSILON = 1e-8


def learning_rate(config: Trainer, step: int, total_steps: int) -> float:
    """For the step that follows `step` finished ones. No step has a rate of zero."""
    warmup = config.warmup if isinstance(config.warmup, int) else round(config.warmup * total_steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    done = (step - warmup) / max(total_steps - warmup, 1)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * factors[config.lr_schedule]


class MasterOptimizer:
    """Takes fp32 weights and leaves them in `dtype`. Masters in bf16 would round updates away."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        config: Trainer,
        dtype: torch.dtype,
        ranks: ParallelDims,
        own_rates: Mapping[str, float],  # of the weights that do not start at `config.lr`
    ) -> None:
        self.updates = 0
        self._ranks = ranks
        self._config = config
        self._copies: list[tuple[Tensor, Tensor]] = []  # (the model's parameter, its master)
        self.masters = list(weights.values())
        for parameter in self.masters:
            if not parameter.is_contiguous():  # the update walks each weight as a flat row
                parameter.data = parameter.data.contiguous()
        # FSDP makes its own working copies. Parameters only: rotary frequencies must stay fp32.
        if (dtype != torch.float32 or config.offload) and not isinstance(self.masters[0], DTensor):
            for parameter in self.masters:
                master = parameter.detach().to("cpu" if config.offload else parameter.device)
                parameter.data = parameter.data.to(dtype, copy=True)
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
                self._copies.append((parameter, master))
            self.masters = [master for _, master in self._copies]
        self.shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        self._scales = [own_rates.get(name, config.lr) / config.lr for name in weights]

    @cached_property
    def _moments(self) -> Moments:
        rows = [own_rows(master) for master in self.masters]
        return Moments(rows, bool(self._config.offload_optimizer))

    def allocate(self) -> None:
        """Makes the moments, if they are not there yet. Call it while the GPU's cache is empty.

        Made inside a large freed block, they would keep all of that block from being returned.
        """
        _ = self._moments

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        gradients = [_own_gradient(master) for master in self.masters]
        own_norm = nn.utils.get_total_norm([g for g in gradients if g.numel()])
        norm = self._ranks.sum(own_norm.double().square()).sqrt().item()
        if math.isfinite(norm):
            if (max_norm := self._config.max_grad_norm) is not None and norm > max_norm:
                for gradient in gradients:
                    gradient.mul_(max_norm / (norm + 1e-6))
            for pieces in self._moments.on_device():
                by_scale = defaultdict(list)
                for piece in pieces:
                    by_scale[self._scales[piece.weight]].append(piece)
                for scale, group in by_scale.items():
                    self._update(group, gradients, lr * scale)
            self.updates += 1
            self.refresh_model()
        for master in self.masters:
            master.grad = None
        return norm

    def _update(self, pieces: list[Piece], gradients: list[Tensor], lr: float) -> None:
        steps = pieces[0].exp_avg.new_full((len(pieces),), self.updates)
        adamw(
            [own_rows(self.masters[piece.weight]).view(-1)[piece.span] for piece in pieces],
            [gradients[piece.weight].reshape(-1)[piece.span] for piece in pieces],
            [piece.exp_avg for piece in pieces],
            [piece.exp_avg_sq for piece in pieces],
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
        for parameter, master in self._copies:
            parameter.copy_(master)

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        """Returns this rank's rows of all the state but `updates`. A restore writes into them."""
        exp_avg, exp_avg_sq = self._moments.by_weight()
        weights = [own_rows(master) for master in self.masters]
        kinds = {"weights": weights, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        return {kind: dict(zip(self.shapes, own, strict=True)) for kind, own in kinds.items()}

    @contextmanager
    def masters_in_model(self) -> Iterator[None]:
        working = [parameter.data for parameter, _ in self._copies]
        for parameter, master in self._copies:
            parameter.data = master
        try:
            yield
        finally:
            for (parameter, _), data in zip(self._copies, working, strict=True):
                parameter.data = data


def _own_gradient(master: Tensor) -> Tensor:
    """Returns this rank's rows of a master's gradient."""
    if master.grad is None:  # a zero gradient still moves weights, by momentum and decay
        master.grad = torch.zeros_like(master)
    return own_rows(master.grad)


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Packs' gradients are summed in fp32."""
    assert parameter.grad is not None
    gradient = parameter.grad.to(master.device)
    master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
    parameter.grad = None
