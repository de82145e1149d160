"""The trainer's forward pass: a pack in, each unmasked token's log-prob and entropy out."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xdapo.config import PolicyLoss
from xdapo.model.attention import run_packed
from xdapo.model.layout import lay_out
from xdapo.model.probe import fast_path_applies
from xdapo.model.trunk import run_plain
from xdapo.rollout import Ids
from xdapo.train.head import score_in_chunks, score_logits
from xdapo.train.packing import Pack
from xdapo.train.ulysses import RowSlice


class Policy(nn.Module):
    """The trunk and the head in one forward call, so that it can be the root of a sharded model."""

    def __init__(self, model: Any, config: PolicyLoss, team: Any = None) -> None:
        super().__init__()
        self.model = model
        self.packs_sequences = False  # until the probe allows it
        self._config = config
        self._team = team

    def probe(self) -> bool:
        return fast_path_applies(self.model, "trainer", self._last_logits)

    def _last_logits(self, sequences: list[Ids]) -> Tensor:
        layout = lay_out(sequences)
        hidden = run_packed(self.model, layout)[[int(path[-1]) for path in layout.paths]]
        head = self.model.get_output_embeddings()
        return nn.functional.linear(hidden, head.weight, head.bias)

    def forward(self, pack: Pack) -> tuple[Tensor, Tensor]:
        return self._packed(pack) if self.packs_sequences else self._plain(pack)

    def _tensor(self, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.model.device)

    def _packed(self, pack: Pack) -> tuple[Tensor, Tensor]:
        layout = lay_out([sample.inputs for sample in pack.samples])
        paths = dict(zip(pack.samples, layout.paths, strict=True))
        predictions = [
            pack.per_token(lambda sample: paths[sample][-len(sample.rollout.ids) :]),
            pack.per_token(lambda sample: sample.rollout.ids),
            pack.per_token(lambda sample: sample.rollout.temperature),
        ]
        # Where siblings drew the same token from the same context, the head scores it once.
        distinct, copies = np.unique(np.stack(predictions), axis=1, return_inverse=True)
        places, targets = self._tensor(distinct[0]), self._tensor(distinct[1])
        temperatures = self._tensor(distinct[2], torch.float32)
        if self._team is None:
            hidden = run_packed(self.model, layout).index_select(0, places)
            logprobs, entropy = self._score(hidden, targets, temperatures)
        else:
            row = RowSlice(layout, self._team, self.model.device)
            own = (row.start <= places) & (places < row.stop)
            hidden = row.hidden_states(self.model).index_select(0, places[own] - row.start)
            scores = self._score(hidden, targets[own], temperatures[own])
            logprobs, entropy = (row.join(values, own) for values in scores)
        index = self._tensor(copies.reshape(-1))
        return logprobs[index], entropy[index]

    def _score(
        self, hidden: Tensor, targets: Tensor, temperatures: Tensor
    ) -> tuple[Tensor, Tensor]:
        head = self.model.get_output_embeddings()
        if self._config.mode == "eager":
            return score_logits(head(hidden), targets, temperatures)
        return score_in_chunks(hidden, head, targets, temperatures, self._config.chunk_tokens)

    def _plain(self, pack: Pack) -> tuple[Tensor, Tensor]:
        scores = []
        for sample in pack.samples:
            rollout, count = sample.rollout, len(sample.rollout.ids)
            output = run_plain(self.model, self._tensor(sample.inputs), count, use_cache=False)
            mask = self._tensor(rollout.mask, torch.bool)
            targets = self._tensor(rollout.ids)[mask]
            temperatures = torch.full_like(targets, rollout.temperature, dtype=torch.float32)
            scores.append(score_logits(output.logits[0, -count:][mask], targets, temperatures))
        logprobs, entropy = zip(*scores, strict=True)
        return torch.cat(logprobs), torch.cat(entropy)
