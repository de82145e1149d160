"""Runs inside each of vLLM's workers, to load the trainer's weights and to check that it did.

A worker imports this module before it builds its model, and the import adapts vLLM's dummy loader.
"""

import importlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from xdapo.config import Model
from xdapo.engine.backend import WeightSource
from xdapo.engine.int8 import quantize
from xdapo.model.backbone import inner_linear_layers
from xdapo.model.checksum import Checksums, checksum
from xdapo.model.source import find_model
from xdapo.model.weights import as_in_checkpoint, saved_buffers

# Parameters that vLLM computes itself, and the trainer does not send.
_DERIVED = ("azp_adj", "input_scale", "q_scale", "k_scale", "v_scale", "prob_scale")


class WeightLoader:
    """vLLM mixes this class into its worker, so `self` is that worker.

    `VllmBackend` calls the methods by name. Their prefix keeps them apart from vLLM's own.
    """

    def xdapo_start(self: Any, model: Model, quantization: str | None) -> None:
        """Notes the model's structure, and which weights to quantize. It runs once, at start-up."""
        self.xdapo_skeleton = skeleton = find_model(model, needs_weights=False).skeleton()
        layers = inner_linear_layers(skeleton) if quantization == "int8" else {}
        self.xdapo_int8 = {f"{name}.weight" for name in layers}
        if layers and self.device.type == "cpu":
            _keep_scales_alive()
            _round_amx_inputs_to_bf16()

    def xdapo_load(self: Any, source: WeightSource) -> Checksums:
        """Reloads all weights from `source`, and returns the checksums of what it received."""
        model = self.get_model()
        derived = _DERIVED if self.xdapo_int8 else (*_DERIVED, "weight_scale")
        expected = {name for name, _ in model.named_parameters() if not name.endswith(derived)}
        tied_heads = _tied_heads(model)
        checksums: Checksums = {}
        head_checksums: Checksums = {}  # of this worker's rows of each tied embedding
        loaded: set[str] = set()

        def received_weights() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in source(self.rank, self.device):
                checksums[name] = checksum(tensor)
                if name in tied_heads:
                    rows = tied_heads[name].shard_indices
                    shard = tensor[rows.org_vocab_start_index : rows.org_vocab_end_index]
                    head_checksums[name] = checksum(shard)
                if name in self.xdapo_int8:
                    tensor, scales = quantize(tensor)
                    yield f"{name}_scale", scales
                yield name, tensor

        def load_and_record(weights: Iterable[tuple[str, Tensor]]) -> Any:
            """Records the names that vLLM loads, since it only logs those that it misses."""
            names = type(model).load_weights(model, weights)
            loaded.update(expected if names is None else names)
            return names

        model.load_weights, previous_dtype = load_and_record, torch.get_default_dtype()
        torch.set_default_dtype(self.model_config.dtype)  # as at the first load: kernels read it
        try:
            self.reload_weights(
                weights_iterator=as_in_checkpoint(self.xdapo_skeleton, received_weights())
            )
        finally:
            del model.load_weights
            torch.set_default_dtype(previous_dtype)
        if missing := expected - loaded:
            raise RuntimeError(f"vLLM got no value for {len(missing)} weights, as {min(missing)}")
        for name, head in tied_heads.items():
            actual = checksum(head.weight[: head.shard_indices.num_org_elements])
            if head_checksums.get(name, actual) != actual:  # absent if vLLM has another name for it
                raise RuntimeError(f"vLLM's tied head did not follow {name}")
            # On a CPU the head multiplies by a packed copy, which a reload leaves stale.
            head.quant_method.process_weights_after_loading(head)
        if self.device.type == "cpu":
            _pack_experts(model)
        torch.cuda.empty_cache()
        return checksums


def _keep_constants_in_dummy_loads() -> None:
    """Makes the dummy loader leave alone the buffers and scales, which may never be sent.

    It would randomize an int8 model's attention scales, which FlashInfer multiplies by. Mending
    them after the start is too late, since CUDA graphs hold their values.
    """
    loaders: Any = importlib.import_module("vllm.model_executor.model_loader.dummy_loader")
    randomize = loaders.DummyModelLoader.load_weights

    @torch.no_grad()
    def randomize_weights(self: Any, model: nn.Module, model_config: Any) -> None:
        derived = [scale for name, scale in model.named_parameters() if name.endswith(_DERIVED)]
        constants = [*derived, *saved_buffers(model).values()]
        values = [constant.clone() for constant in constants]
        randomize(self, model, model_config)
        for constant, value in zip(constants, values, strict=True):
            constant.copy_(value)

    loaders.DummyModelLoader.load_weights = randomize_weights


def _keep_scales_alive() -> None:
    """Makes the CPU's int8 kernel keep the scales that it points into, or a reload frees them."""
    operations: Any = importlib.import_module("vllm._custom_ops")
    create = operations.create_onednn_scaled_mm

    def create_and_keep(weight: Tensor, scales: Tensor, *rest: Any) -> Any:
        kernel = create(weight, scales, *rest)
        kernel.xdapo_scales = scales
        return kernel

    operations.create_onednn_scaled_mm = create_and_keep


def _round_amx_inputs_to_bf16() -> None:
    """Rounds the inputs of the int8 kernel for CPUs with AMX, which takes no fp32."""
    kernels: Any = importlib.import_module("vllm.model_executor.kernels.linear.scaled_mm.cpu")
    kernel = kernels.CPUInt8ScaledMMLinearKernel
    apply = kernel._apply_weights_sgl

    def apply_in_bf16(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        return apply(self, layer, x.bfloat16(), bias).to(x.dtype)

    kernel._apply_weights_sgl = apply_in_bf16  # each load binds it anew


def _pack_experts(model: Any) -> None:
    """Packs the experts' weights for the CPU kernel, which vLLM does only on the first load."""
    for module in model.modules():
        if hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)


def _tied_heads(model: nn.Module) -> dict[str, Any]:
    """Returns the heads that share an embedding's weight, by the name of that weight."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names[module.weight]: module
        for path, module in model.named_modules()
        if hasattr(module, "shard_indices") and names[module.weight] != f"{path}.weight"
    }


_keep_constants_in_dummy_loads()
