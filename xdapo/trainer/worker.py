"""The train worker: one step of optimizer updates, alone or as one of the ranks under FSDP2."""

import ctypes
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xdapo.algo.advantages import gae
from xdapo.algo.loss import LossInputs, policy_loss
from xdapo.config import LoRA, Model, PolicyLoss, Trainer
from xdapo.errors import RunError
from xdapo.kernels.fallback import choose_path
from xdapo.kernels.forwards import using
from xdapo.kernels.selection import select_kernels
from xdapo.model.backbone import decoder_layers
from xdapo.model.lora import adapted_layers
from xdapo.trainer.activations import checkpointing, enable_checkpointing
from xdapo.trainer.export import export_adapter, export_model
from xdapo.trainer.forward import Policy, Scores
from xdapo.trainer.optimizer import MasterOptimizer
from xdapo.trainer.packing import Pack
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.trainer.perf import FlopCounter, peak_flops, peak_memory, profiled
from xdapo.trainer.rank_assignment import RankMicrobatches
from xdapo.trainer.reference import frozen_copy, reference_logprobs
from xdapo.trainer.samples import Sample
from xdapo.trainer.sharding import reshard, shard, whole_weights
from xdapo.trainer.shards import load_rows, save_rows, shard_file
from xdapo.trainer.stats import StepStats
from xdapo.types import Floats, Generation, Rollout

_MAX_NON_FINITE = 3  # updates in a row
_OUT_OF_MEMORY = (
    "training ran out of GPU memory. Lower trainer.pack_tokens, raise trainer.checkpointed_layers, "
    "or set trainer.offload_optimizer=true, and launch again to resume."
)

log = logging.getLogger(__name__)


