"""Routing replay: records which experts a mixture's routers choose, and forces given ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from xdapo.errors import InputError
from xdapo.model.backbone import decoder_layers, run_plain
from xdapo.types import Routes


def expert_blocks(model: PreTrainedModel) -> dict[int, Any]:
    """Returns the modules that hold a router and its experts, by the index of their layer."""
    return {
        index: module
        for index, layer in enumerate(decoder_layers(model))
        for module in layer.modules()
        if hasattr(getattr(module, "experts", None), "num_experts")
    }


def compact(routes: ArrayLike, experts: int) -> Routes:
    """Returns routes in the smallest integer type that can index this many experts."""
    compacted: Routes = np.asarray(routes).astype(np.min_scalar_type(experts - 1))
    return compacted


class RouteRecorder:
    """Records the experts that the routers chose in the model's last forward pass."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._experts = [block.experts for block in expert_blocks(model).values()]
        self._chosen: dict[nn.Module, Tensor] = {}
        self._hooks = [each.register_forward_pre_hook(self._record) for each in self._experts]

    def _record(self, experts: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self._chosen[experts] = arguments[1]

    def last(self) -> Routes:
        """Returns the chosen experts, [tokens, layers with experts, top k]."""
        chosen = torch.stack([self._chosen[experts] for experts in self._experts], dim=1)
        return compact(chosen.cpu(), self._experts[0].num_experts)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class RouteForcer:
    """Makes the routers choose given experts.

    Only the top-k choice is replaced, so a router still computes the gate weights, and learns.
    `routes` must stay as they are until after backward, which runs checkpointed layers again.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.routes: Tensor | None = None  # None: the routers choose
        self._model = model
        self._blocks = list(expert_blocks(model).values())
        for index, block in enumerate(self._blocks):
            vars(block)["forward"] = partial(self._forward, index, block.forward)

    def force(self, routes: Routes | None) -> None:
        """Sets the experts of the next forward passes. None lets the routers choose again."""
        device = self._model.device
        self.routes = None if routes is None else torch.tensor(routes, device=device).int()

    def _forward(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.routes is None:
            return forward(*args, **kwargs)
        with _ForcedTopK(self.routes[:, index].long(), self._blocks[index].experts.num_experts):
            return forward(*args, **kwargs)

    @torch.no_grad()
    def check(self) -> None:
        """Raises an `InputError` if this model's routers do not obey.

        Routers differ between architectures, so it forces other experts than they choose, once.
        """
        ids, recorder = torch.arange(1, 4, device=self._model.device), RouteRecorder(self._model)
        try:
            run_plain(self._model, ids, keep=1, use_cache=False)
            others = (recorder.last().astype(int) + 1) % self._blocks[0].experts.num_experts
            self.force(others)
            run_plain(self._model, ids, keep=1, use_cache=False)
            obeys = np.array_equal(recorder.last(), others)
        except (IndexError, KeyError):  # its experts are called in another way
            obeys = False
        finally:
            recorder.close()
            self.force(None)
        if not obeys:
            raise InputError("trainer.routing_replay cannot steer this model's routers")


class _ForcedTopK(TorchFunctionMode):
    """While it is active, a `topk` over the experts' scores returns the `chosen` indices."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        super().__init__()
        self._chosen = chosen
        self._shape = (len(chosen), experts)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Some routers also take a top k of groups of experts, which has another shape.
        is_choice = func in (torch.topk, Tensor.topk) and args[0].shape == self._shape
        if is_choice and result.indices.shape == self._chosen.shape:
            return torch.return_types.topk((args[0].gather(1, self._chosen), self._chosen))
        return result
