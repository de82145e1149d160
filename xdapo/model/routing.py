"""Reads which experts a mixture's routers choose, and makes them choose given ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xdapo.errors import InputError
from xdapo.model.backbone import decoder_layers, run_plain
from xdapo.types import Routes


def expert_blocks(model: Any) -> dict[int, Any]:
    """By layer: the modules that hold a router and its experts."""
    return {
        index: module
        for index, layer in enumerate(decoder_layers(model))
        for module in layer.modules()
        if hasattr(getattr(module, "experts", None), "num_experts")
    }


def compact(routes: Any, experts: int) -> Routes:
    compacted: Routes = np.asarray(routes).astype(np.min_scalar_type(experts - 1))
    return compacted


class RouteRecorder:
    """Keeps the choices of the model's last forward pass."""

    def __init__(self, model: Any) -> None:
        self._experts = [block.experts for block in expert_blocks(model).values()]
        self._chosen: dict[nn.Module, Tensor] = {}
        self._hooks = [each.register_forward_pre_hook(self._note) for each in self._experts]

    def _note(self, experts: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self._chosen[experts] = arguments[1]

    def last(self) -> Routes:
        chosen = torch.stack([self._chosen[experts] for experts in self._experts], dim=1)
        return compact(chosen.cpu(), self._experts[0].num_experts)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class RouteForcer:
    """Replaces only a router's top-k choice, so the gate weights stay its own and it learns.

    `routes` must stay as they are until after backward, which runs checkpointed layers again.
    """

    def __init__(self, model: Any) -> None:
        self.routes: Tensor | None = None  # None: the routers choose
        self._model = model
        self._blocks = list(expert_blocks(model).values())
        for index, block in enumerate(self._blocks):
            vars(block)["forward"] = partial(self._forward, index, block.forward)

    def force(self, routes: Routes | None) -> None:
        device = self._model.device
        self.routes = None if routes is None else torch.tensor(routes, device=device).int()

    def _forward(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.routes is None:
            return forward(*args, **kwargs)
        with _ForcedTopK(self.routes[:, index].long(), self._blocks[index].experts.num_experts):
            return forward(*args, **kwargs)

    @torch.no_grad()
    def check(self) -> None:
        """Routers differ, so it is tried once, with other experts than their own choice."""
        ids, recorder = torch.arange(1, 4, device=self._model.device), RouteRecorder(self._model)
        try:
            run_plain(self._model, ids, 1, use_cache=False)
            others = (recorder.last().astype(int) + 1) % self._blocks[0].experts.num_experts
            self.force(others)
            run_plain(self._model, ids, 1, use_cache=False)
            obeys = np.array_equal(recorder.last(), others)
        except (IndexError, KeyError):  # its experts are called in another way
            obeys = False
        finally:
            recorder.close()
            self.force(None)
        if not obeys:
            raise InputError("trainer.routing_replay cannot steer this model's routers")


class _ForcedTopK(TorchFunctionMode):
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
