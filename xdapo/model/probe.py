"""Tests at start-up whether the fast path computes what the model's own forward pass does.

The trainer and the embedded engine both use this probe, each with its own fast path.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from xdapo.errors import format_error
from xdapo.model.attention import PackedAttention, run_packed
from xdapo.model.backbone import UnsupportedModelError, pack_recurrent_layers, run_plain
from xdapo.model.layout import Layout, lay_out
from xdapo.types import Ids

_POSITIONS = 4  # compared in each of two responses to one prompt
_MARGIN = 4  # times the noise floor
_MIN_LIMIT = 1e-3  # a gap in log-probs that always passes


@dataclass(frozen=True)
class ProbeFailure:
    """Says why a model cannot take the fast path."""

    cause: str
    is_known: bool  # whether the architecture explains it; if not, a kernel may be at fault


@torch.no_grad()
def probe(
    model: PreTrainedModel, last_logits: Callable[[list[Ids]], Tensor]
) -> ProbeFailure | None:
    """Returns why the fast path is wrong for this model, or None if it is right.

    `last_logits` runs the fast path, and returns the logits after each sequence that it is given.
    """
    vocabulary = model.config.get_text_config().vocab_size
    prompt, *responses = np.random.default_rng(0).integers(vocabulary, size=(3, 5), dtype=np.int32)
    sequences = [np.concatenate([prompt, response]) for response in responses]
    try:
        _check_structure(model, prompt[:2])
        _check_head(model, prompt[:2])
        prefixes = [
            ids[: len(ids) - cut] for ids in sequences for cut in reversed(range(_POSITIONS))
        ]
        fast, reference = last_logits(prefixes), _reference_logits(model, sequences)
        # Two of the model's own attention kernels differ by rounding alone.
        floor = _gap(_reference_logits(model, sequences, "eager"), reference)
        rounding = torch.finfo(model.dtype).eps * reference.float().abs().mean().item()
    except torch.OutOfMemoryError:
        raise
    except UnsupportedModelError as error:
        return ProbeFailure(str(error), is_known=True)
    except Exception as error:  # an unknown architecture can fail in any way
        return ProbeFailure(format_error(error), is_known=not model.is_backend_compatible())
    gap = _gap(fast, reference)
    if gap < _MARGIN * floor + max(rounding, _MIN_LIMIT):
        return None
    cause = f"log-probs differ from the model's own by {gap:.2g}, where rounding gives {floor:.2g}"
    return ProbeFailure(cause, is_known=not model.is_backend_compatible())


def _reference_logits(
    model: PreTrainedModel, sequences: list[Ids], attention: str | None = None
) -> Tensor:
    """Returns the logits at each sequence's last positions, by the model's own forward pass."""
    tensors = [torch.as_tensor(ids, dtype=torch.long, device=model.device) for ids in sequences]
    outputs = [run_plain(model, ids, _POSITIONS, attention, use_cache=False) for ids in tensors]
    return torch.cat([output.logits[0, -_POSITIONS:] for output in outputs])


def _gap(logits: Tensor, reference: Tensor) -> float:
    """Returns the mean log-prob gap of the worse response, at its median position.

    A median, since rounding may send one token of a mixture to other experts.
    """
    gaps = (logits.float().log_softmax(-1) - reference.float().log_softmax(-1)).abs().mean(-1)
    return gaps.view(-1, _POSITIONS).median(-1).values.max().item()


def _check_head(model: PreTrainedModel, ids: Ids) -> None:
    """Refuses a model that changes the hidden states or the logits around its head."""
    seen: dict[str, Tensor] = {}

    def record_backbone(module: nn.Module, inputs: object, output: ModelOutput) -> None:
        seen["hidden"] = output[0].clone()

    def record_head(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen.update(head_input=inputs[0], head_output=output.clone())

    tensor = torch.as_tensor(ids, dtype=torch.long, device=model.device)
    with (
        model.base_model.register_forward_hook(record_backbone),
        model.get_output_embeddings().register_forward_hook(record_head),
    ):
        seen["logits"] = run_plain(model, tensor, len(ids), use_cache=False).logits
    for pair in (("hidden", "head_input"), ("head_output", "logits")):
        if all(name in seen for name in pair):
            before, after = (seen[name].float().nan_to_num() for name in pair)
            if not torch.equal(before, after):
                raise UnsupportedModelError("it scales or changes its logits")


def _check_structure(model: PreTrainedModel, ids: Ids) -> None:
    """Refuses what a short probe cannot see, as it shows only in long sequences or big logits."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention", "linear_attention"}:
        raise UnsupportedModelError(f"it has {min(others)} layers")
    if getattr(config, "final_logit_softcapping", None):
        raise UnsupportedModelError("it caps its logits")
    rotary = str(getattr(config, "rope_parameters", ""))
    if "dynamic" in rotary or "longrope" in rotary:
        raise UnsupportedModelError("its positions depend on the length of the sequence")

    pack_recurrent_layers(model)
    layout = lay_out([ids])
    attention = _RecordingAttention(layout, model.device)
    run_packed(model, layout, attention)
    windows = attention.windows
    if len(windows) != config.num_hidden_layers:
        raise UnsupportedModelError("not all of its layers use transformers' attention interface")
    slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if slides and not any(windows.values()):
        raise UnsupportedModelError("its sliding window is known only to its mask")


class _RecordingAttention(PackedAttention):
    """Records which layers call it, and with what sliding window."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        self.windows: dict[int, int | None] = {}  # by layer

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        self.windows[layer] = window
        return super().__call__(layer, query, key, value, scale, window)

    def run_recurrent(
        self, layer: int, mixer: Callable[[Tensor], Tensor], hidden: Tensor
    ) -> Tensor:
        self.windows[layer] = None
        return super().run_recurrent(layer, mixer, hidden)
