"""Estimates the live tensors of one trainer rank, by arithmetic on the model's shape."""

from dataclasses import dataclass

import torch

from xdapo.config import LoRA, PolicyLoss, Trainer
from xdapo.memory.shape import ModelShape
from xdapo.trainer.moments import SLICE_ELEMENTS

Parts = dict[str, float]  # bytes that are held at one time, by name

# The architectures whose norms, rotary embeddings and MLPs all have a fused form.
FUSED_MODEL_TYPES = frozenset({"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"})

_FP32 = 4  # bytes
_MOMENTS = 2 * _FP32


@dataclass(frozen=True, kw_only=True)
class TrainerMemory:
    """The memory of one rank. Settings left at None count as the trainer takes them."""

    shape: ModelShape
    trainer: Trainer
    loss: PolicyLoss
    dtype: torch.dtype
    fused: bool
    ranks: int | None = None  # under FSDP; None is one device without it
    lora: LoRA | None = None
    pack_tokens: int | None = None  # if no pack reaches trainer.pack_tokens

    def training(self) -> Parts:
        """Returns what the device holds at the peak of a step."""
        width, shape = self.dtype.itemsize, self.shape
        gradients = 0.0 if self.trainer.offload else _FP32 * self._shard
        state = {"weights_and_optimizer": self.at_rest() + gradients}
        backward = {**state, "activations": self._activations(), "logits": self._head()}
        idle = {**state, "activations": 0.0, "logits": 0.0}
        peaks = [backward]
        if self.ranks:
            # FSDP holds the root and two layers whole, one layer's gradients, and the fp32 copy
            # of the last layer's that it is still reducing. The root's own come at the end.
            reduced = 0 if self.lora else width + _FP32
            root = shape.root_parameters
            layer = shape.layer_parameters * (2 * width + reduced)
            backward["gathered_weights"] = root * width + layer
            peaks.append({**idle, "gathered_weights": root * (width + reduced)})
        if self.trainer.offload_optimizer:
            streamed = _MOMENTS * min(self._shard, SLICE_ELEMENTS)
            peaks.append({**idle, "streamed_moments": streamed})
        return max(peaks, key=lambda parts: sum(parts.values()))

    def at_rest(self, has_moments: bool = True) -> float:
        """Returns what the device holds between steps. The first step makes the moments."""
        width, offload = self.dtype.itemsize, self.trainer.offload
        if self.ranks and offload:
            return 0.0
        has_working_copy = not self.ranks and (offload or width < _FP32)
        each = width if has_working_copy else 0
        if not offload:
            each += _FP32
            if has_moments and not self.trainer.offload_optimizer:
                each += _MOMENTS
        return each * self._shard + self._frozen

    def probe(self) -> float:
        """Returns what FSDP gathers to score a few tokens, as it does after each weight sync."""
        if not self.ranks:
            return 0.0
        # Weights arrive in a buffer and are copied out of it, while the next layer's arrive.
        root, layer = self.shape.root_parameters, self.shape.layer_parameters
        return float((root + 2 * layer + max(root, layer)) * self.dtype.itemsize)

    def host(self) -> float:
        """Returns the host memory of rank 0, which loads and exports the whole model in fp32."""
        model = float(_FP32 * self.shape.parameters)
        if not self.trainer.offload:
            return model + (_MOMENTS * self._shard if self.trainer.offload_optimizer else 0)
        if self.ranks:
            return model + (2 * _FP32 + _MOMENTS) * self._shard + self._frozen
        masters = _FP32 * self._shard if self.lora else 0  # otherwise they are that model
        return model + masters + (_FP32 + _MOMENTS) * self._shard

    @property
    def _shard(self) -> float:
        return self.shape.trained_parameters(self.lora) / (self.ranks or 1)

    @property
    def _frozen(self) -> float:
        """The bytes of LoRA's base model, or of the KL reference."""
        if not (self.lora or self.loss.kl_coef):
            return 0.0
        return self.shape.parameters * self.dtype.itemsize / (self.ranks or 1)

    @property
    def _tokens(self) -> float:
        return (self.pack_tokens or self.trainer.pack_tokens) / self.trainer.sequence_parallel

    def _activations(self) -> float:
        shape, trainer = self.shape, self.trainer
        checkpointed = shape.layers if trainer.activation_checkpointing else 0
        if trainer.checkpointed_layers is not None:
            checkpointed = min(trainer.checkpointed_layers, shape.layers)
        # The first layers are the checkpointed ones, so the others are freed before one is redone.
        whole_layers = max(shape.layers - checkpointed, 1)
        gradients = 2 * shape.mlp_size + (2 + shape.active_experts) * shape.hidden
        elements = shape.layers * shape.hidden + whole_layers * self._saved_by_layer() + gradients
        return self._tokens * elements * self.dtype.itemsize

    def _saved_by_layer(self) -> int:
        """Returns the elements that a layer saves of each token for backward, its input aside."""
        shape = self.shape
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        normed = queries + keys if shape.has_qk_norm else 0
        attention = 2 * queries + 4 * keys  # it gathers up to twice the pack's keys and values
        experts = shape.active_experts * shape.hidden  # their inputs; plain ones save outputs too
        if self.fused and shape.model_type in FUSED_MODEL_TYPES:
            return 3 * shape.hidden + normed + attention + 3 * shape.mlp_size + experts
        # A plain norm saves its input in fp32 and its result before and after the weight.
        return 8 * shape.hidden + 3 * normed + attention + 4 * shape.mlp_size + 2 * experts

    def _head(self) -> float:
        shape, width, rows = self.shape, self.dtype.itemsize, self._tokens
        if self.loss.mode == "chunk":
            rows = min(rows, self.loss.chunk_tokens)
        weight_gradient = 0 if self.lora else shape.vocabulary * shape.hidden * width
        if self.fused and self.loss.mode == "chunk":
            hidden_gradient = self._tokens * shape.hidden * _FP32
            return rows * shape.vocabulary * width + hidden_gradient + weight_gradient
        return 3 * rows * shape.vocabulary * _FP32 + weight_gradient  # logits, softmax, gradient
