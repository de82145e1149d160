"""DAPO written the slow and obvious way: one padded batch, whole logits, none of xdapo's code."""

import math
import statistics

import torch


def padded_logprobs(model, rows):
    """For each (prompt, rollout): the log-prob of each response token."""
    sequences = [[*prompt.tolist(), *rollout.ids.tolist()] for prompt, rollout in rows]
    width = max(map(len, sequences))
    batch = torch.tensor([s + [1] * (width - len(s)) for s in sequences], device=model.device)
    mask = torch.tensor(
        [[i < len(s) for i in range(width)] for s in sequences], device=model.device
    )
    logits = model(input_ids=batch, attention_mask=mask.long(), use_cache=False).logits
    result = []
    for row, (prompt, rollout) in enumerate(rows):
        logprobs = (logits[row] / rollout.temperature).log_softmax(-1)
        first = len(prompt) - 1
        result.append([logprobs[first + t, token] for t, token in enumerate(rollout.ids.tolist())])
    return result


def rows_of(groups):
    return [(group.problem.prompt, rollout) for group in groups for rollout in group.rollouts]


def group_advantages(group):
    rewards = [rollout.verdict.reward for rollout in group.rollouts]
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    return [(r - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6) for r in rewards]


def token_loss(new, old, engine, advantage, config):
    ratio = torch.exp(torch.clamp(new - old, -20, 20))
    clipped = torch.clamp(ratio, 1 - config.clip_low, 1 + config.clip_high)
    loss = max(-advantage * ratio, -advantage * clipped)
    if advantage < 0 and config.dual_clip is not None and loss > -config.dual_clip * advantage:
        loss = -config.dual_clip * advantage + 0 * new
    if config.tis_cap is not None:
        loss = loss * min(math.exp(max(-20, min(20, old - engine))), config.tis_cap)
    return loss


def update_loss(model, old_model, groups, config, mask_cut_off=False):
    rows = rows_of(groups)
    advantages = [advantage for group in groups for advantage in group_advantages(group)]
    with torch.no_grad():
        olds = padded_logprobs(old_model, rows)
    responses = []
    for (_, rollout), news, old, advantage in zip(
        rows, padded_logprobs(model, rows), olds, advantages, strict=True
    ):
        if mask_cut_off and rollout.finish == "length":
            continue
        responses.append(
            [
                token_loss(news[t], float(old[t]), float(engine), advantage, config)
                for t, engine in enumerate(rollout.logprobs)
                if math.isfinite(engine)
            ]
        )
    if config.type == "grpo":
        return sum(sum(tokens) / len(tokens) for tokens in responses) / len(responses)
    return sum(sum(tokens) for tokens in responses) / sum(map(len, responses))


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])


def gradient(model, loss):
    parameters = list(model.parameters())
    return flat(torch.autograd.grad(loss, parameters, materialize_grads=True))


def relative_error(ours, expected):
    assert expected.norm() > 0
    return ((ours - expected).norm() / expected.norm()).item()
