"""Tests at start-up whether a fast path computes what the model's own forward pass does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xdapo.errors import describe
from xdapo.model.attention import PackedAttention, run_packed
from xdapo.model.backbone import UnsupportedModelError, pack_recurrent_layers, run_plain
from xdapo.model.layout import Layout, lay_out
from xdapo.types import Ids

_PLACES = 4  # that are compared in each of two responses to one prompt
_MARGIN = 4  # times the noise floor
_MIN_LIMIT = 1e-3


@dataclass(frozen=True)
class ProbeFailure:
    """Why a model cannot take the fast path."""

    cause: str
    is_known: bool  # whether its architecture explains that


@torch.no_grad()
def probe(model: Any, last_logits: Callable[[list[Ids]], Tensor]) -> ProbeFailure | None:
    """Compares the two. `last_logits` gives, by the fast path, the logits after each sequence."""
    vocabulary = model.config.get_text_config().vocab_size
    prompt, *responses = np.random.default_rng(0).integers(vocabulary, size=(3, 5), dtype=np.int32)
    sequences = [np.concatenate([prompt, response]) for response in responses]
    try:
        _check_structure(model, prompt[:2])
        _check_head(model, prompt[:2])
        starts = [ids[: len(ids) - cut] for ids in sequences for cut in reversed(range(_PLACES))]
        ours, own = last_logits(starts), _own_logits(model, sequences)
        # Two of the model's own attention kernels differ by rounding alone.
        floor = _gap(_own_logits(model, sequences, "eager"), own)
        rounding = torch.finfo(model.dtype).eps * own.float().abs().mean().item()
    except torch.OutOfMemoryError:
        raise
    except UnsupportedModelError as error:
        return ProbeFailure(str(error), is_known=True)
    except Exception as error:  # an unknown architecture can fail in any way
        return ProbeFailure(describe(error), is_known=not model.is_backend_compatible())
    if (gap := _gap(ours, own)) < _MARGIN * floor + max(rounding, _MIN_LIMIT):
        return None
    cause = f"log-probs differ from the model's own by {gap:.2g}, where rounding gives {floor:.2g}"
    return ProbeFailure(cause, is_known=not model.is_backend_compatible())


def _own_logits(model: Any, sequences: list[Ids], attention: str | None = None) -> Tensor:
    tensors = [torch.as_tensor(ids, dtype=torch.long, device=model.device) for ids in sequences]
    outputs = [run_plain(model, ids, _PLACES, attention, use_cache=False) for ids in tensors]
    return torch.cat([output.logits[0, -_PLACES:] for output in outputs])


def _gap(logits: Tensor, reference: Tensor) -> float:
    """Returns the mean log-prob gap of the worse response, at its median place.

    A median, since rounding may send one token of a mixture to other experts.
    """
    gaps = (logits.float().log_softmax(-1) - reference.float().log_softmax(-1)).abs().mean(-1)
    return gaps.view(-1, _PLACES).median(-1).values.max().item()


def _check_head(model: Any, ids: Ids) -> None:
    """Refuses a model that changes the hidden states or the logits around its head."""
    seen: dict[str, Tensor] = {}

    def note_backbone(module: Any, inputs: Any, output: Any) -> None:
        seen["hidden"] = output[0].clone()

    def note_head(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen.update(head_input=inputs[0], head_output=output.clone())

    tensor = torch.as_tensor(ids, dtype=torch.long, device=model.device)
    with (
        model.base_model.register_forward_hook(note_backbone),
        model.get_output_embeddings().register_forward_hook(note_head),
    ):
        seen["logits"] = run_plain(model, tensor, len(ids), use_cache=False).logits
    for pair in (("hidden", "head_input"), ("head_output", "logits")):
        if all(name in seen for name in pair):
            before, after = (seen[name].float().nan_to_num() for name in pair)
            if not torch.equal(before, after):
                raise UnsupportedModelError("it scales or changes its logits")


def _check_structure(model: Any, ids: Ids) -> None:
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
    run_packed(model, layout, watched := _WatchedAttention(layout, model.device))
    windows = watched.windows
    if len(windows) != config.num_hidden_layers:
        raise UnsupportedModelError("not all of its layers use transformers' attention interface")
    slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if slides and not any(windows.values()):
        raise UnsupportedModelError("its sliding window is known only to its mask")


class _WatchedAttention(PackedAttention):
    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        self.windows: dict[int, int | None] = {}  # of each layer that has called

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

    def recur(self, layer: int, mixer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        self.windows[layer] = None
        return super().recur(layer, mixer, hidden)
