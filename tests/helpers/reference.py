"""The losses the slow and obvious way: one padded batch, whole logits, none of xdapo's code."""

import copy
import math
import statistics

import pytest
import torch


def padded_scores(model, rows, value_head=None):
    """Returns each (prompt, rollout)'s log-probs, entropies, values and rollout log-probs."""
    sequences = [[*prompt.tolist(), *rollout.ids.tolist()] for prompt, rollout in rows]
    width = max(map(len, sequences))
    batch = torch.tensor([s + [1] * (width - len(s)) for s in sequences], device=model.device)
    mask = torch.tensor(
        [[i < len(s) for i in range(width)] for s in sequences], device=model.device
    )
    output = model(
        input_ids=batch, attention_mask=mask.long(), use_cache=False, output_hidden_states=True
    )
    result = []
    for row, (prompt, rollout) in enumerate(rows):
        places = slice(len(prompt) - 1, len(sequences[row]) - 1)
        logprobs = (output.logits[row, places] / rollout.temperature).log_softmax(-1)
        chosen = logprobs[range(len(logprobs)), rollout.ids.tolist()]
        entropy = -(logprobs.exp() * logprobs).sum(-1)
        values = (
            value_head(output.hidden_states[-1][row, places])[:, 0] if value_head else chosen * 0
        )
        kept = [
            math.isfinite(x) and bool(m)
            for x, m in zip(rollout.logprobs, rollout.mask, strict=True)
        ]
        rollout_logprobs = chosen.new_tensor(rollout.logprobs)
        result.append([x[torch.tensor(kept)] for x in (chosen, entropy, values, rollout_logprobs)])
    return result


def rollouts_of(groups):
    return [rollout for group in groups for rollout in group.rollouts]


def rows_of(groups):
    """Returns each sequence with its prompt. An agent's rollout may have several."""
    return [
        (sequence.own_prompt.ids if sequence.own_prompt else group.problem.prompt, sequence)
        for group in groups
        for rollout in group.rollouts
        for sequence in (rollout, *rollout.later_sequences)
    ]


def normalised(rewards):
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    return [(r - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6) for r in rewards]


def advantages_of(groups, kind):
    by_group = [[rollout.verdict.reward for rollout in group.rollouts] for group in groups]
    if kind == "batch":
        return normalised([reward for rewards in by_group for reward in rewards])
    if kind == "group":
        return [advantage for rewards in by_group for advantage in normalised(rewards)]
    return [
        reward - statistics.mean(rewards[:n] + rewards[n + 1 :] if kind == "rloo" else rewards)
        for rewards in by_group
        for n, reward in enumerate(rewards)
    ]


def gae(values, reward, critic):
    advantages, following, total = [], None, 0.0
    for value in reversed(values):
        error = (reward if following is None else critic.gamma * following) - value
        total = error + critic.gamma * critic.lam * total
        advantages.insert(0, total)
        following = value
    return advantages


def importance(log_ratio, config):
    if config.tis_cap is None:
        return 1.0
    weight = math.exp(max(-20, min(20, log_ratio)))
    if weight <= config.tis_cap:
        return weight
    return 0.0 if config.tis_mode == "mask" else config.tis_cap


def clipped_loss(log_ratio, advantage, config):
    ratio = torch.exp(torch.clamp(log_ratio, -20, 20))
    clipped = torch.clamp(ratio, 1 - config.clip_low, 1 + config.clip_high)
    loss = max(-advantage * ratio, -advantage * clipped)
    if advantage < 0 and config.dual_clip is not None and loss > -config.dual_clip * advantage:
        loss = -config.dual_clip * advantage + 0 * log_ratio
    return loss


def token_loss(new, old, rollout_logprobs, advantage, config):
    return clipped_loss(new - old, advantage, config) * importance(old - rollout_logprobs, config)


def kl(x, estimator):
    if estimator == "k1":  # the value x, with the slope x
        return x.detach() + x.detach() * (x - x.detach())
    y = torch.clamp(-x, -20, 20)
    k3 = torch.clamp(torch.exp(y.double()) - y - 1, -10, 10).float()
    return {"abs": x.abs(), "k2": x * x / 2, "k3": k3}[estimator]


def reinforce(new, old, advantages):
    """A user's own loss. It has a gradient even where the advantage is zero."""
    return -(advantages + 0.5) * new + (new - old).mean().square()


