"""Estimates the live tensors of one trainer rank, by arithmetic on the model's shape."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from xdapo.config import LoRA, PolicyLoss, Trainer
from xdapo.memory.shape import ModelShape
from xdapo.trainer.moments import SLICE_ELEMENTS

Parts = dict[str, float]  # bytes that are held at one time, by name

# The architectures whose norms, rotary embeddings and MLPs all have a fused form.
FUSED_MODEL_TYPES = frozenset({"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"})

_FP32 = 4  # bytes
_MOMENTS = 2 * _FP32


class FrozenShape(NamedTuple):
    """Describes a frozen model, such as a teacher, that runs on the trainer's devices."""

    shape: ModelShape
    is_offloaded: bool


@dataclass(frozen=True, kw_only=True)
class TrainerMemory:
    """Estimates the bytes that one trainer rank holds at different times.

    A setting that is still None counts as the trainer would take it: as all layers checkpointed,
    and no offload of the moments.
    """

    shape: ModelShape
    trainer: Trainer
    loss: PolicyLoss
    dtype: torch.dtype
    fused: bool  # whether it uses the fused kernels
    fsdp_ranks: int | None = None  # None is one device without FSDP
    lora: LoRA | None = None
    pack_tokens: int | None = None  # if no pack reaches trainer.pack_tokens
    frozen: tuple[FrozenShape, ...] = ()

    def training(self) -> Parts:
        """Returns what the device holds at the peak of a step."""
        itemsize, shape = self.dtype.itemsize, self.shape
        gradients = 0.0 if self.trainer.offload else _FP32 * self._local_parameters
        state = {"weights_and_optimizer": self.at_rest() + gradients, **self.frozen_at_rest()}
        backward = {**state, "activations": self._activations(), "logits": self._head()}
        idle = {**state, "activations": 0.0, "logits": 0.0}
        peaks = [backward]
        if self.fsdp_ranks:
            # FSDP holds the root and two layers whole, one layer's gradients, and the fp32 copy
            # of the last layer's that it is still reducing. The root's own come at the end.
            reduced = 0 if self.lora else itemsize + _FP32
            root = shape.root_parameters
            layer = shape.layer_parameters * (2 * itemsize + reduced)
            backward["gathered_weights"] = root * itemsize + layer
            peaks.append({**idle, "gathered_weights": root * (itemsize + reduced)})
        if self.trainer.offload_optimizer:
            streamed = _MOMENTS * min(self._local_parameters, SLICE_ELEMENTS)
            peaks.append({**idle, "streamed_moments": streamed})
        peaks += [state | self._scoring(model) for model in self.frozen]
        return max(peaks, key=lambda parts: sum(parts.values()))

    def at_rest(self, has_moments: bool = True) -> float:
        """Returns what the device holds between steps. The first step makes the moments."""
        itemsize, offload = self.dtype.itemsize, self.trainer.offload
        if self.fsdp_ranks and offload:
            return 0.0
        has_working_copy = not self.fsdp_ranks and (offload or itemsize < _FP32)
        per_parameter = itemsize if has_working_copy else 0
        if not offload:
            per_parameter += _FP32
            if has_moments and not self.trainer.offload_optimizer:
                per_parameter += _MOMENTS
        return per_parameter * self._local_parameters + self._frozen_bytes

    def frozen_at_rest(self) -> Parts:
        """Returns the part that the frozen models hold on the device at all times, if any."""
        if not self.frozen:
            return {}
        return {"teacher_weights": sum(map(self._resident_bytes, self.frozen))}

    def _resident_bytes(self, model: FrozenShape) -> float:
        if not model.is_offloaded:
            return self._shard_bytes(model.shape)
        return 0.0 if self.fsdp_ranks else model.shape.root_parameters * self.dtype.itemsize

    def _shard_bytes(self, shape: ModelShape) -> float:
        """Returns this rank's bytes of a model that is held in the compute dtype."""
        return shape.parameters * self.dtype.itemsize / (self.fsdp_ranks or 1)

    def _scoring(self, model: FrozenShape) -> Parts:
        """Returns what a frozen model takes to score a pack: about what one layer would save."""
        its, itemsize = replace(self, shape=model.shape), self.dtype.itemsize
        fetched = model.shape.layer_parameters * itemsize if model.is_offloaded else 0
        elements = its._saved_by_layer() + model.shape.hidden
        return {
            "activations": self._local_tokens * elements * itemsize,
            "logits": its._logits(),
            "gathered_weights": its.probe() or fetched,
        }

    def probe(self) -> float:
        """Returns what FSDP gathers to score a few tokens, as it does after each weight sync."""
        if not self.fsdp_ranks:
            return 0.0
        # Weights arrive in a buffer and are copied out of it, while the next layer's arrive.
        root, layer = self.shape.root_parameters, self.shape.layer_parameters
        return float((root + 2 * layer + max(root, layer)) * self.dtype.itemsize)

    def host(self, loads_whole: bool, copies_checkpoint: bool) -> float:
        """Returns the most host memory of rank 0, which also writes the exports.

        With `loads_whole` it reads each model whole, one after another, as one device always does.
        """
        shape, itemsize = self.shape, self.dtype.itemsize
        offloaded = sum(self._shard_bytes(m.shape) for m in self.frozen if m.is_offloaded)
        # Experts are written apart, which takes a second copy of them.
        layer = shape.layer_parameters * (2 if shape.active_experts else 1)
        export = _FP32 * max(layer, shape.vocabulary * shape.hidden)
        copy = self.checkpoint_bytes if copies_checkpoint else 0
        running = self._offloaded_state() + offloaded + export + copy
        if self.fsdp_ranks and not loads_whole:
            return running
        whole = [shape.parameters * (itemsize if self.lora else _FP32)]
        whole += [model.shape.parameters * itemsize for model in self.frozen]
        if not self.fsdp_ranks:  # what is offloaded is the very model that was loaded
            return max(running, whole[0], self._offloaded_state() + sum(whole[1:]))
        return max(running, max(whole) + self._offloaded_state() + offloaded)

    @property
    def checkpoint_bytes(self) -> float:
        """The size of this rank's part of a checkpoint."""
        return (_FP32 + _MOMENTS) * self._local_parameters

    def _offloaded_state(self) -> float:
        """Returns what the trained model keeps on the host: its moments, or all of its state."""
        local = self._local_parameters
        if not self.trainer.offload:
            return _MOMENTS * local if self.trainer.offload_optimizer else 0
        return (2 * _FP32 + _MOMENTS) * local + (self._frozen_bytes if self.fsdp_ranks else 0)

    @property
    def _local_parameters(self) -> float:
        """Returns how many of the trained parameters are in this rank's shard."""
        return self.shape.trained_parameters(self.lora) / (self.fsdp_ranks or 1)

    @property
    def _frozen_bytes(self) -> float:
        """Returns the bytes of LoRA's base model, or of the KL reference."""
        if not (self.lora or self.loss.kl_coef):
            return 0.0
        return self._shard_bytes(self.shape)

    @property
    def _local_tokens(self) -> float:
        return (self.pack_tokens or self.trainer.pack_tokens) / self.trainer.sequence_parallel

    def _activations(self) -> float:
        """Returns the most bytes of activations, and their gradients, in a pack's backward."""
        shape, trainer = self.shape, self.trainer
        checkpointed = shape.layers if trainer.activation_checkpointing else 0
        if trainer.checkpointed_layers is not None:
            checkpointed = min(trainer.checkpointed_layers, shape.layers)
        # The first layers are the checkpointed ones, so the others are freed before one is redone.
        saving_layers = max(shape.layers - checkpointed, 1)
        gradients = 2 * shape.mlp_size + (2 + shape.active_experts) * shape.hidden
        elements = shape.layers * shape.hidden + saving_layers * self._saved_by_layer() + gradients
        return self._local_tokens * elements * self.dtype.itemsize

    def _saved_by_layer(self) -> int:
        """Returns the elements that a layer saves of each token for backward, its input aside."""
        shape = self.shape
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        normed = queries + keys if shape.has_qk_norm else 0
        attention = 2 * queries + 4 * keys  # it gathers up to twice the pack's keys and values
        experts = shape.active_experts * shape.hidden  # their inputs; unfused, their outputs too
        if self.fused and shape.model_type in FUSED_MODEL_TYPES:
            return 3 * shape.hidden + normed + attention + 3 * shape.mlp_size + experts
        # An unfused norm saves its input in fp32 and its result before and after the weight.
        return 8 * shape.hidden + 3 * normed + attention + 4 * shape.mlp_size + 2 * experts

    def _head(self) -> float:
        """Returns the bytes of the LM head's logits and gradients."""
        shape = self.shape
        gradients: float = 0 if self.lora else shape.vocabulary * shape.hidden * self.dtype.itemsize
        if self.fused and self.loss.mode == "chunk":
            gradients += self._local_tokens * shape.hidden * _FP32
        return self._logits() + gradients

    def _logits(self) -> float:
        rows = self._local_tokens
        if self.loss.mode == "chunk":
            rows = min(rows, self.loss.chunk_tokens)
            if self.fused:
                return rows * self.shape.vocabulary * self.dtype.itemsize
        return 3 * rows * self.shape.vocabulary * _FP32  # logits, softmax, gradient
