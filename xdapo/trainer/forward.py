"""The trainer's forward pass: a pack in, each unmasked token's log-prob and entropy out."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from xdapo.config import PolicyLoss
from xdapo.kernels.forwards import patch_forwards
from xdapo.kernels.selection import Kernels
from xdapo.model.attention import PackedAttention, run_packed
from xdapo.model.backbone import run_plain
from xdapo.model.layout import lay_out
from xdapo.model.logprobs import score_logits
from xdapo.model.probe import ProbeFailure, probe
from xdapo.model.routing import RouteForcer
from xdapo.trainer.head import score_in_chunks
from xdapo.trainer.packing import Pack
from xdapo.trainer.ulysses import SequenceShard
from xdapo.types import Ids, Routes


class PolicyOutput(NamedTuple):
    """Holds the model's results for a pack. Each is [unmasked tokens], sample after sample."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor  # the critic's, of the state before each token; zeros without one


class Policy(nn.Module):
    """Runs a model's backbone, its LM head and the critic's value head on a pack.

    They are one module with one forward call, so that it can be the root of an FSDP2 model.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        config: PolicyLoss,
        pack_tokens: int,
        sequence_parallel_group: ProcessGroup | None = None,
        replays_routes: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.value_head = _make_value_head(model) if config.critic else None
        # The worker sets these two from the probe. Until then the policy takes the fallback.
        self.packs_sequences = False
        self.kernels = Kernels()
        self._config = config
        self._pack_tokens = pack_tokens
        self._sequence_parallel_group = sequence_parallel_group
        self._forcer = RouteForcer(model) if replays_routes else None

    def forward(self, pack: Pack, replays_routes: bool = True) -> PolicyOutput:
        """Scores a pack. Without `replays_routes`, the model chooses its own experts."""
        routes = []
        if replays_routes:
            routes = [s.rollout.routes for s in pack.samples if s.rollout.routes is not None]
        if self.packs_sequences:
            return self._forward_packed(pack, routes)
        return self._forward_fallback(pack, routes)

    def probe(self, kernels: Kernels) -> ProbeFailure | None:
        """Returns why the model cannot run packed with these kernels, or None if it can."""
        if self._forcer:
            self._forcer.check()
        return probe(self.model, partial(self._last_logits, kernels))

    def force_routes(self, routes: Routes | None) -> None:
        """Makes the next passes use these experts, under routing replay. None ends that."""
        if self._forcer:
            self._forcer.force(routes)

    def _forward_packed(self, pack: Pack, routes: list[Routes]) -> PolicyOutput:
        """Runs all the samples as one row, in which each shared prefix appears once."""
        layout = lay_out([sample.inputs for sample in pack.samples], routes)
        paths = dict(zip(pack.samples, layout.paths, strict=True))
        # For each token: the index in the row that predicts it, its id, and its temperature.
        predictions = [
            pack.per_token(lambda sample: paths[sample][-len(sample.rollout.ids) :]),
            pack.per_token(lambda sample: sample.rollout.ids),
            pack.per_token(lambda sample: sample.rollout.temperature),
        ]
        # Where siblings drew the same token from the same context, the head scores it once.
        distinct, inverse = np.unique(np.stack(predictions), axis=1, return_inverse=True)
        indices, targets = self._tensor(distinct[0]), self._tensor(distinct[1])
        temperatures = self._tensor(distinct[2], torch.float32)
        group = self._sequence_parallel_group
        if group is None:
            self.force_routes(layout.routes)
            attention = PackedAttention(layout, self.model.device, self._pack_tokens)
            hidden = run_packed(self.model, layout, attention).index_select(0, indices)
            output = self._run_heads(hidden, targets, temperatures)
        else:
            shard = SequenceShard(layout, group, self.model.device, self._pack_tokens)
            self.force_routes(None if layout.routes is None else shard.local(layout.routes))
            is_local = (shard.start <= indices) & (indices < shard.stop)
            hidden = shard.run_backbone(self.model).index_select(0, indices[is_local] - shard.start)
            local = self._run_heads(hidden, targets[is_local], temperatures[is_local])
            output = PolicyOutput(*(shard.gather(tensor, is_local) for tensor in local))
        by_token = self._tensor(inverse.reshape(-1))
        return PolicyOutput(*(tensor[by_token] for tensor in output))

    def _run_heads(self, hidden: Tensor, targets: Tensor, temperatures: Tensor) -> PolicyOutput:
        """Scores `targets` [tokens] from the backbone's `hidden` states [tokens, hidden size]."""
        head, chunk_tokens = self.model.get_output_embeddings(), self._config.chunk_tokens
        if self._config.mode == "eager":
            scores = score_logits(head(hidden), targets, temperatures)
        elif fused := self.kernels.head():
            scores = fused(hidden, head.weight, head.bias, targets, temperatures, chunk_tokens)
        else:
            scores = score_in_chunks(hidden, head, targets, temperatures, chunk_tokens)
        values = self._values(hidden) if self.value_head else torch.zeros_like(temperatures)
        return PolicyOutput(*scores, values)

    def _forward_fallback(self, pack: Pack, routes: list[Routes]) -> PolicyOutput:
        """Runs the samples one at a time through transformers' own forward pass."""
        by_sample = []
        for index, sample in enumerate(pack.samples):
            rollout, length = sample.rollout, len(sample.rollout.ids)
            self.force_routes(routes[index] if routes else None)
            output = run_plain(
                self.model,
                self._tensor(sample.inputs),
                length,
                use_cache=False,
                output_hidden_states=bool(self.value_head),
            )
            mask = self._tensor(rollout.mask, torch.bool)
            targets = self._tensor(rollout.ids)[mask]
            temperatures = torch.full_like(targets, rollout.temperature, dtype=torch.float32)
            scores = score_logits(output.logits[0, -length:][mask], targets, temperatures)
            values = torch.zeros_like(temperatures)
            if self.value_head:
                values = self._values(output.hidden_states[-1][0, -length:][mask])
            by_sample.append((*scores, values))
        return PolicyOutput(*map(torch.cat, zip(*by_sample, strict=True)))

    def _values(self, hidden: Tensor) -> Tensor:
        assert self.value_head
        values: Tensor = self.value_head(hidden)[:, 0].float()
        return values

    def _last_logits(self, kernels: Kernels, sequences: list[Ids]) -> Tensor:
        """Returns the packed path's logits after each sequence: [sequences, vocabulary]."""
        layout = lay_out(sequences)
        with patch_forwards(kernels.forwards(self.model)):
            hidden = run_packed(self.model, layout)[[int(path[-1]) for path in layout.paths]]
        head = self.model.get_output_embeddings()
        return nn.functional.linear(hidden, head.weight, head.bias)

    def _tensor(self, values: ArrayLike, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.model.device)


def _make_value_head(model: PreTrainedModel) -> nn.Linear:
    """Returns a head of zeros, which needs no seed and sends no noise into the backbone."""
    device = "cpu" if model.device.type == "meta" else model.device
    head = nn.Linear(model.get_output_embeddings().in_features, 1, device=device)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head