class TrainWorker:
    """With `ranks` it shards the model, and all of them must make the same calls."""

    def __init__(
        self,
        model: Any,
        config: Trainer,
        loss: PolicyLoss,
        dtype: torch.dtype,
        ranks: ParallelDims | None = None,
        is_abandoned: Callable[[], bool] = lambda: False,  # ends a step at its next pack
        device: torch.device | None = None,  # without `ranks`: where to compute, if not where it is
        *,
        settings: Model | None = None,  # for the choice of kernels
        logs: Path | None = None,  # where a profile goes
    ) -> None:
        self.version = 0
        self.has_learnt = False  # whether any update had a gradient
        self._model = model
        self._config = config
        self._loss = loss
        self._dtype = dtype
        self._ranks = ranks or ParallelDims(device or model.device)
        self._is_abandoned = is_abandoned
        self._logs = logs
        self._flops = FlopCounter(model)
        self._non_finite = 0
        self._is_mid_step = False  # whether the weights are those of no version
        self._frozen = None  # the KL reference, unless that is the base under the adapters
        if loss.kl_coef and not adapted_layers(model):
            frozen, no_critic = frozen_copy(model, dtype), loss.replace(critic=None)
            self._frozen = Policy(frozen, no_critic, config.pack_tokens, self._ranks.team)
        self._checkpointed = enable_checkpointing(model) if config.activation_checkpointing else []

        self.policy = Policy(
            model, loss, config.pack_tokens, self._ranks.team, config.routing_replay
        )
        for policy in self._policies if ranks else ():
            shard(policy, self._ranks, dtype, config.offload)
        trained = {
            name.removeprefix("model."): weight
            for name, weight in self.policy.named_parameters()
            if weight.requires_grad
        }
        rates = {n: loss.critic.lr for n in trained if loss.critic and n.startswith("value_head.")}
        self.optimizer = MasterOptimizer(trained, config, dtype, self._ranks, rates)
        if device:  # only now, when what is left to move is the working copy
            for policy in self._policies:
                policy.to(device)
        self._choose_kernels(settings or Model())
        self._release()
        self._limit_checkpointing()
        if config.compile:
            _compile(model)

    def _choose_kernels(self, settings: Model) -> None:
        device = self._ranks.device
        wanted = ["head"] if self._loss.mode != "eager" else []
        if device.type == "cpu" and not self._config.compile:
            wanted.append("cpu_layers")
        kernels = select_kernels(self._model, settings.kernels, device, self._dtype, wanted)
        for policy in self._policies:
            policy.packs_sequences, policy.kernels = choose_path(
                "trainer", policy.probe, kernels, device, settings.allow_fallback, self._ranks.any
            )

    def _limit_checkpointing(self) -> None:
        count = self._config.checkpointed_layers
        if count is None or count >= len(self._checkpointed):
            return
        # On all ranks alike, since a layer that runs again repeats its collectives.
        if self._ranks.any(self.policy.kernels.fell_back):
            log.warning("checkpointing every layer, not %d: plain kernels need more memory", count)
        else:
            del self._checkpointed[count:]

    @property
    def _policies(self) -> list[Policy]:
        return [self.policy, self._frozen] if self._frozen else [self.policy]

    def _release(self) -> None:
        for policy in self._policies:
            reshard(policy)
        self.policy.force_routes(None)  # the engine may run this very model

    def _using_kernels(self) -> AbstractContextManager[None]:
        each = (policy.kernels.forwards(policy.model) for policy in self._policies)
        return using({module: forward for own in each for module, forward in own.items()})

    def _profiled(self) -> AbstractContextManager[None]:
        step = self.version + 1
        if self._logs and step == self._config.profile_step and self._ranks.rank == 0:
            return profiled(self._logs / f"profile-step-{step}.json.gz", self._ranks.device)
        return nullcontext()

    def step(self, microbatches: RankMicrobatches, lr: float) -> StepStats:
        """Makes one step's updates, and measures them."""
        device = self._ranks.device
        with _caches_emptied(device), self._using_kernels(), self._profiled():
            started = time.perf_counter()
            try:
                self.optimizer.allocate()
                stats = self._step(microbatches, lr)
            except torch.OutOfMemoryError as error:
                raise RunError(f"{_OUT_OF_MEMORY}\n{error}") from error
            stats.seconds, stats.peak_bytes = time.perf_counter() - started, peak_memory(device)
        if rated := peak_flops(device, self._dtype):
            stats.peak_flops = rated * self._config.sequence_parallel
        return stats

    def _step(self, microbatches: RankMicrobatches, lr: float) -> StepStats:
        stats = StepStats()
        every_pack = [pack for packs in microbatches for pack in packs or ()]
        stats.packs = sum(bool(pack.samples) for pack in every_pack)
        stats.tokens = sum(pack.tokens for pack in every_pack) * self._config.passes
        stats.flops = sum(map(self._flops.count, every_pack)) * self._config.passes
        try:
            kl_packs = every_pack if self._loss.kl_coef else []
            references = {
                pack: reference_logprobs(self.policy, self._frozen, self._begin(pack))
                for pack in kl_packs
            }
            # The first update's old scores are its own new ones: only later ones need a pass.
            needs_old = self._loss.old_logprobs == "trainer" or self._loss.critic
            later = (
                [pack for packs in microbatches[1:] for pack in packs or ()] if needs_old else []
            )
            with torch.no_grad():
                old = {pack: self.policy(self._begin(pack)) for pack in later}
            stats.forward_tokens = sum(pack.tokens for pack in [*kl_packs, *later])
            for packs in microbatches * self._config.passes:
                if packs is None:
                    stats.skipped += 1
                    continue
                for pack in packs:
                    self._backward(pack, old, references.get(pack), stats)
                started = time.perf_counter()
                stats.end_update(self._apply(lr))
                stats.optimizer_s += time.perf_counter() - started
        finally:
            self._release()
        self.version += 1
        self._is_mid_step = False
        return stats

    @torch.no_grad()
    def logprobs(self, pack: Pack) -> Floats:
        with self._using_kernels():
            values: Floats = self.policy(self._begin(pack)).logprobs.cpu().numpy()
        self._release()
        return values

    def _begin(self, pack: Pack) -> Pack:
        """What to run for it: a rank with no work must still take part in the pass."""
        if self._ranks.any(self._is_abandoned()):
            raise RunError("the step was abandoned")
        return pack if pack.samples else _filler()

    def _backward(
        self, pack: Pack, old: dict[Pack, Scores], reference: Tensor | None, stats: StepStats
    ) -> None:
        with checkpointing(self._checkpointed):
            new: Scores = self.policy(self._begin(pack))
        if not pack.samples:
            (0 * (new.logprobs + new.values).sum()).backward()
            return
        if not self._is_mid_step:
            old.setdefault(pack, Scores(*(values.detach() for values in new)))
        before = old.get(pack)
        inputs = _loss_inputs(self._loss, pack, new, before, reference)
        output = policy_loss(self._loss, inputs)
        (output.loss * self._ranks.count).backward()  # FSDP averages, where we need the sum
        fresh = pack.per_token(lambda sample: sample.rollout.token_versions()) == self.version
        is_fresh = torch.as_tensor(fresh, device=new.logprobs.device)
        stats.add_pack(inputs, output, before.logprobs if before else None, is_fresh)

    def _apply(self, lr: float) -> float:
        """Returns the gradient's norm."""
        reshard(self.policy)
        self._is_mid_step = True
        norm = self.optimizer.step(lr)
        if math.isfinite(norm):
            self._non_finite = 0
            self.has_learnt |= norm > 0
            return norm
        self._non_finite += 1
        log.warning("step %d: skipped an update whose gradient is not finite", self.version + 1)
        if self._non_finite == _MAX_NON_FINITE:
            raise RunError(f"the gradient was not finite in {_MAX_NON_FINITE} updates in a row")
        return norm

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """As the engines compute with them."""
        return whole_weights(self._model, self._dtype, self._ranks.device)

    def save(self, folder: Path, version: int) -> dict[str, Any] | None:
        """Writes this rank's files, unless the weights are no longer those of that version."""
        if self._is_mid_step or self.version != version:
            return None
        files = {}
        for kind, tensors in self.optimizer.tensors().items():
            name = shard_file(kind, self._ranks.rank)
            files[name] = save_rows(folder / name, tensors)
        state = {"ranks": self._ranks.count, "version": version, "updates": self.optimizer.updates}
        state |= {"has_learnt": self.has_learnt, "non_finite": self._non_finite}
        return {"files": files, "trainer": state}

    def restore(self, folder: Path, state: dict[str, Any]) -> None:
        """Loads a checkpoint's weights and moments. Call it before the first step."""
        self.version, self.optimizer.updates = state["version"], state["updates"]
        self.has_learnt, self._non_finite = state["has_learnt"], state["non_finite"]
        for kind, tensors in self.optimizer.tensors().items():
            paths = [folder / shard_file(kind, rank) for rank in range(state["ranks"])]
            load_rows(paths, tensors, self.optimizer.shapes, self._ranks)
        self.optimizer.refresh_model()

    def export(self, folder: Path, lora: LoRA | None = None) -> None:
        write = export_adapter if lora and lora.export == "adapter" else export_model
        with self.optimizer.masters_in_model():
            write(self._model, folder, self._ranks)


