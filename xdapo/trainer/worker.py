"""The train worker: one step of optimizer updates, alone or as one of the ranks under FSDP2."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import PreTrainedModel

from xdapo.algo.advantages import gae
from xdapo.algo.loss import LossInputs, policy_loss
from xdapo.algo.terms import AdvantageTerm, add_terms, frozen_models
from xdapo.config import LoRA, Model, PolicyLoss, Trainer
from xdapo.errors import RunError
from xdapo.kernels.fallback import choose_path
from xdapo.kernels.forwards import patch_forwards
from xdapo.kernels.selection import select_kernels
from xdapo.model.backbone import decoder_layers
from xdapo.model.lora import adapted_layers
from xdapo.model.stored_weights import StoredWeights
from xdapo.model.weights import saved_buffers
from xdapo.trainer.activations import checkpointing, enable_checkpointing
from xdapo.trainer.checkpoint_io import (
    BUFFERS_FILE,
    Saved,
    has_room_for_copy,
    load_shard,
    local_shard,
    save_files,
    shard_file,
)
from xdapo.trainer.export import export_adapter, export_model
from xdapo.trainer.forward import Policy, PolicyOutput
from xdapo.trainer.frozen import frozen_logprobs, load_frozen
from xdapo.trainer.fsdp import full_weights, reshard, shard
from xdapo.trainer.optimizer import MasterOptimizer
from xdapo.trainer.packing import Pack
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.trainer.perf import FlopCounter, peak_flops, peak_memory, profiled
from xdapo.trainer.rank_assignment import PacksByUpdate
from xdapo.trainer.reference import frozen_copy, reference_logprobs
from xdapo.trainer.samples import Sample
from xdapo.trainer.stats import StepStats
from xdapo.types import Floats, Generation, Rollout
from xdapo.utils.process import release_freed_memory

_MAX_NON_FINITE = 3  # updates in a row
_REFERENCE = "reference"
_OUT_OF_MEMORY = (
    "training ran out of GPU memory. Lower trainer.pack_tokens, raise trainer.checkpointed_layers, "
    "or set trainer.offload_optimizer=true, and launch again to resume."
)

log = logging.getLogger(__name__)


class TrainWorker:
    """Holds one rank's model and optimizer, and trains them on that rank's microbatches.

    Given `dims`, it shards the model with FSDP2, and every rank must then make the same calls in
    the same order. Without them it trains on one device.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        config: Trainer,
        loss: PolicyLoss,
        dtype: torch.dtype,
        dims: ParallelDims | None = None,
        is_abandoned: Callable[[], bool] = lambda: False,  # ends a step at its next pack
        device: torch.device | None = None,  # without `dims`: where to move the model to compute
        *,
        model_config: Model | None = None,  # for the choice of kernels
        logs: Path | None = None,  # the folder that a profile goes to
        terms: Sequence[AdvantageTerm] = (),
        stored: StoredWeights | None = None,  # of a model on the meta device, to be sharded
    ) -> None:
        self.version = 0  # of the weights: the number of finished steps
        self.has_learnt = False  # whether any update of the run had a finite, nonzero gradient
        self._model = model
        self._config = config
        self._loss = loss
        self._dtype = dtype
        self._dims = dims or ParallelDims(device or model.device)
        self._is_abandoned = is_abandoned
        self._logs = logs
        self._terms = terms
        self._is_sharded = dims is not None
        self._flops = FlopCounter(model)
        self._non_finite_in_a_row = 0
        self._has_updated_this_step = False  # if so, the weights are between two versions

        group = self._dims.sequence_parallel_group
        self._reference = None  # of the KL. Under LoRA it is the base model, and needs no copy.
        if loss.kl_coef and not adapted_layers(model):
            without_critic = loss.replace(critic=None)
            self._reference = Policy(
                frozen_copy(model, dtype), without_critic, config.pack_tokens, group
            )
        self._checkpointed = enable_checkpointing(model) if config.activation_checkpointing else []
        self.policy = Policy(
            model, loss, config.pack_tokens, group, replays_routes=config.routing_replay
        )
        if dims:
            for policy in self._own_policies:
                shard(policy, dims, dtype, config.offload, stored)
        self.optimizer = self._make_optimizer()
        if device:  # only now, when what is left to move is the working copy
            for policy in self._own_policies:
                policy.to(device)
        self._frozen_models = {
            name: load_frozen(section, config, loss, dtype, self._dims, self._is_sharded)
            for name, section in frozen_models(terms).items()
        }
        self._choose_kernels(model_config or Model())
        self._release_model()
        self._limit_checkpointing()
        if config.compile:
            _compile(model)

    @property
    def packs_sequences(self) -> bool:
        """Whether a microbatch may hold several samples.

        A sharded model on the fallback gathers its weights for each, so ranks need equally many.
        """
        policies = self._policies if self._is_sharded else [self.policy]
        return all(policy.packs_sequences for policy in policies)

    def step(self, packs_by_update: PacksByUpdate, lr: float) -> StepStats:
        """Makes one step's updates, and measures them."""
        device = self._dims.device
        with _caches_emptied(device), self._using_kernels(), self._profiled():
            started = time.perf_counter()
            try:
                self.optimizer.allocate()
                stats = self._run_updates(packs_by_update, lr)
            except torch.OutOfMemoryError as error:
                raise RunError(f"{_OUT_OF_MEMORY}\n{error}") from error
            stats.seconds, stats.peak_bytes = time.perf_counter() - started, peak_memory(device)
        if rated := peak_flops(device, self._dtype):
            stats.peak_flops = rated * self._config.sequence_parallel
        return stats

    def _run_updates(self, packs_by_update: PacksByUpdate, lr: float) -> StepStats:
        """Computes the frozen models' and old log-probs, then makes each update `passes` times."""
        stats, all_packs = StepStats(), _flatten(packs_by_update)
        stats.packs = sum(bool(pack.samples) for pack in all_packs)
        stats.tokens = sum(pack.tokens for pack in all_packs) * self._config.passes
        stats.flops = sum(map(self._flops.count, all_packs)) * self._config.passes
        try:
            frozen_scores = {pack: self._score_with_frozen_models(pack) for pack in all_packs}
            old_outputs: dict[Pack, PolicyOutput] = {}
            if self._loss.old_logprobs == "trainer" or self._loss.critic:
                # The first update needs no such pass: it runs on the old weights anyway.
                with torch.no_grad():
                    for pack in _flatten(packs_by_update[1:]):
                        old_outputs[pack] = self.policy(self._begin_pack(pack))
            stats.forward_tokens = sum(
                pack.tokens * (len(frozen_scores[pack]) + (pack in old_outputs))
                for pack in all_packs
            )

            for packs in chain.from_iterable(repeat(packs_by_update, self._config.passes)):
                if packs is None:
                    stats.skipped_updates += 1
                    continue
                for pack in packs:
                    self._forward_backward(pack, old_outputs, frozen_scores[pack], stats)
                started = time.perf_counter()
                stats.end_update(self._optimizer_step(lr))
                stats.optimizer_s += time.perf_counter() - started
        finally:
            self._release_model()
        self.version += 1
        self._has_updated_this_step = False
        return stats

    def _score_with_frozen_models(self, pack: Pack) -> dict[str, Tensor]:
        """Returns a pack's log-probs under each frozen model and the KL's reference, by name."""
        scores = {
            name: frozen_logprobs(policy, self._begin_pack(pack))
            for name, policy in self._frozen_models.items()
        }
        if self._loss.kl_coef:
            started_pack = self._begin_pack(pack)
            scores[_REFERENCE] = reference_logprobs(self.policy, self._reference, started_pack)
        return scores

    def _forward_backward(
        self,
        pack: Pack,
        old_outputs: dict[Pack, PolicyOutput],
        frozen_scores: dict[str, Tensor],
        stats: StepStats,
    ) -> None:
        """Accumulates a pack's gradient. In a step's first update it also fills `old_outputs`."""
        with checkpointing(self._checkpointed):
            output: PolicyOutput = self.policy(self._begin_pack(pack))
        if not pack.samples:  # this rank only takes part in the others' collectives
            (0 * (output.logprobs + output.values).sum()).backward()
            return
        if not self._has_updated_this_step:
            old_outputs.setdefault(pack, PolicyOutput(*(tensor.detach() for tensor in output)))
        old_output = old_outputs.get(pack)
        inputs = _loss_inputs(self._loss, pack, output, old_output, frozen_scores.get(_REFERENCE))
        inputs, reported = add_terms(self._terms, inputs, frozen_scores)
        result = policy_loss(self._loss, inputs)
        result.terms.update(reported)
        (result.loss * self._dims.world_size).backward()  # FSDP averages, where we need the sum
        versions = pack.per_token(lambda sample: sample.rollout.token_versions())
        is_fresh = torch.as_tensor(versions == self.version, device=output.logprobs.device)
        stats.add_pack(inputs, result, old_output.logprobs if old_output else None, is_fresh)

    def _optimizer_step(self, lr: float) -> float:
        """Applies the accumulated gradient, unless it is not finite, and returns its norm."""
        reshard(self.policy)
        self._has_updated_this_step = True
        norm = self.optimizer.step(lr)
        if math.isfinite(norm):
            self._non_finite_in_a_row = 0
            if norm > 0:
                self.has_learnt = True
            return norm
        self._non_finite_in_a_row += 1
        log.warning("step %d: skipped an update whose gradient is not finite", self.version + 1)
        if self._non_finite_in_a_row == _MAX_NON_FINITE:
            raise RunError(f"the gradient was not finite in {_MAX_NON_FINITE} updates in a row")
        return norm

    def _begin_pack(self, pack: Pack) -> Pack:
        """Raises if the step is abandoned, and otherwise returns the pack to run.

        An empty pack becomes a dummy, since a rank with no work must still join the collectives.
        """
        if self._dims.any(self._is_abandoned()):
            raise RunError("the step was abandoned")
        return pack if pack.samples else _dummy_pack()

    @torch.no_grad()
    def logprobs(self, pack: Pack) -> Floats:
        """Returns the log-prob of each unmasked token of a pack, under the current weights."""
        with self._using_kernels():
            logprobs: Floats = self.policy(self._begin_pack(pack)).logprobs.cpu().numpy()
        self._release_model()
        return logprobs

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights to sync to the engines: gathered, in the compute dtype, and merged."""
        return full_weights(self._model, self._dtype, self._dims.device)

    def has_room_for_copy(self) -> bool:
        """Returns whether there is host memory for a save in the background."""
        by_kind = self.optimizer.tensors().values()
        size = sum(rows.nbytes for tensors in by_kind for rows in tensors.values())
        return has_room_for_copy(size, self._dims)

    def save(self, folder: Path, version: int, in_background: bool = False) -> Future[Saved] | None:
        """Starts to write this rank's shard of the weights and moments into a checkpoint's folder.

        Training may go on once it returns. If the weights are no longer those of `version`, it
        writes nothing and returns None.
        """
        if self._has_updated_this_step or self.version != version:
            return None
        by_kind = self.optimizer.tensors().items()
        files = {shard_file(kind, self._dims.rank): tensors for kind, tensors in by_kind}
        if self._dims.rank == 0 and (buffers := saved_buffers(self._model)):
            # They never change, but with them an export needs nothing of the base model.
            files[BUFFERS_FILE] = {name: local_shard(buffer) for name, buffer in buffers.items()}
        state = {
            "ranks": self._dims.world_size,
            "version": version,
            "updates": self.optimizer.updates,
            "has_learnt": self.has_learnt,
            "non_finite": self._non_finite_in_a_row,
        }
        return save_files(folder, files, state, in_background)

    def restore(self, folder: Path, state: dict[str, Any], weights_only: bool = False) -> None:
        """Loads a checkpoint's weights and moments. Call it before the first step."""
        self.version, self.optimizer.updates = state["version"], state["updates"]
        self.has_learnt, self._non_finite_in_a_row = state["has_learnt"], state["non_finite"]
        for kind, tensors in self.optimizer.tensors(weights_only).items():
            paths = [folder / shard_file(kind, rank) for rank in range(state["ranks"])]
            load_shard(paths, tensors, self.optimizer.shapes, self._dims)
        self.optimizer.refresh_model()

    def export(
        self, folder: Path, lora: LoRA | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        """Writes the model in `dtype`, or only its adapter, in the Hugging Face format."""
        with self.optimizer.masters_in_model():
            if lora and lora.export == "adapter":
                export_adapter(self._model, folder, self._dims)
            else:
                export_model(self._model, folder, self._dims, dtype)

    @property
    def _own_policies(self) -> list[Policy]:
        return [self.policy, self._reference] if self._reference else [self.policy]

    @property
    def _policies(self) -> list[Policy]:
        return [*self._own_policies, *self._frozen_models.values()]

    def _make_optimizer(self) -> MasterOptimizer:
        trained = {
            name.removeprefix("model."): weight
            for name, weight in self.policy.named_parameters()
            if weight.requires_grad
        }
        lr_overrides = {}
        if critic := self._loss.critic:
            lr_overrides = {name: critic.lr for name in trained if name.startswith("value_head.")}
        return MasterOptimizer(trained, self._config, self._dtype, self._dims, lr_overrides)

    def _choose_kernels(self, model_config: Model) -> None:
        """Probes each policy, and gives it packing and kernels as far as they match the model."""
        device = self._dims.device
        wanted = ["head"] if self._loss.mode != "eager" else []
        if device.type == "cpu" and not self._config.compile:
            wanted.append("cpu_layers")
        users = [("trainer", policy) for policy in self._own_policies]
        users += self._frozen_models.items()
        # All are selected before any is probed, since flash attention is on for all or for none.
        selected = {
            user: select_kernels(policy.model, model_config.kernels, device, self._dtype, wanted)
            for user, policy in [("trainer", self.policy), *self._frozen_models.items()]
        }
        for user, policy in users:
            policy.packs_sequences, policy.kernels = choose_path(
                user,
                policy.probe,
                selected[user],
                device,
                model_config.allow_fallback,
                self._dims.any,
            )

    def _limit_checkpointing(self) -> None:
        """Applies `trainer.checkpointed_layers`, unless a fused kernel is not in use after all."""
        count = self._config.checkpointed_layers
        if count is None or count >= len(self._checkpointed):
            return
        # On all ranks alike, since a layer that runs again repeats its collectives.
        if self._dims.any(any(policy.kernels.fell_back for policy in self._policies)):
            log.warning("checkpointing every layer, not %d: plain kernels need more memory", count)
        else:
            del self._checkpointed[count:]

    def _release_model(self) -> None:
        """Frees gathered weights, and ends routing replay: the engine may run this very model."""
        for policy in self._policies:
            reshard(policy)
        self.policy.force_routes(None)

    def _using_kernels(self) -> AbstractContextManager[None]:
        forwards = {}
        for policy in self._policies:
            forwards.update(policy.kernels.forwards(policy.model))
        return patch_forwards(forwards)

    def _profiled(self) -> AbstractContextManager[None]:
        step = self.version + 1
        if self._logs and step == self._config.profile_step and self._dims.rank == 0:
            return profiled(self._logs / f"profile-step-{step}.json.gz", self._dims.device)
        return nullcontext()


def _flatten(packs_by_update: PacksByUpdate) -> list[Pack]:
    return [pack for packs in packs_by_update if packs is not None for pack in packs]


def _loss_inputs(
    config: PolicyLoss,
    pack: Pack,
    output: PolicyOutput,
    old_output: PolicyOutput | None,
    ref_logprobs: Tensor | None,
) -> LossInputs:
    """Returns what the loss reads of a pack. With a critic, the advantages are computed here."""

    def per_token(value: Callable[[Sample], ArrayLike]) -> Tensor:
        return output.logprobs.new_tensor(pack.per_token(value))

    lengths = [int(sample.rollout.mask.sum()) for sample in pack.samples]
    rollout_logprobs = per_token(lambda sample: sample.rollout.logprobs)
    old_logprobs = rollout_logprobs
    if old_output and config.old_logprobs == "trainer":
        old_logprobs = old_output.logprobs
    advantages, value_errors = per_token(lambda sample: sample.advantage), None
    if old_output and config.critic:
        advantages = gae(config.critic, old_output.values, rewards=advantages, lengths=lengths)
        value_errors = output.values - (old_output.values + advantages)
    return LossInputs(
        logprobs=output.logprobs,
        old_logprobs=old_logprobs,
        rollout_logprobs=rollout_logprobs,
        advantages=advantages,
        loss_weights=per_token(lambda sample: sample.loss_weight),
        lengths=lengths,
        entropy=output.entropy,
        ref_logprobs=ref_logprobs,
        value_errors=value_errors,
    )


def _dummy_pack() -> Pack:
    """Returns a pack of one token that has no weight in the loss."""
    token = np.zeros(1, np.int32)
    rollout = Rollout(seed=0, temperature=1.0)
    rollout.extend(Generation(token, np.zeros(1, np.float32), version=0, finish=None))
    return Pack([Sample(group=0, prompt=token, rollout=rollout, advantage=0.0, loss_weight=0.0)])


def _compile(model: PreTrainedModel) -> None:
    """Compiles the norms and MLPs. Attention is left out: its segments differ in every pack."""
    for layer in decoder_layers(model):
        for name, child in layer.named_children():
            if name == "mlp" or name.endswith("norm"):
                child.compile(dynamic=True)


@contextmanager
def _caches_emptied(device: torch.device) -> Iterator[None]:
    """Gives the allocator's free memory back before and after the block.

    The free blocks that generation leaves are of the wrong sizes for training, and the reverse.
    """
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        yield
        torch.cuda.empty_cache()
    else:
        release_freed_memory()
        yield
        release_freed_memory()
