"""Records and disturbs the routing of a tiny mixture of experts."""

import copy

import numpy as np
import reference
import torch

from xdapo.model.routing import expert_blocks


class ShiftedRouter(torch.nn.Module):
    """Qwen3-MoE's router written out, but its choice depends only on the token: never its own."""

    def __init__(self, router):
        super().__init__()
        self.weight, self.normalises = router.weight, router.norm_topk_prob

    def forward(self, hidden):
        logits = hidden @ self.weight.T
        chosen = torch.stack([self.ids % 4, (self.ids + 1 + self.ids // 4 % 3) % 4], dim=1)
        gates = logits.softmax(-1).gather(1, chosen)
        return logits, gates / gates.sum(1, keepdim=True) if self.normalises else gates, chosen


def _show_ids(model, _, keywords):
    for block in expert_blocks(model).values():
        block.gate.ids = keywords["input_ids"].flatten()


def with_shifted_routers(model):
    model = copy.deepcopy(model)
    for block in expert_blocks(model).values():
        block.gate = ShiftedRouter(block.gate)
    model.register_forward_pre_hook(_show_ids, with_kwargs=True)
    return model


@torch.no_grad()
def own_routes(model, ids):
    seen = []
    experts = [block.experts for block in expert_blocks(model).values()]
    hooks = [e.register_forward_pre_hook(lambda _, given: seen.append(given[1])) for e in experts]
    model(input_ids=torch.tensor([list(ids)]))
    for hook in hooks:
        hook.remove()
    return torch.stack(seen, dim=1).numpy().astype(np.uint8)


def add_routes(groups, model):
    for prompt, rollout in reference.rows_of(groups):
        rollout.routes = own_routes(model, [*prompt.tolist(), *rollout.ids[:-1].tolist()])