def _loss_inputs(
    config: PolicyLoss, pack: Pack, new: Scores, old: Scores | None, reference: Tensor | None
) -> LossInputs:
    def per_token(value: Callable[[Sample], Any]) -> Tensor:
        return new.logprobs.new_tensor(pack.per_token(value))

    lengths = [int(sample.rollout.mask.sum()) for sample in pack.samples]
    advantages, value_errors = per_token(lambda sample: sample.advantage), None
    engine = per_token(lambda sample: sample.rollout.logprobs)
    if old and config.critic:
        advantages = gae(config.critic, old.values, advantages, lengths)
        value_errors = new.values - (old.values + advantages)
    return LossInputs(
        new=new.logprobs,
        old=old.logprobs if old and config.old_logprobs == "trainer" else engine,
        engine=engine,
        advantages=advantages,
        shares=per_token(lambda sample: sample.loss_weight),
        lengths=lengths,
        entropy=new.entropy,
        reference=reference,
        value_errors=value_errors,
    )


def _filler() -> Pack:
    token = np.zeros(1, np.int32)
    rollout = Rollout(seed=0, temperature=1.0)
    rollout.extend(Generation(token, np.zeros(1, np.float32), 0, None))
    return Pack([Sample(0, token, rollout, advantage=0.0, loss_weight=0.0)])


def _compile(model: Any) -> None:
    """Norms and feed-forward blocks. Attention is left out: its segments differ in every pack."""
    for layer in decoder_layers(model):
        for name, child in layer.named_children():
            if name == "mlp" or name.endswith("norm"):
                child.compile(dynamic=True)


@contextmanager
def _caches_emptied(device: torch.device) -> Iterator[None]:
    """Returns freed memory before and after: what generating leaves does not fit training."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        yield
        torch.cuda.empty_cache()
    else:
        trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)
        trim(0)
        yield
        trim(0)
