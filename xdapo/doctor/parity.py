"""Checks the trainer against transformers and autograd, and the engine against the trainer."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from transformers import PreTrainedModel

from xdapo.config import Embedded, PolicyLoss, Trainer
from xdapo.doctor import workloads
from xdapo.doctor.machine import CheckResult, Target
from xdapo.doctor.workloads import TINY, TINY_MOE, Sizes, hf_logprobs, random_model
from xdapo.engine.embedded.backend import choose_model_runner
from xdapo.engine.embedded.model_runner import PagedRunner
from xdapo.engine.embedded.scheduler import EmbeddedScheduler
from xdapo.errors import RunError
from xdapo.kernels.compare import Comparison
from xdapo.trainer.packing import Pack, fill_packs
from xdapo.trainer.samples import Sample
from xdapo.trainer.worker import TrainWorker

_PACK_TOKENS = 256
_LOSS = PolicyLoss(tis_cap=None, chunk_tokens=64)
# After one update with these, Adam's first moment is the gradient itself.
_TRAINER = Trainer(
    pack_tokens=_PACK_TOKENS, betas=(0.0, 0.9), max_grad_norm=None, offload_optimizer=True
)


def start_trainer(
    model: PreTrainedModel, trainer: Trainer, loss: PolicyLoss, target: Target
) -> TrainWorker:
    """Returns a worker on the fast path. What would be a warning in a run is an error here."""
    worker = TrainWorker(model, trainer, loss, target.dtype, model_config=target.settings)
    if worker.policy.kernels.fell_back or not worker.policy.packs_sequences:
        raise RunError("the trainer fell back to a slower path, for the cause in its warning")
    return worker


def check_gradient(target: Target) -> CheckResult:
    """Compares the gradient of packed, checkpointed and chunked training with autograd's."""
    dense, mixture = (_compare_gradients(sizes, target) for sizes in (TINY, TINY_MOE))
    return dense.ok and mixture.ok, f"dense: {dense}; mixture of experts: {mixture}"


def _compare_gradients(sizes: Sizes, target: Target) -> Comparison:
    """Returns the trainer's error against fp64, beside autograd's own in the target's dtype."""
    samples = workloads.random_group(sizes, 0, 20, (1, 150, 33, 70))
    samples += workloads.random_group(sizes, 1, 100, (2, 3, 5, 8, 13, 21))
    worker = start_trainer(random_model(sizes, target.device), _TRAINER, _LOSS, target)
    worker.step([fill_packs(samples, _PACK_TOKENS)], lr=1e-6)
    gradient = parameters_to_vector(worker.optimizer.tensors()["exp_avg"].values())
    exact = _reference_gradient(_reference_model(sizes, target, torch.float64), samples)
    rounded = _reference_gradient(_reference_model(sizes, target, target.dtype), samples)
    return Comparison(
        error=float((gradient - exact).norm() / exact.norm()),
        floor=float((rounded - exact).norm() / exact.norm()),
    )


def _reference_model(sizes: Sizes, target: Target, dtype: torch.dtype) -> PreTrainedModel:
    """Returns the same weights in transformers' eager implementation. Buffers stay in fp32."""
    model = random_model(sizes, target.device)
    model.set_attn_implementation("eager")
    if "num_experts" in sizes:
        model.set_experts_implementation("eager")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def _reference_gradient(model: PreTrainedModel, samples: list[Sample]) -> Tensor:
    """Returns autograd's policy gradient, which is the clipped loss's at a ratio of one."""
    terms = [-s.advantage * s.loss_weight * hf_logprobs(model, s).sum() for s in samples]
    gradients = torch.autograd.grad(terms, list(model.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients]).float().cpu()


def check_engine(target: Target) -> CheckResult:
    """Compares the log-probs that the embedded engine samples with to the trainer's."""
    model = random_model(TINY, target.device)
    worker = start_trainer(model, _TRAINER, _LOSS, target)
    runner = choose_model_runner(model, Embedded(max_requests=8), 128, model_config=target.settings)
    if not isinstance(runner, PagedRunner):
        return False, "the engine fell back to one sequence at a time"
    prompts = [workloads.random_ids(TINY, length, seed=length) for length in (5, 70)]
    samples = workloads.generate(EmbeddedScheduler(runner, str), prompts, (3, 9, 20))
    rollout_logprobs = np.concatenate([sample.rollout.logprobs for sample in samples])
    gap = float(np.abs(rollout_logprobs - worker.logprobs(Pack(samples))).mean())
    result = Comparison(gap, rounding_gap(target, samples))
    detail = f"mean log-prob gap {gap:.1e}, where rounding alone gives {result.floor:.1e}"
    if target.device.type == "cuda" and not runner.uses_graphs:
        return False, f"CUDA graphs are off, for the cause in the warning; {detail}"
    return result.ok, detail


@torch.no_grad()
def rounding_gap(target: Target, samples: list[Sample]) -> float:
    """Returns how far the tiny model's log-probs in the target's dtype are from those in fp64."""
    models = (_reference_model(TINY, target, dtype) for dtype in (torch.float64, target.dtype))
    exact, rounded = (torch.cat([hf_logprobs(model, s) for s in samples]) for model in models)
    return float((exact - rounded).abs().mean())