def token_losses(now, before, frozen, advantage, reward, config, taught=None, coef=0):
    (new, entropy, values, rollout_logprobs), (old, _, old_values, _) = now, before
    old = rollout_logprobs if config.old_logprobs == "engine" else old
    advantages = [advantage] * len(new)
    if config.critic:
        advantages = gae(old_values.tolist(), reward, config.critic)
    returns = [value + a for value, a in zip(old_values, advantages, strict=True)]
    if coef:
        gaps = (taught[0] - old).tolist()
        advantages = [a + coef * gap for a, gap in zip(advantages, gaps, strict=True)]
    losses = []
    for t, a in enumerate(advantages):
        if callable(config.type):
            loss = config.type(new, old, new.new_tensor(advantages))[t]
        elif config.type == "cispo":
            ratio = math.exp(new[t].item() - old[t].item())
            loss = -max(1 - config.clip_low, min(1 + config.clip_high, ratio)) * a * new[t]
        else:
            log_ratio = (new - old).mean() if config.type == "gspo" else new[t] - old[t]
            if config.type == "gspo" and coef:  # the paper's form for an advantage of each token
                log_ratio = log_ratio.detach() + new[t] - new[t].detach()
            loss = clipped_loss(log_ratio, a, config)
        gap = (
            (old - rollout_logprobs).sum()
            if config.tis_level == "sequence"
            else old[t] - rollout_logprobs[t]
        )
        loss = loss * importance(gap.item(), config)
        if config.kl_coef:
            loss = loss + config.kl_coef * kl(new[t] - frozen[0][t], config.kl_estimator)
        if config.entropy_coef:
            loss = loss - config.entropy_coef * entropy[t]
        if config.critic:
            loss = loss + config.critic.coef * (values[t] - returns[t]) ** 2
        losses.append(loss)
    return losses


def update_loss(
    model,
    old_model,
    groups,
    config,
    mask_cut_off=False,
    *,
    frozen=None,
    heads=(None, None),
    batch=None,
    max_tokens=40,
    teacher=None,
    coef=0,
):
    """Returns the loss of an update on `groups`.

    `heads` are the critic's, now and before the step. `batch` is the step's, if it is larger.
    """
    rows, batch = rows_of(groups), batch or groups
    advantages = dict(zip(rollouts_of(batch), advantages_of(batch, config.advantage), strict=True))
    with torch.no_grad():
        olds = padded_scores(old_model, rows, heads[1])
        frozens = padded_scores(frozen, rows) if frozen else olds
        taught = iter(padded_scores(teacher, rows) if teacher else olds)
    scores = zip(padded_scores(model, rows, heads[0]), olds, frozens, strict=True)
    responses = []
    for rollout in rollouts_of(groups):
        tokens = []
        for _ in range(1 + len(rollout.later_sequences)):
            tokens += token_losses(
                *next(scores),
                advantages[rollout],
                rollout.verdict.reward,
                config,
                next(taught),
                coef,
            )
        if not (mask_cut_off and rollout.finish == "length"):
            responses.append(tokens)
    if config.type in ("grpo", "gspo"):
        return sum(sum(tokens) / len(tokens) for tokens in responses) / len(responses)
    count = len(responses) * max_tokens if config.type == "dr_grpo" else sum(map(len, responses))
    return sum(sum(tokens) for tokens in responses) / count


def trained(*modules):
    return [p for module in modules if module for p in module.parameters() if p.requires_grad]


def check_updates(
    start, groups, config, updates, metrics, tolerance=1e-5, frozen=None, teacher=None
):
    """Checks one step. `updates` are the trainer's weights and raw gradient at each update."""
    if "linear_attention" in (getattr(start.config, "layer_types", None) or ()):
        tolerance = max(tolerance, 2e-4)  # noise in the weights' last bit moves it by 4e-5
    size = len(groups) // config.trainer.updates
    parts = [groups[n * size : (n + 1) * size] for n in range(config.trainer.updates)]
    first_head = torch.nn.Linear(start.config.hidden_size, 1) if config.loss.critic else None
    for parameter in trained(first_head):
        parameter.data.zero_()
    assert updates[0][0].equal(flat(trained(start, first_head)))
    norms, losses = [], []
    for (weights, ours), part in zip(updates, parts * config.trainer.passes, strict=True):
        model, head = copy.deepcopy((start, first_head))
        torch.nn.utils.vector_to_parameters(weights, trained(model, head))
        loss = update_loss(
            model,
            start,
            part,
            config.loss,
            bool(config.overlong),
            frozen=frozen,
            heads=(head, first_head),
            batch=groups,
            teacher=teacher,
            coef=config.teacher.coef if teacher else 0,
        )
        expected = gradient(model, loss, head)
        assert (ours - expected).norm() <= tolerance * expected.norm()
        norms.append(expected.norm().item())
        losses.append(loss.item())
    assert max(norms) > 0
    assert metrics["train/grad_norm"] == pytest.approx(statistics.mean(norms), rel=10 * tolerance)
    assert metrics["train/loss"] == pytest.approx(statistics.mean(losses), tolerance, tolerance)


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])


def gradient(model, loss, head=None):
    return flat(torch.autograd.grad(loss, trained(model, head), materialize_grads=True))


def relative_error(ours, expected):
    assert expected.norm() > 0
    return ((ours - expected).norm() / expected.norm()).item()
